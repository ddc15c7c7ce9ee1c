"""The options and the output that the commands share."""

import gc
import os
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Annotated, TextIO

import typer

from trainkeel import registry
from trainkeel.base import group_errors
from trainkeel.base.errors import InputError
from trainkeel.base.paths import expanded, split_head
from trainkeel.base.redaction import redacted
from trainkeel.base.remote import is_url
from trainkeel.base.words import OLD, UNITS

REFUSED, GAVE_UP, STOPPED = 2, 3, 75
_MOST_GROUPS = 24

Model = Annotated[
    str,
    typer.Argument(
        metavar="MODEL", help="A run folder, a model file, or an upstream program's weights."
    ),
]
Models = Annotated[
    str,
    typer.Argument(metavar="MODEL", help="A model, several with commas, or a folder of runs."),
]
ModelName = Annotated[
    str | None,
    typer.Option("--model", metavar="NAME", help=f"One of {', '.join(registry.names())}."),
]
Valid = Annotated[
    list[str] | None, typer.Option(metavar="PATH", help="Validation data. May be repeated.")
]
Target = Annotated[
    list[str] | None,
    typer.Option(metavar="KEY", help="The key of a property (may be repeated), or of the energy."),
]
TrustPickle = Annotated[
    bool,
    typer.Option("--trust-pickle", help="Open pickled data or models, which can run any code."),
]
Fidelity = Annotated[
    str | None,
    typer.Option(metavar="N", help="Every sample's fidelity, by its number or its name."),
]
Split = Annotated[
    str | None, typer.Option(metavar="NAME", help="Only this part, such as valid or test.")
]
Head = Annotated[
    int | None, typer.Option(metavar="N", min=0, help="A genome model's head, from 0.")
]
Rc = Annotated[bool, typer.Option("--rc", help="Genomes: average over both strands.")]
Shifts = Annotated[
    str | None,
    typer.Option(metavar="N,N", help="Genomes: average over these shifts, as in -1,0,1."),
]
Targets = Annotated[
    str | None,
    typer.Option(metavar="TABLE", help="Genomes: only the tracks of this targets table."),
]
Tracks = Annotated[
    str | None, typer.Option(metavar="A,B", help="Genomes: only the tracks of these identifiers.")
]
NoUntransform = Annotated[
    bool, typer.Option("--no-untransform", help="Use the model's outputs as they are.")
]
Genome = Annotated[str, typer.Option(metavar="FASTA", help="The genome, plain or compressed.")]
Params = Annotated[
    str | None, typer.Option(metavar="FILE", help="The params.json of Baskerville's weights.")
]
Set = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Any key of the config. May be repeated."),
]
Allow = Annotated[
    list[str] | None,
    typer.Option(metavar="CODE", help="Override the findings with this code. May be repeated."),
]
Overwrite = Annotated[
    bool, typer.Option("--overwrite", help="Replace a file that trainkeel did not write.")
]
Device = Annotated[
    str | None,
    typer.Option(
        metavar="NAME", help="cpu, cuda, cuda:1 and so on. Default: a GPU if there is one."
    ),
]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON object and nothing else.")]

_KEYS = {
    "allow": "check.allow",
    "device": "train.device",
    "model": "model.name",
    "params": "transfer.params",
    "target": "data.keys.targets",
    "trust_pickle": "data.trust_pickle",
    "fidelity": "data.fidelity",
    "replay": "data.replay.files",
}


@contextmanager
def importing() -> Iterator[None]:
    """Import PyTorch without garbage collection, which would scan objects that never die."""
    if "torch" in sys.modules:  # not a process of our own
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def settings_from(pairs: list[str] | None, **flags: object) -> dict[str, object]:
    """Turn `--set KEY=VALUE` pairs, and the flags that were given, into dotted settings."""
    from trainkeel.base.documents import parse_value

    settings: dict[str, object] = {}
    for pair in pairs or ():
        key, equals, value = pair.partition("=")
        if not equals or not key.strip():
            raise InputError(f"--set got {pair!r}. Write KEY=VALUE, as in optimizer.lr=1e-3.")
        settings[key.strip()] = parse_value(value)
    given = {
        name: value for name, value in flags.items() if value is not None and value is not False
    }
    return settings | {_KEYS[name]: value for name, value in given.items()}


def models_from(text: str) -> list[str]:
    """Split a list of models at its commas, unless they are part of one name."""
    names = text.split(",")
    is_one_url = is_url(text) and not all(map(is_url, names))
    if is_one_url or os.path.exists(expanded(split_head(text)[0])):  # noqa: PTH110 (it never raises)
        return [text]
    if not all(names):
        raise InputError(f"the models are {text!r:.200}. Separate them with commas and no spaces.")
    return names


def names_from(text: str | None) -> list[str] | None:
    """Parse a list with commas, such as `--tracks`."""
    return None if text is None else [name.strip() for name in text.split(",")]


def shifts_from(text: str | None) -> list[int] | None:
    """Parse `--shifts`."""
    try:
        return None if text is None else [int(shift) for shift in text.split(",")]
    except ValueError:
        raise InputError(f"--shifts is {text!r:.60}. Give whole numbers, as in -1,0,1.") from None


def print_json(value: Mapping[str, object]) -> None:
    """Print the one object that `--json` promises."""
    from trainkeel.base.documents import strict_json

    answer(strict_json(value))


def metric_lines(metrics: Mapping[str, float]) -> str:
    """Format metrics with their units, one on each line."""
    width = max(map(len, ["x" * 12, *metrics]))
    units = {name: UNITS.get(name.removeprefix(OLD).partition("_")[0], "") for name in metrics}
    return "\n".join(
        f"  {name:<{width}} {value:.6g} {units[name]}".rstrip()
        for name, value in metrics.items()
        if name != "objective"
    )


def group_lines(groups: group_errors.Groups) -> str:
    """Format the errors of the worst groups as a table."""
    columns, rows = group_errors.table(groups, _MOST_GROUPS)
    lines = [aligned([columns, *rows])]
    if len(groups) > _MOST_GROUPS:
        lines.append(f"  These are the worst {_MOST_GROUPS} of {len(groups):,} groups.")
    return "\n".join(lines)


def aligned(rows: Iterable[Sequence[object]]) -> str:
    """Format a table, with each column as wide as its longest cell."""
    cells = [[cell(value) for value in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def cell(value: object) -> str:
    """Format one value of a table."""
    if isinstance(value, float):
        return f"{value:.4g}"
    return "-" if value is None else plain(str(value))


def plain(text: str) -> str:
    """Put a user's text on one line, without any character that a terminal would obey."""
    return "".join(letter if letter.isprintable() else " " for letter in text)


def answer(text: str) -> None:
    """Print a result that exists nowhere else. Failing to is an error, unless the pipe closed."""
    try:
        print(redacted(text), flush=True)
    except BrokenPipeError:
        pass
    except OSError as error:
        raise InputError(f"cannot write the result to standard output: {error.strerror}.") from None


def say(text: str, stream: TextIO | None = None) -> None:
    """Print a remark on work that is saved elsewhere, so a failure to print it is no error.

    Under torchrun, one process on each node prints.
    """
    if os.environ.get("LOCAL_RANK", "0") == "0" or "TORCHELASTIC_RUN_ID" not in os.environ:
        with suppress(OSError):
            print(redacted(text), file=stream, flush=True)


def complain(text: str) -> None:
    """Print on standard error."""
    say(text, sys.stderr)
