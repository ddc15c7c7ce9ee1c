"""The command `trainkeel deviation`."""

from pathlib import Path
from typing import Annotated

import typer

from trainkeel.base.errors import InputError
from trainkeel.cli import options


def deviation(
    models: Annotated[
        list[str],
        typer.Argument(metavar="MODEL...", help="Two potentials or more, or an ensemble's folder."),
    ],
    data: Annotated[
        list[str],
        typer.Option(metavar="PATH", help="A LAMMPS dump, or any structures. May be repeated."),
    ],
    out: Annotated[Path, typer.Option(metavar="FILE", help="The table.")] = Path("model_devi.out"),
    types: Annotated[
        str | None, typer.Option(metavar="A,B", help="The elements of a dump's types 1, 2, ...")
    ] = None,
    between: Annotated[
        str | None,
        typer.Option(metavar="LOW,HIGH", help="The range of max_devi_f to pick, in eV/Å."),
    ] = None,
    picked: Annotated[
        Path | None, typer.Option(metavar="FILE", help="An .extxyz for the frames in that range.")
    ] = None,
    overwrite: options.Overwrite = False,
    allow: options.Allow = None,
    device: options.Device = None,
    trust_pickle: options.TrustPickle = False,
) -> None:
    """Measure how much potentials disagree, and pick frames to label."""
    from trainkeel.commands.deviation import write_deviation

    if picked and between is None:
        raise InputError("--picked needs a range of force deviations, as in --between 0.05,0.25.")
    names = None if types is None else types.replace(",", " ").split()
    bounds = None if between is None else _bounds(between)
    counts = write_deviation(
        models,
        data,
        out,
        types=names,
        between=bounds,
        picked=picked,
        allow=allow or (),
        overwrite=overwrite,
        device=device or "auto",
        trust_pickle=trust_pickle,
    )
    options.say(f"Wrote {counts.total():,} frames to {out}.")
    if bounds:
        options.say(
            f"max_devi_f is below {bounds[0]:g} eV/Å in {counts['below']:,}, between in "
            f"{counts['between']:,}, and {bounds[1]:g} or more in {counts['above']:,}."
        )
    if picked:
        options.say(f"Wrote those {counts['between']:,} between to {picked}.")


def _bounds(text: str) -> tuple[float, float]:
    try:
        low, high = map(float, text.split(","))
        if 0 <= low < high:
            return low, high
    except ValueError:
        pass
    raise InputError(f"--between is {text!r:.60}. Give two rising numbers, as in 0.05,0.25.")
