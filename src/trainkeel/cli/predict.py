from pathlib import Path
from typing import Annotated

import typer

from trainkeel.cli import options


def predict(
    model: options.Model,
    source: Annotated[str, typer.Argument(metavar="INPUT", help="Structures.")],
    out: Annotated[Path, typer.Option(metavar="FILE", help="An .extxyz or .traj file.")],
    pairs: options.Set = None,
) -> None:
    """Write structures with a model's energy, forces and stress."""
    from trainkeel.api.scoring import predict

    count = predict(model, source, out, options.settings_from(pairs))
    options.say(f"Wrote {count:,} frames to {out}.")
