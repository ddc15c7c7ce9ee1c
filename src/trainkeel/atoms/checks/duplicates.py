"""The same structure twice: in any atom order, wrapped or not, and to the precision of float32."""

from collections.abc import Iterator

import numpy as np

from trainkeel.atoms.checks.codes import finding
from trainkeel.atoms.checks.survey import Survey
from trainkeel.atoms.checks.targets import usual_distance
from trainkeel.atoms.structures import Frame
from trainkeel.base.findings import Finding

_SAME = 1e-4  # Å
_ENERGY_AGREES = 0.005  # eV/atom
_FORCES_AGREE = 0.1  # eV/Å
_TARGETS_AGREE = 0.05  # of the targets' spread
_LOOK_BACK = 16
_SPAN = 7.3  # Å: the wavelength of the fingerprint along an open direction


def check_duplicates(survey: Survey, first_valid: int) -> Iterator[Finding]:
    """Frames from `first_valid` on are validation data."""
    data = survey.data
    tolerance = [_TARGETS_AGREE * usual_distance(column) for column in data.targets.T]
    for first, again, force_gap in _copies(survey):
        if (data.state[first] != data.state[again]).any():
            continue  # another fidelity or temperature is another sample
        here, other = data.origin(again), data.origin(first)
        if first < first_valid <= again:
            message = f"this validation frame is also in training, as {other}; remove one of them"
            yield finding("split-leak", message, here)
        both = data.has["energy"][first] and data.has["energy"][again]
        energy_gap = abs(data.energy[again] - data.energy[first]) if both else 0.0
        gaps = []
        if energy_gap > _ENERGY_AGREES * data.sizes[again]:
            gaps.append(f"energies {energy_gap:.3g} eV apart")
        if force_gap > _FORCES_AGREE:
            gaps.append(f"forces up to {force_gap:.3g} eV/Å apart")
        if (apart := np.abs(data.targets[again] - data.targets[first]) > tolerance).any():
            a, b = data.targets[[again, first], apart.argmax()]
            gaps.append(f"the targets {a:.4g} and {b:.4g}")
        if gaps:
            message = f"the same structure as {other}, with {' and '.join(gaps)}"
            yield finding("labels-conflict", f"{message}; keep the better calculation", here)


def _copies(survey: Survey) -> Iterator[tuple[int, int, float]]:
    """Each later copy of a structure: the first, the copy, and how far their forces differ."""
    data = survey.data
    basis = _basis(data.cell, data.pbc)
    inverse = np.linalg.inv(basis)
    scaled = sum(data.positions[:, k, None] * inverse[survey.owner, k] for k in range(3))
    # Irregular phases and weights, so that no symmetry of a crystal cancels in the sums.
    waves = np.sin(2 * np.pi * scaled + np.array([0.4, 1.3, 2.9]) + data.species[:, None])
    marks = np.exp(waves @ np.array([0.53, 0.71, 0.89]))
    prints = survey.total(np.column_stack([marks, waves])) / data.sizes[:, None]
    prints[:, 0] += np.log(np.abs(np.linalg.det(basis))) + data.sizes
    prints = np.column_stack([prints, np.minimum(survey.closest, 100)])
    for group in _alike(prints, np.flatnonzero(survey.sound)):
        seen: list[tuple[int, Frame, np.ndarray]] = []
        for i in group.tolist():
            frame, order = data[i], np.argsort(marks[data.offsets[i] : data.offsets[i + 1]])
            for first, original, its_order in seen[-_LOOK_BACK:]:
                gap = _compare(original, its_order, frame, order, basis[i], inverse[i])
                if gap is not None:
                    yield first, i, gap
                    break
            else:
                seen.append((i, frame, order))


def _basis(cell: np.ndarray, pbc: np.ndarray) -> np.ndarray:
    """(frames, 3, 3): the periodic vectors, completed by open directions normal to them."""
    basis = cell * pbc[:, :, None]
    basis[~pbc.any(axis=1)] = _SPAN * np.eye(3)
    for i in np.flatnonzero(pbc.any(axis=1) & ~pbc.all(axis=1)):
        basis[i, ~pbc[i]] = _SPAN * np.linalg.svd(basis[i])[2][pbc[i].sum() :]
    basis[~(np.abs(np.linalg.det(basis)) > 0)] = np.eye(3)  # only in a frame that has an error
    return basis


def _alike(prints: np.ndarray, frames: np.ndarray) -> list[np.ndarray]:
    """Groups of two or more frames that no column of `prints` tells apart."""
    group = np.zeros(len(frames), dtype=np.int64)
    for column in prints.T:
        order = np.lexsort((column[frames], group))
        frames, group = frames[order], group[order]
        new = (np.diff(column[frames]) > _SAME) | (np.diff(group) != 0)
        group = np.concatenate([[0], np.cumsum(new)])[: len(frames)]
        shared = np.bincount(group)[group] > 1
        frames, group = frames[shared], group[shared]
    return [np.sort(part) for part in np.split(frames, np.flatnonzero(np.diff(group)) + 1)]


def _compare(
    a: Frame,
    a_order: np.ndarray,
    b: Frame,
    b_order: np.ndarray,
    basis: np.ndarray,
    inverse: np.ndarray,
) -> float | None:
    """The largest difference in force, or None if the structures differ."""
    if len(a) != len(b) or (a.pbc != b.pbc).any() or (np.abs(a.cell - b.cell)[a.pbc] > _SAME).any():
        return None
    # Rounding can swap two atoms with close marks, so the order as given is tried first.
    for i, j in ((slice(None), slice(None)), (a_order, b_order)):
        move = b.positions[j] - a.positions[i]
        move -= (np.rint(move @ inverse) * a.pbc) @ basis
        if np.abs(move).max() < _SAME and (a.symbols[i] == b.symbols[j]).all():
            if a.forces is None or b.forces is None:
                return 0.0
            return float(np.abs(a.forces[i] - b.forces[j]).max())
    return None
