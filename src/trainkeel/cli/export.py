"""The command `trainkeel export`."""

from pathlib import Path
from typing import Annotated

import typer

from trainkeel.cli import options


def export(
    model: options.Model,
    kind: Annotated[str, typer.Option("--format", metavar="NAME", help="lammps, deepmd or mace.")],
    out: Annotated[
        Path, typer.Option(metavar="FILE", help="The file, such as a.safetensors, a.dp or a.model.")
    ],
    overwrite: options.Overwrite = False,
    allow: options.Allow = None,
    trust_pickle: options.TrustPickle = False,
) -> None:
    """Write a potential for LAMMPS, or in the format of its original program."""
    from trainkeel.commands.exporting import export

    advice = export(model, kind, out, allow or (), overwrite, trust_pickle)
    options.say(f"Wrote {out}. {advice}")
