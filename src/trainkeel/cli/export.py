from pathlib import Path
from typing import Annotated

import typer

from trainkeel.cli import options


def export(
    model: options.Model,
    kind: Annotated[str, typer.Option("--format", metavar="NAME", help="deepmd.")],
    out: Annotated[Path, typer.Option(metavar="FILE", help="A name that ends in .dp.")],
    overwrite: options.Overwrite = False,
    allow: options.Allow = None,
) -> None:
    """Write a DeepPot for DeePMD-kit, and so for LAMMPS."""
    from trainkeel.api.exporting import export

    commands = export(model, kind, out, allow or (), overwrite)
    options.say(f"Wrote {out}. For LAMMPS, freeze it with{' one of' if commands[1:] else ''}:")
    options.say("\n".join(f"  {command}" for command in commands))
