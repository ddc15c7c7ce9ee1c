"""The page: one file that loads nothing and runs no script."""

import base64
import hashlib
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from importlib.resources import files
from pathlib import Path

from trainkeel.base import formats
from trainkeel.base.files import atomic_write
from trainkeel.base.version import __version__
from trainkeel.report import audit, curves, predictions, probe, sections
from trainkeel.report.comparison import Comparison
from trainkeel.report.markup import Markup, Node, tag
from trainkeel.report.run import Run

_MOST_NOTES = 12
_SECTIONS: dict[str, Callable[[Run], Sequence[Node]]] = {
    "Learning curves": curves.learning,
    "Optimizer": curves.optimizer,
    "Gained and forgotten": predictions.changes,
    "Errors by group": predictions.groups,
    "Predictions": predictions.predictions,
    "Worst samples": predictions.worst,
    "Audit": lambda run: audit.section(formats.read_audit(run.path, run.status.get("step", -1))),
    "Data check": sections.findings,
    "Incidents": sections.incidents,
    "Config and versions": sections.settings,
}


#: Near the start of every page of ours.
MARK = " · trainkeel</title>".encode()


def report_page(folders: Sequence[Path], hurried: bool = False) -> tuple[str, list[str]]:
    """Make the page of one run, or a comparison of several, and list what had to be left out.

    Raises:
        InputError: A folder holds no run.
    """
    runs = [Run(folder, hurried) for folder in folders]
    return _of_several(runs) if len(runs) > 1 else _of_one(runs[0])


def write_report(folders: Sequence[Path], out: Path, hurried: bool = False) -> list[str]:
    """Write the page, as a run does into its own folder, and return the notes."""
    page, notes = report_page(folders, hurried)
    atomic_write(out, page)
    return notes


def simple_page(above: str, title: str, parts: Mapping[str, Sequence[Node]]) -> str:
    """Make a page that belongs to no run."""
    return _document(above, [tag("p.above", above), tag("h1", title)], [], parts)


def probe_page(path: Path) -> str:
    """Make the page of a probe, from the file of its results."""
    results = formats.read_json("probe", path)
    return simple_page(", ".join(results["models"]), probe.verdict(results), probe.parts(results))


def audit_page(path: Path, title: str) -> str:
    """Make the page of an audit that belongs to no single run, from the file of its results."""
    results = formats.read_json("audit", path)
    header = [tag("p.above", title), tag("h1", audit.verdict(results))]
    return _document(title, header, [], {"Audit": audit.section(results)})


def _of_one(run: Run) -> tuple[str, list[str]]:
    sentence, parts = "The outcome of this run is not known.", {}
    summary: Node = None
    with run.noting("status.json"):
        if run.status or not (run.path / "status.json").exists():
            sentence = sections.outcome(run)
        summary = sections.summary(run)
    for title, build in _SECTIONS.items():
        with run.noting(f"the section {title!r}"):
            parts[title] = build(run)
    if run.probe and run.probe["run_step"] == run.status.get("step"):  # or it is of older weights
        with run.noting("the probe"):
            stability, properties = probe.parts(run.probe).values()
            parts |= {"Probe": [tag("p", probe.verdict(run.probe)), stability, properties]}
    name, time = run.path.resolve().name, run.last("time")
    facts = [name, run.settings.get("model.name"), time and sections.duration(time)]
    above = tag(
        f"p.above.{sections.state_of(run)}",
        " · ".join(map(str, filter(None, dict.fromkeys(facts)))),
    )
    return _document(name, [above, tag("h1", sentence), summary], run.notes, parts), run.notes


def _of_several(runs: Sequence[Run]) -> tuple[str, list[str]]:
    comparison = Comparison(runs)
    parts = {
        "Results": comparison.results(),
        "Learning curves": comparison.learning(),
        "Optimizer": comparison.optimizer(),
        "Differences": comparison.differences(),
    }
    named = zip(comparison.names, runs, strict=True)
    notes = [f"{name}: {note}" for name, run in named for note in run.notes]
    header = [tag("p.above", "Comparison"), tag("h1", comparison.outcome())]
    return _document(", ".join(comparison.names), header, notes, parts), notes


def _document(
    title: str, header: Node, notes: list[str], parts: Mapping[str, Sequence[Node]]
) -> str:
    ids = {name: name.lower().replace(" ", "-") for name, part in parts.items() if part}
    more = (
        [f"There are {len(notes) - _MOST_NOTES:,} more notes."] if len(notes) > _MOST_NOTES else []
    )
    when = f"{datetime.now().astimezone():%Y-%m-%d %H:%M %Z}"
    body = [
        tag("header", header, (tag("p.note", note) for note in notes[:_MOST_NOTES] + more)),
        len(ids) > 1 and tag("nav", (tag("a", name, href=f"#{ids[name]}") for name in ids)),
        tag("main", (tag("section", tag("h2", name), parts[name], id=ids[name]) for name in ids)),
        tag("footer", f"Written by trainkeel {__version__} on {when}."),
    ]
    return "<!doctype html>\n" + tag("html", _head(title), tag("body", body), lang="en") + "\n"


def _head(title: str) -> Markup:
    style = files("trainkeel.report").joinpath("style.css").read_text("utf-8")
    digest = base64.b64encode(hashlib.sha256(style.encode()).digest()).decode()
    policy = f"default-src 'none'; style-src 'sha256-{digest}'; img-src data:; "
    policy += "base-uri 'none'; form-action 'none'"
    return tag(
        "head",
        tag("meta", charset="utf-8"),
        tag("meta", http_equiv="Content-Security-Policy", content=policy),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("title", f"{title} · trainkeel"),
        tag("link", rel="icon", href="data:,"),  # or a browser asks a server for one
        tag("style", Markup(style)),
    )
