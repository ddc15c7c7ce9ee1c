"""The genes of a GTF, each as the union of its exons, and the bins that they cover."""

import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from trainkeel.base.errors import InputError
from trainkeel.base.numerals import whole_number
from trainkeel.base.text import read_lines
from trainkeel.base.words import listing
from trainkeel.genome.readers.fasta import Genome
from trainkeel.genome.windows import Interval

_GENE_ID = re.compile(r'(?:^|[;"]\s*)gene_id[ =]+"*([^";]+)')


class Gene(NamedTuple):
    id: str
    #: `+`, `-`, or anything else if it is unknown.
    strand: str
    #: The starts and ends of its exons, (n, 2), zero-based and half-open.
    exons: np.ndarray


class Genes:
    """Finds the genes in a window. With `span`, a gene's introns count too."""

    def __init__(self, path: Path, genome: Genome, span: bool) -> None:
        exons: dict[tuple[str, str, str], list[tuple[int, int]]] = defaultdict(list)
        for chromosome, name, strand, start, end in _exons(path):
            exons[chromosome, name, strand].append((start, end))
        if not exons:
            raise InputError(f"{path} has no line of the type exon. Give a GTF file with exons.")
        self._genes: dict[str, list[Gene]] = defaultdict(list)
        for (chromosome, name, strand), own in exons.items():
            ends = np.unique(own, axis=0)
            if known := genome.spelling(chromosome):
                whole = np.array([[ends.min(), ends.max()]])
                self._genes[known].append(Gene(name, strand, whole if span else ends))
        if not self._genes:
            names = listing(dict.fromkeys(chromosome for chromosome, _, _ in exons))
            raise InputError(
                f"{path} has genes on {names:.200}, and {genome.file} has none of those."
            )
        self._extents = {
            chromosome: np.array([[gene.exons.min(), gene.exons.max()] for gene in genes]).T
            for chromosome, genes in self._genes.items()
        }

    def within(self, covered: Interval, width: int) -> list[tuple[Gene, np.ndarray]]:
        """Give each gene that has any of these bins, with their numbers, in the file's order.

        The ends of an exon go to the nearest edge of a bin, and halves to the even one.
        """
        starts, ends = self._extents.get(covered.chromosome, np.zeros((2, 0)))
        found = []
        for i in np.flatnonzero((starts < covered.end) & (ends > covered.start)).tolist():
            gene, is_in = (
                self._genes[covered.chromosome][i],
                np.zeros(covered.length // width, bool),
            )
            for first, last in np.rint((gene.exons - covered.start).clip(0) / width).astype(int):
                is_in[first:last] = True
            if is_in.any():
                found.append((gene, np.flatnonzero(is_in)))
        return found


def _exons(path: Path) -> Iterator[tuple[str, str, str, int, int]]:
    for number, line in enumerate(read_lines(path), start=1):
        if not line or line.lstrip('"').startswith(("#", "track ", "browser ")):
            continue
        cells = line.split("\t", 8) if line.count("\t") >= 8 else line.split(None, 8)
        if len(cells) < 9:
            raise InputError(f"{path}, line {number} has {len(cells)} columns. A GTF file has 9.")
        chromosome, _, kind, first, last, _, strand, _, attributes = map(str.strip, cells)
        if kind.lower() != "exon":
            continue
        start, end, name = whole_number(first), whole_number(last), _GENE_ID.search(attributes)
        if not (start and end and 0 < start <= end):
            raise InputError(f"{path}, line {number} goes from {first:.20} to {last:.20}. Mend it.")
        if not name:
            raise InputError(
                f"{path}, line {number} has no gene_id. A GTF file has one for each exon."
            )
        yield chromosome, name[1].strip(), strand, start - 1, end
