"""Energies, judged by what is left of each after a robust fit to the composition."""

from collections.abc import Iterator
from functools import lru_cache

import numpy as np

from trainkeel.atoms.checks.baselines import BEYOND_CHEMISTRY, OTHER_PHASE, energy_groups
from trainkeel.atoms.checks.codes import finding
from trainkeel.atoms.checks.geometry import STRONGEST_BOND, force_limits
from trainkeel.atoms.checks.placeholders import placeholder_energies
from trainkeel.atoms.checks.survey import Survey, typical
from trainkeel.atoms.least_squares import row_blocks
from trainkeel.base.findings import Finding

_COARSE = 4e-4  # eV: a float32 step that costs meV differences
_STRAY_SHARE = 0.02


def check_energies(survey: Survey, excused: np.ndarray) -> Iterator[Finding]:
    """`excused` marks the frames of files that are in another unit."""
    data = survey.data
    for i in np.flatnonzero(placeholder_energies(survey)).tolist():
        survey.mask(i, "label-zero", "the energy is a placeholder, so it is masked", "energy")
    frames = np.flatnonzero(survey.usable("energy"))
    yield from _rounded(survey, frames)
    if len(frames) < 2:
        return
    counts = survey.composition[frames]
    total = np.clip(data.energy[frames], -1e100, 1e100)  # so that no square overflows
    fit = _robust_fit(counts, total / data.sizes[frames])
    if _given_per_atom(counts, total, data.sizes[frames]):
        yield finding(
            "energy-per-atom",
            "the energies do not grow with the number of atoms, so they look like energies per "
            "atom; multiply each by its frame's atom count",
        )
        return
    expected, residual = np.zeros((2, len(data)))
    expected[frames], residual[frames] = fit, total / data.sizes[frames] - fit
    judged = frames[~(excused | _explained(survey, residual))[frames]]
    yield from _judge(survey, energy_groups(survey, judged, residual), residual, expected)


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


def _formula(counts: np.ndarray) -> np.ndarray:
    """One number for each row of (frames, elements), equal where the proportions are."""
    weights = np.sqrt(np.pi + np.e * np.arange(counts.shape[1]))
    sums = np.concatenate([counts[block] @ weights for block in row_blocks(counts)])
    return (sums / counts.sum(axis=1)).round(10)


def _robust_fit(counts: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Least absolute deviations, by reweighting, through the median of each composition."""
    _, first, kind, count = np.unique(_formula(counts), True, True, True)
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
    return fit[kind]


def _given_per_atom(counts: np.ndarray, total: np.ndarray, sizes: np.ndarray) -> bool:
    """Whether the composition explains the energies far better undivided."""
    if sizes.max() < 1.25 * sizes.min() or len(total) < 3 + counts.shape[1]:
        return False
    divided, undivided = (_misfit(counts, values, sizes) for values in (total / sizes, total))
    return divided > 0.1 and undivided < min(0.15, divided / 3)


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
    handful = min(max(2, _STRAY_SHARE * len(survey.data)), len(main) / 3)
    for group in others:
        # A handful of frames apart from their own file are strays; any other group is a baseline.
        files, count = np.unique(survey.data.file_index[group], return_counts=True)
        if len(group) <= handful and (count <= np.maximum(1, file_size[files] / 4)).all():
            strays += group.tolist()
        else:
            baselines.append(group)
    levels = np.array([typical(residual[group]) for group in baselines])
    formula, widest = _formula(survey.composition), _widest(survey)
    familiar = np.isin(formula, formula[main])
    for i in sorted(strays):
        level = levels[np.argmin(np.abs(levels - residual[i]))]
        limit = BEYOND_CHEMISTRY if familiar[i] else widest
        yield from _stray(survey, i, residual[i] - level, expected[i] + level, limit)
    if baselines[1:]:
        named = [
            f"{shift:+.4g} for {survey.name(group)}"
            for shift, group in zip(levels - levels[0], baselines[:4], strict=False)
        ]
        certain = all(familiar[group].any() for group in baselines)
        caveat = "" if certain else " (compositions differ, so the shift may lie in other files)"
        yield finding(
            "energy-baselines",
            f"the energies fall on {len(baselines):,} baselines, in eV/atom: {'; '.join(named)}"
            f"{caveat}; label all frames with one method and unit, or shift them to one baseline",
        )


def _stray(
    survey: Survey, i: int, offset: float, expected: float, limit: float
) -> Iterator[Finding]:
    energy, size = survey.data.energy[i], survey.data.sizes[i]
    per_atom = size > 1 and abs(energy - expected) < 0.2 * abs(expected)
    message = (
        f"the energy is {energy:.7g} eV, where its composition suggests {expected * size:.7g} "
        f"({offset:+.3g} eV/atom off){', so it looks like an energy per atom' if per_atom else ''}"
    )
    if abs(offset) > limit:
        survey.reject(i, "energy-outlier", f"{message}; recompute or remove the frame")
    else:
        message += "; the frame is kept, but check that it converged"
        yield finding("energy-unusual", message, survey.data.origin(i))
