from pathlib import Path
from typing import Annotated

import typer

from trainkeel.cli import options


def predict(
    model: options.Model,
    source: Annotated[str, typer.Argument(metavar="INPUT", help="Structures.")],
    out: Annotated[Path, typer.Option(metavar="FILE", help="An .extxyz, .traj or .csv file.")],
    fidelity: options.Fidelity = None,
    trust_pickle: options.TrustPickle = False,
    pairs: options.Set = None,
) -> None:
    """Write a model's predictions."""
    from trainkeel.api.scoring import write_predictions

    settings = options.settings_from(pairs, fidelity=fidelity, trust_pickle=trust_pickle)
    options.say(f"Wrote {write_predictions(model, source, out, settings)}.")
