"""Groups of frames whose energies differ by more than their structures do."""

from collections.abc import Iterator
from itertools import chain

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from trainkeel.atoms.checks.codes import finding
from trainkeel.atoms.checks.composition import BEYOND_CHEMISTRY, OTHER_PHASE, widest_residual
from trainkeel.atoms.checks.cures import cure
from trainkeel.atoms.checks.readings import Change
from trainkeel.atoms.checks.survey import LEAST_FRAMES, Survey, end_to_end, typical
from trainkeel.atoms.checks.twins import LEAST_SHIFT, glanced_twins, is_compressed, shift_between
from trainkeel.base.findings import Finding, merged_cure

_MOST_CUTS = 6
_MOST_KINDS = 64
_MOST_FILES_CUT = 4
_LEAST_STRETCH = 8  # frames
_ALIKE = 0.4  # a distance of traits
_GLANCED_SLOPE = 0.5  # eV/atom that such a distance of 1 accounts for, at the least
_STEADY_SLOPE = 3.0  # the same for a distance that all the frames share
_WINDOW = 5  # frames


def check_baselines(
    survey: Survey, groups: list[np.ndarray], residual: np.ndarray
) -> Iterator[Finding]:
    """Of the groups that gaps in the energy part, and of the files."""
    judged = np.concatenate(groups)
    apart = _shifted_sources(survey, judged, residual)
    apart = apart or list(_beyond_gaps(survey, groups, residual))
    if not apart or not len(main := np.setdiff1d(judged, np.concatenate(apart))):
        return
    shifts = [
        shift_between(survey, np.intersect1d(group, judged), main, residual).offset
        for group in apart
    ]
    named = [
        f"{shift:+.4g} for {survey.name(g)}" for shift, g in zip(shifts, apart[:3], strict=False)
    ]
    settings: Change = {}
    for shift, group in zip(shifts, apart, strict=True):
        change = _one_baseline(survey, group, shift)
        settings = merged_cure(settings, cure(survey.data, group, change))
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
        if abs(offset) > OTHER_PHASE and is_compressed(survey, high, low, residual):
            continue
        familiar = np.isin(survey.formula[group], survey.formula[main]).any()
        limit = BEYOND_CHEMISTRY if familiar else widest_residual(survey)
        if abs(offset) > limit or shift_between(survey, group, main, residual).certain:
            # With the rest of each file that is mostly in it, such as its compressed cells.
            ours, theirs = (np.bincount(file[g], minlength=file.max() + 1) for g in (group, main))
            yield np.union1d(group, np.flatnonzero((ours > 8 * theirs)[file]))


def _one_baseline(survey: Survey, group: np.ndarray, shift: float) -> Change:
    """A measured shift is never exact, so it is the cure only for frames with no forces."""
    if survey.has["forces"][group].mean() > 0.95:
        return {"energies": "ignore"}
    whole = np.isin(survey.data.file_index, survey.data.file_index[group]).sum() == len(group)
    if not whole:
        return {}  # a wrong unit, or phases far apart, would split one file in the same way
    declared = survey.data.read_as["files"].get(survey.data.origin(group[0]).file or "", {})
    before = declared.get("shift", 0.0)
    return {"shift": round((before if isinstance(before, float) else 0.0) - shift, 5)}


def _shifted_sources(survey: Survey, frames: np.ndarray, residual: np.ndarray) -> list[np.ndarray]:
    """Files, config types or stretches on another baseline than the larger ones, gap or no gap.

    Each comes with all of its frames, though only those among `frames` are judged.
    """
    judged = np.zeros(len(residual), dtype=bool)
    judged[frames] = True
    files = [own for _, own in survey.parts]
    kinds = np.unique([kind or "" for kind in survey.data.kinds], return_inverse=True)[1]
    by_kind = [np.flatnonzero(kinds == k) for k in np.argsort(-np.bincount(kinds))[:_MOST_KINDS]]
    # A stretch is chosen for its energies, so it takes more frames to show anything.
    stretches = (
        (_stretches(own, judged, residual), _LEAST_STRETCH) for own in files[:_MOST_FILES_CUT]
    )
    for sources, least in chain([(files, LEAST_FRAMES), (by_kind, LEAST_FRAMES)], stretches):
        if len(sources) > 1 and (shifted := _shifted(survey, sources, judged, residual, least)):
            return shifted
    return []


def _stretches(frames: np.ndarray, judged: np.ndarray, residual: np.ndarray) -> list[np.ndarray]:
    """A file cut where its energies step, as where two files were joined; the longest first."""
    values = residual[own := frames[judged[frames]]]
    if len(own) < 2 * _LEAST_STRETCH:
        return [frames]
    level = np.sort(sliding_window_view(values, _WINDOW), axis=1)[:, _WINDOW // 2]
    sudden = np.diff(values)[_WINDOW - 1 : len(values) - _WINDOW]
    step = np.minimum(np.abs(level[_WINDOW:] - level[:-_WINDOW]), np.abs(sudden))
    cuts = np.argsort(-step)[:_MOST_CUTS]
    cuts = np.sort(cuts[step[cuts] > max(LEAST_SHIFT, step.max() / 2)]) + _WINDOW
    return sorted(np.split(frames, np.searchsorted(frames, own[cuts])), key=len, reverse=True)


def _shifted(
    survey: Survey, sources: list[np.ndarray], judged: np.ndarray, residual: np.ndarray, least: int
) -> list[np.ndarray]:
    """Each source of at least `least` frames is held against the larger ones that passed."""
    samples = [end_to_end(source[judged[source]], 256) for source in sources]
    shifts: dict[int, float] = {}
    trusted = np.arange(0)
    for k, own in enumerate(samples):
        enough = min(len(own), len(trusted)) >= least
        if enough and (shift := _certain_shift(survey, end_to_end(own, 24), trusted, residual)):
            shifts[k] = shift
        else:
            trusted = np.concatenate([trusted, own])
    if not shifts:
        return []
    apart = {*shifts, *_sharing(survey, samples, shifts, residual)}
    # The largest source may be the odd one out.
    values, sizes = np.array(list(shifts.values())), np.array(list(map(len, sources)))
    if 2 * sizes[list(apart)].sum() > sizes.sum() and values.std() < 0.2 * abs(values.mean()):
        apart = set(range(len(sources))) - apart
    return [sources[k] for k in sorted(apart)]


def _sharing(
    survey: Survey, samples: list[np.ndarray], shifts: dict[int, float], residual: np.ndarray
) -> Iterator[int]:
    """Once a shift is certain, a source that is too small or too odd to show one may share it."""
    level = residual.copy()
    for k, shift in shifts.items():
        level[samples[k]] -= shift
    pool = np.concatenate([samples[k] for k in (0, *shifts)])
    for k, own in enumerate(samples):
        if k and k not in shifts and len(few := end_to_end(own, 16)):
            offset = typical(residual[few] - level[glanced_twins(survey, few, pool)[1]])
            if any(abs(offset / shift - 1) < 0.5 for shift in shifts.values()):
                yield k


def _certain_shift(
    survey: Survey, frames: np.ndarray, trusted: np.ndarray, residual: np.ndarray
) -> float:
    """In eV/atom, or 0. At a glance first, as a close look is dear."""
    distance, twin = glanced_twins(survey, frames, end_to_end(trusted, 256))
    alike = distance < _ALIKE
    if np.count_nonzero(alike) < LEAST_FRAMES:
        return 0.0
    offset = typical((residual[frames] - residual[twin])[alike])
    usual = typical(distance[alike])
    if abs(offset) < LEAST_SHIFT + _GLANCED_SLOPE * usual:
        return 0.0
    # Frames that are more like each other than like their twins differ from those in one way.
    excess = usual - typical(glanced_twins(survey, frames, frames)[0][alike])
    if abs(offset) < LEAST_SHIFT + _STEADY_SLOPE * excess:
        return 0.0
    frames = frames if alike.mean() > 0.7 else frames[alike]
    shift = shift_between(survey, frames, trusted, residual)
    return shift.offset if shift.certain else 0.0
