"""What a file's bonds show: their length is known, a short one pushes, and so does its stress."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from trainkeel.atoms.checks.geometry import first_atoms, lengths, numbers
from trainkeel.atoms.checks.stiffness import Spring, expected_spring, natural_length
from trainkeel.atoms.checks.survey import Survey, end_to_end, typical
from trainkeel.atoms.neighbours import find_pairs

_MOST_ATOMS = 256  # of one frame
_MOST_FRAMES = 64
_FARTHEST = 11.0  # Å; the longest bond, of caesium, as a number of Bohr
_LEAST_BONDS = 12  # to estimate anything


@dataclass(frozen=True)
class Stiffness:
    measured: float  # eV/Å²
    expected: Spring
    bonds: int
    correlation: float  # of length and push, without its sign


@dataclass(frozen=True)
class Bonds:
    """From each atom of a few frames to its nearest neighbour. Each array is (bonds, ...)."""

    survey: Survey
    frame: np.ndarray
    ends: np.ndarray  # (bonds, 2): the places of the two types among the data's, in order
    vector: np.ndarray  # (bonds, 3)
    push: np.ndarray  # the force that drives the two apart; NaN with no label

    @classmethod
    def sample(cls, survey: Survey, frames: np.ndarray, scale: float = 1.0) -> "Bonds | None":
        """Of some of the frames, with their lengths multiplied by `scale`."""
        data = survey.data
        # Dimer scans reach every distance, and tell nothing of this.
        frames = frames[(data.sizes[frames] > 2) | data.pbc[frames].all(axis=1)]
        count = min(_MOST_FRAMES, max(len(frames) // 8, 16 // len(survey.parts), 3))
        each = [_of_frame(survey, i, scale) for i in end_to_end(frames, count).tolist()]
        columns = list(map(np.concatenate, zip(*each, strict=True)))
        return cls(survey, *columns) if each and len(columns[0]) else None

    @property
    def elements(self) -> np.ndarray:
        return self.survey.data.elements

    @cached_property
    def length(self) -> np.ndarray:
        return lengths(self.vector)

    @cached_property
    def stretch(self) -> np.ndarray:
        """The length over the natural one; NaN where that is not known."""
        z, (kinds, kind) = numbers(self.elements).tolist(), np.unique(self._kind, False, True)
        natural = [natural_length(z[k // len(z)], z[k % len(z)]) for k in kinds.tolist()]
        return self.length / np.array(natural)[kind]

    @cached_property
    def push_correlation(self) -> tuple[float, int]:
        """Of length and push, which is negative for true forces; and how many bonds show it."""
        known = np.isfinite(self.push + self._extension)
        return _correlation(self._extension[known], self.push[known])

    @cached_property
    def stiffness(self) -> Stiffness | None:
        """Of the kind of bond that tells the most, if any tells anything."""
        known, found = np.isfinite(self.push + self._extension + self.stretch), []
        for kind in _commonest(self._kind[known]):
            own = known & (self._kind == kind)
            extension, push = self._extension[own], self.push[own]
            correlation, count = _correlation(extension, push)
            if abs(correlation) * np.sqrt(count) < 2.5 or extension.std() < 0.002:
                continue
            z, other = sorted(numbers(self.elements[self.ends[own][0]]).tolist())
            expected = expected_spring(z, other, float(self.length[own].mean()))
            found.append(Stiffness(abs(_slope(extension, push)), expected, count, abs(correlation)))
        return max(found, key=_worth, default=None)

    @cached_property
    def against_virials(self) -> tuple[float, int, float]:
        """Compare the shear of the labels with that of springs in the bonds.

        Returns:
            The mean cosine, which is positive for the right sign; how many frames it is of; and
            the stiffness that the springs would need, in eV/Å².
        """
        known = np.isfinite(self._extension) & self.survey.has["virial"][self.frame]
        if not known.any():
            return 0.0, 0, np.nan
        frames, row = np.unique(self.frame[known], return_inverse=True)
        vector, springs = self.vector[known], np.zeros((len(frames), 3, 3))
        tension = self._extension[known] / self.length[known]
        np.add.at(springs, row, -np.einsum("b,bi,bj->bij", tension, vector, vector))
        a, b = (
            shear(tensors).reshape(-1, 9) for tensors in (springs, self.survey.data.virial[frames])
        )
        # Each frame counts alike, so that one wild label decides nothing.
        cosine = (a * b).sum(axis=1) / (lengths(a) * lengths(b))
        if not (usable := np.isfinite(cosine) & (lengths(a) > 1e-3)).any():
            return 0.0, 0, np.nan
        count = len(np.unique(cosine[usable].round(6)))
        return float(cosine[usable].mean()), count, typical((lengths(b) / lengths(a))[usable])

    @cached_property
    def _kind(self) -> np.ndarray:
        return self.ends[:, 0] * len(self.elements) + self.ends[:, 1]

    @cached_property
    def _extension(self) -> np.ndarray:
        """How far each bond exceeds the usual length of its kind; NaN if it is no spring."""
        extension = np.full(len(self.frame), np.nan)
        bonded = ~(self.stretch > 1.25)
        for kind in _commonest(self._kind[bonded], 32):
            own = bonded & (self._kind == kind)
            # Far beyond the short bonds of a kind, the pull weakens with distance.
            own &= self.length < 1.2 * np.sort(self.length[own])[own.sum() // 10]
            extension[own] = self.length[own] - self.length[own].mean()
        return np.where(np.abs(extension) > 1e-4, extension, np.nan)


def shear(tensors: np.ndarray) -> np.ndarray:
    """(n, 3, 3) without their hydrostatic part."""
    return tensors - np.trace(tensors, axis1=1, axis2=2)[:, None, None] * np.eye(3) / 3


def _of_frame(survey: Survey, index: int, scale: float) -> tuple[np.ndarray, ...]:
    frame, pairs = survey.view(index)
    if scale != 1:
        frame = replace(frame, positions=scale * frame.positions, cell=scale * frame.cell)
        pairs = find_pairs(frame, survey.cutoff)
    if pairs.closest > 0.75 * survey.cutoff:  # in Bohr, bonds may reach past the cutoff
        pairs = find_pairs(frame, max(_FARTHEST, survey.cutoff))
    pairs = first_atoms(pairs, _MOST_ATOMS)
    vectors = pairs.vectors(frame)
    distance = lengths(vectors)
    least = np.full(len(frame), np.inf)
    np.minimum.at(least, pairs.centre, distance)
    nearest = np.flatnonzero(distance == least[pairs.centre])
    i, j, vector = pairs.centre[nearest], pairs.neighbour[nearest], vectors[nearest]
    species = survey.data.species[survey.data.offsets[index] :][: len(frame)].astype(np.int64)
    push = np.full(len(i), np.nan)
    if frame.forces is not None and survey.has["forces"][index]:
        forces = np.where(frame.forces.any(axis=1, keepdims=True), frame.forces, np.nan)
        push = ((forces[j] - forces[i]) * vector).sum(axis=1) / (2 * distance[nearest])
    ends = np.sort(np.column_stack([species[i], species[j]]), axis=1)
    return np.full(len(i), index), ends, vector, push


def _commonest(kinds: np.ndarray, most: int = 4) -> np.ndarray:
    values, counts = np.unique(kinds, return_counts=True)
    return values[np.argsort(-counts, kind="stable")[:most]]


def _correlation(a: np.ndarray, b: np.ndarray) -> tuple[float, int]:
    """Of ranks, to withstand wild values. A crystal's equivalent bonds count once."""
    if (count := len(np.unique(a.round(5)))) < _LEAST_BONDS or np.ptp(b) == 0:
        return 0.0, 0
    ranks = np.array([np.unique(values, return_inverse=True)[1] for values in (a, b)], dtype=float)
    return float(np.corrcoef(ranks)[0, 1]), count


def _slope(x: np.ndarray, y: np.ndarray) -> float:
    """Through the medians of the lowest and the highest third, to withstand wild values."""
    order = np.argsort(x)
    low, high = order[: len(x) // 3], order[-(len(x) // 3) :]
    return (typical(y[high]) - typical(y[low])) / (typical(x[high]) - typical(x[low]) or np.nan)


def _worth(stiffness: Stiffness) -> float:
    """The inverse square of the error, from what is expected and from the measurement."""
    noise = (1 - stiffness.correlation**2) / (stiffness.correlation**2 * stiffness.bonds)
    return 1 / (np.log(stiffness.expected.scatter) ** 2 + 2 * noise)
