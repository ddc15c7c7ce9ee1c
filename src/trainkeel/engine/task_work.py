"""A task's batch, as the guard sees it."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from trainkeel.base.findings import Origin
from trainkeel.base.ranks import ALONE, Ranks
from trainkeel.base.tensorfile import map_tensors
from trainkeel.engine.loader import Samples
from trainkeel.engine.objective import term_sums, weighted
from trainkeel.engine.sampler import PEERS, shares, stream
from trainkeel.engine.task import Task
from trainkeel.guard.work import Diagnosis, Loss, Work


@dataclass
class TaskWork(Work):
    """Training samples by their index, with the learning rate at `rate` times its base value."""

    task: Task
    ids: list[int]
    rate: float
    #: The run's settings, for an incident's bundle.
    settings: Mapping[str, Any]
    ranks: Ranks = ALONE
    #: Samples that have been read, by their index.
    ready: Mapping[int, Any] = field(default_factory=dict)
    certain_diagnosis = True

    def __post_init__(self) -> None:
        self.population = len(self.task.train)
        self.head, self._kin = self.task.head_of(self.ids[0])
        self.has_fast_path = self.task.fast or self.task.autocast is not None
        self.is_linear = self.task.is_linear
        self.samples = Samples(self.task.train, self.ids, self.ready)
        self._shares: dict[int, list[list[int]]] = {}

    def __len__(self) -> int:
        return len(self.ids)

    def shares(self, count: int) -> list[list[int]]:
        if count not in self._shares:
            self._shares[count] = shares(self.ids, self.task.cost, count)
        return self._shares[count]

    @cached_property
    def _own(self) -> list[Any]:
        return [self.samples[i] for i in self.shares(self.ranks.size)[self.ranks.rank]]

    @cached_property
    def counts(self) -> Mapping[str, float]:
        return self.task.counts(self.samples)

    def loss(self, positions: Sequence[int] | None = None) -> Loss:
        samples = [self.samples[i] for i in (range(len(self)) if positions is None else positions)]
        sums = term_sums(self.task, samples)
        means = self._means({name: value for name, (value, _) in sums.items()})
        value = torch.as_tensor(weighted(means, self.task.weights(self.rate)))
        with torch.no_grad():
            watched = torch.as_tensor(weighted(means, self.task.weights(1.0)))
        return Loss(value, watched, map_tensors(Tensor.detach, sums), self.task.leaves())

    def piece_size(self) -> int | None:
        return self.task.piece_size(self._own)

    def constant_loss(self) -> float | None:
        parts = self.ranks.each(lambda: self.task.constant_loss(self._own) if self._own else {})
        if any(sums is None for sums in parts):
            return None
        weights = self.task.weights(1.0)
        return sum(float(weighted(self._means(sums), weights)) for sums in parts if sums)

    def _means(self, sums: Mapping[str, Any]) -> dict[str, Any]:
        counts = {name: self.counts.get(name, len(self)) for name in sums}
        return {name: sums[name] / count for name, count in counts.items() if count}

    def take(self, positions: Sequence[int]) -> "TaskWork":
        return self.recall([self.ids[i] for i in positions])

    def keep(self) -> list[int]:
        return self.ids

    def recall(self, kept: list[int]) -> "TaskWork":
        return replace(self, ids=kept)

    def peers(self, count: int) -> list[Work]:
        random, kin = stream(0, PEERS, self.ids[0]), self._kin
        draws = random.integers(kin.start, kin.stop, size=(max(count, 0), 2))
        pairs = ([i for i in pair if i not in self.ids] for pair in draws.tolist())
        return [self.recall(pair) for pair in pairs if len(pair) == 2]

    def origin(self, position: int) -> Origin:
        return Origin(*self.task.origin(self.ids[position]))

    def diagnose(self, position: int) -> Diagnosis | None:
        return self.task.diagnose(self.samples[position])

    def is_doubtful(self) -> bool:
        return any(self.ranks.each(lambda: bool(self._own) and self.task.is_doubtful(self._own)))

    def plain(self) -> AbstractContextManager:
        return self.task.plain()

    def contents(self) -> dict[str, Any]:
        return {
            "batch": self.task.pack(list(self.samples)),
            "config": self.settings,
            "rate": self.rate,
            "task": {
                "fast": self.task.fast,
                "half": self.task.autocast is not None,
                **self.task.state_dict(),
            },
            **self.task.describe(),
            **self.task.for_replay(),
        }
