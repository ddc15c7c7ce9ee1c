"""What a file's bonds show: a short bond pushes, and a bond to hydrogen has a known stiffness."""

from dataclasses import dataclass

import numpy as np

from trainkeel.atoms.checks.geometry import first_atoms, lengths, numbers, radii
from trainkeel.atoms.checks.survey import Survey, end_to_end, typical

_NOBLE = (2, 10, 18, 36, 54, 86)  # these keep far more than their covalent radii apart
_HYDRIDE_STIFFNESS = 38.0  # eV/Å²: C-H has about 31, N-H 40 and O-H 48
_HYDRIDE_LENGTH = 1.12  # Å
_MOST_ATOMS = 256  # of one frame
_LEAST_BONDS = 40


@dataclass(frozen=True)
class Bonds:
    """From each atom of a few frames to its nearest neighbour."""

    frame: np.ndarray
    kind: np.ndarray  # one number for each pair of types
    vector: np.ndarray  # (bonds, 3)
    length: np.ndarray
    natural: np.ndarray  # the sum of the covalent radii; NaN where that is no guide
    push: np.ndarray  # the force that drives the two apart; NaN with no label
    hydride: np.ndarray  # from hydrogen to C, N or O
    bridging: np.ndarray  # from a hydrogen, 1 if it is bonded to two heavier atoms, else 0; or NaN

    @classmethod
    def sample(cls, survey: Survey, frames: np.ndarray) -> "Bonds | None":
        # Dimer scans reach every distance, and tell nothing of this.
        frames = frames[(survey.data.sizes[frames] > 2) & np.isfinite(survey.closest[frames])]
        chosen = end_to_end(frames, min(64, max(len(frames) // 8, 12 // len(survey.parts), 2)))
        columns = zip(*(_of_frame(survey, i) for i in chosen.tolist()), strict=True)
        return cls(*map(np.concatenate, columns)) if len(chosen) else None

    def stretch(self) -> tuple[float, float]:
        """A short and a typical bond's length over its natural one; NaN if unknown."""
        ratio = self.length / self.natural
        if np.isfinite(ratio).mean() < 0.5:
            return np.nan, np.nan
        short, middle = np.nanquantile(ratio, [0.1, 0.5])
        return float(short), float(middle)

    def swapped_share(self) -> float:
        """The share of hydrogens that sit where a heavier atom belongs."""
        known = self.bridging[np.isfinite(self.bridging)]
        return float(known.mean()) if len(known) else 0.0

    def push_correlation(self) -> float:
        """Of length and push: negative for true forces, and 0 if the bonds cannot tell."""
        extension, chosen = self._extension(np.isfinite(self.push))
        return _correlation(extension, self.push[chosen], _LEAST_BONDS)

    def force_factor(self) -> float:
        """Roughly, the labelled forces over the true ones; NaN if the bonds cannot tell."""
        extension, chosen = self._extension(np.isfinite(self.push) & self.hydride)
        push = self.push[chosen]
        if abs(_correlation(extension, push, _LEAST_BONDS)) < 0.5 or extension.std() < 0.01:
            return np.nan
        return abs(typical((push - np.median(push)) / extension)) / _HYDRIDE_STIFFNESS

    def virial_correlation(self, virial: np.ndarray) -> float:
        """Of the labels' shear with that of springs in the bonds: positive for the right sign."""
        extension, chosen = self._extension(np.ones(len(self.frame), dtype=bool))
        frames, row = np.unique(self.frame[chosen], return_inverse=True)
        vector, springs = self.vector[chosen], np.zeros((len(frames), 3, 3))
        tension = extension / self.length[chosen]
        np.add.at(springs, row, -np.einsum("b,bi,bj->bij", tension, vector, vector))
        labelled = virial[frames].any(axis=(1, 2))
        a, b = (shear(tensors[labelled]) for tensors in (springs, virial[frames]))
        # Each frame counts alike, so that one wild label decides nothing.
        cosine = (a * b).sum(axis=(1, 2)) / np.sqrt((a**2).sum((1, 2)) * (b**2).sum((1, 2)))
        cosine = cosine[np.isfinite(cosine)]
        return float(cosine.mean()) if len(np.unique(cosine.round(6))) >= 8 else 0.0

    def _extension(self, among: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """How far bonds exceed the usual length of their kind, and which bonds those are."""
        extension = np.full(len(self.kind), np.nan)
        among = among & ~(self.length > 1.25 * self.natural)
        for kind in np.unique(self.kind[among]):
            own = among & (self.kind == kind)
            # Far beyond the short bonds of a kind, the pull weakens with distance.
            own &= self.length < 1.2 * np.quantile(self.length[own], 0.1)
            extension[own] = self.length[own] - self.length[own].mean()
        chosen = np.abs(extension) > 1e-4
        return extension[chosen], chosen


def shear(tensors: np.ndarray) -> np.ndarray:
    """(n, 3, 3) without their hydrostatic part."""
    return tensors - np.trace(tensors, axis1=1, axis2=2)[:, None, None] * np.eye(3) / 3


def _of_frame(survey: Survey, index: int) -> tuple[np.ndarray, ...]:
    frame, pairs = survey.view(index)
    pairs = first_atoms(pairs, _MOST_ATOMS)
    vectors = pairs.vectors(frame)
    distance = lengths(vectors)
    least = np.full(len(frame), np.inf)
    np.minimum.at(least, pairs.centre, distance)
    nearest = np.flatnonzero(distance == least[pairs.centre])
    i, j = pairs.centre[nearest], pairs.neighbour[nearest]
    vector, length = vectors[nearest], distance[nearest]

    z = numbers(frame.symbols)
    radius = np.where((z == 0) | np.isin(z, _NOBLE), np.nan, radii(frame.symbols))
    species = survey.data.species[survey.data.offsets[index] :][: len(frame)].astype(np.int64)
    kind = np.minimum(species[i], species[j]) * 2**16 + np.maximum(species[i], species[j])
    push = np.full(len(i), np.nan)
    if frame.forces is not None:
        push = ((frame.forces[j] - frame.forces[i]) * vector).sum(axis=1) / (2 * length)
    tight = np.flatnonzero(distance < _HYDRIDE_LENGTH)
    partners = np.bincount(pairs.centre[tight], z[pairs.neighbour[tight]] > 1, len(frame))
    bridging = np.where(z[i] == 1, partners[i] > 1, np.nan)
    hydride = (z[i] == 1) & (z[j] >= 6) & (z[j] <= 8)
    natural = radius[i] + radius[j]
    return np.full(len(i), index), kind, vector, length, natural, push, hydride, bridging


def _correlation(a: np.ndarray, b: np.ndarray, least: int) -> float:
    """Of ranks, to withstand wild values. A crystal's equivalent bonds count once."""
    if len(np.unique(a.round(4))) < least or np.ptp(b) == 0:
        return 0.0
    ranks = np.array([np.unique(values, return_inverse=True)[1] for values in (a, b)], dtype=float)
    return float(np.corrcoef(ranks)[0, 1])
