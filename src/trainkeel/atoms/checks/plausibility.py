"""Witnesses from sheer size: of the bonds, the forces and the stress."""

from collections.abc import Iterator

import numpy as np

from trainkeel.atoms.checks.bonds import Bonds
from trainkeel.atoms.checks.geometry import STRONGEST_BOND, force_limits, lengths, numbers, shear
from trainkeel.atoms.checks.survey import LEAST_FRAMES, Survey, end_to_end, typical
from trainkeel.atoms.checks.witnesses import UNBOUNDED, Witness

_STRETCHED = 1.55  # times the natural length, at which no bond holds
_USUAL_SHEAR = 0.006  # eV/Å³, or 1 GPa
_STRONGEST_SHEAR = 0.3  # eV/Å³, or 48 GPa, at which nearly every solid has yielded


def bond_lengths(bonds: Bonds) -> Iterator[Witness]:
    """Of each atom's shortest bond. Dimer scans reach every distance, and tell nothing."""
    data = bonds.survey.data
    telling = (data.sizes[bonds.frames] > 2) | data.pbc[bonds.frames].all(axis=1)
    pairs = np.flatnonzero((bonds.length == bonds.shortest) & telling[bonds.row[bonds.centre]])
    stretch = bonds.length[pairs] / bonds.springs(pairs)[0]
    if not len(pairs) or (known := np.isfinite(stretch)).mean() < 0.5:
        return
    rows, stretch = bonds.row[bonds.centre[pairs[known]]], stretch[known]
    short, middle, long = np.sort(stretch)[len(stretch) * np.array([1, 5, 9]) // 10]
    lonely = len(np.unique(bonds.centre)) < 0.9 * len(bonds.atoms)
    gas = middle > 1.3 * short or (lonely and long > 1.25 * short)
    few = len(np.unique(rows)) < LEAST_FRAMES and len(np.unique(stretch.round(4))) < 8
    if middle < 0.2:
        scatter, bounds = 1.15, (_STRETCHED, np.inf)
    elif few or gas or _is_scan(bonds, rows, stretch):
        scatter, bounds = 1.6, UNBOUNDED  # a scan or a gas reaches any length
    else:
        scatter, bounds = 1.15, (_STRETCHED, _STRETCHED)
    seen = f"bonds are {middle:.2g} times their usual length"
    yield Witness("length", None, middle, scatter, bounds, seen=seen)


def _is_scan(bonds: Bonds, rows: np.ndarray, stretch: np.ndarray) -> bool:
    """Whether the energy falls steadily towards the natural length of the bonds."""
    survey, (rows, row) = bonds.survey, np.unique(rows, return_inverse=True)
    frames, stretch = bonds.frames[rows], np.bincount(row, stretch) / np.bincount(row)
    own = survey.formula[frames] == typical(survey.formula[frames])
    frames, stretch = frames[own], stretch[own]
    if len(frames) < max(LEAST_FRAMES, len(own) / 2) or not stretch.max() > 1.05 * stretch.min():
        return False
    energy = (survey.data.energy / survey.data.sizes)[frames][np.argsort(np.abs(np.log(stretch)))]
    return bool((np.diff(energy) >= 0).mean() > 0.9)


def force_sizes(survey: Survey, frames: np.ndarray) -> Iterator[Witness]:
    """A witness if the typical force is more than its atom's distances allow."""
    frames = frames[survey.has["forces"][frames]]
    median = typical(survey.median_force[frames])
    if len(frames) < LEAST_FRAMES or median < STRONGEST_BOND:
        return
    if not numbers(survey.data.elements).all():
        return
    views = [survey.view(i) for i in end_to_end(frames, 9).tolist()]
    excess = [lengths(f.forces) / force_limits(f, p) for f, p in views if f.forces is not None]
    if typical(np.concatenate(excess)) > 1:
        seen = f"the median force is {median:.3g} eV/Å, more than these distances allow"
        yield Witness("forces", None, median, 4.0, (np.inf, STRONGEST_BOND), seen=seen)


def stress_sizes(survey: Survey, frames: np.ndarray, scale: float) -> Iterator[Witness]:
    """A pressure can be of any size, but matter yields to shear."""
    data = survey.data
    frames = frames[survey.has["virial"][frames] & data.pbc[frames].all(axis=1)]
    if len(frames) < LEAST_FRAMES:
        return
    frames = end_to_end(frames, 256)
    volumes = survey.volume[frames] * scale**3
    stress, volume = data.virial[frames] / volumes[:, None, None], typical(volumes)
    usual = typical(np.abs(shear(stress)).max(axis=(1, 2)))
    largest = typical(np.abs(stress).max(axis=(1, 2)))
    if usual > 0.1 * largest:
        seen = f"the typical shear stress is {usual:.3g} eV/Å³"
        bounds = np.inf, _STRONGEST_SHEAR / _USUAL_SHEAR
        yield Witness("virial", None, usual / _USUAL_SHEAR, 4.0, bounds, seen=seen, volume=volume)
    elif largest:
        yield Witness("virial", None, largest / (5 * _USUAL_SHEAR), 10.0, volume=volume)
