"""Between two near frames of the same atoms, the energy changes by the work that the labels do:

    dE = -(F1 + F2) / 2 · dx - (W1 + W2) / 2 : strain

Where it changes by a steady multiple of that, the multiple is the labels' error of unit or sign.
"""

import numpy as np

from trainkeel.atoms.checks.geometry import lengths
from trainkeel.atoms.checks.survey import Survey, end_to_end, typical
from trainkeel.atoms.structures import Frame

_LONGEST_MOVE = 0.3  # Å
_LARGEST_STRAIN = 0.12
_LEAST_CHANGE = 0.01  # eV, above the noise of a calculation
_LEAST_STEPS = 4
_MOST_STEPS = 64


def work_factors(survey: Survey, frames: np.ndarray) -> tuple[float, float]:
    """The labelled forces and virials over those that the energies imply; NaN if not shown."""
    data = survey.data
    frames = frames[data.has["energy"][frames]]
    steps = [_step(data[frames[k]], data[frames[k + 1]]) for k in _near(survey, frames)]
    change, by_forces, by_virial = np.array([s for s in steps if s]).reshape(-1, 3).T
    moved = by_virial == 0
    forces = _steady(by_forces[moved], change[moved])
    # Where atoms also move within the cell, their share counts only if the forces are right.
    if abs(forces - 1) > 0.5:
        by_forces = by_forces / forces
    strained = ~moved & (np.abs(by_forces) < 0.5 * np.abs(change))
    return forces, _steady(by_virial[strained], (change - by_forces)[strained])


def _near(survey: Survey, frames: np.ndarray) -> np.ndarray:
    """Where in `frames` the next frame may be a near one, judged by the first and last atom."""
    data = survey.data
    a, b = frames[:-1], frames[1:]
    near = (data.sizes[a] == data.sizes[b]) & (data.pbc[a] == data.pbc[b]).all(axis=1)
    near &= np.abs(data.energy[b] - data.energy[a]) > _LEAST_CHANGE
    strained = data.pbc[a].all(axis=1) & (data.cell[a] != data.cell[b]).any(axis=(1, 2))
    still = np.ones(len(a), dtype=bool)
    for atom in (data.offsets[:-1], data.offsets[1:] - 1):
        still &= lengths(data.positions[atom[b]] - data.positions[atom[a]]) < _LONGEST_MOVE
    kinds = (near & strained, near & ~strained & still)
    return np.concatenate([end_to_end(np.flatnonzero(kind), _MOST_STEPS) for kind in kinds])


def _step(a: Frame, b: Frame) -> tuple[float, float, float] | None:
    """The change in energy, and the parts that forces and virial predict; None if too far."""
    if a.energy is None or b.energy is None or (a.symbols != b.symbols).any():
        return None
    move, by_virial = b.positions - a.positions, 0.0
    if a.pbc.all():
        cell = (a.cell + b.cell) / 2
        scaled = b.positions @ np.linalg.inv(b.cell) - a.positions @ np.linalg.inv(a.cell)
        move = (scaled - np.rint(scaled)) @ cell
        if (a.cell != b.cell).any():
            if a.virial is None or b.virial is None or not np.linalg.det(cell):
                return None
            strain = np.linalg.solve(cell, b.cell - a.cell)
            if np.abs(strain).max() > _LARGEST_STRAIN:
                return None
            by_virial = -float(((a.virial + b.virial) * strain).sum()) / 2
    elif (a.cell != b.cell)[a.pbc].any():
        return None
    farthest = lengths(move).max()
    if a.forces is None or b.forces is None:
        return (b.energy - a.energy, 0.0, by_virial) if farthest < 1e-4 else None
    by_forces = -float(((a.forces + b.forces) * move).sum()) / 2
    return (b.energy - a.energy, by_forces, by_virial) if farthest < _LONGEST_MOVE else None


def _steady(work: np.ndarray, change: np.ndarray) -> float:
    """The ratio on which most steps agree to within 30%; NaN if there is none."""
    ratio = (work / change)[work != 0]
    factor = typical(ratio)
    agree = np.count_nonzero(np.abs(ratio / factor - 1) < 0.3)
    return factor if agree >= max(_LEAST_STEPS, 0.6 * len(ratio)) else np.nan
