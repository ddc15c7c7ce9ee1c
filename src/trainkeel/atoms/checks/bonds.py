"""The near pairs of a sample of frames, laid end to end."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from trainkeel.atoms.checks.geometry import first_atoms, lengths, numbers
from trainkeel.atoms.checks.stiffness import springs
from trainkeel.atoms.checks.survey import Survey
from trainkeel.atoms.neighbours import find_pairs

MOST_ATOMS = 1024  # of one frame
_LONGEST_BOND = 11.0  # of caesium, as a number of Bohr
_LEAST_REACH = 3.0  # Å, which takes in the angles of a molecule
_REACH = 1.7  # times the usual bond, which takes in the second neighbours of a solid


@dataclass(frozen=True)
class Bonds:
    survey: Survey
    frames: np.ndarray
    #: (atoms,): each atom's place in the data. A large frame gives only its first atoms.
    atoms: np.ndarray
    #: No pair is longer than this, in Å.
    reach: float
    centre: np.ndarray  # (pairs,) among `atoms`, in rising order
    other: np.ndarray  # (pairs,): the type of the neighbour
    vector: np.ndarray  # (pairs, 3)
    length: np.ndarray  # (pairs,)

    @classmethod
    def of(cls, survey: Survey, frames: np.ndarray, scale: float) -> "Bonds | None":
        """With the frames' lengths multiplied by `scale`. None if no atom has a neighbour."""
        data, atoms, columns, start = survey.data, [], [], 0
        for i in frames.tolist():
            centre, neighbour, vector = _pairs(survey, i, scale)
            columns.append((start + centre, data.offsets[i] + neighbour, vector))
            atoms.append(data.offsets[i] + np.arange(min(data.sizes[i], MOST_ATOMS)))
            start += len(atoms[-1])
        if not any(len(centre) for centre, _, _ in columns):
            return None
        centre, neighbour, vector = map(np.concatenate, zip(*columns, strict=True))
        length = lengths(vector)
        shortest = np.sort(np.minimum.reduceat(length, _starts(centre)))
        reach = min(max(_LEAST_REACH, _REACH * shortest[3 * len(shortest) // 4]), length.max())
        near = np.flatnonzero(length <= reach)
        pairs = centre[near], data.species[neighbour[near]], vector[near], length[near]
        return cls(survey, frames, np.concatenate(atoms), reach, *pairs)

    @cached_property
    def row(self) -> np.ndarray:
        """(atoms,): each atom's place among the frames."""
        sizes = np.minimum(self.survey.data.sizes[self.frames], MOST_ATOMS)
        return np.repeat(np.arange(len(self.frames)), sizes)

    @cached_property
    def ends(self) -> tuple[np.ndarray, np.ndarray]:
        """(pairs,) each: the lower and the higher of the two types."""
        own = self.survey.data.species[self.atoms].astype(np.int64)[self.centre]
        return np.minimum(own, self.other), np.maximum(own, self.other)

    @cached_property
    def shortest(self) -> np.ndarray:
        """(pairs,): the distance from the centre to its nearest neighbour."""
        starts = _starts(self.centre)
        counts = np.diff(starts, append=len(self.centre))
        return np.repeat(np.minimum.reduceat(self.length, starts), counts)

    def springs(self, pairs: np.ndarray) -> np.ndarray:
        """(4, pairs): the `Spring` that each of some pairs would be in nature."""
        z = numbers(self.survey.data.elements)
        return springs(*(z[end[pairs]] for end in self.ends))


def _starts(centre: np.ndarray) -> np.ndarray:
    return np.flatnonzero(np.diff(centre, prepend=-1))


def _pairs(survey: Survey, index: int, scale: float) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    frame, pairs = survey.view(index)
    if scale != 1:
        frame = replace(frame, positions=scale * frame.positions, cell=scale * frame.cell)
        pairs = find_pairs(frame, survey.cutoff)
    if pairs.closest > 0.75 * survey.cutoff:  # in Bohr, bonds may reach past the cutoff
        pairs = find_pairs(frame, max(_LONGEST_BOND, survey.cutoff))
    if len(frame) > MOST_ATOMS:
        pairs = first_atoms(pairs, MOST_ATOMS)
    return pairs.centre.astype(np.int64), pairs.neighbour, pairs.vectors(frame)
