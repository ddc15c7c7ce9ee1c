"""A pair potential, fitted to the forces of a few frames in a millisecond or two.

It is a poor model, but it is in the unit of the forces and has their sign. So its bonds can be held
against real ones, and its energies and virials against the labels, even if no two frames are alike.

A pair of length r lies at x = log(reach / r). The slope dU/dx is piecewise linear in x, and zero at
the reach. Its values at the knots are the coefficients.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from trainkeel.atoms.checks.bonds import MOST_ATOMS, Bonds
from trainkeel.atoms.checks.survey import typical

_STEP = 0.08  # between two knots, in x
_KNOTS = 32
_OWN_CURVES = 6  # the rarer pairs of elements share one more, scaled by their natural lengths
_SHARED_REACH = 1.5  # times the natural length
_RIDGE = 1e-4
_RESOLVED = 1e-4  # of the largest force; closer values count as one, as symmetry repeats them
_RELAXED = 0.03  # of the usual force
_BOND = 1.2  # times the distance to the nearest neighbour
_WINDOW = 0.06  # in x, around the length at which bonds are compared
_LEAST_LENGTHS = 8
_DECISIVE = 0.1  # of the usual force
_STRAINED = 3.0  # likewise
_SLACK = 1.06  # times the natural length


class Stiffness(NamedTuple):
    #: Of the bonds over real ones. It is negative if short bonds pull inwards.
    ratio: float
    #: The standard error of the ratio, relative to it.
    error: float
    scatter: float
    #: The bonds are so long that they may be far softer, or even pull less as they grow.
    slack: bool
    #: Their stretching makes a good part of the forces, as it does not in relaxed structures.
    decisive: bool


@dataclass(frozen=True)
class PairFit:
    bonds: Bonds
    fitted: np.ndarray  # (frames,) of bool: it has forces that were fitted
    knot: np.ndarray  # (pairs,): the coefficient at the start of each pair's interval
    within: np.ndarray  # (pairs,): how far into that interval it lies, from 0 to 1
    coefficients: np.ndarray  # (curves × knots,)
    used: np.ndarray  # the coefficients that some pair depends on
    covariance: np.ndarray  # (used, used)
    #: The share of the squared forces that it accounts for, corrected for overfitting.
    explained: float

    @classmethod
    def of(cls, bonds: Bonds) -> "PairFit | None":
        """None if the frames have too few different forces."""
        forces, weight = _labels(bonds)
        magnitudes = np.abs(forces[weight > 0] * weight[weight > 0, None])
        if not magnitudes.size:
            return None
        different = len(np.unique(np.rint(magnitudes / (_RESOLVED * magnitudes.max()))))
        knot, within = _intervals(bonds)
        design, used = _design(bonds, knot, within, weight)
        if not 0 < 2 * len(used) < different:
            return None
        target = (forces * weight[:, None]).T.ravel()
        gram = design.T @ design
        if not 0 < (diagonal := gram.diagonal()).mean() < np.inf:
            return None
        inverse = np.linalg.inv(gram + _RIDGE * np.diag(diagonal + 0.01 * diagonal.mean()))
        coefficients = np.zeros((_OWN_CURVES + 1) * _KNOTS)
        coefficients[used] = inverse @ (design.T @ target)
        squares = np.square(target - design @ coefficients[used]).sum()
        left = squares * different / (different - len(used))
        covariance = inverse * left / different
        fitted, explained = np.bincount(bonds.row, weight) > 0, 1 - left / (target @ target)
        return cls(bonds, fitted, knot, within, coefficients, used, covariance, explained)

    @cached_property
    def energies(self) -> np.ndarray:
        """(frames,), each up to a constant that depends on its atoms and its density."""
        values = self.coefficients.reshape(-1, _KNOTS)
        at_knots = (np.cumsum(values, axis=1) - values / 2).ravel()
        mean_slope = (self.coefficients[self.knot] + self._slope) / 2
        return self._by_frame(_STEP * (at_knots[self.knot] + self.within * mean_slope))

    @cached_property
    def virials(self) -> np.ndarray:
        """(frames, 3, 3). Forces say little of the pressure, so only the shear is of use."""
        vector, tension = self.bonds.vector.T, self._slope / self.bonds.length**2
        virials = np.zeros((len(self.bonds.frames), 3, 3))
        for i, j in zip(*np.triu_indices(3), strict=True):
            virials[:, i, j] = virials[:, j, i] = self._by_frame(tension * vector[i] * vector[j])
        return virials

    @cached_property
    def moduli(self) -> np.ndarray:
        """(frames,): roughly the bulk modulus times the volume."""
        return self._by_frame(np.abs(np.diff(self.coefficients))[self.knot]) / (9 * _STEP)

    @cached_property
    def heats(self) -> np.ndarray:
        """(frames,): roughly the energy F² / 2k that the atoms' springs hold."""
        survey, frames = self.bonds.survey, self.bonds.frames
        spring = 6 * self.moduli / (survey.data.sizes[frames] * typical(self.bonds.shortest) ** 2)
        return survey.square_force[frames] / (2 * spring)

    @cached_property
    def stiffness(self) -> Stiffness | None:
        """Of the class of bonds that tells the most, if any tells anything."""
        bonds = self.bonds
        # A dimer's scan reaches every length, and its bond is unlike a solid's.
        crowded = bonds.survey.data.sizes[bonds.frames] > 2
        crowded |= bonds.survey.coordination[bonds.frames] > 2
        crowded &= self.fitted
        pairs = np.flatnonzero(
            (bonds.length < _BOND * bonds.shortest) & crowded[bonds.row[bonds.centre]]
        )
        springs = bonds.springs(pairs)
        scatters = springs[3]
        found = [
            self._stiffness_of(pairs[scatters == scatter], springs[:, scatters == scatter])
            for scatter in np.unique(scatters[np.isfinite(scatters)])
        ]
        best = min((each for each in found if each.error < 0.4), key=_variance, default=None)
        # In a swollen alloy the few bonds of natural length cannot be told from the slack rest.
        if best and best.ratio < 0 and np.nanmedian(bonds.length[pairs] / springs[0]) > _SLACK:
            return best._replace(slack=True)
        return best

    def _stiffness_of(self, pairs: np.ndarray, springs: np.ndarray) -> Stiffness:
        natural, stiffness, power, scatter = springs
        length, within, knot = self.bonds.length[pairs], self.within[pairs], self.knot[pairs]
        stretch = length / natural
        # What is expected is best known at the natural length. Multiple bonds are shorter.
        distance = np.square(np.log(stretch / min(1.0, typical(stretch))) / _WINDOW)
        weight = np.exp(distance.min() - distance)
        weight /= weight.sum()
        each = weight * np.minimum(stretch, _SLACK) ** power / (stiffness * length**2)
        # The curvature, (U'' + U') / r² with derivatives in x, is linear in the coefficients.
        size = len(self.coefficients)
        mean = np.bincount(knot, each * (1 - within - 1 / _STEP), size)
        mean = (mean + np.bincount(knot + 1, each * (within + 1 / _STEP), size))[self.used]
        ratio = mean @ self.coefficients[self.used]
        error = np.sqrt(mean @ self.covariance @ mean) / abs(ratio)
        if len(np.unique(length[weight > 0.01 * weight.max()].round(4))) < _LEAST_LENGTHS:
            error = np.inf  # rigid bonds show their tension, and not their stiffness
        spread = np.sqrt(weight @ np.square(stretch - weight @ stretch))
        push = abs(ratio) * spread * (weight @ (natural * stiffness / stretch**power))
        usual = typical(self.bonds.survey.force[self.bonds.atoms[self.bonds.centre[pairs]]])
        if push > _STRAINED * usual:
            error = max(error, 0.3)  # the lengths differ by strain, which makes no forces
        slack = bool(weight @ stretch > _SLACK)
        return Stiffness(ratio, error, scatter[0], slack, bool(push > _DECISIVE * usual))

    @cached_property
    def _slope(self) -> np.ndarray:
        """(pairs,): dU/dx."""
        return self.coefficients[self.knot] + self.within * np.diff(self.coefficients)[self.knot]

    def _by_frame(self, values: np.ndarray) -> np.ndarray:
        """Sums over the pairs, each of which is listed twice. NaN for a frame that was cut."""
        bonds = self.bonds
        by_atom = np.bincount(bonds.centre, values, len(bonds.atoms))
        whole = bonds.survey.data.sizes[bonds.frames] <= MOST_ATOMS
        return np.where(whole, np.bincount(bonds.row, by_atom) / 2, np.nan)


def _variance(stiffness: Stiffness) -> float:
    return float(np.log(stiffness.scatter) ** 2 + (3 * stiffness.error) ** 2 + stiffness.slack)


def _labels(bonds: Bonds) -> tuple[np.ndarray, np.ndarray]:
    """Each atom's force, and its weight. No frame outweighs the usual one, however wild it is."""
    survey, frames = bonds.survey, bonds.frames
    forces = survey.data.forces[bonds.atoms]
    size = np.sqrt(survey.square_force[frames] / survey.data.sizes[frames])
    known = survey.has["forces"][frames] & (size > 0)
    usual = np.sort(size[known])[3 * known.sum() // 4] if known.any() else np.inf
    # What is left of the forces in a relaxed frame is just what no pair potential explains.
    weight = np.where(known & (size > _RELAXED * usual), 1 / np.maximum(size, usual), 0.0)
    # The zeros of a fixed atom are no label.
    return forces, weight[bonds.row] * forces.any(axis=1)


def _intervals(bonds: Bonds) -> tuple[np.ndarray, np.ndarray]:
    low, high = bonds.ends
    kind = low * len(bonds.survey.data.elements) + high
    rank = np.argsort(np.argsort(-np.bincount(kind), kind="stable"))
    curve, reach = np.minimum(rank[kind], _OWN_CURVES), np.full(len(kind), bonds.reach)
    if len(shared := np.flatnonzero(curve == _OWN_CURVES)):
        reach[shared] = np.fmin(bonds.reach, _SHARED_REACH * bonds.springs(shared)[0])
    x = np.clip(np.log(reach / bonds.length) / _STEP, 0, _KNOTS - 1.001)
    whole = x.astype(np.int64)
    return curve * _KNOTS + whole, x - whole


def _design(
    bonds: Bonds, knot: np.ndarray, within: np.ndarray, weight: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """(3 × atoms, used): the weighted forces that each coefficient gives; and which are used."""
    touched = np.bincount(knot, minlength=(_OWN_CURVES + 1) * _KNOTS) > 0
    touched |= np.roll(touched, 1)
    used, width = np.flatnonzero(touched), np.count_nonzero(touched)
    cell = bonds.centre * width + (np.cumsum(touched) - 1)[knot]
    size = len(bonds.atoms) * width
    along = -bonds.vector.T * (weight[bonds.centre] / bonds.length**2)
    design = np.array(
        [
            np.bincount(cell, v * (1 - within), size) + np.bincount(cell + 1, v * within, size)
            for v in along
        ]
    )
    free = used % _KNOTS > 0
    return design.reshape(-1, width)[:, free], used[free]
