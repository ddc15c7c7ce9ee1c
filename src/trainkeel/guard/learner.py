"""One update in two halves, so that the guard can judge between them."""

import math
import random
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm, _NormBase

from trainkeel.base.errors import InputError
from trainkeel.base.ranks import ALONE, Ranks
from trainkeel.guard.history import Reading
from trainkeel.guard.trace import Trace
from trainkeel.guard.work import Work
from trainkeel.optim.clipping import Clipping


class Pass(NamedTuple):
    """A forward and backward pass over a batch. Its gradients are in the parameters."""

    reading: Reading
    loss: float
    outputs: list[Any]  # one for each piece


#: A pass that raised an error on meeting a NaN.
FAILED = Pass(Reading(math.nan, math.nan), math.nan, [None])


class Moment(NamedTuple):
    """All that a forward pass can change: buffers and the random state."""

    buffers: list[Tensor | None]
    random: dict[str, Any]


@dataclass
class Learner:
    model: nn.Module
    optimizer: torch.optim.Optimizer
    scaler: torch.amp.GradScaler | None = None
    clip: Callable[[Iterable[Tensor]], Any] | None = None
    accumulate: int = 1
    #: The most samples known to fit in memory, once a batch has not.
    fits: int | None = None
    ranks: Ranks = ALONE

    def __post_init__(self) -> None:
        if self.scaler is not None and not self.scaler.is_enabled():
            self.scaler = None
        #: By name, each buffer's module and its key there, in the order of a `Moment`.
        self.buffers = {
            f"{path}.{key}".lstrip("."): (module, key)
            for path, module in self.model.named_modules()
            for key in module._buffers
        }
        self._norms: list[Any] = [
            m for m in self.model.modules() if isinstance(m, _NormBase) and m.track_running_stats
        ]

    @property
    def parameters(self) -> list[Tensor]:
        return [p for group in self.optimizer.param_groups for p in group["params"]]

    def piece_size(self, work: Work) -> int:
        """The same on every rank."""
        most = max(map(len, work.shares(self.ranks.size)))
        if not work.divisible:
            return most
        return min(math.ceil(most / self.accumulate), self.fits or most)

    def backward(self, work: Work, *, scaled: bool = True, trace: Trace | None = None) -> Pass:
        """Fresh gradients for the batch, still multiplied by the scaler's factor if `scaled`.

        Every rank takes its share, and all end with the same gradients, statistics and reading.
        """
        self.optimizer.zero_grad()
        scaler = self.scaler if scaled else None
        total = self.parameters[0].new_zeros(2, dtype=torch.float64)
        outputs: list[Any] = []
        if self.ranks.size == 1:
            self._pass(work, scaler, trace, total, outputs)
        else:
            self._together(partial(self._pass, work, scaler, trace, total, outputs), total)
        return self.read(total, outputs, scaler)

    def read(self, total: Tensor, outputs: list[Any], scaler: Any) -> Pass:
        """Of a pass that has left its gradients, and its loss and watched loss in `total`."""
        norm = _norm([p.grad for p in self.parameters if p.grad is not None], total)
        # A fault in running statistics shows in no training loss, so it rides on the norm.
        if statistics := [b for m in self._norms for b in (m.running_mean, m.running_var)]:
            norm = norm + 0 * torch.cat(statistics).sum(dtype=torch.float64).to(norm)
        if scaler:
            norm = norm / scaler.scale(torch.ones_like(norm))
        value, watched, length = torch.cat([total, norm[None]]).tolist()  # the step's one host read
        return Pass(Reading(watched if math.isfinite(value) else value, length), value, outputs)

    def _pass(
        self, work: Work, scaler: Any, trace: Trace | None, total: Tensor, outputs: list[Any]
    ) -> bool:
        """Adds this rank's losses to `total`. Returns whether it had any sample."""
        if not (own := work.shares(self.ranks.size)[self.ranks.rank]):
            return False
        size = min(self.piece_size(work), work.piece_size() or len(own))
        for piece in work.pieces(own, size):
            loss = work.loss(piece if len(piece) < len(work) else None)
            if trace:
                trace.start_backward(loss.value)
            if loss.value.requires_grad:
                (scaler.scale(loss.value) if scaler else loss.value).backward(inputs=loss.leaves)
            elif not torch.is_grad_enabled():
                raise InputError("Guard.step was called under torch.no_grad(). Call it outside.")
            if trace:
                trace.end_backward(p.grad for p in self.parameters)
            total += torch.stack([loss.value.detach(), loss.watched.detach()]).to(total)
            outputs.append(loss.outputs)
        return True

    def _together(self, own_pass: Callable[[], bool], total: Tensor) -> None:
        """First the ranks learn whether any has failed. Only then do they wait for gradients."""
        weights = self.parameters
        statistics = [b for m in self._norms for b in (m.running_mean, m.running_var)]
        before = [values.clone() for values in statistics]

        def report() -> tuple:
            worked, counts = own_pass(), [m.num_batches_tracked.cpu() for m in self._norms]
            return worked, [p.grad is not None for p in weights], total.cpu(), counts

        reports = self.ranks.each(report)
        worked, reached, totals, (counts, *_) = zip(*reports, strict=True)
        total.copy_(torch.stack(totals).sum(dim=0))
        gradients = []
        for weight, *flags in zip(weights, *reached, strict=True):
            if any(flags):  # a head that no rank has used stands still
                weight.grad = (
                    torch.zeros_like(weight) if weight.grad is None else weight.grad.to_dense()
                )
                gradients.append(weight.grad)
        moves = [(now - was) / sum(worked) for now, was in zip(statistics, before, strict=True)]
        self.ranks.add_up(gradients + moves)
        for now, was, move in zip(statistics, before, moves, strict=True):
            now.copy_(was + move)
        for norm in self._norms:  # a rank's own count depends on its pieces
            norm.num_batches_tracked.copy_(counts.pop(0))

    def apply(self, cap: float | None, norm: float = math.inf) -> float:
        """Clip and step, at no more than the rate `cap`. Returns the rate used."""
        if self.clip and not (isinstance(self.clip, Clipping) and self.clip._spares(norm)):
            if self.scaler:
                self.scaler.unscale_(self.optimizer)
            self.clip(self.parameters)
        with self._capped(cap):
            if self.scaler:
                self.scaler.step(self.optimizer)
                self.scaler.update()
            else:
                self.optimizer.step()
            return self.rate

    @property
    def rate(self) -> float:
        return max(float(group.get("lr") or 0) for group in self.optimizer.param_groups)

    @contextmanager
    def _capped(self, cap: float | None) -> Iterator[None]:
        """Groups keep their ratios, and a scheduler never sees the cap."""
        if cap is None or self.rate <= cap:
            yield
            return
        factor = cap / self.rate
        rates = [(group, group["lr"]) for group in self.optimizer.param_groups]
        for group, rate in rates:
            group["lr"] = rate * factor
        try:
            yield
        finally:
            for group, rate in rates:
                group["lr"] = rate

    def is_lonely(self, part: Work, whole: Work) -> bool:
        """Whether cutting the batch leaves a rank with one sample, too few for batch norm."""
        if not self._norms or len(part) == len(whole):
            return False
        alone = [1 in map(len, work.shares(self.ranks.size)) for work in (part, whole)]
        return alone == [True, False]

    @contextmanager
    def frozen_statistics(self, frozen: bool) -> Iterator[None]:
        """Batch norm uses its stored statistics, so that samples do not affect each other."""
        norms = [m for m in self._norms if isinstance(m, _BatchNorm) and m.training] * frozen
        for norm in norms:
            norm.training = False
        try:
            yield
        finally:
            for norm in norms:
                norm.training = True

    def now(self) -> Moment:
        buffers = [module._buffers[name] for module, name in self.buffers.values()]
        return Moment([None if b is None else b.clone() for b in buffers], random_state())

    def rewind(self, moment: Moment) -> None:
        self.set_buffers(moment.buffers)
        set_random_state(moment.random)

    @torch.no_grad()
    def set_buffers(self, saved: list[Tensor | None]) -> None:
        for (module, name), value in zip(self.buffers.values(), saved, strict=True):
            live = module._buffers[name]
            if live is not None and value is not None and live.shape == value.shape:
                live.copy_(value)
            elif value is None:
                module._buffers[name] = None
            else:  # a cache that has grown since
                device = self.parameters[0].device if live is None else live.device
                module._buffers[name] = value.to(device, copy=True)


def _norm(gradients: list[Tensor], like: Tensor) -> Tensor:
    squares = [like.new_zeros(())]
    small = []  # for which the calls would cost more than the sums
    for gradient in gradients:
        if gradient.dtype is torch.float32 and not gradient.is_sparse and gradient.numel() <= 2**14:
            small.append(gradient)
            continue
        values = gradient.coalesce().values() if gradient.is_sparse else gradient
        values = (torch.view_as_real(values) if values.is_complex() else values).reshape(-1)
        values = values.float() if values.element_size() < 4 else values
        squares.append(values.dot(values).to(like))  # several times faster than `norm` on a CPU
    if small:
        norms = [norm.to(like.device) for norm in torch._foreach_norm(small)]
        squares.append(torch.stack(norms).to(like).square().sum())
    return torch.stack(squares).sum().sqrt()


def random_state() -> dict[str, Any]:
    return {
        "torch": torch.get_rng_state(),
        "cuda": torch.cuda.get_rng_state() if torch.cuda.is_initialized() else None,
        "numpy": np.random.get_state(legacy=False),
        "python": random.getstate(),
    }


def set_random_state(state: dict[str, Any]) -> None:
    torch.set_rng_state(state["torch"])
    if state["cuda"] is not None and torch.cuda.is_available():
        torch.cuda.set_rng_state(state["cuda"])
    np.random.set_state(state["numpy"])
    random.setstate(state["python"])
