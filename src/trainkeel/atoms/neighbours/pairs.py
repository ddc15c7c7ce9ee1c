"""The neighbour list of one structure, from vesin."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from vesin import NeighborList

from trainkeel.atoms.structures import Frame

#: A direction along which no two lattice vectors are equally long.
_OBLIQUE = np.array([1, np.pi / 5, np.e / 7])


@dataclass(frozen=True, eq=False)
class Pairs:
    """Every ordered pair within the cutoff, periodic images included, sorted by centre."""

    centre: np.ndarray  # (n_pairs,)
    neighbour: np.ndarray  # (n_pairs,)
    shift: np.ndarray  # (n_pairs, 3) whole cells added to the neighbour
    closest: float  # the smallest distance in Å; inf with no pair

    def vectors(self, frame: Frame) -> np.ndarray:
        """Compute the vectors from centre to neighbour, (n_pairs, 3) in Å."""
        positions = frame.positions
        difference = positions.take(self.neighbour, axis=0) - positions.take(self.centre, axis=0)
        return difference + self.shift.astype(float) @ frame.cell if frame.pbc.any() else difference

    def where(self, mask: np.ndarray) -> "Pairs":
        """Select pairs by a mask, (n_pairs,) of bool. `closest` stays that of the whole frame."""
        return Pairs(self.centre[mask], self.neighbour[mask], self.shift[mask], self.closest)

    def rows_of(self, frame: Frame, centre: np.ndarray, vectors: np.ndarray) -> np.ndarray | None:
        """Find some of these pairs by their centres and vectors. None stands for all, in order."""
        if np.array_equal(own := self.vectors(frame), vectors):
            return None
        keys, wanted = (
            ends + 1j * (each * _OBLIQUE).sum(axis=1)  # complex numbers sort by both parts
            for ends, each in ((self.centre, own), (centre, vectors))
        )
        order = keys.argsort()
        return order[np.searchsorted(keys[order], wanted)]


@dataclass(frozen=True, eq=False)
class PairsWithVectors(Pairs):
    """Pairs of one frame, whose vectors are already known."""

    known: np.ndarray

    def vectors(self, frame: Frame) -> np.ndarray:
        return self.known


def find_pairs(frame: Frame, cutoff: float) -> Pairs:
    """Find the pairs in a frame that has finite positions, and a cell wherever it is periodic."""
    return pair_finder(cutoff)(frame.positions, frame.cell, frame.pbc)


def find_lengths(frames: Sequence[Frame], cutoff: float) -> tuple[np.ndarray, np.ndarray]:
    """Find the pairs of several frames, for a model that needs no directions.

    Returns:
        Each pair's centre and neighbour, (n_pairs, 2), numbered through all the frames and sorted
        by centre, and its length in Å, (n_pairs,).
    """
    search, start, ends, lengths = _search(cutoff), 0, [], []
    for frame in frames:
        geometry = frame.positions, frame.cell, frame.pbc.tolist()
        pairs, distance = search.compute(*geometry, "Pd", copy=False)
        ends.append(pairs.astype(np.int64) + start)
        lengths.append(distance.copy())
        start += len(frame)
    return np.concatenate(ends), np.concatenate(lengths)


def pair_finder(cutoff: float) -> Callable[[np.ndarray, np.ndarray, np.ndarray], Pairs]:
    """Make a search of positions, cell and pbc that reuses its buffers. It is not thread-safe."""
    search = _search(cutoff)

    def find(positions: np.ndarray, cell: np.ndarray, pbc: np.ndarray) -> Pairs:
        ends, shift, distance = search.compute(positions, cell, pbc.tolist(), "PSd", copy=False)
        i, j = ends.T.astype(np.min_scalar_type(-len(positions)), order="C")
        shift_type = np.min_scalar_type(-1 - int(np.abs(shift).max(initial=0)))
        return Pairs(i, j, shift.astype(shift_type), float(distance.min(initial=np.inf)))

    return find


def _search(cutoff: float) -> NeighborList:
    # One thread, so that the order of the pairs, and with it every sum, is always the same.
    return NeighborList(cutoff=cutoff, full_list=True, sorted=True, n_threads=1)
