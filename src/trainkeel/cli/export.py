"""The command `trainkeel export`."""

from pathlib import Path
from typing import Annotated

import typer

from trainkeel.cli import options


def export(
    model: options.Model,
    kind: Annotated[str, typer.Option("--format", metavar="NAME", help="deepmd or mace.")],
    out: Annotated[
        Path, typer.Option(metavar="FILE", help="The file, such as water.dp or water.model.")
    ],
    overwrite: options.Overwrite = False,
    allow: options.Allow = None,
    trust_pickle: options.TrustPickle = False,
) -> None:
    """Write a model in another program's format, such as DeePMD-kit's for LAMMPS."""
    from trainkeel.commands.exporting import export

    advice = export(model, kind, out, allow or (), overwrite, trust_pickle)
    options.say(f"Wrote {out}. {advice}")
