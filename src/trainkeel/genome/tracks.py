"""The tracks of a data set or of a head: their names, strand pairs and transforms."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Self

from trainkeel.base.settings import Tree

#: How coverage becomes a target: those of `sum_stat`, `scale`, `clip_soft` and `clip` that are
#: known. A limit of None is no limit.
Transform = Mapping[str, str | float | None]

#: What tables have, in any case, in a cell with no value.
MISSING = {"", "na", "nan", "n/a", "#n/a", "none", "null"}
#: Tables round their numbers as they are copied.
_RELATIVE_TOLERANCE = 1e-3


@dataclass(frozen=True)
class Tracks:
    """What is known about some tracks. Each tuple has an item for each track."""

    index: tuple[int, ...]
    """Each track's number in the first column of its table."""
    identifiers: tuple[str, ...]
    descriptions: tuple[str, ...]
    strand_pair: tuple[int, ...] | None = None
    """The position, among these tracks, of each one's other strand; its own if it has none."""
    transforms: tuple[Transform, ...] | None = None
    named: bool = True
    """False if the identifiers are only placeholders for names that are not known."""
    weights: tuple[float, ...] | None = None
    """How much each track counts in the loss, or None if they all count alike."""
    extras: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    """The table's other columns, by their headings."""

    @classmethod
    def unnamed(cls, count: int) -> Self:
        """Make tracks that have only placeholders for names."""
        names = tuple(f"t{i}" for i in range(count))
        return cls(tuple(range(count)), names, ("",) * count, named=False)

    @classmethod
    def from_dict(cls, stored: Tree) -> Self:
        """Read the fields that a record holds. The first release did not store `named`."""
        tracks = cls(**stored)
        placeholders = tuple(f"t{number}" for number in tracks.index)
        return replace(tracks, named=stored.get("named", tracks.identifiers != placeholders))

    def to_dict(self) -> Tree:
        """Give the fields for a record. It holds no path, and the user's own columns may."""
        stored = asdict(self)
        del stored["extras"]
        if self.weights is None:
            del stored["weights"]
        return stored

    def __len__(self) -> int:
        return len(self.index)

    @property
    def strands_unknown(self) -> bool:
        """Whether neither pairs nor names could show that two of the tracks are a strand pair."""
        return self.strand_pair is None and not self.named and len(self) > 1

    @property
    def counted(self) -> list[int]:
        """The positions of the tracks whose weight is not 0."""
        return [i for i in range(len(self)) if self.weights is None or self.weights[i]]

    def label(self, position: int) -> str:
        """Name a track for a message."""
        return f"track {self.index[position]} ({self.identifiers[position]})"

    def transform(self, position: int) -> Transform:
        """Give what is known of a track's transform."""
        return self.transforms[position] if self.transforms else {}

    def only(self, positions: Sequence[int]) -> "Tracks":
        """Select some tracks, without their strand pairs and transforms."""
        return Tracks(
            tuple(self.index[i] for i in positions),
            tuple(self.identifiers[i] for i in positions),
            tuple(self.descriptions[i] for i in positions),
            named=self.named,
            weights=self.weights and tuple(self.weights[i] for i in positions),
            extras={
                name: tuple(cells[i] for i in positions) for name, cells in self.extras.items()
            },
        )

    def selected(self, positions: Sequence[int]) -> "Tracks":
        """Select some tracks with their transforms. One that loses its other strand is alone."""
        new = {old: number for number, old in enumerate(positions)}
        pairs = self.strand_pair and tuple(new.get(self.strand_pair[i], new[i]) for i in positions)
        transforms = self.transforms and tuple(self.transforms[i] for i in positions)
        return replace(self.only(positions), strand_pair=pairs, transforms=transforms)

    def positions_in(self, other: "Tracks") -> list[int | None]:
        """Find each track among others by its identifier. It is None if absent or ambiguous.

        Tracks that share an identifier are told apart by description, and then by index.
        """
        by_name = defaultdict(list)
        for position, name in enumerate(other.identifiers):
            by_name[name].append(position)
        positions: list[int | None] = []
        for i, name in enumerate(self.identifiers):
            found = by_name[name]
            if not found and name.lower() in MISSING:  # Version 0.1.0 stored a placeholder for it.
                found = by_name[f"t{self.index[i]}"]
            if len(found) > 1:
                found = [j for j in found if other.descriptions[j] == self.descriptions[i]] or found
            if len(found) > 1:
                found = [j for j in found if other.index[j] == self.index[i]]
            positions.append(found[0] if found else None)
        return positions


def transform_changes(old: Transform, new: Transform) -> list[str]:
    """Describe each setting that both know and on which they differ."""

    def shown(value: str | float | None) -> str:
        return f"{value:g}" if isinstance(value, float) else (value or "none")

    def same(a: str | float | None, b: str | float | None) -> bool:
        if isinstance(a, float) and isinstance(b, float):
            return math.isclose(a, b, rel_tol=_RELATIVE_TOLERANCE)
        return a == b

    return [
        f"{key} {shown(value)}, not {shown(old[key])}"
        for key, value in new.items()
        if key in old and not same(old[key], value)
    ]
