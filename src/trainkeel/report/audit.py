"""What the audit found, in words, as a table and as pictures."""

import numpy as np

from trainkeel.base.findings import Origin
from trainkeel.base.settings import Tree
from trainkeel.base.words import counted
from trainkeel.report.axes import SQUARE, Axes, Scale, figure, legend, path
from trainkeel.report.markup import Markup, Node, shortened, table, tag

_MOST_ROWS = 100


def verdict(audit: Tree) -> str:
    """Say in one or two sentences how much is suspect, and what training has done about it."""
    suspects, whole = audit["suspects"], counted(audit["total"], audit["unit"])
    by_model = [suspect for suspect in suspects if suspect["found_by"] == "model"]
    text = f"No label of the {whole} stands out"
    if by_model:
        text = f"The labels of {len(by_model):,} of the {whole} are probably wrong"
    if aside := len(suspects) - len(by_model):
        text += f", beside {counted(aside, 'sample')} that the check or the guard set aside"
    if turned_down := len(audit["turned_down"]):
        text += f". Training turned down {counted(turned_down, 'sample')}"
    return text + "."


def rows(audit: Tree, most: int) -> list[list[str | float]]:
    """Give the first suspects, each with its name, its score and its reason."""
    down = {(entry["file"], entry["index"]) for entry in audit["turned_down"]}
    listed: list[list[str | float]] = []
    for suspect in audit["suspects"][:most]:
        place = suspect["file"], suspect["index"]
        name = str(Origin(*place)) + (f" ({suspect['id']})" if suspect["id"] else "")
        remark = {"check": " [check]", "guard": " [guard]"}.get(suspect["found_by"], "")
        remark += " [turned down]" * (place in down) + " [held out]" * (suspect["trained"] is False)
        listed.append([name, round(float(suspect["score"]), 1), suspect["reason"] + remark])
    return listed


def section(audit: Tree) -> list[Node]:
    """Make the section of a report."""
    if not audit:
        return []
    listed, more = rows(audit, _MOST_ROWS), len(audit["suspects"]) - _MOST_ROWS
    return [
        tag("p.about", verdict(audit), " A label is suspect from a score of 1."),
        (tag("p.note", note) for note in audit["notes"]),
        tag("p", legend([("c0", "sound"), ("c1", "suspect")])),
        tag("div.grid", map(_scatter, audit["figures"])),
        listed and table([audit["unit"].title(), "Score", "Reason"], listed),
        more > 0 and tag("p.about", f"audit.json has {more:,} more."),
    ]


def _scatter(item: Tree) -> Markup:
    sound, suspect = (np.array(item[key], float).reshape(2, -1) for key in ("sound", "suspect"))
    x, y = (_scale(sound[axis], suspect[axis]) for axis in (0, 1))
    axes = Axes(x, y, SQUARE, item["axes"])
    ends = [max(x.low, y.low), min(x.high, y.high)]
    has_diagonal = item["is_parity"] and ends[0] < ends[1]
    marks = [
        has_diagonal and tag("path.ideal", d=path(axes.pixel_x(ends), axes.pixel_y(ends))),
        axes.dots(sound[0], sound[1], "c0", 1.9),
        axes.dots(suspect[0], suspect[1], "c1.few", 3.0 if sound.size else 1.9),
    ]
    title = item["title"] if len(item["title"]) <= 44 else "…" + item["title"][-43:]
    return figure(title, axes.draw(item["title"], marks), shortened(item["caption"], 200))


def _scale(sound: np.ndarray, suspect: np.ndarray) -> Scale:
    """A suspect far outside is drawn at the edge, or it would squeeze all else into a line."""
    if not sound.size:
        return Scale.around([suspect])
    room = 5 * (np.ptp(sound) or 1)
    return Scale.around([sound, suspect.clip(sound.min() - room, sound.max() + room)])
