"""The units of a split: sets of frames that always stay on one side of it."""

from dataclasses import dataclass

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from trainkeel.atoms.config import SplitConfig
from trainkeel.atoms.splits.stretches import stretches
from trainkeel.atoms.structures import Structures
from trainkeel.atoms.structures.groups import factorize, formula_numbers, reduced_formulas
from trainkeel.base.record import fingerprints_of

#: A file or kind with fewer units than this cannot spare one for validation.
MIN_UNITS = 3


@dataclass(frozen=True)
class Units:
    """What a split may not cut: copies, a stretch of a trajectory, a group or a composition.

    A stratum is a file's units of one kind and formula.
    """

    #: The unit of each frame, (n_frames,). The other arrays have an entry for each unit.
    of_frame: np.ndarray
    #: The number of frames.
    sizes: np.ndarray
    #: From 0 to 1. Any range of it holds about the same share of every stratum.
    position: np.ndarray
    #: Whether its stratum has few units.
    is_rare: np.ndarray
    #: The numbers of its file and of its kind, (2, n_units).
    classes: np.ndarray
    #: Whether it is a group that the user declared.
    is_declared: np.ndarray

    def any_of(self, mask: np.ndarray) -> np.ndarray:
        """Tell for each unit whether `mask`, (n_frames,), is true for any of its frames."""
        return np.bincount(self.of_frame, mask, len(self.sizes)) > 0


def find_units(data: Structures, config: SplitConfig) -> Units:
    """Link the frames that belong together, and put the units into a pseudo-random order."""
    prints, frames = data.fingerprints(with_state=False), np.arange(len(data))
    originals, keys = prints.originals(), prints.values.copy()
    names = data.file_index.tolist() if config.by_file else data.groups
    is_named = np.array([name is not None for name in names])
    named, free = np.flatnonzero(is_named), np.flatnonzero((originals == frames) & ~is_named)
    group = factorize([names[i] for i in named])

    first_of_group = named[np.unique(group, return_index=True)[1]]
    links = [(frames, originals), (named, first_of_group[group])]
    if config.by_composition:
        formulas = fingerprints_of(reduced_formulas(data))
        _, first_of_formula, formula = np.unique(formulas, return_index=True, return_inverse=True)
        links.append((frames, first_of_formula[formula]))
    links += [(run[1:], run[:-1]) for run in stretches(data, free, keys)]
    ends = tuple(np.concatenate(side) for side in zip(*links, strict=True))
    graph = coo_array((np.ones(len(ends[0])), ends), shape=(len(data), len(data)))
    of_frame = connected_components(graph, directed=False)[1]

    if not config.by_file:  # a group keeps its part when it gains a frame
        keys[named] = fingerprints_of(str(names[i]) for i in named)
    if config.by_composition:
        keys, is_named = formulas, np.ones(len(data), dtype=bool)
    draws = _splitmix64(keys, config.seed or 0)
    # Each unit is represented by its frame of the lowest draw.
    order = np.lexsort((prints.values, draws, of_frame))
    first = order[np.diff(of_frame[order], prepend=-1) != 0]
    classes = np.array([data.file_index, factorize(data.kinds)])[:, first]
    traits = np.vstack([classes, formula_numbers(data)[first]])
    strata = np.unique(traits, axis=1, return_inverse=True)[1]
    position, is_rare = _positions(strata, draws[first]), np.bincount(strata)[strata] < MIN_UNITS
    is_declared = np.bincount(of_frame, is_named) > 0
    return Units(of_frame, np.bincount(of_frame), position, is_rare, classes, is_declared)


def _splitmix64(keys: np.ndarray, seed: int) -> np.ndarray:
    """Draw numbers of uint64 that depend on the keys and the seed alone."""
    x = keys.view(np.uint64) + fingerprints_of([str(seed)]).view(np.uint64)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        x = (x ^ (x >> np.uint64(shift))) * np.uint64(factor)
    return x ^ (x >> np.uint64(31))


def _positions(strata: np.ndarray, draws: np.ndarray) -> np.ndarray:
    """Spread each stratum's units evenly from 0 to 1, in the order of their draws."""
    order, counts = np.lexsort((draws, strata)), np.bincount(strata)
    starts = np.cumsum(counts) - counts
    rank = np.empty(len(strata))
    rank[order] = np.arange(len(strata)) - np.repeat(starts, counts)
    # Without a shift of its own, a small stratum would never reach the ends of the range.
    shift = (draws[order[starts]] % np.uint64(2**32)) / 2**32
    return (rank + shift[strata]) / counts[strata]
