"""A neighbour list that lasts for many steps of dynamics."""

import numpy as np

from trainkeel.atoms.neighbours.pairs import Pairs, PairsWithVectors, find_pairs
from trainkeel.atoms.structures import Frame

SKIN = 0.8  # Å


class SkinList:
    """A Verlet list: it searches a skin past the cutoff, and again once the skin is used up.

    The pairs and their order depend on the frame alone, and not on when the last search was.
    """

    def __init__(self, cutoff: float) -> None:
        self.cutoff = cutoff
        self.searches = 0
        self._searched: Frame | None = None

    def __call__(self, frame: Frame) -> Pairs:
        if not self._is_valid(frame):
            self._search(frame)
        vectors = self._wide.vectors(frame)
        squares = np.einsum("pi,pi->p", vectors, vectors)
        near = np.flatnonzero(squares < self.cutoff**2)
        centre, neighbour, shift, vectors = (
            array.take(near, axis=0)
            for array in (self._wide.centre, self._wide.neighbour, self._wide.shift, vectors)
        )
        closest = float(np.sqrt(squares.min())) if len(near) else np.inf
        return PairsWithVectors(centre, neighbour, shift, closest, vectors)

    def _is_valid(self, frame: Frame) -> bool:
        """Tell whether no pair from beyond the last search can have come within the cutoff."""
        last = self._searched
        if last is None or len(last) != len(frame) or (last.pbc != frame.pbc).any():
            return False
        # A pair's vector is the old one, deformed with the cell, plus its two atoms' displacements.
        cell = last.cell[last.pbc]
        deformation = np.eye(3) + np.linalg.pinv(cell) @ (frame.cell[frame.pbc] - cell)
        moves = frame.positions - last.positions @ deformation
        farthest = np.linalg.norm(moves - moves.mean(axis=0), axis=1).max()
        shrinking = np.linalg.svd(deformation, compute_uv=False).min()
        return bool(shrinking * (self.cutoff + SKIN) - 2 * farthest > self.cutoff)

    def _search(self, frame: Frame) -> None:
        found = find_pairs(frame, self.cutoff + SKIN)
        centre, neighbour = found.centre.astype(np.int64), found.neighbour.astype(np.int64)
        order = np.lexsort((*found.shift.T, centre * len(frame) + neighbour))
        self._wide = Pairs(centre[order], neighbour[order], found.shift[order], found.closest)
        self._searched = frame
        self.searches += 1
