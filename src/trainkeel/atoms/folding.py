"""Atoms that a model cannot tell apart need to be computed only once.

Two atoms of one element are alike if their bonds look the same to the model, and lead to atoms
that are alike in turn. In every layer of any depth they then have the same features.
"""

from collections.abc import Callable
from functools import wraps
from typing import NamedTuple, TypeVar
from weakref import WeakKeyDictionary

import numpy as np

from trainkeel.atoms.neighbours import Pairs
from trainkeel.atoms.structures import Frame

T = TypeVar("T")

#: Values that count as equal lie within this many tolerances.
_WIDEST = 4


class Kinds(NamedTuple):
    of_atom: np.ndarray  # (atoms,)
    of_pair: np.ndarray  # (pairs,) numbered in the order of the centre's kind
    atoms: np.ndarray  # one atom of each kind
    pairs: np.ndarray  # one pair of each kind


def find_kinds(frame: Frame, pairs: Pairs, looks: np.ndarray, tolerance: float) -> Kinds:
    """`looks` is (pairs, k): what the model sees of each, to within `tolerance`."""
    look = np.zeros(len(looks), dtype=np.int64)
    for column in looks.T:
        look = _classes(look * len(look) + _clusters(column, tolerance))
    span, kind, before = look.max(initial=0) + 1, _classes(frame.symbols), 0
    while (count := kind.max() + 1) > before:  # tell atoms apart until nothing more does
        signature = _scramble(-1 - kind)
        np.add.at(signature, pairs.centre, _scramble(kind[pairs.neighbour] * span + look))
        kind, before = _classes(signature), count
    ends = kind[pairs.centre] * count + kind[pairs.neighbour]
    _, first, of_pair = np.unique(_classes(ends) * span + look, True, True)
    arrays = kind, of_pair, np.unique(kind, return_index=True)[1], first
    return Kinds(*(array.astype(np.int32) for array in arrays))


def cached(function: Callable[[Frame, Pairs], T]) -> Callable[[Frame, Pairs], T]:
    """Keeps a result for as long as the frame's neighbour list is kept."""
    results: WeakKeyDictionary[Pairs, dict[bytes, T]] = WeakKeyDictionary()

    @wraps(function)
    def lookup(frame: Frame, pairs: Pairs) -> T:
        known, key = results.setdefault(pairs, {}), frame.symbols.tobytes()
        if key not in known:
            known[key] = function(frame, pairs)
        return known[key]

    return lookup


@cached
def translations(frame: Frame, pairs: Pairs) -> Kinds | None:
    """The kinds for any model, which differ from the atoms only in a perfect supercell."""
    kinds = find_kinds(frame, pairs, pairs.vectors(frame), tolerance=1e-7)
    return kinds if len(kinds.atoms) < len(frame) and pairs.closest > 1e-3 else None


def _classes(values: np.ndarray) -> np.ndarray:
    return np.unique(values, return_inverse=True)[1]


def _clusters(values: np.ndarray, tolerance: float) -> np.ndarray:
    """Cut at the gaps. Rounding to a grid would part equal values that lie on one of its lines."""
    order, numbers = np.argsort(values), np.zeros(len(values), dtype=np.int64)
    ordered = values[order]
    gap = np.diff(ordered, prepend=-np.inf) > tolerance
    # Thousands of slightly different values leave no gap, so a long run is cut into pieces too.
    piece = (ordered - ordered[gap][gap.cumsum() - 1]) // (_WIDEST * tolerance)
    numbers[order] = np.cumsum(gap | (np.diff(piece, prepend=0) != 0)) - 1
    return numbers


def _scramble(values: np.ndarray) -> np.ndarray:
    """SplitMix64. Sums of these tell multisets apart, but for one time in 2⁶⁴."""
    x = values.astype(np.uint64) + np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        x = (x ^ x >> np.uint64(shift)) * np.uint64(factor)
    return x ^ x >> np.uint64(31)
