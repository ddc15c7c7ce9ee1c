"""From a task's per-sample sums to a batch's loss, and to metrics over many batches."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from trainkeel.base.errors import InputError, is_out_of_memory, suggest
from trainkeel.base.tensorfile import cpu_copy, map_tensors
from trainkeel.engine.loader import Loader
from trainkeel.engine.task import Tally, Task

#: For each term: its sum over some samples, and the count to divide that by.
Sums = dict[str, tuple[Tensor, float]]


def term_sums(task: Task, samples: Sequence[Any]) -> Sums:
    device = next(task.model.parameters()).device
    batch = map_tensors(lambda tensor: tensor.to(device), task.collate(samples))
    with torch.autocast(device.type, task.autocast) if task.autocast else nullcontext():
        terms: Mapping[str, Any] = task.loss(batch)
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

    @classmethod
    def of(cls, parts: Sequence["Totals"]) -> "Totals":
        totals = cls()
        for part in parts:
            totals.add({name: (value, part.counts[name]) for name, value in part.sums.items()})
        return totals

    def on_cpu(self) -> "Totals":
        return Totals(cpu_copy(self.sums), self.counts)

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


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Evaluation mode for a while. Each module then gets its own mode back."""
    modes = [(module, module.training) for module in model.modules()]
    try:
        model.eval()
        yield
    finally:
        for module, mode in modes:
            module.training = mode


def evaluate(task: Task, data: Any, batches: Sequence[Sequence[int]], workers: int = 0) -> Totals:
    totals = Totals()
    # With the weights frozen, autograd records nothing unless the loss takes its own derivatives.
    trained = [weight for weight in task.model.parameters() if weight.requires_grad]
    task.model.requires_grad_(False)
    try:
        with (
            evaluating(task.model),
            torch.set_grad_enabled(task.may_differentiate),
            Loader(data, batches, len(batches), workers) as loader,
        ):
            for number in range(len(batches)):
                _add_in_pieces(totals, task, loader[number])
    finally:
        for weight in trained:
            weight.requires_grad_(True)
    return totals


def _add_in_pieces(totals: Totals, task: Task, samples: Sequence[Any]) -> None:
    try:
        totals.add(term_sums(task, samples))
        return
    except (RuntimeError, MemoryError) as error:
        if len(samples) == 1 or not is_out_of_memory(error):
            raise
    for half in (samples[: len(samples) // 2], samples[len(samples) // 2 :]):
        _add_in_pieces(totals, task, half)
