"""What is usual for a run, from the numbers of its past steps. Everything here is plain data."""

import math
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from statistics import median_low
from typing import Literal, NamedTuple, Self

from trainkeel.guard.thresholds import EXPLODED, FAR, LEARNING, OPENING, SPIKE, UNLEARNT, WINDOW

Signal = Literal["loss", "norm", "shift"]
SIGNALS: tuple[Signal, ...] = ("loss", "norm", "shift")
#: The median of this many steps is the run's present level.
LEVEL = 2 * OPENING


class StepStats(NamedTuple):
    """What one pass over a batch gave."""

    #: With weights of its terms that do not change with the step.
    loss: float
    #: Of the gradient.
    norm: float = 0.0
    #: The mean square of a batch norm's input, in its running deviations, at the worst layer.
    shift: float = 0.0
    #: Whether most of the model got next to no gradient.
    is_dead: bool = False

    @property
    def is_finite(self) -> bool:
        return math.isfinite(self.loss + self.norm + self.shift)


class Scale(NamedTuple):
    """What is usual for a signal, and the largest departure from that which is ordinary."""

    usual: float
    unit: float
    #: The signal grows as this power of a sample's error.
    power: int

    @classmethod
    def of_few(cls, values: Sequence[float], power: int) -> Self:
        """Estimate it from a few values, of which up to half may be outliers."""
        usual = median_low(values)
        return cls(usual, 3 * median_low(abs(value - usual) for value in values), power)

    def at_least(self, *units: float) -> Self:
        """Widen the unit to the largest of these that is finite."""
        return self._replace(unit=max([self.unit, *filter(math.isfinite, units)]))

    def distance(self, value: float) -> float:
        """Give the error behind `value`, as a multiple of the largest ordinary error."""
        if not math.isfinite(value):
            return math.inf
        return (abs(value - self.usual) / self.unit) ** (1 / self.power) if self.unit else 0.0


@dataclass
class Suspect:
    """A sample that was far out and was kept, to see whether the model learns it."""

    step: int
    #: What it added to its batch's loss.
    excess: float
    #: The most that an ordinary batch has added since.
    rival: float = 0.0

    def is_due(self, step: int) -> bool:
        """Tell whether the model has had time to learn from it."""
        return step - self.step >= LEVEL

    def is_bad(self, excess: float, power: int) -> bool:
        """Tell whether it is still as far out, with no other sample near it."""
        return excess >= max(UNLEARNT**power * self.excess, FAR**power * self.rival)


@dataclass
class History:
    """The steps that were applied to one head."""

    #: The steps since the run began, or was last rolled back.
    steps: int = 0
    values: dict[Signal, list[float]] = field(default_factory=dict)
    level: dict[Signal, float] = field(default_factory=dict)
    #: How much a step differs from the one before, so that a falling loss does not widen it.
    spread: dict[Signal, float] = field(default_factory=dict)
    #: The highest level that the run has had in good health.
    ceiling: dict[Signal, float] = field(default_factory=dict)
    #: The loss that a rise is measured from.
    baseline: float | None = None
    #: How much batches have differed on the same weights. It fades with each snapshot.
    noise: float = 0.0
    #: The steps in a row in which the net was dead, or None until it has been alive.
    dead_steps: int | None = None
    #: By the samples' identities.
    suspects: dict[object, Suspect] = field(default_factory=dict)

    @property
    def is_settled(self) -> bool:
        return self.steps >= OPENING

    def add(
        self, stats: StepStats, size: int, is_linear: bool, ids: Collection[object] = ()
    ) -> None:
        """Note an applied step of `size` samples."""
        if self.suspects and self.is_settled:
            scale = self.scale("loss", size, is_linear)
            for name, suspect in self.suspects.items():
                if name not in ids and scale.at_least(suspect.rival).distance(stats.loss) < FAR:
                    suspect.rival = max(suspect.rival, abs(stats.loss - scale.usual))
        self.steps += 1
        if self.baseline is None:
            self.baseline = stats.loss
        if not stats.is_dead:
            self.dead_steps = 0
        elif self.dead_steps is not None:
            self.dead_steps += 1
        for signal, value in zip(SIGNALS, stats, strict=False):
            values = self.values.setdefault(signal, [])
            values.append(value)
            del values[:-WINDOW]
            if self.steps % 4 == 0:  # sorting at every step would double the guard's cost
                self.level[signal] = median_low(values[-LEVEL:])
                self.spread[signal] = _quantile(_changes(values), 0.8)

    def scale(self, signal: Signal, size: int, is_linear: bool) -> Scale:
        """Give the scale for a batch of `size` samples.

        A sample may fare as badly as all did when the run was at its worst.
        """
        level = self.level[signal]
        ceiling = max(self.ceiling.get(signal, level), level)
        natural = natural_unit(signal, ceiling, level, size)
        return Scale(level, max(self.spread[signal], natural), power_of(signal, is_linear))

    def is_ordinary(self, stats: StepStats) -> bool:
        """Tell cheaply that no signal of a step is worth a closer look."""
        pairs = zip(stats, self.level.values(), self.spread.values(), strict=False)
        return self.is_settled and all(
            abs(v - level) <= SPIKE * spread for v, level, spread in pairs
        )

    def is_within_reach(self, stats: StepStats) -> bool:
        """Tell whether a pass is finite, with a gradient that has not exploded."""
        largest = max(self.values.get("norm", ()), default=0) or math.inf
        return stats.is_finite and stats.norm < EXPLODED * largest

    def is_spike(self, stats: StepStats) -> bool:
        if self.is_settled:
            return stats.loss - self.level["loss"] > SPIKE * self.spread["loss"]
        # There is no spread yet, but a gradient has a natural zero.
        usual = [median_low(values) for values in self.values.values()]
        return bool(usual) and stats.loss > usual[0] and stats.norm > SPIKE * usual[1]

    def has_risen(self) -> bool:
        """Tell whether most recent losses are clearly above the baseline."""
        return self.steps % 4 == 0 and self._has_left_baseline(1)

    def has_fallen(self) -> bool:
        return self._has_left_baseline(-1)

    def _has_left_baseline(self, sign: int) -> bool:
        if not self.is_settled or self.baseline is None:
            return False
        gaps = [sign * (loss - self.baseline) for loss in self.values["loss"][-LEVEL:]]
        return _quantile(gaps, 0.25) > _quantile(_changes(gaps), 0.25)

    @property
    def is_dead(self) -> bool:
        return (self.dead_steps or 0) >= OPENING

    def due_suspects(self, names: Iterable[object] | None, step: int) -> list[object]:
        """Give those of these samples that are suspects, and have had time to be learnt."""
        known = self.suspects.keys() & (names or ()) if self.suspects else ()
        return [name for name in known if self.suspects[name].is_due(step)]

    def meet_suspect(self, names: list[object], step: int, excess: float, power: int) -> bool:
        """Note that one of these samples is far out, and tell whether it has come back unlearnt."""
        due = self.due_suspects(names, step)
        if any(self.suspects[name].is_bad(excess, power) for name in due):
            return True
        new = [name for name in names if name in due or name not in self.suspects]
        self.suspects |= {name: Suspect(step, excess) for name in new}
        for name in list(self.suspects)[: -WINDOW * len(names)]:
            del self.suspects[name]
        return False

    def raise_ceiling(self) -> None:
        for signal, level in self.level.items():
            self.ceiling[signal] = max(self.ceiling.get(signal, level), level)

    def start_baseline(self) -> None:
        """Take the present state of the run as normal."""
        self.baseline = self.level["loss"] if self.is_settled else self.baseline
        self.dead_steps = None if self.is_dead else self.dead_steps

    def after_snapshot(self) -> None:
        """Let the baseline follow a loss that falls. Only an experiment can raise it."""
        if self.is_settled and self.baseline is not None:
            self.baseline = min(self.baseline, self.level["loss"])
        self.noise /= 2
        self.raise_ceiling()

    def forget_steps(self) -> None:
        """Open anew, and keep only what is known about the data."""
        self.steps, self.values, self.level, self.spread = 0, {}, {}, {}
        self.baseline, self.dead_steps = None, None if self.dead_steps is None else 0


@dataclass
class Progress:
    """How a head fares against a constant prediction, if its task gives that one's loss."""

    steps: int = 0
    #: The latest losses, each over the constant's.
    ratios: list[float] = field(default_factory=list)
    #: The first loss or the highest constant's, and the latest losses over that.
    worst: float | None = None
    overshoots: list[float] = field(default_factory=list)
    #: Whether the run was once clearly better than the constant, or was once thrown far above it.
    has_left_plateau: bool = False
    #: The step since which it has been no better than the constant.
    flat_since: int | None = None

    def add(self, step: int, loss: float, constant: float | None) -> None:
        if not constant:
            return
        self.steps += 1
        self.worst = max(loss if self.worst is None else self.worst, constant)
        self.overshoots = [*self.overshoots[1 - 2 * LEVEL :], _ratio(loss, self.worst or constant)]
        self.ratios = [*self.ratios[1 - 2 * LEVEL :], _ratio(loss, constant)]
        is_ahead = len(self.ratios) == 2 * LEVEL and median_low(self.ratios) < 0.8
        self.has_left_plateau |= is_ahead or self.overshoots[-1] > 3
        self.flat_since = None if self.is_learning else self.flat_since or step

    def is_flat(self, since: int) -> bool:
        """Tell whether it has been no better than the constant since this step, or longer."""
        return self.flat_since is not None and self.flat_since <= since

    @property
    def is_learning(self) -> bool:
        """False only if the last steps are known to be no better than the constant."""
        return not self.ratios or median_low(self.ratios) <= LEARNING

    def has_collapsed(self, collapse_steps: int) -> bool:
        """Tell whether a run that ends now is ruined. A healthy one may start on a long plateau."""
        enough = 2 * LEVEL if self.has_left_plateau else 5 * collapse_steps
        is_blown_up = self.steps >= OPENING and median_low(self.overshoots) > SPIKE
        return not self.is_learning and (is_blown_up or self.steps >= enough)


def power_of(signal: Signal, is_linear: bool) -> int:
    """Give the power of a sample's error with which a signal grows."""
    return 1 if signal == "norm" or (signal == "loss" and is_linear) else 2


def natural_unit(signal: Signal, ceiling: float, level: float, size: int) -> float:
    """Give what one sample adds to a batch's signal if it is at the ceiling."""
    if signal == "norm":  # gradients do not add up, as they point different ways
        return ceiling
    return (ceiling - level if signal == "loss" else ceiling) / size


def _ratio(loss: float, constant: float) -> float:
    """Divide a loss by a constant's, in a way that also holds if that is negative."""
    return 1 + (loss - constant) / abs(constant)


def _changes(values: Sequence[float]) -> list[float]:
    return [abs(after - before) for before, after in pairwise(values)]


def _quantile(values: Sequence[float], share: float) -> float:
    return sorted(values)[int(share * (len(values) - 1))]
