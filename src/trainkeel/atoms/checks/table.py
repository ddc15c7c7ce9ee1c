"""The per-frame quantities that the checks share, and the frames that they have rejected."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from itertools import count

import numpy as np

from trainkeel.atoms.checks.codes import finding
from trainkeel.atoms.checks.geometry import find_overlaps, norms
from trainkeel.atoms.neighbours import NeighbourCache, Pairs
from trainkeel.atoms.offsets.least_squares import row_blocks
from trainkeel.atoms.structures import Frame, Structures
from trainkeel.atoms.structures.cache import release_pages
from trainkeel.atoms.units import Declaration
from trainkeel.base.findings import Finding, Origin

MIN_FRAMES = 3  # to show anything about a whole file
_MAX_GROUPS = 256
_VISITS_RESIDENT = 512  # frames, after which the mapped pages that they brought in are let go
_MAX_NAMED = 3  # files, or ranges of frames, in a message


class FrameTable:
    """Arrays with a row for each frame, in eV and Å, and the errors and masks found so far.

    A check records its result with `reject` or `mask`, so that no later statistic rests on a
    faulty label. Throughout the checks, `frames` is an array of row indices.
    """

    def __init__(self, data: Structures, neighbours: NeighbourCache, is_part: bool = False) -> None:
        self.data, self.neighbours = data, neighbours
        #: Whether the run has other data too, which a suggested fix must leave alone.
        self.is_part = is_part
        self._visits = count(1)
        self.errors: list[Finding] = []
        self.masks: list[Finding] = []
        self.valid = np.ones(len(data), dtype=bool)  # not rejected
        self.finite = np.ones(len(data), dtype=bool)  # no label is NaN or infinite
        #: For each label, the frames that have it and have not lost it to a mask.
        self.has = {label: has.copy() for label, has in data.has.items()}
        self.composition = data.composition()  # (n_frames, n_elements)
        self.formula = formula_ids(self.composition)
        self.volume = np.abs(np.linalg.det(data.cell))
        self.force = data.zeros((len(data.forces),))  # (n_atoms,)
        for _, atoms in data.blocks():
            self.force[atoms] = norms(data.forces[atoms])
        self.square_force = self.sum_by_frame(self.force, np.square)
        self.median_force, self.peak_force = self._median_and_peak_force()
        n_pairs, self.closest = neighbours.measure(data)  # the smallest distance
        self.coordination = n_pairs / data.sizes  # neighbours per atom, within the cutoff
        #: The energy less the composition fit, in eV/atom. `check_energies` fills it in.
        self.residual = np.zeros(len(data))
        self.file_groups = self._group_by_file()
        for i, (_, fault) in find_overlaps(data, self.closest, neighbours):
            self.reject(i, "atoms-overlap", f"{fault}; correct or remove the frame")

    def reject(self, i: int, code: str, message: str) -> None:
        """Record an error on frame `i`, and keep the frame out of later checks."""
        self.valid[i] = False
        self.errors.append(finding(code, message, self.data.origin(i)))

    def mask(self, i: int, code: str, message: str, label: str | None = None) -> None:
        """Record that frame `i` loses a label, or with no `label` some force components."""
        if label:
            self.has[label][i] = False
        self.masks.append(replace(finding(code, message, self.data.origin(i)), label=label))

    def masked_origins(self, code: str) -> set[Origin]:
        """Give the frames that have a mask with this code."""
        return {Origin(found.file, found.index) for found in self.masks if found.code == code}

    def usable(self, label: str) -> np.ndarray:
        """Tell which frames have the label and no error so far, (n_frames,) of bool."""
        return self.valid & self.has[label]

    def with_pairs(self, i: int) -> tuple[Frame, Pairs]:
        """Build frame `i` and its neighbour list."""
        if next(self._visits) % _VISITS_RESIDENT == 0:
            release_pages()
        frame = self.data[i]
        return frame, self.neighbours(frame)

    @cached_property
    def end_atoms(self) -> np.ndarray:
        """The positions of each frame's first and last atom, (2, n_frames, 3)."""
        data = self.data
        rows = np.stack([data.offsets[:-1], data.offsets[1:] - 1])
        ends = data.zeros((*rows.shape, 3))
        for frames, _ in data.blocks():
            ends[:, frames] = data.positions[rows[:, frames]]
        return ends

    def atoms(self, i: int) -> slice:
        """Give the rows of frame `i` in the per-atom arrays."""
        return slice(self.data.offsets[i], self.data.offsets[i + 1])

    def fractions(self, frames: np.ndarray) -> np.ndarray:
        """Give the atomic fractions of some frames, (n, n_elements)."""
        return self.composition[frames] / self.data.sizes[frames, None]

    def declaration(self, i: int) -> Declaration:
        """Give the units and signs in which the file of frame `i` was read."""
        return Declaration(**self.data.read_as["files"].get(self.data.origin(i).file or "", {}))

    def sum_by_frame(
        self, values: np.ndarray, term: Callable[[np.ndarray], np.ndarray] = np.asarray
    ) -> np.ndarray:
        """Sum (n_atoms, ...) values, or a `term` of each, to (n_frames, ...)."""
        sums = [
            np.add.reduceat(term(values[atoms]), self.data.offsets[frames] - atoms.start)
            for frames, atoms in self.data.blocks()
        ]
        return np.concatenate(sums)

    def describe(self, frames: np.ndarray) -> str:
        """Name some frames in a few words, such as `a.xyz[0-9, 12], b.xyz`."""
        data, names = self.data, []
        files = np.unique(data.file_index[frames])
        for k in files[:_MAX_NAMED]:
            in_file = frames[data.file_index[frames] == k]
            whole = len(in_file) == np.count_nonzero(data.file_index == k)
            ranges = "" if whole else f"[{_ranges(np.unique(data.index_in_file[in_file]))}]"
            names.append(f"{data.files[k] or 'samples'}{ranges}")
        more = len(files) - _MAX_NAMED
        return ", ".join(names) + (f" and {more:,} more" if more > 0 else "")

    def _median_and_peak_force(self) -> tuple[np.ndarray, np.ndarray]:
        data = self.data
        median, peak = np.zeros((2, len(data)))
        for size in np.unique(data.sizes):
            frames = np.flatnonzero(data.sizes == size)
            rows = np.sort(self.force[data.offsets[frames, None] + np.arange(size)], axis=1)
            median[frames], peak[frames] = rows[:, (size - 1) // 2], rows[:, -1]
        return median, peak

    def _group_by_file(self) -> list[np.ndarray]:
        """List each file's frames, the largest first. Tiny or surplus files form one last group."""
        files = sorted(self.data.by_file().values(), key=len, reverse=True)
        alone = sum(len(frames) >= MIN_FRAMES for frames in files[:_MAX_GROUPS])
        if len(files) <= alone + 1:
            return files
        return [*files[:alone], np.sort(np.concatenate(files[alone:]))]


def formula_ids(counts: np.ndarray) -> np.ndarray:
    """Hash each row of (n_frames, n_elements) counts to a number for its reduced formula."""
    weights = np.sqrt(np.pi + np.e * np.arange(counts.shape[1]))
    sums = np.concatenate([counts[block] @ weights for block in row_blocks(counts)])
    return (sums / counts.sum(axis=1)).round(10)


def subsample(indices: np.ndarray, most: int) -> np.ndarray:
    """Take at most `most` of the indices, evenly spaced from the first to the last."""
    if len(indices) <= most:
        return indices
    return indices[np.linspace(0, len(indices) - 1, most).astype(int)]


def median_low(values: np.ndarray) -> float:
    """Give the lower median, which is always one of the values, or 0 if there are none."""
    middle = (len(values) - 1) // 2
    return float(np.partition(values, middle)[middle]) if len(values) else 0.0


def _ranges(indices: np.ndarray) -> str:
    runs = np.split(indices, np.flatnonzero(np.diff(indices) > 1)[:_MAX_NAMED] + 1)
    words = [f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs[:_MAX_NAMED]]
    return ", ".join([*words, "..."] if len(runs) > _MAX_NAMED else words)
