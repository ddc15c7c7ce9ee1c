"""Energy along a path on which atoms close in or draw apart: dimers, and scaled cells."""

from collections.abc import Sequence

import numpy as np
from ase import Atoms
from ase.data import atomic_numbers, covalent_radii

from trainkeel.atoms.probe.subject import (
    Curve,
    Flaw,
    Observations,
    Subject,
    closeness,
    elements_of,
)

#: No two atoms attract at less than this share of their covalent distance. Cr₂ is bound at 0.60.
#: Matter that is squeezed as a whole resists much sooner.
_DIMERS_REPEL, _CELLS_REPEL = 0.55, 0.7
#: In eV/atom. Once the energy has risen by a wall it has to go on rising, but for a ripple. High
#: on the wall, a ripple may be this share of the height.
_WALL, _RIPPLE, _RIPPLE_SHARE = 1.0, 0.1, 0.05
#: The most that a dimer's energy may jump by at the cutoff in eV, and its force in eV/Å.
_JUMP, _KINK = 1e-3, 1e-2
_COMPRESSED, _EXPANDED = np.linspace(1, 0.5, 21), np.linspace(1.05, 2, 20)
_BOX = 20.0  # Å, so that a saved dimer can go to a plane-wave code as it is
#: A plot shows energies this far from its zero, in eV/atom.
_SHOWN = 20.0


def scan_dimer(subject: Subject, pair: Sequence[str], found: Observations) -> None:
    """Bring two atoms together from the cutoff, and look for a kink there and for a hole."""
    bond = sum(covalent_radii[atomic_numbers[name]] for name in pair)
    distances = np.geomspace(subject.cutoff + 0.1, 0.2 * min(bond, subject.cutoff), 90)
    path, elements = [_dimer(pair, distance) for distance in distances], sorted(set(pair))
    energies, name = subject.energies(path, together=True), f"{pair[0]}-{pair[1]} dimer"
    found.curves.append(_curve(name, "Distance (Å)", distances, energies - energies[0]))

    # A model that has seen no gas may have any bump between the cutoff and the bond.
    near = np.flatnonzero(distances < bond)
    if hole := find_hole(energies[near], distances[near] < _DIMERS_REPEL * bond):
        top, bottom = near[list(hole)]
        where = f"from {distances[top]:.2f} Å to {distances[bottom]:.2f} Å"
        message = f"As the {name} closes {where}, {_fall(energies[top] - energies[bottom])}."
        found.flaws.append(Flaw("holes", "dimer", elements, message, _slope(path, top, bottom)))

    inside, outside = (_dimer(pair, subject.cutoff + step) for step in (-1e-4, 1e-4))
    jump = abs(subject.get_potential_energy(inside) - subject.get_potential_energy(outside))
    force = np.abs(subject.get_forces(inside)).max()
    if jump > _JUMP or force > _KINK:
        change = (
            f"the energy of the {name} jumps by {jump:.2g} eV, and its force by {force:.2g} eV/Å"
        )
        found.flaws.append(Flaw("kinks", "dimer", elements, f"At the cutoff, {change}."))


def scan_cell(subject: Subject, atoms: Atoms, name: str, found: Observations) -> None:
    """Scale a structure down to half its size, and up to twice."""
    path, apart = ([_scaled(atoms, k) for k in scales] for scales in (_COMPRESSED, _EXPANDED))
    energies, expanded = subject.energies(path), subject.energies(apart)
    elements = elements_of(atoms)
    scales, whole = np.append(_EXPANDED[::-1], _COMPRESSED), np.append(expanded[::-1], energies)
    found.curves.append(_curve(name, "Scale of lengths", scales, whole - energies[0]))

    repels = (_COMPRESSED * closeness(atoms) < _CELLS_REPEL) & (_COMPRESSED < 0.9)
    if hole := find_hole(energies, repels):
        top, bottom = hole
        where = f"from {_COMPRESSED[top]:.2f} to {_COMPRESSED[bottom]:.2f} of its size"
        message = f"As {name} is compressed {where}, {_fall(energies[top] - energies[bottom])}."
        found.flaws.append(Flaw("holes", "compression", elements, message, _slope(path, *hole)))

    lowest, usual = int(expanded.argmin()), whole[np.abs(scales - 1) < 0.16].min()
    if (gain := usual - expanded[lowest]) > _RIPPLE:
        size = f"{_EXPANDED[lowest]:.2f} times its size"
        message = f"At {size}, {name} is {gain:.3g} eV/atom more stable than near its own."
        saved = [apart[lowest // 2], apart[lowest]]
        found.flaws.append(Flaw("unbound", "expansion", elements, message, saved))


def find_hole(energies: np.ndarray, repels: np.ndarray) -> tuple[int, int] | None:
    """Find the top and the bottom of the deepest fall that comes where energy has to rise.

    Args:
        energies: In eV/atom, as the atoms close in. NaN counts as the deepest of all.
        repels: Where they are too close for any bond. Energy also has to rise behind a wall.

    Example:
        >>> find_hole(np.array([0, -2, 3, 9, 1, 50]), np.zeros(6, dtype=bool))
        (3, 4)
    """
    energies = np.nan_to_num(energies, nan=-1e300, neginf=-1e300)
    must_rise = np.flatnonzero(repels | (energies - np.minimum.accumulate(energies) > _WALL))
    if not len(must_rise):
        return None
    start = int(must_rise[0])
    tops = np.maximum.accumulate(energies[start:])
    falls, heights = tops - energies[start:], tops - energies[: start + 1].min()
    if not (is_hole := falls > np.maximum(_RIPPLE, _RIPPLE_SHARE * heights)).any():
        return None
    bottom = start + int((falls * is_hole).argmax())
    return start + int(energies[start:bottom].argmax()), bottom


def _fall(depth: float) -> str:
    if not np.isfinite(depth):
        return "the energy stops being a number"
    return f"the energy falls by {depth:.3g} eV/atom"


def _slope(path: Sequence[Atoms], top: int, bottom: int) -> list[Atoms]:
    """Choose the structures to label: the top of a fall, and the next ones down it."""
    return list(path[top : bottom + 1 : 2][:3])


def _curve(title: str, axis: str, x: np.ndarray, energies: np.ndarray) -> Curve:
    return Curve(title, (axis, "Energy (eV/atom)"), x[::-1], energies[::-1].clip(-_SHOWN, _SHOWN))


def _dimer(pair: Sequence[str], distance: float) -> Atoms:
    return Atoms(pair, _BOX / 2 + np.array([[0, 0, 0], [0, 0, distance]]), cell=[_BOX] * 3)


def _scaled(atoms: Atoms, scale: float) -> Atoms:
    return Atoms(
        atoms.numbers, scale * atoms.positions, cell=scale * atoms.cell.array, pbc=atoms.pbc
    )
