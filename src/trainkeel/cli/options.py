"""What the commands share."""

import json
import sys
from collections.abc import Mapping
from contextlib import suppress
from typing import Annotated, Any

import typer

from trainkeel.base.errors import InputError

REFUSED, GAVE_UP, STOPPED = 2, 3, 75

Model = Annotated[
    str,
    typer.Argument(metavar="MODEL", help="A run folder, a model file, or DeePMD-kit's .pt or .dp."),
]
ModelName = Annotated[str | None, typer.Option("--model", metavar="NAME", help="deeppot")]
Valid = Annotated[
    list[str] | None, typer.Option(metavar="PATH", help="Validation data. May be repeated.")
]
Target = Annotated[str | None, typer.Option(metavar="KEY", help="The key that holds the energy.")]
Set = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Any key of the config. May be repeated."),
]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON object and nothing else.")]

_UNITS = {"energy": "eV/atom", "force": "eV/Å", "virial": "eV/atom", "stress": "eV/Å³"}


def settings_from(pairs: list[str] | None, target: str | None = None) -> dict[str, Any]:
    from trainkeel.base.documents import parse_value

    settings: dict[str, Any] = {} if target is None else {"data.keys.energy": target}
    for pair in pairs or ():
        key, equals, value = pair.partition("=")
        if not equals or not key.strip():
            raise InputError(f"--set got {pair!r}. Write KEY=VALUE, as in optimizer.lr=1e-3.")
        settings[key.strip()] = parse_value(value)
    return settings


def print_json(value: Mapping[str, Any]) -> None:
    print(json.dumps(value, indent=2))


def metric_lines(metrics: Mapping[str, float]) -> str:
    return "\n".join(
        f"  {name:<12} {value:.6g} {_UNITS.get(name.partition('_')[0], '')}".rstrip()
        for name, value in metrics.items()
        if name != "objective"
    )


def say(text: str) -> None:
    """A result. If nobody is reading any more, the exit status still tells the truth."""
    with suppress(OSError):
        print(text, flush=True)


def complain(text: str) -> None:
    with suppress(OSError):
        print(text, file=sys.stderr)
