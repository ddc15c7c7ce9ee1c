"""The importance of each base of an interval, as a table or as a sequence logo."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from trainkeel.base.errors import InputError
from trainkeel.base.files import write_table
from trainkeel.base.words import listing
from trainkeel.commands.scoring import Models, on_device
from trainkeel.commands.tracks import input_file, open_heads
from trainkeel.engine.outputs import writing_outputs
from trainkeel.genome.attribution import Attribution, importance
from trainkeel.genome.readers.cache import Cache
from trainkeel.genome.readers.fasta import Genome
from trainkeel.genome.windows import Interval
from trainkeel.registry.domain import Request
from trainkeel.report.logo import logo
from trainkeel.report.markup import tag
from trainkeel.report.page import MARK, simple_page
from trainkeel.tracking.progress import counting

_REGION = re.compile(r"(.+):(\d{1,18})-(\d{1,18})")
_LONGEST_LOGO = 10_000


@dataclass(frozen=True)
class Job:
    """The arguments of `trainkeel attribute`, beside those that choose the models and tracks."""

    interval: str
    genome: str
    outs: Sequence[Path]
    over: str | None = None
    mutate: bool = False


def attribute(models: Models, job: Job, request: Request) -> None:
    """Average the models' attributions, and write each output in the format of its suffix."""
    with on_device(request), writing_outputs(request.overwrite) as outputs:
        heads, config = open_heads(models, request, both_strands=False, unscale=True)
        genome = Genome(input_file(job.genome), Cache(config.data.cache))
        interval = _parsed(job.interval, genome)
        over = _parsed(job.over, genome) if job.over else None
        paths = [outputs.claim(out, MARK if _is_page(out, interval) else None) for out in job.outs]
        each = (Attribution(head, genome, interval, over) for head in heads)
        if job.mutate:
            total = len(heads) * interval.length
            with counting("Mutated", total, sums_up=False, unit="bases") as advance:
                values = np.mean([own.mutagenesis(advance) for own in each], axis=0)
        else:
            values = np.mean([own.gradient() for own in each], axis=0)
        if not np.isfinite(values).all():
            raise InputError("the model's gradient is not finite here. Try --mutate.")
        bases, heights = genome.letters(interval), importance(values, genome.read(interval))
        for path in paths:
            if _is_page(path, interval):
                tracks, where = listing(heads[0].tracks.identifiers), job.over or "all bins"
                about = tag("p.note", f"The target is log2(1 + the sum of {tracks} over {where}).")
                method = "In-silico mutagenesis" if job.mutate else "Gradient times input"
                parts = {method: [about, logo(bases, heights.tolist(), interval.start + 1)]}
                path.write_text(simple_page(job.interval, "What the model reads", parts), "utf-8")
            else:
                rows = enumerate(zip(bases, values, heights, strict=True), interval.start + 1)
                cells = ([interval.chromosome, at, b, *own, h] for at, (b, own, h) in rows)
                write_table(path, [["chr", "pos", "base", *"ACGT", "importance"], *cells])


def _parsed(text: str, genome: Genome) -> Interval:
    """Read a region as a genome browser writes it: from 1, and with its last base."""
    if not (parts := _REGION.fullmatch(text.strip().replace(",", ""))):
        raise InputError(f"{text!r:.60} is no region. Write it as chr1:1001-1200.")
    if not (name := genome.spelling(parts[1])):
        raise InputError(
            f"{genome.file} has no {parts[1]:.60}. It has {listing(genome.sizes):.200}."
        )
    if not 0 < int(parts[2]) <= int(parts[3]) <= genome.sizes[name]:
        raise InputError(f"{text} is not within {name}:1-{genome.sizes[name]}. Correct it.")
    return Interval(name, int(parts[2]) - 1, int(parts[3]))


def _is_page(out: Path, interval: Interval) -> bool:
    if (suffix := out.suffix.lower()) not in (".html", ".tsv", ".csv"):
        raise InputError(f"--out is {out}. Give a name that ends in .html, .tsv or .csv.")
    if suffix == ".html" and interval.length > _LONGEST_LOGO:
        raise InputError(
            f"a logo has at most {_LONGEST_LOGO:,} bases, and this has {interval.length:,}. "
            "Give a part of it, or write a .tsv."
        )
    return suffix == ".html"
