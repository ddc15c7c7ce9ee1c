"""From a task's per-sample sums to a batch's loss, and to metrics over many batches."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from trainkeel.base.errors import InputError, suggest
from trainkeel.base.findings import Origin
from trainkeel.base.tensorfile import map_tensors
from trainkeel.engine.loader import Loader
from trainkeel.engine.sampler import PEERS, stream
from trainkeel.engine.task import Tally, Task
from trainkeel.guard.work import Diagnosis, Loss, Work

#: For each term: its sum over some samples, and the count to divide that by.
Sums = dict[str, tuple[Tensor, float]]


def term_sums(task: Task, samples: Sequence[Any]) -> Sums:
    device = next(task.model.parameters()).device
    terms: Mapping[str, Any] = task.loss(
        map_tensors(lambda tensor: tensor.to(device), task.collate(samples))
    )
    if not isinstance(terms, Mapping):
        raise InputError(f"Task.loss returned a {type(terms).__name__}. Return a dict of terms.")
    tallies = {name: (term.sums, 1.0) for name, term in terms.items() if isinstance(term, Tally)}
    terms = {name: term for name, term in terms.items() if name not in tallies}
    for name, term in terms.items():
        if term.shape != (len(samples),):
            raise InputError(
                f"Task.loss gave '{name}' the shape {tuple(term.shape)} for {len(samples)} "
                "samples. Return one sum for each sample, not a mean."
            )
    for name in (task.weights(1.0) or {}).keys() - terms.keys():
        raise InputError(
            f"Task.weights has '{name}', which Task.loss lacks. {suggest(name, terms)}"
        )
    counts = task.counts(samples)
    return tallies | {name: (t.sum(), counts.get(name, len(samples))) for name, t in terms.items()}


def weighted(means: Mapping[str, Any], weights: Mapping[str, float] | None) -> Any:
    """A term that has no labels in the batch has no mean, and adds nothing."""
    if weights is None:
        return sum(means.values())
    return sum(weight * means[name] for name, weight in weights.items() if name in means)


def _beside(total: Any, value: Tensor) -> Any:
    """A checkpoint's sums come back on the CPU."""
    return total.to(value.device) if isinstance(total, Tensor) else total


@dataclass
class Totals:
    """Sums and counts over batches. They stay on the device until they are read."""

    sums: dict[str, Any] = field(default_factory=dict)
    counts: dict[str, float] = field(default_factory=dict)

    def add(self, sums: Sums) -> None:
        for name, (value, count) in sums.items():
            self.sums[name] = value.detach().double() + _beside(self.sums.get(name, 0), value)
            self.counts[name] = self.counts.get(name, 0) + count

    def report(self, task: Task, rate: float = 0.0) -> dict[str, float]:
        """`loss` has the weights of the run's end, so that it is comparable over the whole run."""
        counted = ((name, self.sums[name], n) for name, n in self.counts.items() if n)
        means = {name: total if total.ndim else float(total) / n for name, total, n in counted}
        if not means.keys() & (means if (weights := task.weights(0.0)) is None else weights):
            return {**task.metrics(means)} if means else {}
        loss, objective = (weighted(means, task.weights(share)) for share in (0.0, rate))
        return {**task.metrics(means), "loss": loss, "objective": objective}


def evaluate(task: Task, data: Any, batches: Sequence[Sequence[int]], workers: int = 0) -> Totals:
    totals, modes = Totals(), [(module, module.training) for module in task.model.modules()]
    # With the weights frozen, autograd records nothing unless the loss takes its own derivatives.
    trained = [weight for weight in task.model.parameters() if weight.requires_grad]
    task.model.eval().requires_grad_(False)
    try:
        with (
            torch.set_grad_enabled(task.may_differentiate),
            Loader(data, batches, len(batches), workers) as loader,
        ):
            for number in range(len(batches)):
                totals.add(term_sums(task, loader[number]))
    finally:
        for module, mode in modes:
            module.training = mode
        for weight in trained:
            weight.requires_grad_(True)
    return totals


@dataclass
class TaskWork(Work):
    """Training samples by their index, with the learning rate at `rate` times its base value."""

    task: Task
    ids: list[int]
    rate: float
    #: The run's settings, for an incident's bundle.
    settings: Mapping[str, Any]
    certain_diagnosis = True

    def __post_init__(self) -> None:
        self.population = len(self.task.train)
        self.head, self._kin = self.task.head_of(self.ids[0])
        self.has_fast_path = self.task.fast

    def __len__(self) -> int:
        return len(self.ids)

    @cached_property
    def samples(self) -> list[Any]:
        return [self.task.train[i] for i in self.ids]

    @cached_property
    def counts(self) -> Mapping[str, float]:
        return self.task.counts(self.samples)

    def loss(self, positions: Sequence[int] | None = None) -> Loss:
        samples = self.samples if positions is None else [self.samples[i] for i in positions]
        sums = term_sums(self.task, samples)
        means = self._means({name: value for name, (value, _) in sums.items()})
        value = torch.as_tensor(weighted(means, self.task.weights(self.rate)))
        with torch.no_grad():
            watched = torch.as_tensor(weighted(means, self.task.weights(1.0)))
        return Loss(value, watched, map_tensors(Tensor.detach, sums))

    def piece_size(self) -> int | None:
        return self.task.piece_size(self.samples)

    def constant_loss(self) -> float | None:
        sums = self.task.constant_loss(self.samples)
        return None if sums is None else float(weighted(self._means(sums), self.task.weights(1.0)))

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
        return self.task.is_doubtful(self.samples)

    def plain(self) -> AbstractContextManager:
        return self.task.plain()

    def contents(self) -> dict[str, Any]:
        return {
            "batch": self.task.pack(self.samples),
            "config": self.settings,
            "rate": self.rate,
            "task": {"fast": self.task.fast, **self.task.state_dict()},
            **self.task.describe(),
        }
