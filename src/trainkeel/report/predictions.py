"""The best model against the labels: the figures and tables in `review.json`."""

import numpy as np

from trainkeel.base import group_errors
from trainkeel.base.settings import Tree
from trainkeel.base.words import OLD, counted
from trainkeel.report.axes import SQUARE, WIDE, Axes, Scale, figure, legend, path, svg, titled
from trainkeel.report.markup import Markup, Node, number, shortened, table, tag
from trainkeel.report.run import Run

_MOST_BARS, _MOST_GROUPS = 14, 100
_CHANGES = {
    "energy_mae": "Energy MAE, eV/atom",
    "force_mae": "Force MAE, eV/Å",
    "stress_mae": "Stress MAE, eV/Å³",
    "mae": "MAE",
}
#: A model has no larger error on the labels that it gave itself.
_ROUNDING = 1e-5


def predictions(run: Run) -> list[Node]:
    """Make the section of parity plots, bar charts and tracks."""
    if not (review := run.review):
        if "model.name" in run.settings and run.status.get("state") != "done":
            return [tag("p.about", "They are made when the run is done, or has given up.")]
        return []
    used, total = review["used"], review["total"]
    part = f"all {total:,}" if used == total else f"{used:,}, evenly spread, of the {total:,}"
    about = f"The model of step {review['step']:,}, on {part} {review['split']} samples."
    if review["split"] == "training":
        about += " There is no validation set. Quarantined samples are left out."
    kinds = {"parity": _parity, "bars": _bars, "roc": _roc, "track": _track}
    figures = [kinds[item["kind"]](item) for item in review["figures"]]
    return [tag("p.about", about), tag("div.grid", figures)]


def changes(run: Run) -> list[Node]:
    """Make a fine-tune's table of errors before and after, on the new data and on the old."""
    best, rows = run.status.get("best_step"), []
    for data, prefix in (("New", ""), ("Old", OLD)):
        for metric, title in _CHANGES.items():
            curve = run.curves.get(prefix + metric, {}).get("valid")
            errors = dict(zip(*map(np.ndarray.tolist, curve), strict=True)) if curve else {}
            if 0 in errors and best in errors:
                before, after = errors[0], errors[best]
                ratio = after / before if before > _ROUNDING else None
                rows.append([data, title, before, after, ratio])
    if not rows:
        return []
    about = "Errors on held-out samples. The starting model has its reference energies refitted, "
    about += "if the new labels need that."
    if all(row[0] == "New" for row in rows):
        about += " What was forgotten is unknown, as no older data was given with --replay."
    head = ["Data", "Error", "Starting model", f"Step {best:,}", "Ratio"]
    return [tag("p.about", about), table(head, rows)]


def groups(run: Run) -> list[Node]:
    """Make the section of errors by group."""
    if not (errors := run.review.get("groups")):
        return []
    columns, rows = group_errors.table(errors, _MOST_GROUPS)
    about = f"The model of step {run.review['step']:,}, with the worst group first. "
    about += "A large group is scored on a sample. Energies are in eV/atom, and forces in eV/Å."
    warning = group_errors.unfitted(errors)
    return [tag("p.about", about), warning and tag("p.note", warning), table(columns, rows)]


def worst(run: Run) -> list[Node]:
    """Make the tables of the samples with the largest errors."""
    return [
        [tag("p.about", item["title"]), table(item["columns"], item["rows"])]
        for item in run.review.get("worst", [])
    ]


def _parity(item: Tree) -> Markup:
    true, predicted = np.array([item["true"], item["predicted"]], float)
    scale = Scale.around([true, predicted])
    axes, ends = Axes(scale, scale, SQUARE, ("label", "prediction")), [scale.low, scale.high]
    dots = axes.dots(true, predicted, *(("c0", 1.7) if len(true) > 200 else ("c0.few", 3.0)))
    picture = axes.draw(f"{item['title']}: parity plot", _diagonal(axes, ends), dots)
    caption = f"MAE {number(item['mae'])}, RMSE {number(item['rmse'])}, "
    caption += f"over {counted(item['count'], 'value')}."
    if len(true) < item["count"]:
        caption += f" {len(true):,} are drawn, the worst among them."
    if item["nonfinite"]:
        caption += f" Left out as NaN or Inf: {item['nonfinite']:,}."
    return figure(titled(item["title"], item["unit"]), picture, caption)


def _roc(item: Tree) -> Markup:
    axes = Axes(Scale(0, 1), Scale(0, 1), SQUARE, ("false positive rate", "true positive rate"))
    line = tag("path.line.c0", d=path(axes.pixel_x(item["false"]), axes.pixel_y(item["true"])))
    picture = axes.draw(f"{item['title']}: ROC curve", _diagonal(axes, [0, 1]), line)
    return figure(item["title"], picture, f"The area under it is {number(item['area'])}.")


def _diagonal(axes: Axes, ends: list[float]) -> Markup:
    return tag("path.ideal", d=path(axes.pixel_x(ends), axes.pixel_y(ends)))


def _bars(item: Tree) -> list[Markup]:
    """Draw a bar chart. Of a long list, draw the worst by name and then all by rank."""
    values, title = np.array(item["values"], float), titled(item["title"], item["unit"])
    if len(values) <= _MOST_BARS:
        return [figure(title, _bar_chart(item["title"], item["labels"], values))]
    ranked = np.argsort(values if item["high_is_good"] else -values)  # NaN comes last
    chosen = ranked[:_MOST_BARS]
    chart = _bar_chart(item["title"], [item["labels"][i] for i in chosen], values[chosen])
    ranks = np.arange(1, len(values) + 1)
    axes = Axes(Scale(0, len(values), whole=True), Scale.around([values]), SQUARE, ("rank", ""))
    line = axes.draw(f"{item['title']}, ranked", axes.line(ranks, values[ranked], "c0"))
    undefined = f" For {n:,} it is undefined." if (n := int(np.isnan(values).sum())) else ""
    return [
        figure(title, line, f"All {len(values):,}, from worst to best.{undefined}"),
        figure(title, chart, f"The worst {_MOST_BARS}."),
    ]


def _bar_chart(about: str, labels: list[str], values: np.ndarray) -> Markup:
    names = [shortened(label, 18) for label in labels]
    left, row = 14 + 6.5 * max(map(len, names)), 20 if len(labels) > 8 else 28
    scale, room = Scale.around([values, [0]]), SQUARE[0] - left - 48
    zero, marks = left + room * float(scale.fraction(0)), []
    for k, (label, name, value) in enumerate(zip(labels, names, values.tolist(), strict=True)):
        end, y = left + room * float(scale.fraction(np.nan_to_num(value))), 10 + row * (k + 0.5)
        box = {"x": min(zero, end), "y": y - 0.3 * row, "width": abs(end - zero)}
        marks += [
            tag("text.end.ink", name, tag("title", label), x=left - 8, y=y + 4),
            tag("rect.bar.c0", **box, height=0.6 * row, rx=2),
            tag("text", number(value), x=max(zero, end) + 6, y=y + 4),
        ]
    return svg((SQUARE[0], 20 + row * len(labels)), about, marks)


def _track(item: Tree) -> Markup:
    true, predicted = np.array([item["true"], item["predicted"]], float)
    axes, x = track_axes(item["interval"], [true, predicted], (WIDE[0], 190))
    marks = area(axes, x, true), axes.line(x, predicted, "c1.plain")
    key = legend([("filled", "measured"), ("c1", "predicted")])
    return figure([item["title"], key], axes.draw(item["title"], marks), item["caption"], wide=True)


def track_axes(
    interval: tuple[str, int, int] | None, tracks: list[np.ndarray], size: tuple[int, int]
) -> tuple[Axes, np.ndarray]:
    """Make axes for tracks, and give each bin's centre: its base, or else its number."""
    bins = len(tracks[0])
    name, start, end = interval or ("bin", -0.5, bins - 0.5)
    axes = Axes(Scale(start, end, whole=True), Scale.around([*tracks, [0]]), size, (name, ""))
    return axes, start + (np.arange(bins) + 0.5) * (end - start) / bins


def area(axes: Axes, centres: np.ndarray, values: np.ndarray) -> Markup:
    """Draw coverage as a genome browser does. Where bins share a pixel, the highest shows."""
    x, y, floor = axes.pixel_x(centres), axes.pixel_y(values), float(axes.pixel_y(0))
    starts = np.unique(x.astype(int), return_index=True)[1]
    heights = np.nan_to_num(np.fmin.reduceat(y, starts), nan=floor)
    edges = np.append(x[starts[1:]] - (x[0] - axes.left), axes.right)
    outline = "".join(f"V{h:.1f}H{e:.1f}" for h, e in zip(heights, edges, strict=True))
    return tag("path.filled", d=f"M{axes.left:.1f} {floor:.1f}{outline}V{floor:.1f}Z")
