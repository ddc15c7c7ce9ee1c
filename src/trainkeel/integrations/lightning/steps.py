"""The guard's phases around a pass and an update that Lightning makes itself."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from trainkeel.base.errors import InputError, is_out_of_memory
from trainkeel.guard.learner import Learner, Pass, random_state, set_random_state
from trainkeel.guard.state import GuardState
from trainkeel.guard.supervisor import Supervisor
from trainkeel.guard.user_work import Select
from trainkeel.integrations.lightning.batches import Part, Window
from trainkeel.integrations.lightning.loader import TellingLoader
from trainkeel.integrations.lightning.traceless import traceless


@dataclass
class LightningLearner(Learner):
    #: Lightning's own unscaling, hooks, clipping and step.
    update: Any = None

    def apply(self, cap: float | None, norm: float = math.inf) -> float:
        with self._capped(cap):
            self.update()
            return self.rate


class Steps:
    """Its `training_step` and `optimizer_step` wrap the strategy's."""

    def __init__(
        self,
        trainer: Any,
        state: GuardState,
        ids: Callable[[Any], Any] | None,
        select: Select | None,
    ) -> None:
        self.trainer, self.state, self.ids, self.select = trainer, state, ids, select
        self.learner: Any = state.learner
        self.supervisor = Supervisor(state)
        loader = trainer.train_dataloader
        self.loader: Any = loader if isinstance(loader, TellingLoader) else None
        self._clear()

    def _clear(self) -> None:
        self._parts: list[Part] = []
        #: For each part, the sum of its samples' losses.
        self._sums: list[Tensor] = []
        #: Lightning's pass does not count if it has met a quarantined sample, or has raised.
        self._void = False
        self._error: Exception | None = None

    def training_step(self, inner: Callable[..., Any], batch: Any, *rest: Any) -> Any:
        if self.trainer.fit_loop.epoch_loop.batch_idx % self.trainer.accumulate_grad_batches == 0:
            self._clear()  # Lightning zeroes the gradients here, even if no update has used them
        part = self._part(batch, rest)
        if not self._parts:
            self._begin(part)
        # A callback cannot skip a batch, so one that has nothing left is run and then ignored.
        used: Any = self.state.ledger.without_quarantined(part)
        self._void |= used is None
        used = used or part
        with self.learner.frozen_statistics(len(used) == 1 < len(part)):
            output = self._attempt(inner, batch if used is part else used.real(), *rest)
        if (loss := _loss_in(output)) is not None:
            self._parts.append(part)
            self._sums.append(loss.detach().reshape(()).float() * len(used))
        return output

    def optimizer_step(
        self, inner: Callable[..., Any], optimizer: Any, closure: Any, *rest: Any, **options: Any
    ) -> Any:
        loss = closure()
        self.learner.update = partial(inner, optimizer, _once(loss, optimizer), *rest, **options)
        if not self._parts:  # `training_step` has returned None
            return self.learner.update()
        with torch.enable_grad():
            good = self._judge()
        self._clear()
        if good:
            self.supervisor.apply(*good)
        else:
            optimizer.zero_grad()
            optimizer._opt_called = True  # or a scheduler takes a dropped first step for a mistake
        return loss

    def _begin(self, part: Part) -> None:
        gradients = [(weight, weight.grad) for weight in self.learner.parameters]
        self.supervisor.begin(self._window([part]))
        for weight, gradient in gradients:
            weight.grad = gradient
        self._start = self.learner.now()

    def _attempt(self, inner: Callable[..., Any], *arguments: Any) -> Any:
        """Some losses raise on NaN. The guard's own pass will tell, and raise any other error."""
        try:
            return inner(*arguments)
        except (RuntimeError, ValueError) as error:
            if self.learner.ranks.size > 1 or not self.state.acts or is_out_of_memory(error):
                raise
            self._error = error
            return self.learner.parameters[0].new_full((), math.nan).requires_grad_()

    def _judge(self) -> tuple[Any, Pass] | None:
        learner, window = self.learner, self._window(self._parts)
        work = self.state.ledger.admit(window)
        if work and (first := self._first_pass(len(work))):
            return self.supervisor.judge(work, (self._start, first))
        learner.rewind(self._start)
        known = len(self.state.ledger.incidents)
        good = self.supervisor.judge(work) if work else None
        if self._error and good and not self._void and len(self.state.ledger.incidents) == known:
            raise self._error  # from what a replay leaves out, such as `self.log`
        return good

    def _first_pass(self, samples: int) -> Pass | None:
        """The same on every rank."""
        mean = torch.stack(self._sums).sum() / samples
        own = self.learner.read(mean.expand(2).double(), [], self.learner.scaler)
        void = self._void or self._error is not None
        voids, passes = zip(*self.learner.ranks.gather((void, own)), strict=True)
        loss = sum(found.loss for found in passes)
        # Each rank has the averaged gradient. Lightning makes that of a short last window smaller.
        norm = sum(found.reading.norm for found in passes) / len(passes)
        norm *= self.trainer.accumulate_grad_batches / len(self._parts)
        return None if any(voids) else Pass(own.reading._replace(loss=loss, norm=norm), loss, [])

    def _window(self, parts: list[Part]) -> Window:
        dataset = self.loader.dataset if self.loader is not None else None
        population = len(dataset) if hasattr(dataset, "__len__") else None  # type: ignore[arg-type]
        return Window.over(self.learner.ranks, parts, population)

    def _part(self, batch: Any, rest: tuple) -> Part:
        indices = None if self.loader is None else self.loader.latest
        ids = self.ids(batch) if self.ids else indices and self.loader.ids(indices)
        return Part.make(partial(self._replay, rest), batch, ids, self.select, indices, self._fetch)

    def _fetch(self, indices: list[Any]) -> Any:
        """By the same way that the loader's batches come. It leaves the dropout as it was."""
        trainer, before = self.trainer, random_state()
        with _disable_current_modes():  # the guard's trace is about the model alone
            batch = trainer.precision_plugin.convert_input(self.loader.fetch(indices))
            batch = trainer.lightning_module._on_before_batch_transfer(batch, dataloader_idx=0)
            batch = trainer.strategy.batch_to_device(batch, dataloader_idx=0)
        set_random_state(before)
        return batch

    def _replay(self, rest: tuple, batch: Any, size: int) -> Tensor:
        module = self.trainer.lightning_module
        with (
            traceless(module),
            self.learner.frozen_statistics(size == 1),
            self.trainer.precision_plugin.train_step_context(),
        ):
            loss = _loss_in(module.training_step(batch, *rest))
        return torch.zeros((), device=module.device) if loss is None else loss.reshape(())


def _loss_in(output: Any) -> Tensor | None:
    loss = output.get("loss") if isinstance(output, Mapping) else output
    return loss if isinstance(loss, Tensor) else None


def _once(loss: Any, optimizer: Any) -> Callable[[], Any]:
    """A closure for a pass that is over."""
    losses = [loss]

    def closure() -> Any:
        if not losses:
            name = type(optimizer).__name__
            raise InputError(f"GuardCallback: {name} runs its own passes, which cannot be judged.")
        return losses.pop()

    return closure
