"""The same structure twice: in any atom order, wrapped or not, and to the precision of float32."""

from collections.abc import Iterator

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from scipy.spatial import KDTree

from trainkeel.atoms.checks.codes import finding
from trainkeel.atoms.checks.survey import Survey
from trainkeel.atoms.checks.targets import usual_distance
from trainkeel.atoms.columns import blocks_of
from trainkeel.atoms.neighbour_limit import completed
from trainkeel.atoms.structures import Frame, Structures
from trainkeel.base.findings import Finding

_SAME = 1e-4  # Å
_ENERGY_AGREES = 0.005  # eV/atom
_FORCES_AGREE = 0.1  # eV/Å
_TARGETS_AGREE = 0.05  # of the targets' spread
_LOOK_BACK = 16
_CROWD = 1000  # frames, among which values run into each other by chance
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
    marks, prints = np.zeros(data.offsets[-1]), np.zeros((len(data), 5))
    for block in blocks_of(data.sizes):
        atoms = slice(data.offsets[block.start], data.offsets[block.stop])
        marks[atoms], prints[block, :4] = _prints(data, block, atoms)
    prints[:, 4] = np.minimum(survey.closest, 100)
    for group in _alike(prints, np.flatnonzero(survey.sound)):
        seen: list[tuple[int, Frame, np.ndarray]] = []
        bases = completed(data.cell[group], data.pbc[group], _SPAN)
        for i, basis, inverse in zip(group.tolist(), bases, np.linalg.inv(bases), strict=True):
            frame, order = data[i], np.argsort(marks[data.offsets[i] : data.offsets[i + 1]])
            for first, original, its_order in seen[-_LOOK_BACK:]:
                gap = _compare(original, its_order, frame, order, basis, inverse)
                if gap is not None:
                    yield first, i, gap
                    break
            else:
                seen.append((i, frame, order))


def _prints(data: Structures, block: slice, atoms: slice) -> tuple[np.ndarray, np.ndarray]:
    """A mark for each atom of a block, and four numbers for each frame that its copies share."""
    sizes, basis = data.sizes[block], completed(data.cell[block], data.pbc[block], _SPAN)
    inverse, owner = np.linalg.inv(basis), np.repeat(np.arange(len(sizes)), sizes)
    scaled = sum(data.positions[atoms, k, None] * inverse[owner, k] for k in range(3))
    # Irregular phases and weights, so that no symmetry of a crystal cancels in the sums.
    waves = np.sin(2 * np.pi * scaled + np.array([0.4, 1.3, 2.9]) + data.species[atoms, None])
    marks = np.exp(waves @ np.array([0.53, 0.71, 0.89]))
    prints = np.column_stack([np.bincount(owner, v, len(sizes)) / sizes for v in (marks, *waves.T)])
    prints[:, 0] += np.log(np.abs(np.linalg.det(basis))) + sizes
    return marks, prints


def _alike(prints: np.ndarray, frames: np.ndarray) -> list[np.ndarray]:
    """Groups of two or more frames that no column of `prints` tells apart."""
    group = np.zeros(len(frames), dtype=np.int64)
    for column in prints.T:
        frames, group = _refined(frames, group, column[frames])
    if len(frames) > _CROWD:
        frames, group = _refined(frames, group, _islands(prints[frames]))
    return [np.sort(part) for part in np.split(frames, np.flatnonzero(np.diff(group)) + 1)]


def _refined(
    frames: np.ndarray, group: np.ndarray, values: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Cuts the groups at each gap in the values, and drops the frames that are then alone."""
    order = np.lexsort((values, group))
    new = (np.diff(values[order]) > _SAME) | (np.diff(group[order]) != 0)
    group = np.concatenate([[0], np.cumsum(new)])[: len(frames)]
    shared = np.bincount(group)[group] > 1
    return frames[order][shared], group[shared]


def _islands(prints: np.ndarray) -> np.ndarray:
    """A number for each row, the same for rows that are near in all columns at once."""
    # On a grid, so that a thousand copies are one point and not a million pairs.
    grid = np.floor(prints / _SAME)
    order = np.lexsort(grid.T)
    new = np.concatenate([[True], np.diff(grid[order], axis=0).any(axis=1)])
    points = grid[order[new]]
    ends = KDTree(points).query_pairs(1.5, p=np.inf, output_type="ndarray").T
    links = coo_array((np.ones(ends.shape[1]), tuple(ends)), shape=(len(points), len(points)))
    islands = np.zeros(len(prints))
    islands[order] = connected_components(links, directed=False)[1][np.cumsum(new) - 1]
    return islands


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
