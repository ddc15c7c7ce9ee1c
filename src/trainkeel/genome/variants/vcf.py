"""The alleles of a VCF, each either placed on the genome or left out with the reason."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from trainkeel.base.numerals import whole_number
from trainkeel.base.text import read_lines
from trainkeel.genome.readers.fasta import Genome
from trainkeel.genome.windows import Interval

_BASES = re.compile(r"[ACGT]+")
_CONTIG = re.compile(r"##contig=<(?=.*\bID=([^,>]+))(?=.*\blength=(\d{1,18}))")


class Variant(NamedTuple):
    """One alternative allele of a line."""

    line: int
    chromosome: str
    #: From 1, as in the file.
    position: int
    id: str
    ref: str
    alt: str
    #: The allele that the genome has. It is not `ref` if the file has the alleles swapped.
    present: str


class LeftOut(NamedTuple):
    """An allele, or a whole line, that gets no score."""

    line: int
    name: str
    reason: str
    #: Whether it speaks for another assembly, and not only for a kind of allele that has no bases.
    is_mismatch: bool = False


def read_variants(path: Path, genome: Genome, longest: int) -> Iterator[Variant | LeftOut]:
    """Stream every alternative allele. One of more than `longest` bases is left out."""
    for number, line in enumerate(read_lines(path), start=1):
        if line and not line.lstrip('"').startswith("#"):
            cells = line.split("\t", 5) if line.count("\t") >= 4 else line.split(None, 5)
            yield from _alleles(number, [cell.strip(' "') for cell in cells[:5]], genome, longest)


def stated_lengths(path: Path) -> Iterator[tuple[str, int]]:
    """Yield the chromosomes whose lengths the header gives."""
    for line in read_lines(path):
        if line and not line.startswith("#"):
            return
        if contig := _CONTIG.match(line):
            yield contig[1], int(contig[2])


def codes_of(allele: str) -> list[int]:
    """Turn an allele into base codes."""
    return list(map("ACGT".index, allele))


def _alleles(
    line: int, cells: list[str], genome: Genome, longest: int
) -> Iterator[Variant | LeftOut]:
    if len(cells) < 5 or not (position := whole_number(cells[1])) or position < 0:
        yield LeftOut(line, f"{' '.join(cells):.60}", "it has no CHROM, POS, ID, REF and ALT")
        return
    chromosome = genome.spelling(cells[0])
    ref, alts = cells[3].upper(), cells[4].upper().split(",")
    name = cells[2] if cells[2] not in ("", ".") else f"{chromosome or cells[0]}:{position}"
    if chromosome is None:
        yield LeftOut(line, name, f"the genome has no chromosome {cells[0]:.60}")
        return
    if not _BASES.fullmatch(ref) or len(ref) > longest:
        yield LeftOut(line, name, _fault("REF", ref, longest))
        return
    usable = [alt for alt in alts if _BASES.fullmatch(alt) and len(alt) <= longest and alt != ref]
    for alt in (alt for alt in alts if alt not in usable):
        yield LeftOut(line, name, "ALT is REF" if alt == ref else _fault("ALT", alt, longest))
    if not usable:
        return
    site = Interval(chromosome, position - 1, position - 1 + max(map(len, [ref, *usable])))
    found = genome.letters(site)
    # Among swapped alleles, a short one may be the start of the one that is there.
    candidates = ref, *sorted(usable, key=len, reverse=True)
    if present := next((allele for allele in candidates if found.startswith(allele)), None):
        yield from (Variant(line, chromosome, position, name, ref, alt, present) for alt in usable)
    elif position > genome.sizes[chromosome]:
        reason = f"POS is {position:,}, and {chromosome} has {genome.sizes[chromosome]:,} bases"
        yield LeftOut(line, name, reason, is_mismatch=True)
    else:
        reason = f"REF is {ref:.20}, and the genome has {found[: len(ref)]:.20}"
        yield LeftOut(line, name, reason, is_mismatch=True)


def _fault(column: str, allele: str, longest: int) -> str:
    if _BASES.fullmatch(allele):
        return f"{column} has {len(allele):,} bases, and at most {longest:,} fit the model's window"
    return f"{column} is {allele!r:.40}, which is no sequence of A, C, G and T"
