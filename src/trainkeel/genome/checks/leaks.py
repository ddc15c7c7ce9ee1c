"""Held-out windows that training sees too. They are listed, and left out of the score."""

from bisect import bisect_left
from collections.abc import Iterator

import numpy as np

from trainkeel.base.findings import Finding
from trainkeel.base.record import Record
from trainkeel.base.words import listing
from trainkeel.genome.codes import finding
from trainkeel.genome.footprints import overlap_training
from trainkeel.genome.windows import GAP, Windows

LEAKS = ("split-overlap", "split-leak")
_EFFECT = "It is left out of the score. Keep each region in one split."


def leaks(train: Windows, held: Windows, role: str) -> list[Finding]:
    """Compare two parts of one data set. `role` is what `held` does: `validates` or `tests`."""
    if not held:
        return []
    overlapping = dict(_overlaps(train, held, role))
    repeated = dict(_repeats(train, held, role))
    return [found for _, found in sorted((repeated | overlapping).items())]


def recorded_leaks(record: Record, held: Windows, trainer: str) -> list[Finding]:
    """Compare windows with a record of training. `trainer` is what did that training."""
    if not (held and record.samples):
        return []
    overlapping = overlap_training(record, held)
    repeated = record.holds("train", held.fingerprints())
    findings = []
    for i in np.flatnonzero(overlapping | repeated).tolist():
        code, relation = LEAKS[0], "overlaps"
        if not overlapping[i]:
            code, relation = LEAKS[1], "has the same bases as"
        message = f"{held.interval(i) or 'it'} {relation} a training window of {trainer}. {_EFFECT}"
        findings.append(finding(code, message, held.origin(i)))
    return findings


def _name(windows: Windows, i: int) -> str:
    interval = windows.interval(i)
    return f"{interval} ({windows.origin(i)})" if interval else str(windows.origin(i))


def _overlaps(train: Windows, held: Windows, role: str) -> Iterator[tuple[int, Finding]]:
    """Of the parts with targets. Baskerville's own splits share the flanks, which have none."""
    placed = sorted((at, i) for i in range(len(train)) if (at := train.interval(i)))
    starts = [(at.chromosome, at.start) for at, _ in placed]
    for i in range(len(held)):
        if at := held.interval(i):
            # All windows of a data set have one length.
            first = bisect_left(starts, (at.chromosome, at.start - at.length + 1))
            last = bisect_left(starts, (at.chromosome, at.end))
            if shared := [_name(train, j) for _, j in placed[first:last]]:
                message = f"{at} {role}, and overlaps {listing(shared, 3)} in training. {_EFFECT}"
                yield i, finding("split-overlap", message, held.origin(i))


def _repeats(train: Windows, held: Windows, role: str) -> Iterator[tuple[int, Finding]]:
    """The same bases, at another place or at none that is known."""
    seen = {fingerprint: i for i, fingerprint in enumerate(train.fingerprints().tolist())}
    for i, fingerprint in enumerate(held.fingerprints().tolist()):
        if fingerprint != GAP and fingerprint in seen:
            message = (
                f"{held.interval(i) or 'it'} {role}, and has the same bases as "
                f"{_name(train, seen[fingerprint])} in training. {_EFFECT}"
            )
            yield i, finding("split-leak", message, held.origin(i))
