"""Groups of frames whose energies differ by more than their structures do."""

import numpy as np

from trainkeel.atoms.checks.survey import Survey, end_to_end, typical

BEYOND_CHEMISTRY = 12.0  # eV/atom; the largest cohesive energy is under 9
OTHER_PHASE = 2.0  # eV/atom; more than lies between two phases of like density
_REACTION = 5.0  # eV/atom; likewise between two arrangements of a molecule
_LEAST_GAP = 0.05  # eV/atom; the heat of melting ice is 0.02
_GAPS_TRIED = 6


def energy_groups(survey: Survey, frames: np.ndarray, residual: np.ndarray) -> list[np.ndarray]:
    """Cuts the frames at each gap in energy that their structures do not account for."""
    frames = frames[np.argsort(residual[frames], kind="stable")]
    gaps = np.diff(residual[frames])
    cuts = np.flatnonzero(gaps > BEYOND_CHEMISTRY).tolist()
    lesser = np.flatnonzero((gaps > _LEAST_GAP) & (gaps <= BEYOND_CHEMISTRY))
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
    difference = _traits(survey, frames)[:, None] - _traits(survey, pool)
    distance = np.nan_to_num(np.abs(difference).max(axis=2), nan=np.inf, posinf=np.inf)
    distance[frames[:, None] == pool] = np.inf
    return distance.min(axis=1), pool[distance.argmin(axis=1)]


def _traits(survey: Survey, frames: np.ndarray) -> np.ndarray:
    """Density, compression, heat and composition, scaled so that 0.1 is a slight change."""
    return np.column_stack(
        [
            3 * np.log1p(survey.coordination[frames]),
            3 * np.log(survey.closest[frames]),
            np.log1p(survey.median_force[frames]),
            5 * survey.composition[frames] / survey.data.sizes[frames, None],
        ]
    )
