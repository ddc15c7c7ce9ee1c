"""Learning rates as functions of the step, which is the number of updates already applied."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Annotated, Literal, SupportsFloat, SupportsIndex

from pydantic import Field, NonNegativeInt, PositiveInt

from trainkeel.base.errors import InputError
from trainkeel.base.settings import Tree
from trainkeel.optim.arguments import Factor, Positive, Rate, Validated, as_step

Schedule = Callable[[int], float]
Policy = Literal["triangular", "triangular2", "exponential"]
ScaleMode = Literal["cycle", "iterations"]
#: In steps. A whole number becomes an int, and half an epoch may not be one.
_HalfPeriod = Annotated[PositiveInt | Positive, Field(union_mode="left_to_right")]


@dataclass(frozen=True)
class Constant(Validated):
    """Gives `lr` at every step.

    Example:
        >>> Constant(0.01)(500)
        0.01
    """

    lr: Rate

    def __call__(self, step: SupportsIndex) -> float:
        as_step(step)
        return self.lr


@dataclass(frozen=True)
class Exponential(Validated):
    """Gives `lr * decay_rate ** (step / decay_steps)`, but never less than `final_lr`.

    Example:
        >>> Exponential(1.0, decay_rate=0.5, decay_steps=100)(200)
        0.25
    """

    lr: Rate
    decay_rate: Factor
    decay_steps: PositiveInt = 1
    #: Whether to round the exponent down.
    staircase: bool = False
    final_lr: Rate = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        _check_order(self, "final_lr", "lr")

    def __call__(self, step: SupportsIndex) -> float:
        t = as_step(step)
        exponent = t // self.decay_steps if self.staircase else t / self.decay_steps
        return max(self.final_lr, self.lr * self.decay_rate**exponent)


@dataclass(frozen=True)
class Cosine(Validated):
    """Falls along half a cosine wave from `lr` to `final_lr` over `steps`, and stays there.

    Example:
        >>> [Cosine(1.0, steps=100)(step) for step in (0, 50, 100)]
        [1.0, 0.5, 0.0]
    """

    lr: Rate
    steps: PositiveInt
    final_lr: Rate = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        _check_order(self, "final_lr", "lr")

    def __call__(self, step: SupportsIndex) -> float:
        done = min(as_step(step), self.steps) / self.steps
        return self.final_lr + (self.lr - self.final_lr) * (1 + math.cos(math.pi * done)) / 2


@dataclass(frozen=True)
class OneCycle(Validated):
    """Rises from `lr` to `max_lr` and falls back, in `half_period` steps each, then is `final_lr`.

    Example:
        >>> [OneCycle(1.0, 3.0, half_period=10, final_lr=0.5)(step) for step in (5, 10, 20, 21)]
        [2.0, 3.0, 1.0, 0.5]
    """

    lr: Rate
    max_lr: Rate
    half_period: _HalfPeriod
    final_lr: Rate

    def __post_init__(self) -> None:
        super().__post_init__()
        _check_order(self, "lr", "max_lr")

    def __call__(self, step: SupportsIndex) -> float:
        t = as_step(step)
        if t > 2 * self.half_period:
            return self.final_lr
        return self.lr + (self.max_lr - self.lr) * _triangle(t, self.half_period)


@dataclass(frozen=True)
class Cyclical(Validated):
    """Repeats triangles between `lr` and `max_lr`, with their height scaled by f(u).

    `policy` is f: `triangular` is 1, `triangular2` is 2 ** (1 - u), `exponential` is gamma ** u,
    and a function is used as it is. u is the cycle, from 1, or with `scale_mode="iterations"` the
    step. The default mode is `cycle`, but `iterations` for `exponential`.

    Example:
        >>> [Cyclical(0.0, 1.0, half_period=10, policy="triangular2")(step) for step in (10, 30)]
        [1.0, 0.5]
    """

    lr: Rate
    max_lr: Rate
    half_period: _HalfPeriod
    policy: Policy | Callable[[int], SupportsFloat] = "triangular"
    scale_mode: ScaleMode | None = None
    gamma: Factor = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        _check_order(self, "lr", "max_lr")
        if self.gamma != 1 and self.policy != "exponential":
            raise InputError(f"Cyclical: gamma is {self.gamma}, which needs policy='exponential'.")

    def __call__(self, step: SupportsIndex) -> float:
        t = as_step(step)
        mode = self.scale_mode or ("iterations" if self.policy == "exponential" else "cycle")
        u = t if mode == "iterations" else 1 + int(t // (2 * self.half_period))
        return self.lr + (self.max_lr - self.lr) * _triangle(t, self.half_period) * self._scale(u)

    def _scale(self, u: int) -> float:
        if callable(self.policy):
            return float(self.policy(u))
        return 2.0 ** (1 - u) if self.policy == "triangular2" else self.gamma**u


@dataclass(frozen=True)
class Warmup(Validated):
    """Rises linearly over `steps` to the first rate of `schedule`, which then runs from its step 0.

    Example:
        >>> [Warmup(Constant(1.0), steps=10)(step) for step in (0, 5, 10)]
        [0.0, 0.5, 1.0]
    """

    schedule: Schedule
    steps: NonNegativeInt
    #: The first rate, as a fraction of the one that is reached.
    start: Rate = 0.0

    def __call__(self, step: SupportsIndex) -> float:
        t = as_step(step)
        if t >= self.steps:
            return float(self.schedule(t - self.steps))
        return float(self.schedule(0)) * (self.start + (1 - self.start) * t / self.steps)

    def observe(self, score: SupportsFloat) -> None:
        """Pass a validation score on, if the schedule inside takes one."""
        if plateau := find_plateau(self):
            plateau.observe(score)


@dataclass(frozen=True)
class TwoStages(Validated):
    """Follows `schedule` for `steps`, and then gives `lr`.

    Example:
        >>> [TwoStages(Constant(1.0), steps=10, lr=0.1)(step) for step in (9, 10)]
        [1.0, 0.1]
    """

    schedule: Schedule
    steps: NonNegativeInt
    lr: Rate

    def __call__(self, step: SupportsIndex) -> float:
        t = as_step(step)
        return float(self.schedule(t)) if t < self.steps else self.lr


@dataclass
class ReduceOnPlateau(Validated):
    """Multiplies the rate by `factor` when more than `patience` scores in a row bring no gain.

    Example:
        >>> schedule = ReduceOnPlateau(1.0, patience=1)
        >>> for score in (0.3, 0.4, 0.4):
        ...     schedule.observe(score)
        >>> schedule(3)
        0.5
    """

    lr: Rate
    factor: Factor = 0.5
    patience: NonNegativeInt = 5
    #: The rate is never cut below this.
    final_lr: Rate = 0.0
    _best: float | None = field(default=None, init=False, repr=False)
    _waited: int = field(default=0, init=False, repr=False)
    _cuts: int = field(default=0, init=False, repr=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        _check_order(self, "final_lr", "lr")

    def __call__(self, step: SupportsIndex) -> float:
        as_step(step)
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

    def state_dict(self) -> Tree:
        """Give the best score, the scores since it, and the number of cuts."""
        return {"best": self._best, "waited": self._waited, "cuts": self._cuts}

    def load_state_dict(self, state: Tree) -> None:
        """Restore what `state_dict` gave."""
        self._best, self._waited, self._cuts = state["best"], state["waited"], state["cuts"]


def find_plateau(schedule: Schedule) -> ReduceOnPlateau | None:
    """Find the `ReduceOnPlateau` that a schedule is, or has inside."""
    while isinstance(schedule, Warmup | TwoStages):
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
