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
    typer.Argument(metavar="MODEL", help="A run folder, a model file, or a peer's weights."),
]
ModelName = Annotated[
    str | None, typer.Option("--model", metavar="NAME", help="deeppot, m3gnet or megnet.")
]
Valid = Annotated[
    list[str] | None, typer.Option(metavar="PATH", help="Validation data. May be repeated.")
]
Target = Annotated[
    list[str] | None,
    typer.Option(metavar="KEY", help="The key of a property (may be repeated), or of the energy."),
]
TrustPickle = Annotated[
    bool, typer.Option("--trust-pickle", help="Open a pickled DataFrame, which can run any code.")
]
Fidelity = Annotated[
    int | None,
    typer.Option(metavar="N", help="Every sample's fidelity, for a MEGNet that has some."),
]
Set = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Any key of the config. May be repeated."),
]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON object and nothing else.")]

_KEYS = {
    "model": "model.name",
    "target": "data.keys.targets",
    "trust_pickle": "data.trust_pickle",
    "fidelity": "data.fidelity",
}
_UNITS = {"energy": "eV/atom", "force": "eV/Å", "virial": "eV/atom", "stress": "eV/Å³"}


def settings_from(pairs: list[str] | None, **flags: Any) -> dict[str, Any]:
    from trainkeel.base.documents import parse_value

    settings: dict[str, Any] = {}
    for pair in pairs or ():
        key, equals, value = pair.partition("=")
        if not equals or not key.strip():
            raise InputError(f"--set got {pair!r}. Write KEY=VALUE, as in optimizer.lr=1e-3.")
        settings[key.strip()] = parse_value(value)
    given = {
        name: value for name, value in flags.items() if value is not None and value is not False
    }
    return settings | {_KEYS[name]: value for name, value in given.items()}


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
