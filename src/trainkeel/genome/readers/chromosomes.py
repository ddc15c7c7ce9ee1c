"""Whether intervals fit the chromosomes of a FASTA or a coverage file."""

from collections.abc import Iterable, Mapping

from trainkeel.base.findings import Finding, Origin
from trainkeel.base.words import counted, listing
from trainkeel.genome.codes import finding
from trainkeel.genome.readers.bed import Bed
from trainkeel.genome.windows import Interval


def spelling(name: str, sizes: Mapping[str, int]) -> str | None:
    """Give a chromosome's name among `sizes`, with or without `chr`, if it is there."""
    return name if name in sizes else other_spelling(name, sizes)


def other_spelling(name: str, sizes: Mapping[str, int]) -> str | None:
    """Give the name's spelling among `sizes`, such as `chr1` for `1`, if it has one there."""
    bare = name.removeprefix("chr")
    spellings = ("chrM", "MT") if bare in ("M", "MT") else (bare, f"chr{bare}")
    return next((other for other in spellings if other in sizes), None)


def check_names(names: Iterable[str], file: str, sizes: Mapping[str, int]) -> list[Finding]:
    """Report the chromosomes that a file lacks."""
    if not (missing := [name for name in dict.fromkeys(names) if name not in sizes]):
        return []
    if other := other_spelling(missing[0], sizes):
        advice = f"It has '{other}' for '{missing[0]}'. Spell the names alike in all files."
    else:
        advice = f"It has {listing(sizes):.200}. Use files of one assembly, or leave those out."
    message = f"it has no chromosome {listing(missing):.200}. {advice}"
    return [finding("chromosome-absent", message, file)]


def fits(interval: Interval, sizes: Mapping[str, int]) -> bool:
    """Tell whether an interval lies within its chromosome."""
    return interval.start >= 0 and interval.end <= sizes.get(interval.chromosome, 0)


def check_intervals(
    intervals: Iterable[Interval], file: str, sizes: Mapping[str, int]
) -> list[Finding]:
    """Report the intervals that do not fit a file, in two findings at most."""
    outside = [interval for interval in intervals if not fits(interval, sizes)]
    findings = check_names((interval.chromosome for interval in outside), file, sizes)
    if past := [interval for interval in outside if interval.chromosome in sizes]:
        name = past[0].chromosome
        message = (
            f"it ends short of {counted(len(past), 'interval')}: {listing(past)}. Its {name} has "
            f"{sizes[name]:,} bases. Use files of one assembly, or leave those out."
        )
        findings.append(finding("interval-past-end", message, file))
    return findings


def check_rows(bed: Bed, file: str, sizes: Mapping[str, int]) -> dict[int, Finding]:
    """Report, by their numbers, the rows of a BED file that do not fit a genome."""
    findings = {}
    for interval, row, line, _ in bed.regions:
        if fits(interval, sizes):
            continue
        name, what = interval.chromosome, f"line {line} ({interval})"
        if name not in sizes:
            (absent,) = check_names([name], file, sizes)
            message = f"{what} is not in {file}: {absent.message}"
            findings[row] = finding(absent.code, message, bed.file)
            continue
        message = (
            f"{file} ends short of {what}: its {name} has {sizes[name]:,} bases. "
            "Use files of one assembly, or leave that row out."
        )
        # A peak caller may let a peak hang over the end, but only another assembly starts past it.
        place = Origin(bed.file, row) if interval.start < sizes[name] else bed.file
        findings[row] = finding("interval-past-end", message, place)
    return findings
