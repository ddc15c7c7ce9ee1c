"""Cutting a large frame into pieces, each with all the neighbours that its own atoms depend on."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from trainkeel.atoms.neighbours.pairs import Pairs, PairsWithVectors
from trainkeel.atoms.structures import Frame

#: A core with less than this share of a piece's limit is not halved, as its halo would not shrink.
_SMALLEST_CORE = 1 / 32


@dataclass(frozen=True, eq=False)
class Piece:
    """A core of atoms, and the halo around it. The halo's outermost atoms are centres of no pair.

    Attributes:
        frame: The atoms of both, in the cell of the whole frame.
        pairs: Their neighbour list.
        atoms: Their indices in the whole frame, (n_atoms,), in ascending order.
        rows: The indices of the pairs in the whole frame's list, (n_pairs,).
        is_core: Which of the atoms belong to the core, (n_atoms,).
    """

    frame: Frame
    pairs: Pairs
    atoms: np.ndarray
    rows: np.ndarray
    is_core: np.ndarray


class Cutter:
    """Cuts one frame for a model in which an atom sees those up to `hops` pairs away."""

    def __init__(self, frame: Frame, pairs: Pairs, hops: int) -> None:
        self._frame, self._pairs, self._hops = frame, pairs, hops
        self._counts = np.bincount(pairs.centre, minlength=len(frame))
        self._starts = self._counts.cumsum() - self._counts
        cell = frame.cell[frame.pbc]
        self._wrapped = frame.positions - np.floor(frame.positions @ np.linalg.pinv(cell)) @ cell

    def cores(self, max_pairs: int, atoms: np.ndarray | None = None) -> list[np.ndarray]:
        """Share out some or all atoms, so that a piece has `max_pairs` if its halo allows that."""
        atoms = np.arange(len(self._frame)) if atoms is None else atoms
        if not len(atoms):
            return []
        cores, sizes = zip(*self._halve(atoms, max_pairs), strict=True)
        return list(cores) if max(sizes) < len(self._pairs.centre) else [atoms]

    def piece(self, core: np.ndarray) -> Piece:
        """Add the halo to a core, which is given by the indices of its atoms."""
        frame, pairs, centres = self._frame, self._pairs, self._centres(core)
        rows, atoms = self._rows(centres), self._with_neighbours(centres)
        place = np.zeros(len(frame), dtype=np.int64)
        place[atoms] = np.arange(len(atoms))
        listed = place[pairs.centre[rows]], place[pairs.neighbour[rows]], pairs.shift[rows]
        geometry = frame.symbols[atoms], frame.positions[atoms], frame.cell, frame.pbc
        own = None if frame.atom_state is None else frame.atom_state[atoms]
        return Piece(
            Frame(frame.origin, *geometry, state=frame.state, atom_state=own),
            PairsWithVectors(*listed, pairs.closest, pairs.known[rows])
            if isinstance(pairs, PairsWithVectors)
            else Pairs(*listed, pairs.closest),
            atoms,
            rows,
            np.isin(atoms, core),
        )

    def _halve(self, core: np.ndarray, max_pairs: int) -> Iterator[tuple[np.ndarray, int]]:
        """Cut across the longest side until each part fits. Yield it with its piece's pairs."""
        size, own = self._counts[self._centres(core)].sum(), self._counts[core].sum()
        if size <= max_pairs or own < _SMALLEST_CORE * max_pairs or len(core) == 1:
            yield core, size
            return
        positions = self._wrapped[core]
        order = positions[:, np.ptp(positions, axis=0).argmax()].argsort(kind="stable")
        for half in np.array_split(core[order], 2):
            yield from self._halve(np.sort(half), max_pairs)

    def _centres(self, core: np.ndarray) -> np.ndarray:
        """List the atoms whose pairs the core depends on."""
        for _ in range(self._hops - 1):
            core = self._with_neighbours(core)
        return core

    def _with_neighbours(self, atoms: np.ndarray) -> np.ndarray:
        is_reached = np.zeros(len(self._frame), dtype=bool)
        is_reached[atoms] = is_reached[self._pairs.neighbour[self._rows(atoms)]] = True
        return np.flatnonzero(is_reached)

    def _rows(self, centres: np.ndarray) -> np.ndarray:
        """List the pairs of these atoms, by their rows in the whole frame's list."""
        counts = self._counts[centres]
        skipped = self._starts[centres] - (counts.cumsum() - counts)
        return np.arange(counts.sum()) + skipped.repeat(counts)
