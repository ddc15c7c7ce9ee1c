"""Scoring a VCF: a job that streams, resumes after a kill, and splits across torchrun's ranks."""

import hashlib
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path

from trainkeel.base.console import console_logging, log
from trainkeel.base.errors import InputError
from trainkeel.base.files import file_checksum
from trainkeel.base.paths import destination
from trainkeel.base.ranks import Ranks, joined
from trainkeel.base.settings import Tree
from trainkeel.base.words import counted
from trainkeel.commands.scoring import Models, on_device
from trainkeel.commands.tracks import input_file, open_heads
from trainkeel.engine.outputs import Outputs, writing_outputs
from trainkeel.genome.evaluate.heads import Head
from trainkeel.genome.readers.cache import Cache
from trainkeel.genome.readers.fasta import Genome
from trainkeel.genome.variants import statistics, writers
from trainkeel.genome.variants.blocks import score_block
from trainkeel.genome.variants.genes import Genes
from trainkeel.genome.variants.progress import Progress, resumed
from trainkeel.genome.variants.scorers import GeneScorer, Scorer, WindowScorer
from trainkeel.genome.variants.survey import survey
from trainkeel.genome.variants.vcf import LeftOut, Variant, read_variants
from trainkeel.registry.domain import Request
from trainkeel.tracking.progress import counting

#: A block's windows have about so many bases in all, so that a kill loses little.
_BLOCK_BASES, _BLOCK_SIZES = 2**21, (4, 128)


@dataclass(frozen=True)
class Job:
    """The arguments of `trainkeel variants`, beside those that choose the models and tracks."""

    vcf: str
    genome: str
    out: Path
    genes: str | None = None
    stats: Sequence[str] | None = None
    indel_stitch: bool = False
    span: bool = False

    @property
    def statistics(self) -> list[str]:
        return list(dict.fromkeys(self.stats or ["SED" if self.genes else "logSUM"]))


def score_variants(models: Models, job: Job, request: Request) -> str:
    """Score every allele, write the results, and say in a few words what was written."""
    write = writers.writer_for(job.out)
    statistics.require_known(job.statistics)
    if job.span and not job.genes:
        raise InputError("--span has no effect without --genes. Remove it.")
    with (
        joined() as ranks,
        console_logging(ranks.is_main),
        on_device(request),
        ExitStack() as stack,  # so that the progress is removed only once the outputs are in place
        writing_outputs(request.overwrite) as outputs,
    ):
        work = ranks.on_all(lambda: _Work(models, job, request))
        ranks.on_main(lambda: outputs.require_free(job.out))
        total = ranks.on_main(lambda: survey(work.vcf, work.genome, work.longest, work.allowed))
        path = destination(job.out.with_name(f"{job.out.name}.progress"))
        opening = resumed(path, work.describe() if ranks.is_main else {}, request.overwrite)
        progress = ranks.on_all(lambda: stack.enter_context(opening) if ranks.is_main else None)
        _score(work, total, ranks, progress)
        if progress is None:
            return ""
        tracks = work.heads[0].tracks.only(work.scorers[0].columns.forward)
        write(
            outputs.claim(job.out),
            writers.Results(progress, job.statistics, tracks, bool(job.genes)),
        )
        return _summary(job, progress, outputs)


class _Work:
    """The inputs of a job, opened."""

    def __init__(self, models: Models, job: Job, request: Request) -> None:
        self.job, self.request = job, request
        self.heads, config = open_heads(models, request, both_strands=True, unscale=False)
        self.allowed, self.old_transform = config.check.allow, config.data.old_transform
        self.vcf, self.gtf = input_file(job.vcf), input_file(job.genes) if job.genes else None
        self.genome = Genome(input_file(job.genome), Cache(config.data.cache))
        length = self.heads[0].geometry.seq_length
        #: An allele lies in the right half of its window.
        self.longest = length // 2
        self.block_size = min(max(_BLOCK_BASES // length, _BLOCK_SIZES[0]), _BLOCK_SIZES[1])
        genes = Genes(self.gtf, self.genome, job.span) if self.gtf else None
        self.scorers: list[Scorer] = [
            GeneScorer(head, self.genome, job.statistics, genes)
            if genes
            else WindowScorer(head, self.genome, job.statistics, job.indel_stitch)
            for head in self.heads
        ]

    def blocks(self) -> Iterator[list[Variant | LeftOut]]:
        """Cut the file into blocks. The alleles of one position stay together."""
        block: list[Variant | LeftOut] = []
        for item in read_variants(self.vcf, self.genome, self.longest):
            if len(block) >= self.block_size and item[1:3] != block[-1][1:3]:
                yield block
                block = []
            block.append(item)
        yield block

    def describe(self) -> Tree:
        """Give all that the scores depend on."""
        job, head = self.job, self.heads[0]
        return {
            "VCF": file_checksum(self.vcf),
            "genome": self.genome.source.content,
            "genes": self.gtf and [file_checksum(self.gtf), job.span],
            "models": list(map(_checksum, self.heads)),
            "tracks": [head.columns, head.tracks.to_dict()],
            "statistics": job.statistics,
            "strands or shifts": [self.request.rc, head.shifts, job.indel_stitch],
            "transform": [self.request.untransform, self.old_transform],
        }


def _score(work: _Work, total: int, ranks: Ranks, progress: Progress | None) -> None:
    """Score the blocks that are left, one for each rank at a time. The main rank stores them."""

    def take_turn(turn: list[list[Variant | LeftOut]]) -> None:
        own = turn[ranks.rank : ranks.rank + 1]
        scored = ranks.each(lambda: [score_block(items, work.scorers) for items in own])
        ranks.on_main(lambda: progress.append([*chain(*scored)]) if progress else None)

    blocks, stored = work.blocks(), ranks.on_main(lambda: progress.count() if progress else 0)
    if done := sum(len(block) for block in islice(blocks, stored)):
        log.info("Resuming after %s.", counted(done, "allele"))
    with counting("Scored", total, sums_up=False, unit="alleles", done=done) as advance:
        while turn := list(islice(blocks, ranks.size)):
            take_turn(turn)
            advance(sum(map(len, turn)))


def _summary(job: Job, progress: Progress, outputs: Outputs) -> str:
    counts: Counter[str] = Counter()
    for variants, rows, left_out, without_gene in progress.listings():
        counts.update(
            scored=len(variants), rows=len(rows), left_out=len(left_out), far=without_gene
        )
    if not (counts["scored"] or counts["far"]):
        first = next(item for listing in progress.listings() for item in listing.left_out[-1:])
        raise InputError(f"no variant has a score. On line {first.line}, {first.reason}.")
    text = f"the scores of {counted(counts['scored'], 'allele')} to {job.out}"
    if job.genes:
        text += f", in {counted(counts['rows'], 'pair')} with a gene"
    if counts["far"]:
        text += f". No gene is in reach of {counts['far']:,} more"
    table = job.out.with_name(f"{job.out.name}.left-out.tsv")
    if counts["left_out"] or table.exists():  # that of an earlier job would be taken for this one's
        writers.write_left_out(outputs.claim(table), progress.listings())
    if counts["left_out"]:
        text += f". {table} names the {counts['left_out']:,} that could not be scored"
    return text


def _checksum(head: Head) -> str:
    digest = hashlib.sha256(f"{head.number} {head.model.config.model_dump_json()}".encode())
    for tensor in head.model.state_dict().values():
        digest.update(tensor.contiguous().numpy(force=True).data)
    return digest.hexdigest()
