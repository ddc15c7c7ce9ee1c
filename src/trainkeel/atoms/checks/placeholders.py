"""Numbers that stand where no label was computed: placeholders, and zeros on fixed atoms."""

import numpy as np

from trainkeel.atoms.checks.geometry import lengths, radii
from trainkeel.atoms.checks.masks import FIXED_ATOMS, held_forces
from trainkeel.atoms.checks.survey import LEAST_FRAMES, Survey, end_to_end, typical
from trainkeel.atoms.neighbours import Pairs
from trainkeel.atoms.structures import Frame

_INTERACTING = 3.0  # Å; small atoms that are farther apart may feel nothing of each other
_BONDED = 1.3  # times the sum of the covalent radii; likewise for large atoms
_PROBED_ATOMS = 16
_LOPSIDED = 0.05  # of the push of one neighbour
_RESOLVED = 1e-3  # eV/Å; forces under this may have been rounded to zero
_FELT = 0.05  # eV/Å; with such forces, neither the energy nor the stress stands still


def mask_forces(survey: Survey) -> None:
    """Symmetry can cancel a force, so a zero is no label only on a lopsided or a fixed atom."""
    data = survey.data
    zeros = np.bincount(survey.owner[np.flatnonzero(data.forces == 0) // 3], minlength=len(data))
    suspects = survey.usable("forces") & (zeros > 0) & np.isfinite(survey.closest)
    constrained = np.bincount(survey.owner[data.flags > 0], minlength=len(data)) > 0
    for i in np.flatnonzero(suspects & (constrained | (zeros > 1))).tolist():
        frame, pairs = survey.view(i)
        if not (held := held_forces(frame)).any():
            continue
        if survey.peak_force[i] == 0 and _lopsided(frame, pairs, np.ones_like(held)):
            message = "every force is exactly zero, though no symmetry cancels them"
            survey.mask(i, "label-zero", f"{message}, so the forces are masked", "forces")
        elif constrained[i] or (_is_resolved(frame) and _lopsided(frame, pairs, held)):
            cause = "are fixed by a constraint" if constrained[i] else "look fixed by a constraint"
            atoms = f"{held.any(axis=1).sum()} atoms {cause}, and have forces of exactly zero"
            survey.mask(i, FIXED_ATOMS, f"{atoms}; those components are masked")


def mask_stresses(survey: Survey) -> None:
    zero = survey.usable("virial") & ~survey.data.virial.any(axis=(1, 2))
    for i in np.flatnonzero(zero & _interacting(survey)).tolist():
        message = "the stress or virial is exactly zero where atoms interact, so it is masked"
        survey.mask(i, "label-zero", message, "virial")


def placeholder_energies(survey: Survey) -> np.ndarray:
    """(frames,) of bool: exact zeros, and one value for frames that differ."""
    data = survey.data
    usable, each = survey.usable("energy") & _interacting(survey), data.energy / data.sizes
    found = usable & (each == 0)
    for _, frames in survey.parts:
        # Energies may be given from the lowest of them, and then the next ones lead up from zero.
        if np.count_nonzero(found[frames]) == 1:
            lowest = np.sort(each[frames[usable[frames]]])[:6]
            found[frames] &= lowest[0] != 0 or len(lowest) < 3 or lowest[1] > lowest[-1] / 2
        frames = frames[usable[frames] & survey.has["forces"][frames]]
        if len(frames) >= LEAST_FRAMES and np.ptp(data.energy[frames]) == 0:
            found[frames] |= np.ptp(survey.peak_force[frames]) > _FELT
    return found


def _interacting(survey: Survey) -> np.ndarray:
    """(frames,) of bool."""
    largest = radii(survey.data.elements).max(initial=0)
    return survey.closest < max(_INTERACTING, 2 * _BONDED * largest)


def _is_resolved(frame: Frame) -> bool:
    """Whether the other forces are so large that rounding cannot have made the zeros."""
    assert frame.forces is not None
    sizes = np.abs(frame.forces[frame.forces != 0])
    return typical(sizes) > _RESOLVED and len(np.unique(sizes)) > 1


def _lopsided(frame: Frame, pairs: Pairs, zeros: np.ndarray) -> bool:
    """Whether a simple repulsion would give a force along one of the `zeros`, (atoms, 3)."""
    few = pairs
    if len(frame) > _PROBED_ATOMS:
        probed = np.zeros(len(frame), dtype=bool)
        probed[end_to_end(np.flatnonzero(zeros.any(axis=1)), _PROBED_ATOMS)] = True
        own = probed[pairs.centre]
        few = Pairs(pairs.centre[own], pairs.neighbour[own], pairs.shift[own], pairs.closest)
    vectors = few.vectors(frame)
    distance = lengths(vectors)
    weight = (pairs.closest / distance) ** 8 / pairs.closest
    push = np.column_stack([np.bincount(few.centre, weight * v, len(frame)) for v in vectors.T])
    if not (pushed := (np.abs(push) > _LOPSIDED) & zeros).any():
        return False
    radius = radii(frame.symbols)
    bonded = distance < _BONDED * (radius[few.centre] + radius[few.neighbour])
    touching = np.bincount(few.centre, bonded | (distance < _INTERACTING), len(frame)) > 0
    return bool(pushed[touching].any())
