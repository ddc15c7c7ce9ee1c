"""Between two near frames of the same atoms, the energy changes by the work that the labels do:

    dE = -(F1 + F2) / 2 · dx - (W1 + W2) / 2 : strain

Where it changes by a steady multiple of that, the multiple is the labels' error of unit or sign.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from trainkeel.atoms.checks.geometry import lengths
from trainkeel.atoms.checks.survey import Survey, end_to_end, typical
from trainkeel.atoms.checks.witnesses import CERTAIN, UNBOUNDED, Witness

_SHORT_MOVE = 0.15  # Å, over which the rule is nearly exact
_LONGEST_MOVE = 0.35  # Å
_LARGEST_STRAIN = 0.12
_LEAST_CHANGE = 0.01  # eV, above the noise of a calculation
_LEAST_STEPS = 4
_PHRASES = {
    "forces": (
        "the forces do {:.3g} times the work that the energies show",
        "the energy rises along the forces",
    ),
    "virial": (
        "the stress is {:.4g} times what the energies imply",
        "the stress runs against the way the energy changes with strain",
    ),
}


class Step(NamedTuple):
    change: float  # of the energy
    by_forces: float
    by_virial: float  # 0 if the cell stays as it is
    move: float  # of the atom that goes farthest, in Å
    frame: int


def work_witnesses(
    survey: Survey, frames: np.ndarray, scale: float, most: int
) -> Iterator[Witness]:
    """From up to `most` steps of each kind, with the frames' lengths multiplied by `scale`."""
    pairs = _near_pairs(survey, frames, scale, most)
    steps = [step for a, b in pairs if (step := _step(survey, a, b, scale))]
    moved = [s for s in steps if s.by_forces and not s.by_virial]
    strained = [s for s in steps if s.by_virial and abs(s.by_forces) < 0.25 * abs(s.change)]
    for label, own in (("forces", moved), ("virial", strained)):
        if witness := _witness(survey, label, own, scale):
            yield witness


def _witness(survey: Survey, label: str, steps: list[Step], scale: float) -> Witness | None:
    if len(steps) < _LEAST_STEPS:
        return None
    change, by_forces, by_virial, move, frames = map(np.array, zip(*steps, strict=True))
    work = by_forces if label == "forces" else by_virial
    # Changes too small to trust in eV may be large ones in Hartree, so they still help to choose.
    clear = np.maximum(np.abs(change), np.abs(work)) > _LEAST_CHANGE
    for among, margin, scatter in (
        (clear & (move < _SHORT_MOVE), 1.6 if label == "forces" else 2.0, 1.1),
        (clear, 3.0, 1.25),
        (np.ones_like(clear), np.inf, 1.25),
    ):
        ratios = work[among] / change[among]
        agree = np.count_nonzero(np.abs(ratios / (ratio := typical(ratios)) - 1) < 0.3)
        if agree >= max(_LEAST_STEPS, 0.6 * len(ratios)):
            sure, (seen, negative) = margin < np.inf, _PHRASES[label]
            return Witness(
                *(label, "energy", ratio, scatter, (margin, margin) if sure else UNBOUNDED),
                clarity=CERTAIN if sure else CERTAIN / 2,
                seen=seen.format(abs(ratio)),
                seen_negative=negative,
                atoms=typical(survey.data.sizes[frames[among]]),
                volume=typical(survey.volume[frames[among]]) * scale**3,
            )
    return None


def _near_pairs(
    survey: Survey, frames: np.ndarray, scale: float, most: int
) -> Iterator[tuple[int, int]]:
    """Successive frames of the same atoms: strained ones, and ones that look near at a glance."""
    data = survey.data
    frames = frames[survey.has["energy"][frames]]
    frames = frames[np.lexsort((survey.formula[frames], data.sizes[frames]))]
    a, b = frames[:-1], frames[1:]
    alike = (data.sizes[a] == data.sizes[b]) & (survey.formula[a] == survey.formula[b])
    alike &= (data.pbc[a] == data.pbc[b]).all(axis=1) & (data.energy[a] != data.energy[b])
    a, b = a[alike], b[alike]
    strained = data.pbc[a].all(axis=1) & (data.cell[a] != data.cell[b]).any(axis=(1, 2))
    near = np.abs(np.log(survey.volume[a] / survey.volume[b])) < 3 * _LARGEST_STRAIN
    still = ~strained & survey.has["forces"][a]
    for atom in (data.offsets[:-1], data.offsets[1:] - 1):
        still &= scale * lengths(data.positions[atom[b]] - data.positions[atom[a]]) < _LONGEST_MOVE
    for kind in (strained & near & survey.has["virial"][a], still):
        chosen = end_to_end(np.flatnonzero(kind), most)
        yield from zip(a[chosen].tolist(), b[chosen].tolist(), strict=True)


def _step(survey: Survey, a: int, b: int, scale: float) -> Step | None:
    """None if the frames are too far apart, or lack a label."""
    data, has = survey.data, survey.has
    first, second = (slice(data.offsets[i], data.offsets[i + 1]) for i in (a, b))
    if (data.species[first] != data.species[second]).any():
        return None
    move, by_virial = data.positions[second] - data.positions[first], 0.0
    before, after, pbc = data.cell[a], data.cell[b], data.pbc[a]
    if (before != after)[pbc].any():
        cell = (before + after) / 2
        if not (pbc.all() and has["virial"][a] and has["virial"][b] and np.linalg.det(cell)):
            return None
        inverses = np.linalg.inv([before, after, cell])
        strain = inverses[2] @ (after - before)
        if np.abs(strain).max() > _LARGEST_STRAIN:
            return None
        by_virial = -float(((data.virial[a] + data.virial[b]) * strain).sum()) / 2
        scaled = data.positions[second] @ inverses[1] - data.positions[first] @ inverses[0]
        move = (scaled - np.rint(scaled)) @ cell
    elif pbc.any() and survey.volume[a] and np.abs(move).max() * scale > _LONGEST_MOVE:
        move -= (np.rint(move @ np.linalg.inv(before)) * pbc) @ before
    if (farthest := scale * lengths(move).max()) > _LONGEST_MOVE:
        return None
    if has["forces"][a] and has["forces"][b]:
        by_forces = -scale * float(((data.forces[first] + data.forces[second]) * move).sum()) / 2
        return Step(data.energy[b] - data.energy[a], by_forces, by_virial, farthest, a)
    return None if farthest > 1e-4 else Step(data.energy[b] - data.energy[a], 0, by_virial, 0, a)
