"""Scoring one variant with one model: over its whole window, or for each gene in it."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from trainkeel.base.errors import InputError
from trainkeel.genome.checks.strands import forward_strands
from trainkeel.genome.evaluate.heads import Head
from trainkeel.genome.readers.fasta import Genome
from trainkeel.genome.strands import Reference, Strands
from trainkeel.genome.tracks import Tracks
from trainkeel.genome.variants import statistics
from trainkeel.genome.variants.genes import Genes
from trainkeel.genome.variants.statistics import STATISTICS
from trainkeel.genome.variants.vcf import Variant, codes_of
from trainkeel.genome.window_stats import N
from trainkeel.genome.windows import Interval

#: So many tracks are compared at a time, so that no temporary is as large as a prediction.
_TRACKS_AT_ONCE = 256


class Row(NamedTuple):
    """The scores of a variant, or of a variant and a gene."""

    gene: str | None
    #: (statistics, columns)
    scores: Tensor


class Columns(NamedTuple):
    """A column for each pair of strands, and for each track that has no strand."""

    #: The positions of the tracks. For one that has no strand, both are the same.
    forward: list[int]
    reverse: list[int]
    #: A track whose name does not tell which strand it is, if there is one.
    unclear: int | None

    @classmethod
    def of(cls, tracks: Tracks) -> "Columns":
        pairs, named = tracks.strand_pair or range(len(tracks)), forward_strands(tracks)
        unclear = [i for i, j in enumerate(pairs) if i < j and (i in named) == (j in named)]
        is_first = named - {pairs[i] for i in unclear} | set(unclear)
        forward = [i for i, j in enumerate(pairs) if i == j or i in is_first]
        return cls(forward, [pairs[i] for i in forward], next(iter(unclear), None))

    def of_strand(self, strand: str) -> list[list[int]]:
        """Give the tracks of a gene's strand, or if it has none those of each."""
        return {"+": [self.forward], "-": [self.reverse]}.get(strand, [self.forward, self.reverse])


class Site:
    """The window around a position. Its predictions serve every allele there."""

    def __init__(
        self, head: Head, strands: Strands, genome: Genome, place: tuple[str, int]
    ) -> None:
        self.place, self._genome, self._device = place, genome, head.device
        geometry, (chromosome, position) = head.geometry, place
        start = position - geometry.seq_length // 2
        self.window = Interval(chromosome, start, start + geometry.seq_length)
        self.covered = geometry.covered(self.window)
        self.reference = Reference(strands, self._read(margin=0))
        #: The index of the variant's first base in the window.
        self.index = position - 1 - self.window.start
        #: The first bin that lies, if only in part, after that base.
        self.bin = max((position - self.covered.start) // geometry.pool_width, 0)

    def edited(self, present: str, allele: str) -> Tensor:
        """Put an allele into the window, which keeps its left end. A deletion appends N."""
        bases = self.reference.bases
        if allele == present:
            return bases
        padded = torch.cat([bases, bases.new_full([len(present)], N)])
        return _replaced(padded, self.index, present, allele)[: len(bases)]

    def aligned(self, present: str, allele: str) -> tuple[Tensor, Tensor]:
        """Give two windows with an allele. One keeps the left end, and one the right end."""
        lost, length = max(len(present) - len(allele), 0), self.window.length
        edited = _replaced(self._read(margin=lost), lost + self.index, present, allele)
        return edited[lost:][:length], edited[: len(edited) - lost][-length:]

    def _read(self, margin: int) -> Tensor:
        chromosome, start, end = self.window
        bases = self._genome.read(Interval(chromosome, start - margin, end + margin))
        return torch.from_numpy(bases).to(self._device)


def _replaced(bases: Tensor, at: int, present: str, allele: str) -> Tensor:
    return torch.cat([bases[:at], bases.new_tensor(codes_of(allele)), bases[at + len(present) :]])


class Scorer(ABC):
    """Scores variants in turn. Neighbours at one position share the genome's own prediction."""

    def __init__(self, head: Head, genome: Genome, names: Sequence[str]) -> None:
        self.head, self.columns = head, Columns.of(head.tracks)
        self._genome, self._names, self._strands = genome, names, head.strands()
        self._site: Site | None = None

    @torch.no_grad()
    def __call__(self, variant: Variant) -> list[Row]:
        place = variant.chromosome, variant.position
        if not (self._site and self._site.place == place):
            self._site = Site(self.head, self._strands, self._genome, place)
        return self._score(variant, self._site)

    @abstractmethod
    def _score(self, variant: Variant, site: Site) -> list[Row]: ...

    def _statistics(self, ref: Tensor, alt: Tensor, whole: Tensor | None = None) -> Tensor:
        tensors = ref, alt, ref if whole is None else whole
        parts = zip(*(x.split(_TRACKS_AT_ONCE, dim=1) for x in tensors), strict=True)
        return torch.cat([statistics.compute(self._names, *part) for part in parts], dim=1)


class WindowScorer(Scorer):
    """Scores all bins of the window, as `hound_snp` does.

    An indel moves the bases after it. So its alleles are compared twice, aligned on the left and on
    the right, or with `stitch` once, with each side taken from the window that aligns it.
    """

    def __init__(self, head: Head, genome: Genome, names: Sequence[str], stitch: bool) -> None:
        super().__init__(head, genome, names)
        self._stitch = stitch

    def _score(self, variant: Variant, site: Site) -> list[Row]:
        windows = [site.edited(variant.present, allele) for allele in (variant.ref, variant.alt)]
        growth, each = len(variant.alt) - len(variant.ref), []
        for shift in self.head.shifts:
            both = [self.head.finish(site.reference.predict(w, shift, shift)) for w in windows]
            if growth:
                longer = int(growth > 0)
                moved = site.reference.predict(windows[longer], shift - abs(growth), like=shift)
                moved = self.head.finish(moved)
                if self._stitch:
                    moved = torch.cat([both[longer][: site.bin], moved[site.bin :]])
                else:
                    each.append(self._statistics(*both))
                both[longer] = moved
            each.append(self._statistics(*both))
        return [Row(None, self._collapsed(torch.stack(each).mean(dim=0).cpu()))]

    def _collapsed(self, scores: Tensor) -> Tensor:
        forward, reverse = (torch.tensor(positions) for positions in self.columns[:2])
        first, second = scores[:, forward], scores[:, reverse] * (forward != reverse)
        is_norm = torch.tensor([[STATISTICS[name].is_norm] for name in self._names])
        return torch.where(is_norm, first.hypot(second), first + second)


class GeneScorer(Scorer):
    """Scores the bins of each gene on its own strand, as `borzoi_sed` does.

    Both alleles are compared in the genome's coordinates, so that no indel moves an exon.
    """

    def __init__(self, head: Head, genome: Genome, names: Sequence[str], genes: Genes) -> None:
        super().__init__(head, genome, names)
        self._genes = genes
        if (unclear := self.columns.unclear) is not None:
            raise InputError(
                f"{head.tracks.label(unclear)} has another strand, but no name tells which is "
                "which. Give --targets a table whose identifiers end in + and -."
            )

    def _score(self, variant: Variant, site: Site) -> list[Row]:
        if not (genes := self._genes.within(site.covered, self.head.geometry.pool_width)):
            return []
        ref, alt = (self._coverage(site, variant.present, a) for a in (variant.ref, variant.alt))
        rows = []
        for gene, bins in genes:
            sides, own = self.columns.of_strand(gene.strand), torch.from_numpy(bins).to(ref.device)
            scores = self._statistics(*(_of_strand(x, *sides) for x in (ref[own], alt[own], ref)))
            rows.append(Row(gene.id, scores.cpu()))
        return rows

    def _coverage(self, site: Site, present: str, allele: str) -> Tensor:
        """Predict an allele's coverage of the genome's own bins, (bins, tracks)."""
        if len(allele) == len(present):
            return self._averaged(site, site.edited(present, allele))
        left, right = (self._averaged(site, bases) for bases in site.aligned(present, allele))
        coverage = torch.cat([left[: site.bin], right[site.bin :]])
        # Bins that are deleted whole have no coverage, and neither window has them.
        gone = site.window.start + site.index + len(allele) - site.covered.start
        lost, width = max(len(present) - len(allele), 0), self.head.geometry.pool_width
        coverage[max(-(-gone // width), 0) : max((gone + lost) // width, 0)] = 0
        return coverage

    def _averaged(self, site: Site, bases: Tensor) -> Tensor:
        return self.head.finish(site.reference.averaged(bases, self.head.shifts))


def _of_strand(values: Tensor, columns: list[int], others: list[int] | None = None) -> Tensor:
    """Take one strand's tracks. For a gene that has no strand, add those of the other."""
    if others is None:
        return values[:, columns]
    is_stranded = values.new_tensor([a != b for a, b in zip(columns, others, strict=True)])
    return values[:, columns] + values[:, others] * is_stranded
