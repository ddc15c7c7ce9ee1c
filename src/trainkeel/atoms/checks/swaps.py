"""Types under each other's names, as when a type map is in another order than the data.

Only light elements show this, as the number of their bonds is fixed.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import permutations

import numpy as np
from ase.data import covalent_radii

from trainkeel.atoms.checks.bonds import Bonds
from trainkeel.atoms.checks.geometry import numbers
from trainkeel.atoms.checks.parts import Part

#: The most light atoms that hydrogen, oxygen and fluorine are bonded to.
_VALENCE = {1: 1, 8: 2, 9: 1}
_BOND = 1.6  # Å, at most, between two light atoms
_MOST_TYPES = 5
_LEAST_ATOMS = 10  # of one type
_MANY, _FEW = 0.45, 0.15  # shares of a type's atoms; in a flame some do look impossible
_STRAINED = 0.12  # of the natural length; double bonds are 0.15 short, and hot ones 0.1 off


def right_names(part: Part) -> tuple[dict[str, str], float] | None:
    """Each misnamed type's name, and the share of a type's atoms that are impossible as read."""
    elements = part.survey.data.elements
    present = np.flatnonzero(part.survey.composition[part.sample].any(axis=0))
    z = numbers(elements)
    if not (1 < len(present) <= _MOST_TYPES and z[present].all() and {*z[present]} & {*_VALENCE}):
        return None
    if not part.bonds or _Molecules.of(part.bonds).impossible(z, least=1) < _MANY:
        return None
    molecules = _Molecules.of(part.studied.bonds or part.bonds)
    if (wrong := molecules.impossible(z)) < _MANY:
        return None
    renamings = [
        {str(elements[a]): str(elements[b]) for a, b in zip(present, order, strict=True) if a != b}
        for order in permutations(present)
    ]
    best = min(renamings, key=lambda names: molecules.oddity(_renamed(elements, names)))
    z = _renamed(elements, best)
    return (
        (best, wrong)
        if molecules.impossible(z) < _FEW and molecules.strain(z) < _STRAINED
        else None
    )


def leaning(part: Part, names: Mapping[str, str]) -> int:
    """1 if its bonds are clearly more natural under other names, -1 if less, or else 0."""
    if not (bonds := part.studied.bonds):
        return 0
    molecules, elements = _Molecules.of(bonds), part.survey.data.elements
    before, after = (molecules.impossible(_renamed(elements, n), least=1) for n in ({}, names))
    return 1 if before - after > _FEW else -int(after > before + _FEW / 3)


def _renamed(elements: np.ndarray, names: Mapping[str, str]) -> np.ndarray:
    return numbers(np.array([names.get(name, name) for name in elements.tolist()]))


@dataclass(frozen=True)
class _Molecules:
    """The short pairs among some `Bonds`. The methods take each type's atomic number."""

    species: np.ndarray  # (atoms,)
    centre: np.ndarray  # (pairs,)
    other: np.ndarray  # (pairs,): the type of the neighbour
    length: np.ndarray  # (pairs,)
    nearest: np.ndarray  # (pairs,) of bool

    @classmethod
    def of(cls, bonds: Bonds) -> "_Molecules":
        short = np.flatnonzero(bonds.length < _BOND)
        pairs = bonds.centre, bonds.other, bonds.length, bonds.length == bonds.shortest
        return cls(bonds.survey.data.species[bonds.atoms], *(each[short] for each in pairs))

    def impossible(self, z: np.ndarray, least: int = _LEAST_ATOMS) -> float:
        """The largest share of one type's bonded atoms whose bonds their element cannot have."""
        own, other, stretch = z[self.species], z[self.other], self._stretch(z)
        bonded = stretch < 1.15
        count, hydrogens = self._count(bonded), self._count(bonded & (other == 1))
        valence = np.array([_VALENCE.get(number, 12) for number in z.tolist()])[self.species]
        # An acid's oxygen takes a third hydrogen.
        wrong = count > valence + ((own == 8) & (hydrogens > 1))
        neighbours = self._count(np.ones_like(bonded))
        wrong |= (own == 6) & (neighbours == 1) & (hydrogens == 1)
        # Only an atom with one or two bonds can have a triple one.
        wrong |= self._count(stretch < np.where(count[self.centre] > 2, 0.8, 0.55)) > 0
        atoms = np.bincount(self.species, neighbours > 0)
        return float((np.bincount(self.species, wrong) / atoms)[atoms >= least].max(initial=0))

    def strain(self, z: np.ndarray) -> float:
        """How far each atom's shortest bond is from its natural length, on average."""
        return float(np.abs(np.log(self._stretch(z)[self.nearest])).mean())

    def oddity(self, z: np.ndarray) -> float:
        return self.impossible(z) + self.strain(z)

    def _stretch(self, z: np.ndarray) -> np.ndarray:
        radius = covalent_radii[z]
        return self.length / (radius[self.species[self.centre]] + radius[self.other])

    def _count(self, pairs: np.ndarray) -> np.ndarray:
        return np.bincount(self.centre[pairs], minlength=len(self.species))
