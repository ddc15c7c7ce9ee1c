"""The tracks of a data set or of a head: their names, strand pairs and transforms."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

#: How coverage becomes a target: those of `sum_stat`, `scale`, `clip_soft` and `clip` that are
#: known. A limit of None is no limit.
Transform = Mapping[str, str | float | None]

#: Tables round their numbers as they are copied.
_SAME_NUMBER = 1e-3


@dataclass(frozen=True)
class Tracks:
    index: tuple[int, ...]
    """Each track's number in the first column of its table."""
    identifiers: tuple[str, ...]
    descriptions: tuple[str, ...]
    strand_pair: tuple[int, ...] | None = None
    """The position, among these tracks, of each one's other strand; its own if it has none."""
    transforms: tuple[Transform, ...] | None = None
    named: bool = True
    """False if the identifiers only stand in for names that are not known."""

    @classmethod
    def unnamed(cls, count: int) -> Self:
        names = tuple(f"t{i}" for i in range(count))
        return cls(tuple(range(count)), names, ("",) * count, named=False)

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> Self:
        """Read the fields that a record holds. The first release did not store `named`."""
        tracks = cls(**stored)
        stand_ins = tuple(f"t{number}" for number in tracks.index)
        return replace(tracks, named=stored.get("named", tracks.identifiers != stand_ins))

    def __len__(self) -> int:
        return len(self.index)

    @property
    def strands_unknown(self) -> bool:
        """Whether nothing, not even a name, tells if some of them are the two strands of a pair."""
        return self.strand_pair is None and not self.named and len(self) > 1

    def label(self, position: int) -> str:
        return f"track {self.index[position]} ({self.identifiers[position]})"

    def transform(self, position: int) -> Transform:
        return self.transforms[position] if self.transforms else {}

    def only(self, positions: Sequence[int]) -> "Tracks":
        """The names of some of them."""
        return Tracks(
            tuple(self.index[i] for i in positions),
            tuple(self.identifiers[i] for i in positions),
            tuple(self.descriptions[i] for i in positions),
            named=self.named,
        )

    def positions_in(self, other: "Tracks") -> list[int | None]:
        """Find each track among others by its identifier. None is absent, or in doubt.

        Tracks that share an identifier are told apart by description, and then by index.
        """
        namesakes = defaultdict(list)
        for position, name in enumerate(other.identifiers):
            namesakes[name].append(position)
        positions: list[int | None] = []
        for i, name in enumerate(self.identifiers):
            found = namesakes[name]
            if len(found) > 1:
                found = [j for j in found if other.descriptions[j] == self.descriptions[i]] or found
            if len(found) > 1:
                found = [j for j in found if other.index[j] == self.index[i]]
            positions.append(found[0] if found else None)
        return positions


def transform_changes(was: Transform, now: Transform) -> list[str]:
    """Describe each setting that both know and on which they differ."""

    def shown(value: str | float | None) -> str:
        return f"{value:g}" if isinstance(value, float) else value or "none"

    def same(a: str | float | None, b: str | float | None) -> bool:
        if isinstance(a, float) and isinstance(b, float):
            return math.isclose(a, b, rel_tol=_SAME_NUMBER)
        return a == b

    return [
        f"{key} {shown(value)}, not {shown(was[key])}"
        for key, value in now.items()
        if key in was and not same(was[key], value)
    ]
