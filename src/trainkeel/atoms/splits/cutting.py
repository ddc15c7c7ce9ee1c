"""Deciding each sample's part, from its content: never from its row or the training seed."""

import numpy as np

from trainkeel.atoms.config import DataConfig
from trainkeel.atoms.offsets.compositions import spanning_rows
from trainkeel.atoms.splits.files import Parts
from trainkeel.atoms.splits.units import MIN_UNITS, Units, find_units
from trainkeel.atoms.structures import Structures
from trainkeel.base.console import log
from trainkeel.base.errors import InputError
from trainkeel.base.record import PARTS

#: Rare units stay in training, unless they make up more than this share of the data.
_RARE_SHARE = 0.2


def cut(
    data: Structures, config: DataConfig, given: Parts, hold_out: bool, needs_totals: bool = False
) -> Parts:
    """Split the data by `config`, and return the parts that are not empty.

    Args:
        given: Frames whose part is fixed, such as those that a starting model has seen.
        hold_out: Whether to take validation out of training.
        needs_totals: Training has to determine the total energy of every validation frame.
    """
    share, folds = config.valid_fraction if hold_out else 0.0, config.split.folds
    train, valid, test = (np.isin(np.arange(len(data)), given.get(part, ())) for part in PARTS)
    if share or folds:
        units = find_units(data, config.split)
        train, valid, test = _extend_to_units(units, train, valid, test)
        is_open = ~(train | valid | test)
    if folds:
        in_fold = _folds(units, folds)[units.of_frame] == config.split.fold
        # A fine-tune is there to learn its new frames, so they are never all kept out.
        if (is_open & ~in_fold).any():
            test |= is_open & in_fold
    if share:
        valid |= _hold_out(data, units, is_open & ~test, train, share, bool(valid.any()))
        if needs_totals:
            valid &= ~_needed_for_totals(data, units, ~(valid | test), valid)
    else:
        valid[:] = False
    if round(share * np.count_nonzero(~test)) and not valid.any():
        log.warning(
            "Nothing is held out for validation, so best means last. No sample can be spared "
            "that is unseen and apart from the others. Give --valid, or finer groups."
        )
    masks = {"train": ~(valid | test), "valid": valid, "test": test}
    return {name: np.flatnonzero(mask) for name, mask in masks.items() if mask.any()}


def _extend_to_units(units: Units, *masks: np.ndarray) -> list[np.ndarray]:
    """Add to each part the new frames of the units that it has some of.

    A trajectory that has grown is cut in other places, so a stretch may span parts, and each
    given frame keeps its part. A declared group goes whole to the first part that has some of it.
    """
    numbers = range(len(masks))
    by_unit = np.select([units.any_of(mask)[units.of_frame] for mask in masks], numbers, -1)
    by_frame = np.select(masks, numbers, -1)
    part = np.where((by_frame >= 0) & ~units.is_declared[units.of_frame], by_frame, by_unit)
    return [part == number for number in numbers]


def _folds(units: Units, count: int) -> np.ndarray:
    """Give each unit's fold. The folds are ranges of `position` with about as many frames."""
    total = len(units.sizes)
    if total < count:
        raise InputError(
            f"data.split.folds is {count}, but the groups or distinct samples number {total}. "
            "Give fewer folds, or train with none: without --folds, and data.split.folds=null."
        )
    order, rank = np.argsort(units.position), np.arange(total)
    sizes = units.sizes[order]
    fold = ((np.cumsum(sizes) - sizes / 2) * count / sizes.sum()).astype(int)
    # Large units must leave no fold empty.
    fold = np.minimum.accumulate(np.minimum(fold - rank, 0)) + rank
    return np.maximum(fold, count - total + rank)[np.argsort(order)]


def _hold_out(
    data: Structures,
    units: Units,
    is_open: np.ndarray,
    train: np.ndarray,
    share: float,
    has_valid: bool,
) -> np.ndarray:
    """Mark the frames of whole open units, up to about `share`, for validation.

    Training keeps a unit with each element, and of each file and kind that has several. One unit
    of any size is taken, unless there is some validation data already or it is the only one.
    """
    wanted = round(share * np.count_nonzero(is_open))
    has_element = np.zeros((len(units.sizes), len(data.elements)), dtype=bool)
    is_free_atom = train & (data.sizes == 1)  # which teaches nothing of its element
    frames, elements = np.nonzero(data.composition() * ~is_free_atom[:, None])
    has_element[units.of_frame[frames], elements] = True
    in_training = units.any_of(is_open | train)
    with_element = has_element[in_training].sum(axis=0)
    # Files and kinds are numbered together here, so that one count serves both.
    classes = 2 * units.classes.T + [0, 1]
    in_class = np.bincount(classes.ravel(), np.repeat(in_training, 2))
    must_stay = in_class >= MIN_UNITS

    candidates = np.flatnonzero(units.any_of(is_open))
    needs_one = not has_valid and len(candidates) > 1
    representatives, others = _candidate_order(units, candidates, wanted)
    held, count = np.zeros(len(units.sizes), dtype=bool), 0
    for turn, unit in enumerate([*representatives, *others]):
        if count >= wanted and turn >= len(representatives):
            break
        last_of_element = (with_element[has_element[unit]] < 2).any()
        last_of_class = (must_stay[classes[unit]] & (in_class[classes[unit]] < 2)).any()
        fits = (needs_one and not count) or count + units.sizes[unit] <= 2 * wanted
        if fits and not (last_of_element or last_of_class):
            with_element -= has_element[unit]
            in_class[classes[unit]] -= 1
            held[unit], count = True, count + units.sizes[unit]
    return held[units.of_frame]


def _candidate_order(
    units: Units, candidates: np.ndarray, wanted: int
) -> tuple[list[int], list[int]]:
    """List one unit of each file and kind that can spare it, and the others by their position."""
    sizes, is_rare = units.sizes[candidates], units.is_rare[candidates]
    goes_last = is_rare & (sizes[is_rare].sum() <= _RARE_SHARE * sizes.sum())
    # A unit that would more than double the share is the last resort.
    excess = np.where(sizes > 2 * wanted, sizes, 0)
    order = candidates[np.lexsort((units.position[candidates], goes_last, excess))]
    representatives: dict[int, None] = {}
    for row in units.classes[:, order]:
        _, first, counts = np.unique(row, return_index=True, return_counts=True)
        able = counts >= MIN_UNITS
        # Many small files would all be in validation, and too much of the data with them.
        if np.count_nonzero(able) <= 2 * wanted:
            representatives |= dict.fromkeys(order[np.sort(first[able])].tolist())
    return list(representatives), [unit for unit in order.tolist() if unit not in representatives]


def _needed_for_totals(
    data: Structures, units: Units, train: np.ndarray, valid: np.ndarray
) -> np.ndarray:
    """Mark the frames of validation units without which some offsets would be undetermined."""
    has_total = data.labelled if data.targets.size else data.has["energy"]
    held = np.flatnonzero(valid & has_total)
    held = held[np.argsort(units.position[units.of_frame[held]], kind="stable")]
    rows = np.concatenate([np.flatnonzero(train & has_total), held])
    needed = np.isin(np.arange(len(data)), rows[spanning_rows(data.composition()[rows])])
    return units.any_of(needed & valid)[units.of_frame]
