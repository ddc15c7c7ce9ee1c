"""Energies, judged by what is left of each after a robust fit to the composition."""

from collections.abc import Iterator
from functools import lru_cache
from typing import Any

import numpy as np

from trainkeel.atoms.checks.baselines import (
    BEYOND_CHEMISTRY,
    OTHER_PHASE,
    energy_groups,
    shifted_sources,
)
from trainkeel.atoms.checks.codes import finding
from trainkeel.atoms.checks.cures import cure
from trainkeel.atoms.checks.geometry import STRONGEST_BOND, force_limits
from trainkeel.atoms.checks.placeholders import placeholder_energies
from trainkeel.atoms.checks.survey import Survey, end_to_end, formulas, typical
from trainkeel.atoms.checks.twins import shift_between
from trainkeel.atoms.least_squares import row_blocks
from trainkeel.base.findings import Finding, merged_cure

_COARSE = 4e-4  # eV: a float32 step that costs meV differences
_STRAY_SHARE = 0.02
_RANGE = 0.5  # Å, over which the repulsion of two nuclei does its work
_MOST_FITTED = 5000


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
    expected[frames] = _robust_fit(survey.composition[frames], each)
    residual[frames] = each - expected[frames]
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
    unbound = (survey.coordination < 2) & (np.abs(residual) < _widest(survey))
    return pushed | unbound


def _widest(survey: Survey) -> float:
    """The fit may charge a compound's whole binding energy to one of its elements."""
    return BEYOND_CHEMISTRY * int(np.count_nonzero(survey.composition, axis=1).max())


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


def _robust_fit(counts: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Least absolute deviations, by reweighting, through the median of each composition."""
    _, first, kind, count = np.unique(formulas(counts), True, True, True)
    median = values[np.lexsort((values, kind))[np.cumsum(count) - count + (count - 1) // 2]]
    counts, weight = counts[first], count.astype(float)
    atoms, blocks = counts.sum(axis=1, keepdims=True), row_blocks(counts)
    shares = lru_cache(maxsize=1)(lambda k: counts[blocks[k]] / atoms[blocks[k]])
    # Clipping keeps one absurd value from drowning the first, unweighted, pass.
    bound = 1e3 * (1 + typical(np.abs(values)))
    median = np.clip(median, -bound, bound)
    for _ in range(25):
        matrix, vector = np.zeros(2 * counts.shape[1:]), np.zeros(counts.shape[1])
        for k, block in enumerate(blocks):
            rows = shares(k)
            weighted = rows.T * weight[block]
            matrix, vector = matrix + weighted @ rows, vector + weighted @ median[block]
        solution = np.linalg.lstsq(matrix, vector, rcond=1e-13)[0]
        fit = np.concatenate([shares(k) @ solution for k in range(len(blocks))])
        weight = count / np.maximum(np.abs(median - fit), 1e-3)
        if np.abs(median - fit).max() < 1e-9:
            break
    return fit[kind]


def given_per_atom(survey: Survey, frames: np.ndarray) -> bool:
    """Whether the composition explains the energies far better undivided."""
    frames = end_to_end(frames[survey.has["energy"][frames]], _MOST_FITTED)
    counts, sizes = survey.composition[frames], survey.data.sizes[frames]
    total, counts = (
        np.clip(survey.data.energy[frames], -1e100, 1e100),
        counts[:, counts.any(axis=0)],
    )
    if len(total) < 3 + counts.shape[1] or sizes.max() < 1.25 * sizes.min():
        return False
    if (divided := _misfit(counts, total / sizes, sizes)) <= 0.1:
        return False
    return _misfit(counts, total, sizes) < min(0.25, divided / 3)


def _misfit(counts: np.ndarray, values: np.ndarray, sizes: np.ndarray) -> float:
    """The relative error of the fit, with each frame size counted alike."""
    fit = _robust_fit(counts, values)
    error = np.minimum(np.abs(values / fit - 1), 1)
    _, kind, count = np.unique(sizes, return_inverse=True, return_counts=True)
    return float(np.mean(np.bincount(kind, error) / count))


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
    familiar, widest = np.isin(survey.formula, survey.formula[main]), _widest(survey)
    for i in sorted(strays):
        nearest = np.argmin(np.abs(levels - residual[i]))
        offset, limit = residual[i] - levels[nearest], BEYOND_CHEMISTRY if familiar[i] else widest
        far, level = abs(offset) > limit, expected[i] + levels[nearest]
        compressed = far and any(
            _is_compressed(survey, np.array([i]), g, residual) for g in baselines
        )
        yield from _stray(survey, i, baselines[nearest], residual, level, far, compressed)
    has = survey.has["energy"]
    groups = [group[has[group]] for group in baselines if has[group].any()]
    if groups:
        yield from _baselines(survey, groups, residual)


def _stray(
    survey: Survey,
    i: int,
    others: np.ndarray,
    residual: np.ndarray,
    expected: float,
    far: bool,
    compressed: bool,
) -> Iterator[Finding]:
    """`expected` is in eV/atom. A frame that is `far` from that is beyond any chemistry."""
    data = survey.data
    energy, size, origin = data.energy[i], data.sizes[i], data.origin(i)
    per_atom = size > 1 and abs(energy - expected) < 0.2 * abs(expected)
    message = (
        f"the energy is {energy:.7g} eV, where its composition suggests {expected * size:.7g} "
        f"({energy / size - expected:+.3g} eV/atom off)"
        f"{', so it looks like an energy per atom' if per_atom else ''}"
    )
    if not survey.has["energy"][i]:
        if far:
            yield finding("energy-high", f"{message}; the frame is kept without it", origin)
    elif compressed:
        yield finding("energy-high", f"{message}; the frame is compressed, and is kept", origin)
    elif far:
        survey.reject(i, "energy-outlier", f"{message}; recompute or remove the frame")
    elif shift_between(survey, np.array([i]), others, residual).certain:
        survey.mask(
            i, "energy-stray", f"{message}; like frames rule that out, so it is masked", "energy"
        )
    else:
        yield finding("energy-unusual", f"{message}; its structure is unusual too", origin)


def _is_compressed(
    survey: Survey, frames: np.ndarray, others: np.ndarray, residual: np.ndarray
) -> bool:
    """Whether the frames are higher than the others by no more than their nuclei's repulsion."""
    others = others[
        np.argsort(residual[others])[: 1 + len(others) // 4]
    ]  # as some are squeezed too
    data, ordinary = survey.data, int(others[-1])
    usual = min(typical(survey.closest[others]), survey.cutoff)
    level, at_rest = typical(residual[others]), force_limits(*survey.view(ordinary)).mean()
    explained = []
    for i in end_to_end(frames, 9).tolist():
        most = _RANGE * (force_limits(*survey.view(i)).mean() - at_rest)
        # Under a repulsion like 1 / r^n, the energy is the virial's trace over n.
        if survey.has["virial"][i]:
            most = min(most, abs(np.trace(data.virial[i])) / data.sizes[i])
        dense = survey.coordination[i] > 1.25 * typical(survey.coordination[others])
        explained.append(
            (dense or survey.closest[i] < 0.9 * usual) and 0 < residual[i] - level < most
        )
    return bool(np.mean(explained) > 0.5)


def _baselines(survey: Survey, groups: list[np.ndarray], residual: np.ndarray) -> Iterator[Finding]:
    """Of the groups that gaps in the energy part, and of the files."""
    judged = np.concatenate(groups)
    apart = shifted_sources(survey, judged, residual) or list(
        _beyond_gaps(survey, groups, residual)
    )
    if not apart or not len(main := np.setdiff1d(judged, np.concatenate(apart))):
        return
    shifts = [
        shift_between(survey, np.intersect1d(group, judged), main, residual).offset
        for group in apart
    ]
    named = [
        f"{shift:+.4g} for {survey.name(g)}" for shift, g in zip(shifts, apart[:3], strict=False)
    ]
    settings: dict[str, Any] = {}
    for shift, group in zip(shifts, apart, strict=True):
        settings = merged_cure(
            settings, cure(survey.data, group, _one_baseline(survey, group, shift))
        )
    yield finding(
        "energy-baselines",
        f"the energies fall on {len(apart) + 1:,} baselines, in eV/atom: +0 for "
        f"{survey.name(main)}; {'; '.join(named)}; "
        "label all frames with one method, or keep the energies of one",
        cure=settings,
    )


def _beyond_gaps(
    survey: Survey, groups: list[np.ndarray], residual: np.ndarray
) -> Iterator[np.ndarray]:
    """Those of the groups that are certainly on another baseline than the first."""
    (main, *others), file = groups, survey.data.file_index
    for group in others:
        offset = typical(residual[group]) - typical(residual[main])
        high, low = (group, main) if offset > 0 else (main, group)
        if abs(offset) > OTHER_PHASE and _is_compressed(survey, high, low, residual):
            continue
        familiar = np.isin(survey.formula[group], survey.formula[main]).any()
        limit = BEYOND_CHEMISTRY if familiar else _widest(survey)
        if abs(offset) > limit or shift_between(survey, group, main, residual).certain:
            # With the rest of each file that is mostly in it, such as its compressed cells.
            ours, theirs = (np.bincount(file[g], minlength=file.max() + 1) for g in (group, main))
            yield np.union1d(group, np.flatnonzero((ours > 8 * theirs)[file]))


def _one_baseline(survey: Survey, group: np.ndarray, shift: float) -> dict[str, Any]:
    """A measured shift is never exact, so it is the cure only for frames with no forces."""
    if survey.has["forces"][group].mean() > 0.95:
        return {"energies": "ignore"}
    whole = np.isin(survey.data.file_index, survey.data.file_index[group]).sum() == len(group)
    if not whole:
        return {}  # a wrong unit, or phases far apart, would split one file in the same way
    declared = survey.data.read_as["files"].get(survey.data.origin(group[0]).file or "", {})
    before = declared.get("shift", 0.0)
    return {"shift": round((before if isinstance(before, float) else 0.0) - shift, 5)}
