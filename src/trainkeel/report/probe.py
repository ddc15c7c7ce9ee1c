"""What `trainkeel probe` found, in words, as a table and as plots."""

from collections.abc import Sequence

import numpy as np

from trainkeel.base.settings import Tree
from trainkeel.base.words import counted
from trainkeel.report.axes import SMALL, Axes, Scale, colour, figure, legend
from trainkeel.report.markup import Markup, Node, table, tag

#: The keys of the flaws, with the name of one.
FLAWS = {
    "holes": "hole",
    "collapses": "collapse",
    "kinks": "kink",
    "drift": "drift",
    "unbound": "unbound cell",
}
#: The title and the unit of each property, by the start of its key.
_PROPERTIES = {
    "lattice": ("Lattice", ""),
    "volume": ("Volume", "Å³/atom"),
    "bulk_modulus": ("Bulk modulus", "GPa"),
    "vacancy": ("Vacancy energy", "eV"),
    "surface_": ("Surface energy ", "J/m²"),
    "phonon_lowest": ("Lowest phonon", "THz"),
    "phonon_highest": ("Highest phonon", "THz"),
    "imaginary_phonons": ("Imaginary phonons", ""),
    "C": ("C", "GPa"),
    **{angle: (angle, "°") for angle in ("alpha", "beta", "gamma")},
    **{length: (length, "Å") for length in "abc"},
}
_MOST_PLOTS = 24


def verdict(results: Tree) -> str:
    """Sum up a probe in one sentence."""
    counts = [counted(len(results[key]), noun) for key, noun in FLAWS.items() if results[key]]
    return f"The probe found {', '.join(counts) or 'no hole, collapse, kink or drift'}."


def flaws(results: Tree) -> list[tuple[str, str]]:
    """List the kind and the message of each flaw, the gravest first."""
    is_one = len(results["models"]) == 1
    return [
        (noun, flaw["message"] if is_one else f"{flaw['model']}: {flaw['message']}")
        for key, noun in FLAWS.items()
        for flaw in results[key]
    ]


def property_rows(results: Tree) -> list[list]:
    """Give each property's title, and its value by each model."""
    each, rows = results["properties"].values(), []
    for key in dict.fromkeys(key for own in each for key in own):
        if start := next((start for start in _PROPERTIES if key.startswith(start)), None):
            title, unit = _PROPERTIES[start]
            title += key.removeprefix(start) + (f" ({unit})" if unit else "")
            rows.append([title, *(own.get(key) for own in each)])
    return rows


def parts(results: Tree) -> dict[str, Sequence[Node]]:
    """Make the sections of a page, by their titles."""
    models, curves, rows = results["models"], results["curves"], property_rows(results)
    titles = list(dict.fromkeys(curve["title"] for curve in curves))
    own = [title for title in titles if title in ("Equation of state", "Phonons")]
    messages = " ".join(message for _, message in flaws(results))
    scans = sorted((t for t in titles if t not in own), key=lambda title: title not in messages)
    key = len(models) > 1 and legend((colour(k), name) for k, name in enumerate(models))
    stages = [
        [name, round(stage["temperature"]), stage["timestep"], 1e3 * stage["drift"]]
        for name, dynamics in results["dynamics"].items()
        for stage in dynamics
    ]
    head = ["Model", "Temperature (K)", "Time step (fs)", "Drift (meV/atom)"]
    stability = [
        (tag("p.finding", tag("span.pill.error", noun), text) for noun, text in flaws(results)),
        (tag("p.note", note) for note in results["notes"]),
        key,
        tag("div.grid", (_plot(title, curves, models) for title in scans[:_MOST_PLOTS])),
        bool(stages) and table(head, stages),
    ]
    cells = [[f"{v:.4g}" if isinstance(v, float) else v for v in row] for row in rows]
    properties = [
        table([results["crystal"], *models], cells),
        tag("div.grid", (_plot(title, curves, models) for title in own)),
    ]
    return {"Stability": stability, "Properties": properties if rows else []}


def _plot(title: str, curves: Sequence[Tree], models: Sequence[str]) -> Markup:
    own = [curve for curve in curves if curve["title"] == title]
    lines = [
        (np.array(curve["x"], float), y, f"{colour(models.index(curve['model']))}.plain")
        for curve in own
        for y in np.array(curve["y"], float).reshape(len(curve["x"]), -1).T
    ]
    x, y = (Scale.around(line[axis] for line in lines) for axis in (0, 1))
    axes = Axes(x, y, SMALL, own[0]["axes"])
    return figure(title, axes.draw(title, (axes.line(*line) for line in lines)))
