"""Whether a fine-tune's labels lie on the baseline of the model that it starts from.

A model's error on new kinds of structure looks like another code's reference energy. But such an
error comes with errors in the forces, and differs from frame to frame. A baseline does neither.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from trainkeel.atoms.offsets.compositions import open_directions
from trainkeel.atoms.structures import Frame, Structures

#: In eV/atom. A smaller shift is soon learnt, and a larger one is beyond any model's error.
_NEGLIGIBLE, _CERTAIN = 0.02, 1.5
#: A new baseline is this many times the scatter that is left once it is subtracted.
_MARGIN = 4
#: In Å: the energy error of an atom that a unit of force error explains. On surfaces, clusters and
#: other phases that a model had not seen, it was up to half the first. The second is for frames
#: that are like the model's training frames.
_LEVER, _FAMILIAR_LEVER = 4.0, 0.5
#: In eV/Å. A frame with no force above the first, such as a perfect crystal, cannot show the error
#: of the model's forces, which is then taken to be the second.
_MIN_FORCE, _ASSUMED_FORCE_ERROR = 0.02, 0.125
#: The share of the frames that still fit, if the baseline has not moved.
_STILL_FIT = 0.25
#: Fewer unfamiliar frames than this are fitted exactly by any shift, and so prove little.
_ENOUGH_FRAMES = 6


class OffsetShift(NamedTuple):
    """How a fine-tune changes the offsets of its starting model."""

    shifts: np.ndarray  # (n_elements,), eV
    is_new_baseline: bool


def fit_offset_shift(
    sample: Structures,
    predicted: Sequence[Mapping[str, np.ndarray]],
    counts: np.ndarray,
    known: np.ndarray,
    was_trained: np.ndarray,
    is_familiar: np.ndarray,
    is_new_baseline: bool | None = None,
) -> OffsetShift:
    """Refit all offsets if the baseline is new, and otherwise only the undetermined ones.

    Args:
        predicted: The starting model's outputs for each frame of the sample.
        counts: The sample's atom counts, (n_frames, n_elements).
        known: The compositions whose total energies that model has learnt, (k, n_elements).
        was_trained: For each frame, whether that model was trained on it.
        is_familiar: For each frame, whether that model was trained on structures like it.
        is_new_baseline: The answer, if the user has given it.
    """
    errors = (sample.energy - np.array([p["energy"] for p in predicted])) / sample.sizes
    usable = np.flatnonzero(sample.has["energy"] & np.isfinite(errors))
    if not len(usable):
        return OffsetShift(np.zeros(counts.shape[1]), is_new_baseline=False)
    shares, errors = counts[usable] / sample.sizes[usable, None], errors[usable]
    # What the model left open is fitted in any case. That changes no energy that it had learnt.
    directions = open_directions(known)
    changes = shares @ directions
    changes[np.abs(changes) < 1e-9] = 0
    filled, moved = directions @ _median_fit(changes, errors), _median_fit(shares, errors)
    before, after = np.abs(errors - shares @ filled), np.abs(errors - shares @ moved)

    # The decision rests on the frames that the model knows best.
    is_learnt = ~changes.any(axis=1)
    is_enough = is_learnt.sum() >= min(_ENOUGH_FRAMES, len(usable) / 2)
    is_certain = is_learnt.any() and np.quantile(before[is_learnt], _STILL_FIT) > _CERTAIN
    tiers = [
        (is_learnt & was_trained[usable], 0.0),
        (is_learnt & is_familiar[usable], _FAMILIAR_LEVER),
        (is_learnt & (is_enough or is_certain), _LEVER),
        (np.ones_like(is_learnt), _LEVER),
    ]
    chosen, lever = next((mask, lever) for mask, lever in tiers if mask.any())
    force_errors = [_force_error(sample[i], predicted[i]["forces"]) for i in usable[chosen]]
    explained = max(_MARGIN * np.median(after[chosen]), lever * np.median(force_errors))
    threshold = np.clip(explained, _NEGLIGIBLE, _CERTAIN)
    if is_new_baseline is None:
        is_new_baseline = bool(np.quantile(before[chosen], _STILL_FIT) > threshold)
    return OffsetShift(moved if is_new_baseline else filled, is_new_baseline)


def _force_error(frame: Frame, predicted: np.ndarray) -> float:
    """Give the RMS error of a force component, in eV/Å."""
    if frame.forces is None or not (np.abs(frame.forces) > _MIN_FORCE).any():
        return _ASSUMED_FORCE_ERROR
    return np.sqrt(np.mean((predicted - frame.forces)[frame.force_labels] ** 2))


def _median_fit(rows: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Solve by least absolute deviations, so that the majority of the frames decides."""
    weights = np.ones(len(rows))
    for _ in range(40):
        solution = np.linalg.lstsq(rows * weights[:, None], values * weights, rcond=1e-9)[0]
        weights = np.maximum(np.abs(values - rows @ solution), 1e-4) ** -0.5
    return solution
