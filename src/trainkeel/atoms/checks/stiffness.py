"""How long and how stiff real bonds are, which tells a file's units from its geometry."""

from functools import cache
from typing import NamedTuple

import numpy as np
from ase.collections import dcdft
from ase.data import chemical_symbols, covalent_radii
from ase.units import GPa

from trainkeel.atoms.checks.geometry import lengths
from trainkeel.atoms.neighbours import find_pairs
from trainkeel.atoms.structures import Frame
from trainkeel.base.findings import Origin

_HYDRIDES = {6: 36.0, 7: 40.0, 8: 44.0}  # eV/Å², from hydrogen to C, N and O
_BY_BONDS = 0.8  # the share of a crystal's modulus that is owed to its shortest bonds
_H2 = 0.74  # Å, which is well over two covalent radii
_NOBLE = (2, 10, 18, 36, 54, 86)  # these keep far more than their covalent radii apart
_MOLECULAR = (1, 7, 8, 9, 15, 16, 17, 34, 35, 53, 80)  # their crystals are not held by bonds


class Spring(NamedTuple):
    """A bond at its natural length. All is NaN for a noble gas, or a type that is no element."""

    length: float  # Å
    stiffness: float  # eV/Å²
    #: The stiffness falls with this power of the length.
    power: float
    #: The factor by which real bonds usually differ from it.
    scatter: float


@cache
def spring(z: int, other: int) -> Spring:
    """The bond between two atomic numbers."""
    if {z, other} & {0, *_NOBLE}:
        return Spring(np.nan, np.nan, np.nan, np.nan)
    if (a := _crystal(z)) and (b := _crystal(other)):
        scatter = 1.4 if z == other else 1.7
        return Spring((a.length + b.length) / 2, np.sqrt(a.stiffness * b.stiffness), 8.0, scatter)
    length = max(float(covalent_radii[z] + covalent_radii[other]), _H2)
    if min(z, other) == 1 and max(z, other) in _HYDRIDES:
        return Spring(length, _HYDRIDES[max(z, other)], 6.0, 1.25)
    # After Badger's rule, which has a line of its own for hydrogen.
    return Spring(length, (20.0 if z == other == 1 else 100.0) / length**4, 5.0, 2.0)


def springs(z: np.ndarray, other: np.ndarray) -> np.ndarray:
    """(4, bonds): the fields of each bond's `Spring`."""
    width = len(chemical_symbols)
    kinds, kind = np.unique(z * width + other, return_inverse=True)
    return np.array([spring(*divmod(k, width)) for k in kinds.tolist()]).reshape(-1, 4)[kind].T


@cache
def _crystal(z: int) -> Spring | None:
    """The bond of the element's crystal, as stiff as its bulk modulus requires."""
    if z in _MOLECULAR or (symbol := chemical_symbols[z]) not in dcdft.names:
        return None
    frame = Frame.from_atoms(dcdft[symbol], Origin(None, 0))
    pairs = find_pairs(frame, 6.0)
    distance = lengths(pairs.vectors(frame))
    squares = np.square(distance[distance < 1.2 * pairs.closest]).sum() / len(frame)
    modulus, volume = (dcdft.data[symbol][f"wien2k_{key}"] for key in ("B", "volume"))
    stiffness = _BY_BONDS * 18 * modulus * GPa * volume / squares
    return Spring(pairs.closest, stiffness, np.nan, np.nan)
