"""A first pass over a VCF, which counts its alleles and refuses a file of another assembly."""

from collections.abc import Collection
from pathlib import Path

from trainkeel.base.console import log
from trainkeel.base.errors import InputError
from trainkeel.base.findings import Finding, refuse
from trainkeel.base.words import counted, listing, printable
from trainkeel.genome.codes import CODES, apply_allowed, finding
from trainkeel.genome.readers.fasta import Genome
from trainkeel.genome.variants.vcf import LeftOut, read_variants, stated_lengths

#: On another assembly half of all substitutions match neither allele. On the right one, hardly any.
_MISMATCH_SHARE, _MISMATCHES = 0.1, 3
_EXAMPLES = 10


def survey(path: Path, genome: Genome, longest: int, allowed: Collection[str]) -> int:
    """Count the items that `read_variants` yields, and name the first that are left out."""
    _refuse(_other_lengths(path, genome), allowed)
    usable = swapped = left_out = mismatches = 0
    examples: list[LeftOut] = []
    swapped_lines: list[int] = []
    first_mismatch = None
    for item in read_variants(path, genome, longest):
        if isinstance(item, LeftOut):
            left_out, mismatches = left_out + 1, mismatches + item.is_mismatch
            examples += [item][: _EXAMPLES - len(examples)]
            first_mismatch = first_mismatch or (item if item.is_mismatch else None)
        else:
            usable += 1
            if item.present != item.ref:
                swapped += 1
                swapped_lines += [item.line][: _EXAMPLES - len(swapped_lines)]
    if first_mismatch and mismatches >= max(_MISMATCHES, _MISMATCH_SHARE * (usable + mismatches)):
        message = (
            f"{mismatches:,} of {usable + mismatches:,} variants match {genome.file} with neither "
            f"allele, as on line {first_mismatch.line}: {first_mismatch.reason}. It is probably of "
            "another assembly, or counts from 0. Give its own genome, or lift it over."
        )
        _refuse([finding("assembly-differs", message, str(path))], allowed)
    lines = [printable(f"  line {each.line}, {each.name:.60}: {each.reason}") for each in examples]
    if not usable:
        raise InputError("\n".join([f"{path} has no variant that can be scored.", *lines]))
    if left_out:
        log.warning("%s cannot be scored:\n%s", counted(left_out, "allele"), "\n".join(lines))
    if swapped:
        log.warning(
            "For %s the genome has an ALT and not the REF, first on line %s. Each is scored as its "
            "ALT less its REF. A deletion with a wrong REF looks the same, so check those.",
            counted(swapped, "allele"),
            listing(dict.fromkeys(swapped_lines), _EXAMPLES),
        )
    return usable + left_out


def _other_lengths(path: Path, genome: Genome) -> list[Finding]:
    for name, length in stated_lengths(path):
        if (own := genome.spelling(name)) and genome.sizes[own] != length:
            message = (
                f"its header gives {name} {length:,} bases, and {genome.file} has "
                f"{genome.sizes[own]:,}. It is of another assembly. Give its own genome."
            )
            return [finding("assembly-differs", message, str(path))]
    return []


def _refuse(findings: list[Finding], allowed: Collection[str]) -> None:
    refuse([found for found in apply_allowed(findings, allowed) if not found.allowed], CODES)
