"""Whether it is safe to take the reverse complement, which swaps the tracks of two strands."""

import re
from collections.abc import Iterator, Mapping, Sequence

from trainkeel.base.findings import Finding
from trainkeel.genome.codes import finding
from trainkeel.genome.tracks import Tracks

_OTHER_STRAND = {
    "+": "-",
    "plus": "minus",
    "pos": "neg",
    "positive": "negative",
    "fw": "rv",
    "fwd": "rev",
    "forward": "reverse",
    "sense": "antisense",
    "watson": "crick",
}
_FORWARD = re.compile(rf"\+|(?<![a-z])({'|'.join(filter(str.isalpha, _OTHER_STRAND))})(?![a-z])")


def check_strands(tracks: Tracks, file: str, fix: Mapping[str, bool]) -> list[Finding]:
    """Report tracks that look like the two strands of a signal, but are not paired."""
    problem = next(_unpaired(tracks), None)
    if problem is None:
        return []
    message = (
        f"{problem}, so the reverse complement may be compared with the wrong strand. Give a "
        "table in which strand_pair has each track's other strand, or its own index if it has none."
    )
    return [finding("strand-pair-unknown", message, file, fix)]


def forward_strands(tracks: Tracks) -> set[int]:
    """Find the positions of the tracks whose names, or whose column `strand`, say forward."""
    names = _strand_column(tracks) or tracks.identifiers
    by_sign = {i for i, name in enumerate(names) if name.endswith("+")}
    return by_sign | {i for i, _ in _strand_names(tracks.identifiers)}


def _unpaired(tracks: Tracks) -> Iterator[str]:
    pairs = tracks.strand_pair
    for i, j in _strand_names(tracks.identifiers):
        # Two tracks that are each stated to have no strand may be, say, CD4+ and CD4- cells.
        if pairs is None or (pairs[i] != j and (pairs[i], pairs[j]) != (i, j)):
            yield f"{tracks.label(i)} and {tracks.label(j)} look like two strands, and are no pair"
    if pairs is not None:
        return
    strands = _strand_column(tracks)
    for i, name in enumerate(tracks.identifiers):
        if (sign := strands[i] if strands else name[-1:]) in ("+", "-"):
            yield f"{tracks.label(i)} may be the {sign} strand of a signal, and has no pair"


def _strand_column(tracks: Tracks) -> Sequence[str] | None:
    return next((cells for name, cells in tracks.extras.items() if name.lower() == "strand"), None)


def _strand_names(names: Sequence[str]) -> Iterator[tuple[int, int]]:
    """Yield the positions of two names that differ only in a word for the strand."""
    position = {name.lower(): i for i, name in enumerate(names)}
    for name, i in position.items():
        if words := list(_FORWARD.finditer(name)):
            last = words[-1]
            twin = name[: last.start()] + _OTHER_STRAND[last[0]] + name[last.end() :]
            if twin in position:
                yield i, position[twin]
