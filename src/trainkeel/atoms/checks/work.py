"""Between two near frames of the same atoms, the energy changes by the work that the labels do:

    dE = -(F1 + F2) / 2 · dx - (W1 + W2) / 2 : strain

Where it changes by a steady multiple of that, the multiple is the labels' error of unit or sign.
The rule is exact for springs, so it roughly holds even between independent frames of a solid.
"""

from dataclasses import dataclass

import numpy as np

from trainkeel.atoms.checks.geometry import lengths
from trainkeel.atoms.checks.survey import Survey, end_to_end, typical

_SHORT_MOVE = 0.3  # Å
_LONGEST_MOVE = 1.0  # Å
_LARGEST_STRAIN = 0.12
_LEAST_CHANGE = 0.01  # eV, above the noise of a calculation
_LEAST_STEPS = 4
_LEAST_LONG_STEPS = 10
_MOST_STEPS = 32
_HELD = 2.0  # F² / 2k over the energy in real data, as one k stands for soft and stiff modes


@dataclass(frozen=True)
class Ratio:
    """The work that a label does over the change in energy."""

    value: float
    #: The factor beyond which it is certainly not 1; infinite if there are too few steps.
    margin: float
    scatter: float
    atoms: float  # in the frames that show it


@dataclass(frozen=True)
class Steps:
    """From some frames to the next. Each array is (steps,), as the labels are read now."""

    change: np.ndarray  # of the energy
    by_forces: np.ndarray
    by_virial: np.ndarray  # 0 if the cell stays as it is
    move: np.ndarray  # of the atom that goes farthest, in Å
    atoms: np.ndarray

    @classmethod
    def sample(cls, survey: Survey, frames: np.ndarray, scale: float = 1.0) -> "Steps":
        """With the frames' lengths multiplied by `scale`."""
        steps = (_step(survey, a, b, scale) for a, b in zip(*_pairs(survey, frames), strict=True))
        return cls(*np.array([step for step in steps if step]).reshape(-1, 5).T)

    def of_forces(self) -> Ratio | None:
        moved = (self.by_virial == 0) & (self.by_forces != 0)
        short = self._steady(self.by_forces, self.change, moved & (self.move < _SHORT_MOVE), 1.6)
        if short or np.count_nonzero(moved) < _LEAST_STEPS:
            return short
        work, change = self.by_forces[moved], self.change[moved]
        # Without the largest changes, which may be from one baseline to another.
        tame = np.argsort(np.abs(change))[: len(change) - len(change) // 6]
        agreement = work[tame] @ change[tame] / (lengths(work[tame]) * lengths(change[tame]))
        large = moved & (np.abs(self.by_forces) >= typical(np.abs(work)))
        if abs(agreement) < 0.9 or not (ratio := self._agreed(self.by_forces, self.change, large)):
            return None
        margin = 3.0 if len(work) >= _LEAST_LONG_STEPS else np.inf
        return Ratio(ratio, margin, 1.2, typical(self.atoms[large]))

    def of_virials(self, force_ratio: float) -> Ratio | None:
        """Atoms may also move within the cell. `force_ratio` is how far off their forces are."""
        by_forces = self.by_forces / force_ratio
        strained = (self.by_virial != 0) & (np.abs(by_forces) < 0.5 * np.abs(self.change))
        near = strained & (self.move < _SHORT_MOVE)
        return self._steady(self.by_virial, self.change - by_forces, near, 2.0)

    def _steady(
        self, work: np.ndarray, change: np.ndarray, among: np.ndarray, margin: float
    ) -> Ratio | None:
        # Changes too small to trust in eV may be large ones in Hartree, so they help to choose.
        clear = among & (np.maximum(np.abs(change), np.abs(work)) > _LEAST_CHANGE)
        for steps, its_margin in ((clear, margin), (among, np.inf)):
            if np.count_nonzero(steps) >= _LEAST_STEPS and (
                ratio := self._agreed(work, change, steps, _LEAST_STEPS)
            ):
                return Ratio(ratio, its_margin, 1.1, typical(self.atoms[steps]))
        return None

    @staticmethod
    def _agreed(work: np.ndarray, change: np.ndarray, among: np.ndarray, least: int = 2) -> float:
        """The ratio on which most steps agree to within 30%; 0 if there is none."""
        ratios = work[among] / change[among]
        ratio = typical(ratios)
        agree = np.count_nonzero(np.abs(ratios / ratio - 1) < 0.3)
        return ratio if agree >= max(least, 0.6 * len(ratios)) else 0.0


def _successive(survey: Survey, frames: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each frame with an energy, and the next one of the same atoms with another energy."""
    data = survey.data
    frames = frames[survey.has["energy"][frames]]
    frames = frames[np.lexsort((survey.formula[frames], data.sizes[frames]))]
    a, b = frames[:-1], frames[1:]
    alike = (data.sizes[a] == data.sizes[b]) & (survey.formula[a] == survey.formula[b])
    alike &= (data.pbc[a] == data.pbc[b]).all(axis=1) & (data.energy[a] != data.energy[b])
    return a[alike], b[alike]


def _pairs(survey: Survey, frames: np.ndarray) -> tuple[list[int], list[int]]:
    """A few of the successive frames: strained ones, ones that look near, and any others."""
    data, (a, b) = survey.data, _successive(survey, frames)
    strained = data.pbc[a].all(axis=1) & (data.cell[a] != data.cell[b]).any(axis=(1, 2))
    still = np.ones(len(a), dtype=bool)
    for atom in (data.offsets[:-1], data.offsets[1:] - 1):
        still &= lengths(data.positions[atom[b]] - data.positions[atom[a]]) < _SHORT_MOVE
    most = min(_MOST_STEPS, max(len(a) // 4, 2 * _MOST_STEPS // len(survey.parts), 6))
    chosen = [end_to_end(np.flatnonzero(kind), most) for kind in (strained, ~strained & still)]
    chosen.append(end_to_end(np.flatnonzero(~strained & ~still), most - len(chosen[1]) // 2))
    return a[np.concatenate(chosen)].tolist(), b[np.concatenate(chosen)].tolist()


def _step(survey: Survey, a: int, b: int, scale: float) -> tuple[float, ...] | None:
    """The fields of `Steps` for two frames; None if they are too far apart, or lack a label."""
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
        strain = np.linalg.solve(cell, after - before)
        if np.abs(strain).max() > _LARGEST_STRAIN:
            return None
        by_virial = -float(((data.virial[a] + data.virial[b]) * strain).sum()) / 2
        scaled = data.positions[second] @ np.linalg.inv(after)
        scaled -= data.positions[first] @ np.linalg.inv(before)
        move = (scaled - np.rint(scaled)) @ cell
    elif pbc.any() and survey.volume[a] and np.abs(move).max() * scale > _LONGEST_MOVE:
        move -= (np.rint(move @ np.linalg.inv(before)) * pbc) @ before
    farthest, by_forces = scale * lengths(move).max(), 0.0
    if has["forces"][a] and has["forces"][b]:
        by_forces = -scale * float(((data.forces[first] + data.forces[second]) * move).sum()) / 2
    elif farthest > 1e-4:
        return None
    step = data.energy[b] - data.energy[a], by_forces, by_virial, farthest, data.sizes[a]
    return step if farthest < _LONGEST_MOVE else None


def heat_ratio(survey: Survey, frames: np.ndarray, stiffness: float) -> Ratio | None:
    """Roughly the same ratio, without its sign, for frames that are far apart.

    A spring with the force F holds F² / 2k, so the energy has to vary as much as that does.
    `stiffness` is k, as the forces show it.
    """
    data, squares = survey.data, survey.square_force
    frames = frames[survey.has["forces"][frames] & survey.has["energy"][frames]]
    frames = frames[squares[frames] > 0.01 * typical(squares[frames])]
    _, kind, count = np.unique(survey.formula[frames] + 1e3 * data.sizes[frames], False, True, True)
    # Of the frames with the same atoms, each of the calmer half meets one of the hotter half.
    order = np.lexsort((squares[frames], kind))
    frames, kind = frames[order], kind[order]
    calm = np.flatnonzero(
        np.arange(len(kind)) - (np.cumsum(count) - count)[kind] < count[kind] // 2
    )
    a, b = frames[calm], frames[calm + (count[kind[calm]] + 1) // 2]
    if len(a) < 2:
        return None
    held = (squares[b] - squares[a]) / (2 * stiffness)
    # Low quantiles, as up to half of the pairs may span two baselines or two phases.
    low = len(a) // 3
    ratio = np.sort(held)[low] / np.sort(np.abs(data.energy[b] - data.energy[a]))[low] / _HELD
    if not 0 < ratio < np.inf:
        return None
    # Strain or another phase also moves the energy, so only a large ratio is certain.
    margin = 12.0 if len(a) >= 2 * _LEAST_STEPS and ratio > 1 else np.inf
    return Ratio(ratio, margin, 2.0 if len(a) > 2 else 3.0, typical(data.sizes[a]))
