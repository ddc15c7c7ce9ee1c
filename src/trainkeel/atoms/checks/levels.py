"""What the size of a file's energies shows: beside another file's, and by itself."""

from dataclasses import dataclass

import numpy as np
from ase.units import Hartree

from trainkeel.atoms.checks.geometry import numbers
from trainkeel.atoms.checks.survey import Survey, end_to_end, typical

_MOST_FORMULAS = 64
_PHASES = 0.35  # eV/atom, between the lowest frames of two files of one material
_FORMATION = 2.0  # eV/atom, between a compound and a mixture of others
_COHESION = 9.0  # eV/atom, at most


@dataclass(frozen=True)
class Levels:
    """The lowest energies of some of a file's compositions."""

    shares: np.ndarray  # (formulas, elements)
    energy: np.ndarray  # (formulas,) for each atom, as read
    atoms: np.ndarray  # (formulas,) in the frames that have them
    closest: float  # Å, between two atoms of such a frame
    coordination: float  # NaN if its lengths were read in another unit

    @classmethod
    def of(cls, survey: Survey, frames: np.ndarray, scale: float, bond: float) -> "Levels | None":
        """With the frames' lengths multiplied by `scale`. `bond` is for those with no pair."""
        data = survey.data
        if not len(frames := frames[survey.has["energy"][frames] & (data.energy[frames] != 0)]):
            return None
        each = data.energy[frames] / data.sizes[frames]
        order = np.lexsort((each, survey.formula[frames]))
        _, first, count = np.unique(survey.formula[frames[order]], True, False, True)
        low = order[end_to_end(first + count // 20, _MOST_FORMULAS)]
        sizes = data.sizes[frames[low]]
        closest = scale * typical(survey.closest[frames[low]])
        closest = closest if closest < np.inf else bond
        coordination = typical(survey.coordination[frames[low]]) if scale == 1 else np.nan
        shares = survey.composition[frames[low]] / sizes[:, None]
        return cls(shares, each[low], sizes, closest, coordination)

    def over(self, other: "Levels") -> tuple[float, float] | None:
        """The ratio of two files' energies, and the eV/atom by which they may rightly differ."""
        unlike = abs(np.log(self.closest / other.closest)) > 0.2
        unlike |= abs(np.log((1 + self.coordination) / (1 + other.coordination))) > 0.5
        same = (np.abs(self.shares[:, None] - other.shares).max(axis=2) < 0.05).any(axis=1)
        slack = _COHESION if unlike else _PHASES if same.mean() > 0.5 else _FORMATION
        if ratio := self._over(other):
            return ratio, slack
        return (1 / ratio, slack) if (ratio := other._over(self)) else None

    def over_all_electrons(self, elements: np.ndarray) -> float | None:
        """The energies over those of all the electrons in eV, for molecules of light elements."""
        z = numbers(elements)[present := self.shares.any(axis=0)]
        if z.min() != 1 or not 5 < z.max() <= 18:
            return None
        # Thomas and Fermi's atom with Scott's and Schwinger's terms is right to 1%, in Hartree.
        free = -0.7687 * z ** (7 / 3) + 0.5 * z**2 - 0.2699 * z ** (5 / 3)
        return typical(self.energy / (self.shares[:, present] @ (1.008 * free) * Hartree))

    def _over(self, other: "Levels") -> float:
        """For the compositions that are mixtures of the other's; 0 if there are none."""
        weights = np.linalg.lstsq(other.shares.T, self.shares.T)[0]
        known = np.abs(other.shares.T @ weights - self.shares.T).max(axis=0) < 1e-6
        return typical((self.energy / (other.energy @ weights))[known])
