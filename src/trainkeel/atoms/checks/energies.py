"""Energies, judged by what is left of each after a robust fit to the composition."""

from collections.abc import Iterator

import numpy as np

from trainkeel.atoms.checks.baselines import check_baselines
from trainkeel.atoms.checks.codes import finding
from trainkeel.atoms.checks.composition import (
    BEYOND_CHEMISTRY,
    OTHER_PHASE,
    is_determined,
    robust_fit,
    widest_residual,
)
from trainkeel.atoms.checks.gaps import energy_groups
from trainkeel.atoms.checks.geometry import STRONGEST_BOND, force_limits
from trainkeel.atoms.checks.placeholders import placeholder_energies
from trainkeel.atoms.checks.survey import Survey, typical
from trainkeel.atoms.checks.twins import is_compressed, shift_between
from trainkeel.base.findings import Finding

_COARSE = 4e-4  # eV: a float32 step that costs meV differences
_STRAY_SHARE = 0.02


def check_energies(survey: Survey, excused: np.ndarray) -> Iterator[Finding]:
    """`excused` marks the frames of files that are in another unit."""
    data, placeholder = survey.data, placeholder_energies(survey)
    frames = np.flatnonzero(survey.usable("energy"))
    if np.count_nonzero(placeholder) > _handful(survey, frames):  # they would drag the fit
        frames = frames[~placeholder[frames]]
    for i in np.flatnonzero(placeholder).tolist():
        message = (
            f"the energy is exactly {data.energy[i]:g}, which is a placeholder, so it is masked"
        )
        survey.mask(i, "label-zero", message, "energy")
    yield from _rounded(survey, frames)
    if len(frames) < 2:
        return
    each = np.clip(data.energy[frames], -1e100, 1e100) / data.sizes[frames]  # no square overflows
    expected, residual = np.zeros((2, len(data)))
    expected[frames] = robust_fit(survey.composition[frames], each)
    residual[frames] = each - expected[frames]
    absurd = np.abs(residual[frames]) > 3 * widest_residual(survey)
    frames = frames[absurd | is_determined(survey, frames)]
    if len(judged := frames[~(excused | _explained(survey, residual))[frames]]):
        _mask_divided(survey, judged, expected)
        yield from _judge(survey, energy_groups(survey, judged, residual), residual, expected)


def _mask_divided(survey: Survey, frames: np.ndarray, expected: np.ndarray) -> None:
    """A frame of the usual density whose whole energy is what one atom should have."""
    data, each = survey.data, expected[frames]
    usual = np.abs(np.log(survey.closest[frames] / typical(survey.closest[frames]))) < 0.15
    divided = (np.abs(data.energy[frames] - each) < -0.15 * each) & (each < -OTHER_PHASE)
    dense = survey.coordination[frames] > 0.5 * typical(survey.coordination[frames])
    for i in frames[divided & usual & dense & (data.sizes[frames] > 4)].tolist():
        message = (
            f"the energy is {data.energy[i]:.7g} eV for {data.sizes[i]} atoms, so it looks like an "
            "energy per atom, and is masked"
        )
        survey.mask(i, "energy-stray", message, "energy")


def _handful(survey: Survey, among: np.ndarray) -> float:
    return min(max(2, _STRAY_SHARE * len(survey.data)), len(among) / 3)


def _explained(survey: Survey, residual: np.ndarray) -> np.ndarray:
    """(frames,) of bool: rightly far from the fit, like a lone atom or a compressed pair."""
    force = survey.peak_force.copy()
    unforced = survey.sound & ~survey.data.has["forces"] & (residual > OTHER_PHASE)
    for i in np.flatnonzero(unforced).tolist():
        force[i] = force_limits(*survey.view(i)).max() - STRONGEST_BOND
    pushed = (force > STRONGEST_BOND) & (residual > 0) & (residual < force)
    unbound = (survey.coordination < 2) & (np.abs(residual) < widest_residual(survey))
    return pushed | unbound


def _rounded(survey: Survey, frames: np.ndarray) -> Iterator[Finding]:
    data = survey.data
    single = data.energy[frames].astype(np.float32)
    step = np.abs(np.spacing(single))
    # A float32 that was printed with six decimals is still recognised.
    exact = np.abs(data.energy[frames] - single) < 1e-6
    file = data.file_index[frames]
    coarse = (step > _COARSE) & (np.bincount(file, ~exact)[file] == 0)
    if np.count_nonzero(coarse) > 1:
        yield finding(
            "energy-float32",
            f"the energies of {survey.name(frames[coarse])} were rounded to float32, in steps of "
            f"up to {1000 * step[coarse].max():.2g} meV a frame; for finer ones export as float64",
        )


def _judge(
    survey: Survey, groups: list[np.ndarray], residual: np.ndarray, expected: np.ndarray
) -> Iterator[Finding]:
    main, *others = sorted(groups, key=len, reverse=True)
    baselines, strays = [main], []
    file_size = np.bincount(survey.data.file_index)
    handful = _handful(survey, main)
    for group in others:
        # A handful of frames apart from their own file are strays; any other group is a baseline.
        files, count = np.unique(survey.data.file_index[group], return_counts=True)
        if len(group) <= handful and (count <= np.maximum(1, file_size[files] / 4)).all():
            strays += group.tolist()
        else:
            baselines.append(group)
    levels = np.array([typical(residual[group]) for group in baselines])
    familiar, widest = np.isin(survey.formula, survey.formula[main]), widest_residual(survey)
    for i in sorted(strays):
        nearest = np.argmin(np.abs(levels - residual[i]))
        offset, limit = residual[i] - levels[nearest], BEYOND_CHEMISTRY if familiar[i] else widest
        message = _described(survey, i, expected[i] + levels[nearest])
        if abs(offset) > limit:
            yield from _far_stray(survey, i, message, baselines, residual)
        elif survey.has["energy"][i]:
            yield from _near_stray(survey, i, message, baselines[nearest], residual)
    has = survey.has["energy"]
    groups = [group[has[group]] for group in baselines if has[group].any()]
    if groups:
        yield from check_baselines(survey, groups, residual)


def _described(survey: Survey, i: int, expected: float) -> str:
    """`expected` is in eV/atom."""
    energy, size = survey.data.energy[i], survey.data.sizes[i]
    per_atom = size > 1 and abs(energy - expected) < 0.2 * abs(expected)
    return (
        f"the energy is {energy:.7g} eV, where its composition suggests {expected * size:.7g} "
        f"({energy / size - expected:+.3g} eV/atom off)"
        f"{', so it looks like an energy per atom' if per_atom else ''}"
    )


def _far_stray(
    survey: Survey, i: int, message: str, baselines: list[np.ndarray], residual: np.ndarray
) -> Iterator[Finding]:
    """For a frame that is beyond any chemistry."""
    origin = survey.data.origin(i)
    if not survey.has["energy"][i]:
        yield finding("energy-high", f"{message}; the frame is kept without it", origin)
    elif any(is_compressed(survey, np.array([i]), group, residual) for group in baselines):
        yield finding("energy-high", f"{message}; the frame is compressed, and is kept", origin)
    else:
        survey.reject(i, "energy-outlier", f"{message}; recompute or remove the frame")


def _near_stray(
    survey: Survey, i: int, message: str, others: np.ndarray, residual: np.ndarray
) -> Iterator[Finding]:
    if shift_between(survey, np.array([i]), others, residual).certain:
        message += "; like frames rule that out, so it is masked"
        survey.mask(i, "energy-stray", message, "energy")
    else:
        message += "; its structure is unusual too"
        yield finding("energy-unusual", message, survey.data.origin(i))
