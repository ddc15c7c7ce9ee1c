"""Groups of frames whose energies differ by more than their structures do."""

from itertools import chain

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from trainkeel.atoms.checks.survey import LEAST_FRAMES, Survey, end_to_end, typical
from trainkeel.atoms.checks.twins import LEAST_SHIFT, shift_between, trait_distances

BEYOND_CHEMISTRY = 12.0  # eV/atom; the largest cohesive energy is under 9
OTHER_PHASE = 2.0  # eV/atom; more than lies between two phases of like density
_REACTION = 5.0  # eV/atom; likewise between two arrangements of a molecule
_GAPS_TRIED = 6
_MOST_KINDS = 64
_MOST_FILES_CUT = 4
_LEAST_STRETCH = 8  # frames
_ALIKE = 0.4  # a distance of traits
_GLANCED_SLOPE = 0.5  # eV/atom that such a distance of 1 accounts for, at the least
_WINDOW = 5  # frames


def energy_groups(survey: Survey, frames: np.ndarray, residual: np.ndarray) -> list[np.ndarray]:
    """Cuts the frames at each gap in energy that their structures do not account for."""
    frames = frames[np.argsort(residual[frames], kind="stable")]
    gaps = np.diff(residual[frames])
    cuts = np.flatnonzero(gaps > BEYOND_CHEMISTRY).tolist()
    lesser = np.flatnonzero((gaps > LEAST_SHIFT) & (gaps <= BEYOND_CHEMISTRY))
    for k in lesser[np.argsort(-gaps[lesser])[:_GAPS_TRIED]].tolist():
        start = max((cut + 1 for cut in cuts if cut < k), default=0)
        end = min((cut + 1 for cut in cuts if cut > k), default=len(frames))
        few, many = sorted((frames[start : k + 1], frames[k + 1 : end]), key=len)
        if _only_energy_differs(survey, few, many, residual):
            cuts.append(k)
    return np.split(frames, np.sort(np.array(cuts, dtype=int)) + 1)


def _only_energy_differs(
    survey: Survey, few: np.ndarray, many: np.ndarray, residual: np.ndarray
) -> bool:
    """Whether `few` have twins among `many`, yet not their energy. A melt has none in a crystal."""
    if len(many) < 8:
        return False
    few, many = end_to_end(few, 32), end_to_end(many, 256)
    own = end_to_end(many, 32)
    distance, twin = _twins(survey, few, many)
    own_distance, own_twin = _twins(survey, own, many)
    offset = typical(np.abs(residual[few] - residual[twin]))
    # The larger the offset, the more unlike the structures would have to be to account for it.
    if offset > (OTHER_PHASE if survey.data.pbc[few].all() else _REACTION):
        return typical(distance) < 0.3 * offset
    scatter = float(np.quantile(np.abs(residual[own] - residual[own_twin]), 0.9))
    if len(few) >= _LEAST_STRETCH:  # too many for strays, and they get a closer look
        return typical(distance) <= max(0.05, 2 * typical(own_distance)) and offset > 2 * scatter
    alike = typical(distance) <= min(0.15, max(0.05, 2 * typical(own_distance)))
    return alike and offset > (6 + 150 / len(many)) * scatter  # few frames understate the scatter


def _twins(survey: Survey, frames: np.ndarray, pool: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each frame, how unlike it the most similar other frame of the pool is, and that frame."""
    distance = trait_distances(survey, frames, pool)
    return distance.min(axis=1), pool[distance.argmin(axis=1)]


def shifted_sources(survey: Survey, frames: np.ndarray, residual: np.ndarray) -> list[np.ndarray]:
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
    cuts = np.argsort(-step)[:_GAPS_TRIED]
    cuts = np.sort(cuts[step[cuts] > max(LEAST_SHIFT, step.max() / 2)]) + _WINDOW
    return sorted(np.split(frames, np.searchsorted(frames, own[cuts])), key=len, reverse=True)


def _shifted(
    survey: Survey, sources: list[np.ndarray], judged: np.ndarray, residual: np.ndarray, least: int
) -> list[np.ndarray]:
    """Each source of at least `least` frames is held against the larger ones that passed."""
    shifted, shifts, trusted = [], [], np.arange(0)
    for source in sources:
        own = source[judged[source]]
        enough = min(len(own), len(trusted)) >= least
        if enough and (shift := _certain_shift(survey, end_to_end(own, 24), trusted, residual)):
            shifted.append(source)
            shifts.append(shift)
            continue
        trusted = np.concatenate([trusted, end_to_end(own, 256)])
    if not shifted:
        return []
    # Once a shift is certain, a source that is too small or too odd to show one may share it.
    level, known = residual.copy(), [sources[0], *shifted]
    for source, shift in zip(shifted, shifts, strict=True):
        level[source] -= shift
    pool = np.concatenate([end_to_end(source[judged[source]], 256) for source in known])
    for source in sources:
        if len(few := end_to_end(source[judged[source]], 16)) and not any(
            source is k for k in known
        ):
            offset = typical(residual[few] - level[_twins(survey, few, pool)[1]])
            shifted += [source] * any(abs(offset / shift - 1) < 0.5 for shift in shifts)
    # The largest source may be the odd one out.
    others = [source for source in sources if not any(source is k for k in shifted)]
    outnumbered = sum(map(len, shifted)) > sum(map(len, others)) and np.std(shifts) < 0.2 * abs(
        shifts[0]
    )
    return others if outnumbered else shifted


def _certain_shift(
    survey: Survey, frames: np.ndarray, trusted: np.ndarray, residual: np.ndarray
) -> float:
    """In eV/atom, or 0. At a glance first, as a close look is dear."""
    distance, twin = _twins(survey, frames, end_to_end(trusted, 256))
    alike = distance < _ALIKE
    if np.count_nonzero(alike) < LEAST_FRAMES:
        return 0.0
    offset = typical((residual[frames] - residual[twin])[alike])
    if abs(offset) < LEAST_SHIFT + _GLANCED_SLOPE * typical(distance[alike]):
        return 0.0
    shift = shift_between(
        survey, frames if alike.mean() > 0.7 else frames[alike], trusted, residual
    )
    return shift.offset if shift.certain else 0.0
