"""The command `trainkeel export`."""

from pathlib import Path
from typing import Annotated

import typer

from trainkeel.cli import options


def export(
    model: options.Model,
    kind: Annotated[
        str,
        typer.Option(
            "--format", metavar="NAME", help="lammps, deepmd, mace, keras or borzoi-pytorch."
        ),
    ],
    out: Annotated[
        Path,
        typer.Option(
            metavar="FILE",
            help="Such as a.safetensors, a.dp, a.model or a.h5. For borzoi-pytorch, a folder.",
        ),
    ],
    overwrite: options.Overwrite = False,
    allow: options.Allow = None,
    trust_pickle: options.TrustPickle = False,
    params: options.Params = None,
    head: Annotated[
        int | None,
        typer.Option(metavar="N", min=0, help="The head that Keras weights hold, from 0."),
    ] = None,
) -> None:
    """Write a model in the format of its original program, or a potential for LAMMPS."""
    from trainkeel.commands.exporting import export

    advice = export(model, kind, out, allow or (), overwrite, trust_pickle, params, head)
    options.say(f"Wrote {out}. {advice}")
