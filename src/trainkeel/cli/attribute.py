"""The command `trainkeel attribute`."""

from pathlib import Path
from typing import Annotated

import typer

from trainkeel.cli import options


def attribute(
    model: options.Models,
    interval: Annotated[
        str, typer.Argument(metavar="REGION", help="The bases to explain, as chr1:1001-1200.")
    ],
    genome: options.Genome,
    out: Annotated[
        list[Path],
        typer.Option(metavar="FILE", help="A .tsv or .csv, or .html for a logo. May be repeated."),
    ],
    targets: options.Targets = None,
    tracks: options.Tracks = None,
    over: Annotated[
        str | None, typer.Option(metavar="REGION", help="Sum only these bins. Default: all.")
    ] = None,
    mutate: Annotated[
        bool, typer.Option("--mutate", help="Try every substitution. Default: the gradient.")
    ] = False,
    rc: options.Rc = False,
    shifts: options.Shifts = None,
    no_untransform: options.NoUntransform = False,
    head: options.Head = None,
    params: options.Params = None,
    overwrite: options.Overwrite = False,
    trust_pickle: options.TrustPickle = False,
    device: options.Device = None,
    pairs: options.Set = None,
    allow: options.Allow = None,
) -> None:
    """Show which bases of a region a model's tracks depend on."""
    with options.importing():
        from trainkeel.commands import attributing
        from trainkeel.registry.domain import Request

    request = Request(
        options.settings_from(pairs, trust_pickle=trust_pickle, allow=allow, device=device),
        head=head,
        rc=rc,
        shifts=options.shifts_from(shifts),
        params=params,
        targets=targets,
        tracks=options.names_from(tracks),
        untransform=not no_untransform,
        overwrite=overwrite,
    )
    job = attributing.Job(interval, genome, out, over, mutate)
    attributing.attribute(options.models_from(model), job, request)
    options.say(f"Wrote {' and '.join(map(str, out))}.")
