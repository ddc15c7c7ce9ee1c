"""Validation windows that training sees too."""

from bisect import bisect_left
from collections.abc import Iterator

from trainkeel.base.findings import Finding
from trainkeel.base.words import listing
from trainkeel.genome.checks.survey import Survey
from trainkeel.genome.codes import finding
from trainkeel.genome.windows import Windows

_CURE = "Validation will look better than it is. Keep each region in one split."


def _name(windows: Windows, i: int) -> str:
    interval = windows.interval(i)
    return f"{interval} ({windows.origin(i)})" if interval else str(windows.origin(i))


def overlaps(train: Windows, valid: Windows) -> Iterator[Finding]:
    """Of the parts with targets. Baskerville's own splits share the flanks, which have none."""
    placed = sorted((at, i) for i in range(len(train)) if (at := train.interval(i)))
    starts = [(at.chromosome, at.start) for at, _ in placed]
    for i in range(len(valid)):
        if at := valid.interval(i):
            # All windows of a data set have one length.
            first = bisect_left(starts, (at.chromosome, at.start - at.length + 1))
            last = bisect_left(starts, (at.chromosome, at.end))
            if shared := [_name(train, j) for _, j in placed[first:last]]:
                message = f"{at} validates, and overlaps {listing(shared, 3)} in training. {_CURE}"
                yield finding("split-overlap", message, valid.origin(i))


def repeats(train: Survey, valid: Survey) -> Iterator[Finding]:
    """The same bases, at another place or at none that is known."""
    seen = {fingerprint: i for i, fingerprint in train.fingerprints.items()}
    for i, fingerprint in valid.fingerprints.items():
        if (twin := seen.get(fingerprint)) is None:
            continue
        at = valid.windows.interval(i)
        if at is None or at != train.windows.interval(twin):
            message = (
                f"{at or 'it'} validates, and has the same bases as "
                f"{_name(train.windows, twin)} in training. {_CURE}"
            )
            yield finding("split-leak", message, valid.windows.origin(i))
