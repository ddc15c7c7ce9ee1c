"""How far a potential's labels are from what their peers make plausible.

From a score of 1, a label is a suspect. Each test's score is the least of its conditions, each
over its threshold, and a label's score is that of the test that it fails most.
"""

from functools import partial

import numpy as np

from trainkeel.atoms.audit.marks import PotentialMarks
from trainkeel.atoms.audit.peers import MIN_SAMPLES, NEAR, NEAREST, Peers, score_among_peers
from trainkeel.atoms.structures import Frame, Structures

#: Errors below these are no fault, whatever the peers' are: in eV/Å, and twice in eV/atom.
_FORCE_FLOOR, _ENERGY_FLOOR, _VIRIAL_FLOOR = 0.02, 0.001, 0.05
#: In the peers' own deviations.
_FAR = 6.0
#: From the middle of the peers' errors, in widths of their whole range.
_APART = 1.4
#: An energy's error must also be this many times the usual one of the whole set.
_ENERGY_RATIO = 4.0
#: Another baseline takes so many frames, up to this novelty, whose errors agree to this share.
_BASELINE, _NOVEL, _SPREAD = 5, 2.0, 0.4
#: Forces are suspect at this many times their peers' error. Far less is enough if a large share
#: of the labels is something that no multiple of the model's forces has.
_ERROR_RATIO, _FOREIGN_RATIO, _FOREIGN_SHARE = 4.0, 1.7, 0.35
#: From this cosine, labels have the pattern of the model's forces, and their slope means something.
_ALIKE = 0.85
#: Below this cosine they have none of it, if both are so many times the peers' error.
_UNRELATED, _STRONG = 0.5, 2.5
#: A slope must differ from 1 by the first factor, as a model falls short of the hardest collisions.
#: One beyond the second needs no peers, as a model that has the pattern is never so far off.
_SLOPE_FACTOR, _SURE_FACTOR = 1.4, 1.75
#: So many independent forces do not share a pattern by chance.
_FREE_FORCES = 5


@np.errstate(all="ignore")
def potential_scores(
    marks: PotentialMarks, data: Structures, traits: np.ndarray, is_trained: np.ndarray
) -> np.ndarray:
    """Score each frame's energy, forces and virial, as (n_frames, 3). A missing label gets 0."""
    floor = _force_floor(marks)
    kinds = [traits, np.log(floor + np.nan_to_num(marks.model))]
    tests = [
        (marks.energy_error, partial(_of_energies, marks.energy_error, is_trained)),
        (marks.error, partial(_of_forces, marks, floor, is_trained)),
        (marks.virial_error, partial(_of_virials, marks.virial_error, is_trained)),
    ]
    energy, forces, virial = (score_among_peers(t, kinds, np.isfinite(e)) for e, t in tests)
    energy = np.maximum(energy, _on_another_baseline(marks, kinds))
    return np.column_stack([energy, np.maximum(forces, _of_scale(marks, data, floor)), virial])


def _force_floor(marks: PotentialMarks) -> float:
    """Lower the floor for a set whose forces are all weak, such as a noble gas."""
    known = marks.label[marks.label > 0]
    return min(_FORCE_FLOOR, float(np.quantile(known, 0.9)) / 10) if len(known) else _FORCE_FLOOR


def _of_energies(error: np.ndarray, is_trained: np.ndarray, peers: Peers) -> np.ndarray:
    """The model is off alike for frames of one kind, so what counts is the error less theirs."""
    error, usual = _centred(error, peers.is_witness)
    deviation = np.abs(error - peers.median(error, NEAREST))
    scale = np.max([peers.upper(deviation), peers.median(deviation, NEAREST)], axis=0)
    scale = np.maximum(scale, usual / 2) * peers.novelty
    # In a hard kind of frame, a gap beside all of the peers is surer than their quartile.
    middle, width = peers.scatter(error, NEAR)
    apart = np.abs(error - middle) / (_APART * np.maximum(width, _FAR * usual) * peers.novelty)
    score = np.maximum(deviation / (_FAR * scale), apart)
    score = np.minimum(score, np.abs(error) / (_ENERGY_RATIO * usual))
    return score / peers.handicap(deviation + usual / 2, is_trained)


def _centred(error: np.ndarray, is_sound: np.ndarray) -> tuple[np.ndarray, float]:
    """Take out the offset that wrong energies give the model. Also give the usual error then."""
    error = error - np.median(error[is_sound])
    return error, float(np.median(np.abs(error[is_sound]))) + _ENERGY_FLOOR


def _on_another_baseline(marks: PotentialMarks, kinds: list[np.ndarray]) -> np.ndarray:
    """Find many energies that are off alike, and that so hide each other among their peers."""
    scores, is_known = np.zeros(len(marks.error)), np.isfinite(marks.energy_error)
    if np.count_nonzero(is_known) < MIN_SAMPLES:
        return scores
    error, usual = _centred(marks.energy_error, is_known)
    if np.count_nonzero(is_far := np.abs(error) > _FAR * usual) < _BASELINE:
        return scores
    peers = Peers(kinds, is_known)
    # A frame of a hard kind is far from its peers, or has forces that are hard too.
    is_far &= ~((peers.novelty > _NOVEL) | (marks.error > 2 * peers.median(marks.error)))
    for side in (is_far & (sign * error > 0) for sign in (1, -1)):
        if np.count_nonzero(side) >= _BASELINE:
            side &= np.abs(error / np.median(error[side]) - 1) < _SPREAD
            # Wrong frames are strewn among sound ones, where those of a hard kind keep together.
            is_strewn = peers.median(np.abs(error), NEAR) < np.abs(error) / 4
            if np.count_nonzero(side & is_strewn) >= max(_BASELINE, np.count_nonzero(side) / 2):
                scores[side] = np.abs(error[side]) / (_FAR * usual)
    return scores


def _of_virials(error: np.ndarray, is_trained: np.ndarray, peers: Peers) -> np.ndarray:
    error = (error + _VIRIAL_FLOOR) / peers.handicap(error + _VIRIAL_FLOOR, is_trained)
    return error / (_FAR * peers.upper(error) * peers.novelty)


def _of_forces(
    marks: PotentialMarks, floor: float, is_trained: np.ndarray, peers: Peers
) -> np.ndarray:
    handicap = peers.handicap(marks.error + floor, is_trained)
    usual = handicap * peers.median(marks.error) + floor
    leeway = np.where(is_trained, np.sqrt(peers.novelty), peers.novelty)

    def excess(error: np.ndarray, ratio: float) -> np.ndarray:
        """Compare errors in the logarithm, and for the size of the forces that they are of."""
        level = np.log((error + floor) / (handicap * (floor + marks.model / 10)))
        deviation = level - peers.median(level, NEAR)
        limit = np.maximum(_FAR * peers.median(np.abs(deviation)), np.log(ratio)) * leeway
        return np.exp(deviation - limit)

    foreign = marks.label * np.sqrt(1 - marks.likeness**2)
    is_foreign = [
        excess(foreign, _FOREIGN_RATIO),
        foreign / usual,
        foreign / (_FOREIGN_SHARE * marks.label),
    ]
    deviation = np.abs(marks.slope - peers.median(marks.slope, NEAR))
    is_scaled = [
        deviation / (_FAR * handicap * peers.median(deviation) * leeway),
        np.log(_factors(marks.slope)) / np.log(_SLOPE_FACTOR),
        np.abs(marks.slope - 1) * marks.model / (usual / 2 + floor),
        np.where(marks.likeness > _ALIKE, np.inf, 0),
    ]
    # A model's forces cancel, so the net force is the labels' own error, however hard the frame.
    is_drifting = [marks.drift / (usual / 2), marks.drift / (10 * peers.upper(marks.drift))]
    # Where many peers are wrong too, their deviations hide even forces of another frame.
    weaker = np.minimum(marks.label, marks.model)
    is_unrelated = [(1 - marks.likeness) / (1 - _UNRELATED), weaker / (_STRONG * usual * leeway)]
    tests = [[excess(marks.error, _ERROR_RATIO)], is_foreign, is_scaled, is_drifting, is_unrelated]
    return np.max([np.nan_to_num(np.min(conditions, axis=0)) for conditions in tests], axis=0)


def _of_scale(marks: PotentialMarks, data: Structures, floor: float) -> np.ndarray:
    """Find forces of the right pattern and the wrong size, even if all their peers have it too."""
    scores = np.zeros(len(data))
    has_pattern = (marks.likeness > _ALIKE) & (np.maximum(marks.label, marks.model) > 5 * floor)
    if not has_pattern.any():
        return scores
    # A model that has yet to learn the size of most forces is further off for some.
    limit = _SURE_FACTOR * _factors(np.median(marks.slope[has_pattern])) ** 2
    factors = _factors(marks.slope) / limit
    for i in np.flatnonzero(has_pattern & (factors >= 1)).tolist():
        scores[i] = factors[i] * (_free_forces(data[i]) >= _FREE_FORCES)
    return scores


def _factors(slopes: np.ndarray | np.floating) -> np.ndarray:
    """Give the factor by which a slope is off, either way. The wrong sign counts as a large one."""
    return np.where(slopes > 0, np.maximum(slopes, 1 / slopes), 20)


def _free_forces(frame: Frame) -> float:
    """Count the forces that matter and are no images of each other, by the participation ratio."""
    assert frame.forces is not None
    sizes = np.linalg.norm(frame.forces, axis=1)
    squares = np.unique(np.round(50 * sizes / np.sqrt(np.mean(sizes**2)))) ** 2
    return float(squares.sum() ** 2 / np.square(squares).sum())
