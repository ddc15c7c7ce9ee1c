"""A task's batch, as the guard sees it."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple, Self

import torch
from torch import Tensor

from trainkeel.base.findings import Origin
from trainkeel.base.ranks import ALONE, Ranks
from trainkeel.base.settings import Tree
from trainkeel.base.tensorfile import map_tensors
from trainkeel.engine.config import EngineConfig
from trainkeel.engine.loader import Samples, read
from trainkeel.engine.objective import Sums, Value, term_sums, weighted
from trainkeel.engine.plan import Plan
from trainkeel.engine.task import FLOOR, MARKS, ComputeMode, Task
from trainkeel.guard.batch import Diagnosis, GuardedBatch, Loss


class Piece(NamedTuple):
    """What a pass over some of a batch's samples gives, beside their loss."""

    ids: list[int]
    sums: Sums
    marks: Tensor | None


@dataclass
class TaskBatch(GuardedBatch):
    """Some training samples of a task, and the way to their loss."""

    task: Task
    plan: Plan
    #: The samples' indices in the training data.
    ids: list[int]
    #: The learning rate as a fraction of its base value, which the loss's weights follow.
    rate: float
    ranks: Ranks = ALONE
    #: The samples that have been read, by their index. The others are read when first needed.
    loaded: Mapping[int, object] = field(default_factory=dict)
    #: The weights of the labels of the samples that are turned down, by their index.
    turned_down: Mapping[int, Sequence[float]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        task, heads = self.task, self.plan.heads
        self.population = len(task.train)
        self.head = next((name for name in heads if self.ids[0] in heads[name]), "")
        self.has_fast_path = task.compute_mode != ComputeMode()
        self.is_linear = task.is_linear
        loaded = dict(self.loaded)
        for index in self.turned_down.keys() & self.ids:
            sample = loaded[index] if index in loaded else read(task.train, index)
            loaded[index] = task.turned_down(sample, self.turned_down[index])
        self.samples = Samples(task.train, self.ids, loaded)

    @classmethod
    def standalone(cls, task: Task, ids: Sequence[int], rate: float) -> Self:
        """Make a batch outside any run, such as to replay it."""
        return cls(task, Task.plan(task, EngineConfig()), list(ids), rate)

    def __len__(self) -> int:
        return len(self.ids)

    def shares(self, count: int) -> list[list[int]]:
        return self.plan.shares(tuple(self.ids), count)

    @cached_property
    def _local_samples(self) -> list[object]:
        return [self.samples[i] for i in self.shares(self.ranks.size)[self.ranks.rank]]

    @cached_property
    def _counts(self) -> Mapping[str, float]:
        return self.task.counts(self.samples)

    def loss(self, positions: Sequence[int] | None = None) -> Loss:
        task = self.task
        if positions is None:
            positions = range(len(self))
        sums = term_sums(task, [self.samples[i] for i in positions])
        marks, _ = sums.pop(MARKS, (None, 0))
        weights, steady = task.weights(self.rate), task.weights(1.0)
        used = sums.keys() if weights is None or steady is None else {*weights, *steady, FLOOR}
        means = self._means({name: value for name, (value, _) in sums.items() if name in used})
        value = torch.as_tensor(weighted(means, weights))
        watched = value.detach()
        with torch.no_grad():
            if steady != weights:
                watched = torch.as_tensor(weighted(means, steady))
            if FLOOR in means:
                watched = watched - means[FLOOR]
        # Inputs that were differentiated by are leaves too, and their gradients would be waste.
        weights_only = bool(task.differentiates_inputs)
        piece = Piece([self.ids[i] for i in positions], map_tensors(Tensor.detach, sums), marks)
        return Loss(value, watched, piece, weights_only)

    def piece_size(self) -> int | None:
        return self.plan.piece_size(self._local_samples)

    def constant_loss(self) -> float | None:
        local = self._local_samples
        parts = self.ranks.each(lambda: self.task.constant_loss(local) if local else {})
        if any(sums is None for sums in parts):
            return None
        weights = self.task.weights(1.0)
        return sum(float(weighted(self._means(sums), weights)) for sums in parts if sums)

    def _means(self, sums: Mapping[str, Value]) -> dict[str, Value]:
        """Divide sums over any of the samples by the counts of the whole batch."""
        counts = {name: self._counts.get(name, len(self)) for name in sums}
        return {name: sums[name] / count for name, count in counts.items() if count}

    def take(self, positions: Sequence[int]) -> Self:
        return self.recall([self.ids[i] for i in positions])

    def keep(self) -> list[int]:
        return self.ids

    def recall(self, kept: list[int]) -> Self:
        return replace(self, ids=kept)

    def origin(self, position: int) -> Origin:
        return Origin(*self.task.origin(self.ids[position]))

    def diagnose(self, position: int) -> Diagnosis | None:
        return self.task.diagnose(self.samples[position])

    def certain_culprits(self) -> list[int]:
        return [i for i in range(len(self)) if self.diagnose(i)]

    def is_doubtful(self) -> bool:
        def finds_a_fault() -> bool:
            return any(self.task.diagnose(sample, quick=True) for sample in self._local_samples)

        return any(self.ranks.each(finds_a_fault))

    @contextmanager
    def plain(self) -> Iterator[None]:
        before, self.task.compute_mode = self.task.compute_mode, ComputeMode()
        try:
            yield
        finally:
            self.task.compute_mode = before

    def contents(self) -> Tree:
        fast_path, autocast = self.task.compute_mode
        return {
            **self.task.describe(list(self.samples)),
            "config": self.plan.config.stored(),
            "rate": self.rate,
            "task": {"fast": fast_path, "half": autocast is not None, **self.task.state_dict()},
        }
