"""Gaps among the energies that the structures do not account for."""

import numpy as np

from trainkeel.atoms.checks.composition import BEYOND_CHEMISTRY, OTHER_PHASE
from trainkeel.atoms.checks.survey import Survey, end_to_end, typical
from trainkeel.atoms.checks.twins import LEAST_SHIFT, glanced_twins

_REACTION = 5.0  # eV/atom; more than lies between two arrangements of a molecule
_GAPS_TRIED = 6
_MANY = 8  # frames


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
    if len(many) < _MANY:
        return False
    few, many = end_to_end(few, 32), end_to_end(many, 256)
    own = end_to_end(many, 32)
    distance, twin = glanced_twins(survey, few, many)
    own_distance, own_twin = glanced_twins(survey, own, many)
    offset = typical(np.abs(residual[few] - residual[twin]))
    # The larger the offset, the more unlike the structures would have to be to account for it.
    if offset > (OTHER_PHASE if survey.data.pbc[few].all() else _REACTION):
        return typical(distance) < 0.3 * offset
    scatter = float(np.quantile(np.abs(residual[own] - residual[own_twin]), 0.9))
    if len(few) >= _MANY:  # too many for strays, and they get a closer look
        return typical(distance) <= max(0.05, 2 * typical(own_distance)) and offset > 2 * scatter
    alike = typical(distance) <= min(0.15, max(0.05, 2 * typical(own_distance)))
    return alike and offset > (6 + 150 / len(many)) * scatter  # few frames understate the scatter
