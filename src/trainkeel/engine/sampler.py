"""The order of the data, as a function of the seed and the step. There is no state to save."""

import math
from bisect import bisect_right
from collections.abc import Callable, Sequence
from functools import lru_cache
from heapq import heapreplace
from typing import TypeVar, overload

import numpy as np

T = TypeVar("T")
#: Indices into a data set, and the batch size for them.
Group = tuple[Sequence[int], int]
#: The groups of this many steps are drawn at once.
_BLOCK = 4096


def stream(seed: int, *position: int) -> np.random.Generator:
    """Make a random generator that is independent for each position. The seed may be any size."""
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=position))


# The first part of a position says what the numbers are for.
GROUPS, ORDER, STEP, WEIGHTS, SPLIT, STATISTICS, _, AUGMENT, OTHERS = range(9)


def torch_seed(seed: int, *position: int) -> int:
    """Draw a seed for PyTorch from `stream`."""
    return int(stream(seed, *position).integers(2**63))


class Sampler:
    """Draws a group for each step, and takes its next batch. A used-up group is reshuffled.

    With one group this gives plain shuffled epochs.

    Args:
        groups: The samples of each group, and its batch size.
        seed: The run's seed.
        shares: The odds of each group. By default they follow its number of batches.
        repeats: How often each sample is in its group's shuffle, (n_samples,). This changes
            neither the groups' odds nor the steps of an epoch, so it makes no run longer.
    """

    def __init__(
        self,
        groups: Sequence[Group],
        seed: int,
        shares: Sequence[float] | None = None,
        repeats: np.ndarray | None = None,
    ) -> None:
        self.groups = groups
        self.seed = seed
        self._repeats = repeats
        self.batches = np.array([batch_count(group) for group in groups])
        weights = self.batches if shares is None else np.array(shares)
        self._shares = weights / weights.sum()
        drawn = self._shares > 0
        #: The steps in which every sample that can be drawn is expected at least once.
        self.epoch = math.ceil(round((self.batches[drawn] / self._shares[drawn]).max(), 6))
        if repeats is not None:
            self.batches = np.array([math.ceil(repeats.take(i).sum() / n) for i, n in groups])
        self._draws_before = [np.zeros(len(groups), dtype=np.int64)]  # at the start of each block
        self._block = lru_cache(maxsize=1)(self._draw_block)
        self._order = lru_cache(maxsize=2 * len(groups))(self._shuffle)

    def __getitem__(self, step: int) -> list[int]:
        """Give the indices of the batch that follows `step` earlier ones."""
        group, turn = self._turn(step) if len(self.groups) > 1 else (0, step)
        cycle, batch = divmod(turn, int(self.batches[group]))
        size = self.groups[group][1]
        return self._order(group, cycle)[batch * size : (batch + 1) * size].tolist()

    def _turn(self, step: int) -> tuple[int, int]:
        """Give the step's group, and how often that was drawn before."""
        block, place = divmod(step, _BLOCK)
        while len(self._draws_before) <= block:
            draws = self._block(len(self._draws_before) - 1)
            counts = np.bincount(draws, minlength=len(self.groups))
            self._draws_before.append(self._draws_before[-1] + counts)
        draws = self._block(block)
        group = int(draws[place])
        return group, int(self._draws_before[block][group] + (draws[:place] == group).sum())

    def _draw_block(self, block: int) -> np.ndarray:
        return stream(self.seed, GROUPS, block).choice(len(self.groups), _BLOCK, p=self._shares)

    def _shuffle(self, group: int, cycle: int) -> np.ndarray:
        order = stream(self.seed, ORDER, group, cycle).permutation(self.groups[group][0])
        return order if self._repeats is None else _repeated(order, self._repeats[order])


class InterleavedSampler(Sampler):
    """Draws every group's full batches once an epoch, in one random order."""

    def __init__(self, groups: Sequence[Sequence[int]], size: int, seed: int) -> None:
        super().__init__([(group, size) for group in groups], seed)
        self.batches = np.array([max(1, len(group) // size) for group in groups])
        self.epoch = int(self.batches.sum())
        turns = [(group, turn) for group, count in enumerate(self.batches) for turn in range(count)]
        self._turns = lru_cache(maxsize=2)(lambda n: stream(seed, GROUPS, n).permutation(turns))

    def _turn(self, step: int) -> tuple[int, int]:
        cycle, place = divmod(step, self.epoch)
        group, turn = self._turns(cycle)[place].tolist()
        return group, cycle * int(self.batches[group]) + turn


class PackedSampler(Sampler):
    """Draws shuffled epochs, and fills each batch until its cost would pass a limit."""

    def __init__(
        self, costs: np.ndarray, limit: int, seed: int, repeats: np.ndarray | None = None
    ) -> None:
        super().__init__([(range(len(costs)), 1)], seed, repeats=repeats)
        self._packed = lru_cache(maxsize=2)(lambda n: packed(self._shuffle(0, n), costs, limit))
        # Later epochs may have a few batches more or fewer.
        self.epoch = len(packed(self._shuffle(0, 0)[: len(costs)], costs, limit))
        self._starts = [0]

    def __getitem__(self, step: int) -> list[int]:
        while self._starts[-1] <= step:
            self._starts.append(self._starts[-1] + len(self._packed(len(self._starts) - 1)))
        cycle = bisect_right(self._starts, step) - 1
        return self._packed(cycle)[step - self._starts[cycle]]


class JoinedSampler(Sampler):
    """Joins several of another sampler's batches in each step, as if every rank drew its own."""

    def __init__(self, single: Sampler, count: int) -> None:
        self._single, self._count = single, count
        self.epoch = math.ceil(single.epoch / count)

    def __getitem__(self, step: int) -> list[int]:
        return [i for k in range(self._count) for i in self._single[step * self._count + k]]


class MixedSampler(Sampler):
    """Adds other samples to a sampler's batches. An epoch is still one of its own.

    Args:
        others: The samples to add, which are drawn in shuffled epochs of their own.
        per_step: How many are added to a batch on average.
    """

    def __init__(self, main: Sampler, others: Sequence[int], per_step: float, seed: int) -> None:
        self._main, self._per_step = main, per_step
        self._others = Sampler([(others, 1)], torch_seed(seed, OTHERS))
        self.epoch = main.epoch

    def __getitem__(self, step: int) -> list[int]:
        turns = range(int(step * self._per_step), int((step + 1) * self._per_step))
        return self._main[step] + list(dict.fromkeys(self._others[turn][0] for turn in turns))


def balance_batch(
    ids: Sequence[int], world_size: int, cost: Callable[[int], float]
) -> list[list[int]]:
    """Split a batch so that the ranks get similar total costs.

    Samples go, costliest first, to the least loaded rank.

    Returns:
        For each rank, sorted positions in `ids`.

    Example:
        >>> balance_batch([5, 2, 3], world_size=2, cost=float)
        [[0], [1, 2]]
    """
    if world_size == 1:
        return [list(range(len(ids)))]
    costs = [max(cost(i), 1) for i in ids]
    loads = [(0.0, rank) for rank in range(world_size)]
    shares: list[list[int]] = [[] for _ in range(world_size)]
    for position in sorted(range(len(ids)), key=lambda position: -costs[position]):
        load, rank = loads[0]
        heapreplace(loads, (load + costs[position], rank))
        shares[rank].append(position)
    return list(map(sorted, shares))


def packed(order: np.ndarray, costs: np.ndarray, limit: int) -> list[list[int]]:
    """Cut `order` into batches that cost at most `limit`. A costlier sample goes alone."""
    totals = np.concatenate([[0], np.cumsum(costs[order])])
    batches, start = [], 0
    while start < len(order):
        end = max(start + 1, int(np.searchsorted(totals, totals[start] + limit, "right")) - 1)
        batches.append(order[start:end].tolist())
        start = end
    return batches


def _repeated(order: np.ndarray, repeats: np.ndarray) -> np.ndarray:
    """Repeat each sample at even intervals, so that its copies fall in different batches."""
    place = np.repeat(np.arange(len(order)), repeats)
    turn = np.arange(len(place)) - (repeats.cumsum() - repeats)[place]
    times = (turn + place / len(order)) / repeats[place]
    return order[place[times.argsort(kind="stable")]]


def batch_count(group: Group) -> int:
    """Count a group's batches, including a last one that is not full."""
    return math.ceil(len(group[0]) / group[1])


def in_order(groups: Sequence[Group]) -> list[list[int]]:
    """Cut each group into batches, without shuffling."""
    return [
        [int(i) for i in indices[start : start + size]]
        for indices, size in groups
        for start in range(0, len(indices), size)
    ]


@overload
def spread(items: np.ndarray, limit: int | None) -> np.ndarray: ...
@overload
def spread(items: Sequence[T], limit: int | None) -> list[T]: ...
def spread(items: np.ndarray | Sequence[T], limit: int | None) -> np.ndarray | list[T]:
    """Take evenly spaced items: at most `limit` of them, but at least one.

    Example:
        >>> spread(range(10), 2)
        [2, 7]
    """
    count = len(items) if limit is None else min(len(items), max(limit, 1))
    positions = [(2 * i + 1) * len(items) // (2 * count) for i in range(count)]
    return items[positions] if isinstance(items, np.ndarray) else [items[i] for i in positions]
