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

_HYDRIDE = 40.0  # eV/Å², from hydrogen to C, N or O
_NOBLE = (2, 10, 18, 36, 54, 86)  # these keep far more than their covalent radii apart
_MOLECULAR = (1, 7, 8, 9, 15, 16, 17, 34, 35, 53, 80)  # their crystals are not held by bonds


class Spring(NamedTuple):
    stiffness: float  # eV/Å²
    #: The factor by which real bonds usually differ from it.
    scatter: float
    #: The bond is so long that it may be far softer, or even pull less as it grows.
    slack: bool


@cache
def natural_length(z: int, other: int) -> float:
    """In Å. NaN for a noble gas, and for the atomic number 0."""
    if {z, other} & {0, *_NOBLE}:
        return np.nan
    if (a := _crystal(z)) and (b := _crystal(other)):
        return (a[1] + b[1]) / 2
    return float(covalent_radii[z] + covalent_radii[other])


def expected_spring(z: int, other: int, length: float) -> Spring:
    """For a bond of this length in Å, between two atomic numbers in rising order."""
    stretch = length / natural_length(z, other)
    if z == 1 and other in (6, 7, 8) and length < 1.2:
        return Spring(_HYDRIDE, 1.25, False)
    if (a := _crystal(z)) and (b := _crystal(other)):
        scatter = 1.5 if z == other else 1.8
        return Spring(np.sqrt(a[0] * b[0]) / stretch**5, scatter, stretch > 1.02)
    badger = min(100 / length**4, _HYDRIDE if z == 1 else 120.0)  # after Badger's rule
    return Spring(badger, 2.0, stretch > 1.12)


@cache
def _crystal(z: int) -> tuple[float, float] | None:
    """The stiffness and the length of a bond in the element's crystal, from its bulk modulus."""
    if z in _MOLECULAR or (symbol := chemical_symbols[z]) not in dcdft.names:
        return None
    frame = Frame.from_atoms(dcdft[symbol], Origin(None, 0))
    pairs = find_pairs(frame, 6.0)
    bonds = np.count_nonzero(lengths(pairs.vectors(frame)) < 1.2 * pairs.closest) / len(frame)
    modulus, volume = (dcdft.data[symbol][f"wien2k_{key}"] for key in ("B", "volume"))
    # In an open lattice, fewer bonds carry the same modulus.
    openness = 6 / np.clip(bonds, 4, 6)
    return 2.4 * openness * modulus * GPa * volume / pairs.closest**2, pairs.closest
