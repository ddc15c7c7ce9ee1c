"""Learning rates as functions of the step: the number of updates already applied."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, SupportsFloat, SupportsIndex, get_args

from trainkeel.base.errors import InputError
from trainkeel.optim.arguments import check_choice, convert, count, rate, share, span, whole

Schedule = Callable[[int], float]
Policy = Literal["triangular", "triangular2", "exponential"]
ScaleMode = Literal["cycle", "iterations"]


@dataclass(frozen=True)
class Constant:
    """`lr` at every step."""

    lr: float

    def __post_init__(self) -> None:
        convert(self, lr=rate)

    def __call__(self, step: SupportsIndex) -> float:
        whole("step", step)
        return self.lr


@dataclass(frozen=True)
class Exponential:
    """`lr * decay_rate ** (step / decay_steps)`, and never less than `final_lr`."""

    lr: float
    decay_rate: float
    decay_steps: int = 1
    staircase: bool = False
    """Round the exponent down."""
    final_lr: float = 0.0

    def __post_init__(self) -> None:
        convert(self, lr=rate, decay_rate=share, decay_steps=count, final_lr=rate)
        _check_order(self, "final_lr", "lr")

    def __call__(self, step: SupportsIndex) -> float:
        t = whole("step", step)
        exponent = t // self.decay_steps if self.staircase else t / self.decay_steps
        return max(self.final_lr, self.lr * self.decay_rate**exponent)


@dataclass(frozen=True)
class Cosine:
    """Half a cosine wave from `lr` to `final_lr` over `steps`, then `final_lr`."""

    lr: float
    steps: int
    final_lr: float = 0.0

    def __post_init__(self) -> None:
        convert(self, lr=rate, steps=count, final_lr=rate)
        _check_order(self, "final_lr", "lr")

    def __call__(self, step: SupportsIndex) -> float:
        done = min(whole("step", step), self.steps) / self.steps
        return self.final_lr + (self.lr - self.final_lr) * (1 + math.cos(math.pi * done)) / 2


@dataclass(frozen=True)
class OneCycle:
    """From `lr` up to `max_lr` and down again, `half_period` steps each way, then `final_lr`."""

    lr: float
    max_lr: float
    half_period: float
    final_lr: float

    def __post_init__(self) -> None:
        convert(self, lr=rate, max_lr=rate, half_period=span, final_lr=rate)
        _check_order(self, "lr", "max_lr")

    def __call__(self, step: SupportsIndex) -> float:
        t = whole("step", step)
        if t > 2 * self.half_period:
            return self.final_lr
        return self.lr + (self.max_lr - self.lr) * _triangle(t, self.half_period)


@dataclass(frozen=True)
class Cyclical:
    """Triangles between `lr` and `max_lr` for ever, their height scaled by f(u).

    `policy` is f: `triangular` is 1, `triangular2` is 2 ** (1 - u), `exponential` is gamma ** u,
    and a function is used as it is. u is the cycle, from 1, or with `scale_mode="iterations"` the
    step. The default mode is `cycle`, but `iterations` for `exponential`.
    """

    lr: float
    max_lr: float
    half_period: float
    policy: Policy | Callable[[int], SupportsFloat] = "triangular"
    scale_mode: ScaleMode | None = None
    gamma: float = 1.0

    def __post_init__(self) -> None:
        convert(self, lr=rate, max_lr=rate, half_period=span, gamma=share)
        _check_order(self, "lr", "max_lr")
        if not callable(self.policy):
            check_choice("Cyclical: policy", self.policy, get_args(Policy))
        if self.scale_mode is not None:
            check_choice("Cyclical: scale_mode", self.scale_mode, get_args(ScaleMode))
        if self.gamma != 1 and self.policy != "exponential":
            raise InputError(f"Cyclical: gamma is {self.gamma}, which needs policy='exponential'.")

    def __call__(self, step: SupportsIndex) -> float:
        t = whole("step", step)
        mode = self.scale_mode or ("iterations" if self.policy == "exponential" else "cycle")
        u = t if mode == "iterations" else 1 + int(t // (2 * self.half_period))
        return self.lr + (self.max_lr - self.lr) * _triangle(t, self.half_period) * self._scale(u)

    def _scale(self, u: int) -> float:
        if callable(self.policy):
            return float(self.policy(u))
        return 2.0 ** (1 - u) if self.policy == "triangular2" else self.gamma**u


@dataclass(frozen=True)
class Warmup:
    """A straight rise over `steps` to the first rate of `schedule`, which then runs from its 0."""

    schedule: Schedule
    steps: int
    start: float = 0.0
    """The first rate, as a share of the one that is reached."""

    def __post_init__(self) -> None:
        convert(self, steps=whole, start=rate)
        if not callable(self.schedule):
            raise InputError(
                f"Warmup: schedule is {self.schedule!r:.60}. It should be a function of the step, "
                "such as Constant(1e-3)."
            )

    def __call__(self, step: SupportsIndex) -> float:
        t = whole("step", step)
        if t >= self.steps:
            return float(self.schedule(t - self.steps))
        return float(self.schedule(0)) * (self.start + (1 - self.start) * t / self.steps)

    def observe(self, score: SupportsFloat) -> None:
        """Pass a validation score on, if the schedule inside takes one."""
        if (inner := stateful(self)) is not None:
            inner.observe(score)


@dataclass
class ReduceOnPlateau:
    """Multiply the rate by `factor` when more than `patience` scores in a row bring no gain."""

    lr: float
    factor: float = 0.5
    patience: int = 5
    final_lr: float = 0.0
    """The floor."""
    _best: float | None = field(default=None, init=False, repr=False)
    _waited: int = field(default=0, init=False, repr=False)
    _cuts: int = field(default=0, init=False, repr=False)

    def __post_init__(self) -> None:
        convert(self, lr=rate, factor=share, patience=whole, final_lr=rate)
        _check_order(self, "final_lr", "lr")

    def __call__(self, step: SupportsIndex) -> float:
        whole("step", step)
        return max(self.final_lr, self.lr * self.factor**self._cuts)

    def observe(self, score: SupportsFloat) -> None:
        """Take a validation score. Lower is better, and one that is not finite is no gain."""
        value = float(score)
        if math.isfinite(value) and (self._best is None or value < self._best):
            self._best, self._waited = value, 0
        elif self._waited < self.patience:
            self._waited += 1
        else:
            self._cuts, self._waited = self._cuts + 1, 0

    def state_dict(self) -> dict[str, Any]:
        return {"best": self._best, "waited": self._waited, "cuts": self._cuts}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._best, self._waited, self._cuts = state["best"], state["waited"], state["cuts"]


def stateful(schedule: Schedule) -> ReduceOnPlateau | None:
    """The part of a schedule that remembers scores, under any number of warm-ups."""
    while isinstance(schedule, Warmup):
        schedule = schedule.schedule
    return schedule if isinstance(schedule, ReduceOnPlateau) else None


def _triangle(step: int, half_period: float) -> float:
    # With a whole half period the phase is found in integers, so it is exact at any step.
    return 1 - abs(step % (2 * half_period) - half_period) / half_period


def _check_order(schedule: object, low: str, high: str) -> None:
    a, b = getattr(schedule, low), getattr(schedule, high)
    if a > b:
        raise InputError(
            f"{type(schedule).__name__}: {low} is {a:g}, above {high}, {b:g}. Lower {low}."
        )
