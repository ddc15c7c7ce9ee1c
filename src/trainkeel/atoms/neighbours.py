"""Neighbour lists, from vesin."""

import hashlib
from dataclasses import dataclass

import numpy as np
from vesin import NeighborList

from trainkeel.atoms.structures import Frame


@dataclass(frozen=True, eq=False)
class Pairs:
    """Every ordered pair within the cutoff, periodic images included, sorted by centre."""

    centre: np.ndarray  # (pairs,)
    neighbour: np.ndarray  # (pairs,)
    shift: np.ndarray  # (pairs, 3) whole cells added to the neighbour
    closest: float  # the smallest distance in Å; inf with no pair

    def vectors(self, frame: Frame) -> np.ndarray:
        """(pairs, 3): neighbour minus centre."""
        positions = frame.positions
        difference = positions.take(self.neighbour, axis=0) - positions.take(self.centre, axis=0)
        return difference + self.shift.astype(float) @ frame.cell if frame.pbc.any() else difference


def find_pairs(frame: Frame, cutoff: float) -> Pairs:
    """The frame must have finite positions, and a cell wherever it is periodic."""
    # One thread, so that the order of the pairs, and with it every sum, is always the same.
    search = NeighborList(cutoff=cutoff, full_list=True, sorted=True, n_threads=1)
    i, j, shift, distance = search.compute(frame.positions, frame.cell, frame.pbc.tolist(), "ijSd")
    index = np.min_scalar_type(-len(frame))
    cells = np.min_scalar_type(-1 - int(np.abs(shift).max(initial=0)))
    closest = float(distance.min(initial=np.inf))
    return Pairs(i.astype(index), j.astype(index), shift.astype(cells), closest)


class NeighbourCache:
    """Lists by the content of the frame, so that none is ever stale.

    Past the budget a list is built each time it is needed, which changes no result.
    """

    def __init__(self, cutoff: float, budget_bytes: int = 2**30) -> None:
        self.cutoff = cutoff
        self._room = budget_bytes
        self._lists: dict[bytes, Pairs] = {}

    def __call__(self, frame: Frame) -> Pairs:
        content = frame.positions.tobytes() + frame.cell.tobytes() + frame.pbc.tobytes()
        key = hashlib.sha256(content).digest()
        pairs = self._lists.get(key)
        if pairs is None:
            pairs = find_pairs(frame, self.cutoff)
            overhead = 600  # of the Python objects, which outweighs a small molecule's list
            size = overhead + pairs.centre.nbytes + pairs.neighbour.nbytes + pairs.shift.nbytes
            if size <= self._room:
                self._room -= size
                self._lists[key] = pairs
        return pairs
