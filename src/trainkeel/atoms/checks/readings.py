"""The other ways in which a file could be read, and what each would do to its numbers."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import product
from typing import Any, get_args

import numpy as np

from trainkeel.atoms.config import ForceUnit, StressUnit
from trainkeel.atoms.units import ENERGIES, Declaration

#: Values for some fields of a `Declaration`. With none, a file is read as it is now.
Change = Mapping[str, Any]

#: How unusual each unit of energy is beside each unit of length, as a misfit.
_RARITY = {
    "Angstrom": {"eV": 0.0, "kcal/mol": 0.0, "Hartree": 0.0, "kJ/mol": 0.5, "meV": 0.5, "Ry": 1.5},
    "Bohr": {"Hartree": -0.4, "Ry": 0.3, "eV": 0.0},
    "nm": {"kJ/mol": -0.4, "eV": 0.0},
}
_RARE = 3.0
_MIXED = 1.0  # of forces whose unit of energy is not that of the energies
_EACH_KEY = 0.5  # the misfit of changing a setting at all


@dataclass(frozen=True)
class Corrections:
    """What some changes do to the numbers of a file as they are read now."""

    factors: np.ndarray  # (changes, quantities)
    #: (changes,) each: the powers of the atoms in the energy's, and of -volume in the virial's.
    atoms: np.ndarray
    volume: np.ndarray

    @classmethod
    def of(cls, declared: Declaration, kind: str, changes: Sequence[Change]) -> "Corrections":
        """`kind` is `stress` or `virial`, as the file's key is named."""
        before = _factors(declared, kind)
        after = np.array([_factors(replace(declared, **change), kind) for change in changes])
        return cls(after[:, :4] / before[:4], after[:, 4] - before[4], after[:, 5] - before[5])

    def at(self, atoms: float, volume: float) -> np.ndarray:
        """(changes, quantities), for frames of that size. The volume is in the right unit."""
        factors = self.factors.copy()
        factors[:, 1] *= atoms**self.atoms
        # A stress has been multiplied by the volume as it was read.
        factors[:, 3] *= (-volume / factors[:, 0] ** 3) ** self.volume
        return factors


def _factors(declared: Declaration, kind: str) -> tuple[float, ...]:
    of = declared.factors()
    is_stress = declared.tensor(kind) == "stress"
    virial = of["stress"] * of["length"] ** 3 if is_stress else of["virial"]
    per_atom = declared.energies == "per_atom"
    return of["length"], of["energy"], of["forces"], virial, per_atom, is_stress


@cache
def unit_changes(length: str, stresses: bool) -> tuple[tuple[Change, ...], tuple[float, ...]]:
    """Each likely change to the units of the labels, and its rarity. The first is no change."""
    both = [
        (a | b, cost + more)
        for (a, cost), (b, more) in product(
            _of_energy_and_force(length), _of_stress(length) if stresses else [({}, 0.0)]
        )
    ]
    return tuple(k for k, _ in both), tuple(cost + _EACH_KEY * len(k) for k, cost in both)


def _of_energy_and_force(length: str) -> list[tuple[dict[str, str], float]]:
    options: list[tuple[dict[str, str], float]] = []
    for energy in (None, *ENERGIES):
        base = {"energy": energy} if energy else {}
        rarity = _RARITY[length].get(energy, _RARE) if energy else 0.0
        options.append((base, rarity))
        for forces in get_args(ForceUnit):
            above, _, below = forces.rpartition("/")
            if energy in (None, "eV") or above in ("energy", "eV", energy):
                usual = "Bohr" if above in ("Hartree", "Ry") else "Angstrom"
                own = _RARITY["Angstrom"].get(above, 0.0) + 0.5 * (below not in (usual, "length"))
                mixed = _MIXED * (above not in ("energy", energy))
                options.append((base | {"forces": forces}, rarity + own + mixed))
        rare = _RARE * (energy not in (None, "eV"))
        options += [(base | {"energies": how}, rarity + rare) for how in ("per_atom", "total")]
    return options


def _of_stress(length: str) -> list[tuple[dict[str, str], float]]:
    # Beside lengths in another unit, a stress in eV/Å³ is no likelier than one in those units.
    units = {
        unit: (1.0 if length == "Angstrom" else -0.4) * (unit == "energy/length^3")
        for unit in get_args(StressUnit)
    }
    options = [({}, 0.0), *(({"stress": unit}, rarity) for unit, rarity in units.items())]
    swapped = [(change | {"stress_kind": "stress"}, rarity + 1) for change, rarity in options]
    return [*options, ({"stress_kind": "virial"}, 1.0), *swapped]


def sign_changes() -> tuple[tuple[Change, ...], tuple[float, ...]]:
    """The same for the signs of the forces and the stress."""
    keys = ("flip_forces", "flip_stress")
    changes = tuple(
        {key: value for key, value in zip(keys, values, strict=True) if value is not None}
        for values in product((None, True, False), repeat=2)
    )
    return changes, tuple(_EACH_KEY * len(change) for change in changes)
