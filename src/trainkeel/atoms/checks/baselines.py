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
    stretches = (_stretches(own, judged, residual) for own in files[:_MOST_FILES_CUT])
    for sources in chain([files, by_kind], stretches):
        if len(sources) > 1 and (shifted := _shifted(survey, sources, judged, residual)):
            return shifted
    return []


def _stretches(frames: np.ndarray, judged: np.ndarray, residual: np.ndarray) -> list[np.ndarray]:
    """A file cut where its energies step, as where two files were joined; the longest first."""
    values = residual[own := frames[judged[frames]]]
    if len(own) < 4 * _WINDOW:
        return [frames]
    level = np.sort(sliding_window_view(values, _WINDOW), axis=1)[:, _WINDOW // 2]
    sudden = np.diff(values)[_WINDOW - 1 : len(values) - _WINDOW]
    step = np.minimum(np.abs(level[_WINDOW:] - level[:-_WINDOW]), np.abs(sudden))
    cuts = np.argsort(-step)[:_GAPS_TRIED]
    cuts = np.sort(cuts[step[cuts] > LEAST_SHIFT]) + _WINDOW
    return sorted(np.split(frames, np.searchsorted(frames, own[cuts])), key=len, reverse=True)


def _shifted(
    survey: Survey, sources: list[np.ndarray], judged: np.ndarray, residual: np.ndarray
) -> list[np.ndarray]:
    shifted, trusted = [], np.arange(0)
    for source in sources:
        own = source[judged[source]]
        if len(own) >= LEAST_FRAMES and len(trusted) >= LEAST_FRAMES:
            few = end_to_end(own, 16)
            distance, twin = _twins(survey, few, end_to_end(trusted, 256))
            alike = distance < 0.4
            # At a glance first, as a close look is dear.
            offset = typical((residual[few] - residual[twin])[alike])
            doubtful = alike.sum() >= LEAST_FRAMES and abs(offset) > LEAST_SHIFT
            if doubtful and shift_between(survey, few[alike], trusted, residual).certain:
                shifted.append(source)
                continue
        trusted = np.concatenate([trusted, end_to_end(own, 256)])
    return shifted
