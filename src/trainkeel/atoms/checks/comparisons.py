"""Witnesses from the size of a file's energies, and from holding it against another file."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from trainkeel.atoms.checks.composition import given_per_atom
from trainkeel.atoms.checks.levels import Levels
from trainkeel.atoms.checks.parts import Part
from trainkeel.atoms.checks.survey import typical
from trainkeel.atoms.checks.witnesses import Witness
from trainkeel.atoms.units import ENERGIES

_ROUGHEST = 1.2  # a factor within which two energies would agree by chance
_BOUND = -0.5  # eV/atom
_ALL_ELECTRONS = 1.015  # the factor within which their energy is known
_STIFFER = 8.0  # the bonds of the same elements never differ by this factor between two files


def coincidences(parts: Sequence[Part]) -> list[list[Witness]]:
    """For each part, the sizes of its energies that would be right in another reading."""
    survey, everything = parts[0].survey, np.concatenate([part.sample for part in parts])
    all_divided = len(parts) > 1 and given_per_atom(survey, everything)
    return [[*_all_electrons(part), *_divided(part, all_divided)] for part in parts]


def _all_electrons(part: Part) -> Iterator[Witness]:
    if part.levels and (ratio := part.levels.over_all_electrons(part.survey.data.elements)):
        atoms = typical(part.levels.atoms)
        if np.abs(np.log(ratio * _worths(atoms))).min() < np.log(_ALL_ELECTRONS):
            seen = f"the energies are {ratio:.3g} times those of all the electrons"
            yield Witness("energy", None, ratio, 1.03, seen=seen, coincidence=True, atoms=atoms)


def _divided(part: Part, all_divided: bool) -> Iterator[Witness]:
    # The energy of a defect or a surface does not grow either, but it is positive.
    bound = part.levels and typical(part.levels.energy * part.levels.atoms) < _BOUND
    if bound and (all_divided or given_per_atom(part.survey, part.sample)):
        atoms = typical(part.survey.data.sizes[part.sample])
        seen = "the energies do not grow with the number of atoms"
        yield Witness("energy", None, 1 / atoms, 1.01, seen=seen, coincidence=True, atoms=atoms)


def beside(part: Part, reference: Part) -> Iterator[Witness]:
    """The energies and the bonds of one file, over those of another with the same elements."""
    if part.levels and reference.levels:
        yield from _levels(part.levels, reference.levels, reference.files[0])
    own, other = _stiffness(part), _stiffness(reference)
    if own and other and own.scatter == other.scatter and _elements(part) == _elements(reference):
        ratio = abs(own.ratio / other.ratio)
        seen = f"the bonds are {ratio:.3g} times as stiff as those of {reference.files[0]}"
        yield Witness("forces", None, ratio, 1.3, (_STIFFER, _STIFFER), seen=seen, relative=True)


def _levels(own: Levels, other: Levels, name: str) -> Iterator[Witness]:
    """A witness if the two agree in some units. On two baselines they do not."""
    if not (found := own.over(other)):
        return
    (ratio, slack), atoms = found, typical(own.atoms)
    ours, theirs = _worths(atoms)[:, None], _worths(typical(other.atoms))
    depth = -typical(other.energy) * theirs  # in eV/atom
    scatter = np.where(depth > 0, 1.02 + slack / depth, np.inf)
    fits = (np.abs(np.log(ratio * ours / theirs)) < np.log(scatter)) & (scatter < _ROUGHEST)
    # Most data is in eV, so one of the two is taken to be, unless both are alike.
    if (fits := fits & ((ours == 1) | (theirs == 1) | (ours == theirs))).any():
        seen = f"the energies are {ratio:.3g} times those of {name}"
        witness = Witness("energy", None, ratio, scatter[fits.any(axis=0)].max(), seen=seen)
        yield replace(witness, atoms=atoms, coincidence=True, relative=True)


def reference_among(parts: Sequence[Part]) -> int:
    """The part that shows the most by itself."""

    def worth(part: Part) -> tuple[bool, bool, int]:
        has_work = any(w.over == "energy" and w.of == "forces" for w in part.witnesses)
        return bool(_stiffness(part)), has_work, int(part.survey.data.sizes[part.sample].sum())

    return max(range(len(parts)), key=lambda k: worth(parts[k]))


def _stiffness(part: Part) -> Witness | None:
    certain = (w for w in part.witnesses if max(w.bounds) < np.inf)
    return next((w for w in certain if (w.of, w.over) == ("forces", None)), None)


def _elements(part: Part) -> list[bool]:
    return part.survey.composition[part.sample].any(axis=0).tolist()


def _worths(atoms: float) -> np.ndarray:
    """What an energy as read might be worth: in each unit, or if it is for one atom."""
    return np.array([*ENERGIES.values(), atoms])
