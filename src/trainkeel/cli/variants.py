"""The command `trainkeel variants`."""

import os
import signal
from pathlib import Path
from typing import Annotated

import typer

from trainkeel.base.signals import handled_by, stop_signals
from trainkeel.cli import options


def variants(
    model: options.Models,
    vcf: Annotated[str, typer.Argument(metavar="VCF", help="The variants, plain or gzipped.")],
    genome: options.Genome,
    out: Annotated[Path, typer.Option(metavar="FILE", help="An .h5, .tsv or .csv.")],
    targets: options.Targets = None,
    tracks: options.Tracks = None,
    genes: Annotated[
        str | None, typer.Option(metavar="GTF", help="Score each pair of a variant and a gene.")
    ] = None,
    stats: Annotated[
        str | None, typer.Option(metavar="A,B", help="Default: logSUM, or with --genes SED.")
    ] = None,
    rc: options.Rc = False,
    shifts: options.Shifts = None,
    indel_stitch: Annotated[
        bool, typer.Option("--indel-stitch", help="Align each side of an indel, and compare once.")
    ] = False,
    span: Annotated[bool, typer.Option("--span", help="Count a gene's introns too.")] = False,
    no_untransform: options.NoUntransform = False,
    head: options.Head = None,
    params: options.Params = None,
    overwrite: options.Overwrite = False,
    trust_pickle: options.TrustPickle = False,
    device: options.Device = None,
    pairs: options.Set = None,
    allow: options.Allow = None,
) -> None:
    """Score variants by how they change a model's tracks. The same command again resumes."""
    with handled_by(_stop, stop_signals()):
        with options.importing():
            from trainkeel.commands.variants import Job, score_variants
            from trainkeel.engine.process import keep_freed_memory
            from trainkeel.registry.domain import Request

        keep_freed_memory()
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
        job = Job(vcf, genome, out, genes, options.names_from(stats), indel_stitch, span)
        if written := score_variants(options.models_from(model), job, request):
            options.say(f"Wrote {written}.")


def _stop(number: int, _: object) -> None:
    options.complain(f"Stopped by {signal.Signals(number).name}. The same command resumes.")
    os._exit(options.STOPPED)  # each block is on disk as soon as it is scored
