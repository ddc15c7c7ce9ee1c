"""Types under each other's names, as when a type map is in another order than the data."""

from collections.abc import Mapping
from itertools import permutations

import numpy as np
from ase.data import covalent_radii

from trainkeel.atoms.checks.geometry import first_atoms, lengths, numbers
from trainkeel.atoms.checks.parts import Part
from trainkeel.atoms.checks.survey import end_to_end

_BOND = 1.6  # Å, at most, between two light atoms
_MOST_ATOMS = 256  # of one frame
_MOST_TYPES = 5
#: The most light atoms that hydrogen, oxygen and fluorine are bonded to.
_VALENCE = {1: 1, 8: 2, 9: 1}


def right_names(part: Part) -> tuple[dict[str, str], float] | None:
    """Each misnamed type's name, and the share of the atoms that are impossible as they stand."""
    elements = part.survey.data.elements
    present = np.flatnonzero(part.survey.composition[part.sample].any(axis=0))
    z = numbers(elements)
    if not (1 < len(present) <= _MOST_TYPES and z[present].all() and {*z[present]} & {*_VALENCE}):
        return None
    if not (bonds := _sample(part)) or (wrong := _impossible(bonds, z)) < 0.15:
        return None
    renamings = [
        {str(elements[a]): str(elements[b]) for a, b in zip(present, order, strict=True) if a != b}
        for order in permutations(present)
    ]
    best = min(renamings, key=lambda names: _oddity(bonds, _renamed(elements, names)))
    return (best, wrong) if _impossible(bonds, _renamed(elements, best)) < wrong / 5 else None


def gain_from(part: Part, names: Mapping[str, str]) -> float:
    """How much more natural the bonds are under other names; 0 if there are none."""
    elements, bonds = part.survey.data.elements, _sample(part)
    if not bonds:
        return 0.0
    return _oddity(bonds, numbers(elements)) - _oddity(bonds, _renamed(elements, names))


def _renamed(elements: np.ndarray, names: Mapping[str, str]) -> np.ndarray:
    return numbers(np.array([names.get(name, name) for name in elements.tolist()]))


def _sample(part: Part) -> list["_Bonds"]:
    survey = part.survey
    frames = part.sample[
        (survey.closest[part.sample] < _BOND) & (survey.data.sizes[part.sample] > 2)
    ]
    if 2 * len(frames) < len(part.sample):
        return []
    count = min(8, 1 + _MOST_ATOMS // int(survey.data.sizes[frames[0]]), 2 + len(frames) // 16)
    return [_short_bonds(part, i) for i in end_to_end(frames, count).tolist()]


def _oddity(frames: list["_Bonds"], z: np.ndarray) -> float:
    return _impossible(frames, z) + _strain(frames, z)


#: Of one frame: its atoms' types; and for each short pair its two atoms and their distance.
_Bonds = tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]


def _short_bonds(part: Part, index: int) -> _Bonds:
    data, (frame, pairs) = part.survey.data, part.survey.view(index)
    pairs = first_atoms(pairs, _MOST_ATOMS)
    distance = lengths(pairs.vectors(frame))
    short = distance < _BOND
    species = data.species[data.offsets[index] :][: len(frame)]
    return species, pairs.centre[short], pairs.neighbour[short], distance[short]


def _impossible(frames: list[_Bonds], z: np.ndarray) -> float:
    """The share of the bonded atoms with too many bonds, if the types have these numbers."""
    natural, wrong, bonded = _natural(z), 0, 0
    valence = np.array([_VALENCE.get(number, 12) for number in z.tolist()])
    for species, i, j, distance in frames:
        near = distance < 1.15 * natural[species[i], species[j]]
        count = np.bincount(i[near], minlength=len(species))
        # An acid's oxygen takes a third hydrogen.
        spare = np.bincount(i[near], z[species[j[near]]] == 1, len(species)) > 1
        too_many = count > valence[species] + (spare & (z[species] == 8))
        # Only an atom with one or two bonds can have a triple one.
        least = np.where(np.maximum(count[i], count[j]) > 2, 0.8, 0.75)
        crushed = np.bincount(i, distance < least * natural[species[i], species[j]], len(species))
        wrong += int(np.count_nonzero(too_many | (crushed > 0)))
        bonded += len(np.unique(i))
    return wrong / max(bonded, 1)


def _strain(frames: list[_Bonds], z: np.ndarray) -> float:
    """How far each atom's shortest bond is from its natural length, on average."""
    natural, strains = _natural(z), []
    for species, i, j, distance in frames:
        order = np.lexsort((distance, i))
        nearest = order[np.unique(i[order], return_index=True)[1]]
        strains.append(distance[nearest] / natural[species[i[nearest]], species[j[nearest]]])
    return float(np.nanmean(np.abs(np.log(np.concatenate(strains)))))


def _natural(z: np.ndarray) -> np.ndarray:
    return covalent_radii[z][:, None] + covalent_radii[z]
