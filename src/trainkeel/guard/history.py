"""When to raise an alarm: pure decisions on the numbers of past steps.

An alarm only starts a replay, so a false one costs a little time and changes nothing.
"""

import math
from collections.abc import Iterable, Mapping
from copy import deepcopy
from dataclasses import dataclass, field
from statistics import fmean, median
from typing import Any, Literal, NamedTuple

Alarm = Literal["nonfinite", "spike", "divergence", "collapse", "out_of_memory"]

WINDOW = 64  # steps that a spike is measured against
LEVEL = 32  # steps whose median loss is the run's level
LEARNING = 0.97  # a loss above this share of a constant's is no better than the constant
TINY = 1e-300


class Reading(NamedTuple):
    """What one pass over a batch gave."""

    loss: float  # with weights that do not change with the step
    norm: float  # of the gradient

    @property
    def finite(self) -> bool:
        return math.isfinite(self.loss) and math.isfinite(self.norm)


@dataclass
class History:
    """The steps that were applied to one head. Every field is plain data."""

    steps: int = 0
    losses: list[float] = field(default_factory=list)
    norms: list[float] = field(default_factory=list)
    #: Each loss over that of a constant prediction, if the task gives one. Else the loss itself.
    progress: list[float] = field(default_factory=list)
    has_constant: bool = False
    total: float = 0.0
    first: float = math.nan
    lowest: float = 0.0
    best_level: float = math.inf
    #: No sample of an applied batch can have had a larger loss, or a much larger gradient.
    peak_loss: float = 0.0
    peak_norm: float = 0.0
    peak_constant: float = -math.inf
    #: The run was once better than a constant, or was once thrown far above it.
    harmed: bool = False
    level_before_spike: float = math.inf

    @classmethod
    def of(cls, state: Mapping[str, Any]) -> "History":
        return cls(**deepcopy(state))

    def add(self, reading: Reading, samples: int, constant: float | None, keep: int) -> None:
        loss = reading.loss
        if not self.steps:
            self.first = self.best_level = loss
        elif self.is_spike(reading):
            self.level_before_spike = min(self.level, self.level_before_spike)
        self.steps += 1
        self.total += loss
        self.lowest = min(self.lowest, loss)
        self.losses = [*self.losses[1 - WINDOW :], loss]
        self.norms = [*self.norms[1 - WINDOW :], reading.norm]
        self.peak_loss = max(self.peak_loss, self.lift(loss) * samples)
        self.peak_norm = max(self.peak_norm, reading.norm * samples)
        self.has_constant = constant is not None
        if constant is None:
            self.progress.append(loss)
        elif constant != 0:
            self.progress.append(1 + (loss - constant) / abs(constant))
            self.peak_constant = max(self.peak_constant, constant)
            self.harmed |= self.times(loss, max(self.first, self.peak_constant)) > 3
        del self.progress[:-keep]
        if self.steps >= LEVEL and self.steps % 4 == 0:
            level = self.level
            self.best_level = min(self.best_level, level)
            if self.times(level, self.level_before_spike) < 2:
                self.level_before_spike = math.inf
            if self.has_constant and len(self.progress) >= LEVEL:
                self.harmed |= median(self.progress[-LEVEL:]) < 0.8

    def expect(self, usual: Reading, samples: int) -> None:
        """Give a fresh history something to measure its first step against."""
        self.add(usual, samples, None, keep=1)
        self.progress.clear()

    def lift(self, loss: float) -> float:
        """A loss on a positive scale, where ratios mean something. Most losses are already."""
        return max(loss - 2 * self.lowest, TINY)

    def times(self, loss: float, reference: float) -> float:
        return self.lift(loss) / self.lift(reference)

    @property
    def level(self) -> float:
        return median(self.losses[-LEVEL:])

    @property
    def mean(self) -> float:
        """Of the window or of the whole run, whichever is lower."""
        return min(fmean(self.losses), self.total / self.steps)

    def is_spike(self, reading: Reading) -> bool:
        if not self.steps:
            return False
        if -reading.loss > 10 * max(map(abs, self.losses)):
            return True  # a Poisson loss falls with a count that is far too large
        # Healthy gradient norms reach 50 times their median, so they get more room than losses.
        loss = self.times(reading.loss, median(self.losses))
        norm = reading.norm / max(median(self.norms), TINY)
        return _stands_out(loss, 10, map(self.lift, self.losses)) or _stands_out(
            norm, 100, self.norms
        )

    def setback(self, loss: float) -> float:
        """Above 1, `loss` has given up the run's progress.

        That is 4 times the best level and half the way back to the start on a log scale, so that
        the jitter of a loss near zero does not count.
        """
        return self.lift(loss) / max(4 * self.best, math.sqrt(self.lift(self.first) * self.best))

    @property
    def best(self) -> float:
        """The best level, lifted. Below a millionth of the start, a loss is as good as zero."""
        return max(self.lift(self.best_level), 1e-6 * self.lift(self.first))

    def trend(self, collapse_steps: int) -> Alarm | None:
        """The alarm that the last steps raise together."""
        if self.steps < LEVEL or self.steps % 8:
            return None
        # The median of noisy losses wanders, and `best_level` is its luckiest value.
        rise = max(self.setback(self.level), self._above_start)
        if rise > 1 and math.log(rise) > _spread(map(self.lift, self.losses)) / 2:
            return "divergence"
        if self.has_constant:
            # Healthy models can start on a long plateau, so one that was never harmed gets longer.
            stuck = self.is_dead or self.is_flat(collapse_steps * (1 if self.harmed else 5))
        else:
            stuck = self.level_before_spike < math.inf and self.is_flat(collapse_steps)
        return "collapse" if stuck else None

    def has_collapsed(self, collapse_steps: int) -> bool:
        """For the end of a run, which has no more time to leave a plateau."""
        if self.is_learning:
            return False
        if self.is_dead:
            return True
        blown_up = self.times(self.level, max(self.first, self.peak_constant)) > 10
        return blown_up or self.steps >= (LEVEL if self.harmed else 5 * collapse_steps)

    def is_stagnant(self, collapse_steps: int) -> bool:
        """True once, of a run that has gone nowhere but cannot be shown to have collapsed."""
        return self.steps == collapse_steps and self.is_flat(collapse_steps)

    def is_flat(self, steps: int) -> bool:
        """For so many steps no better than a constant (or the start), and not on the way."""
        if len(self.progress) < steps:
            return False
        recent = self.progress[-steps:]
        early, late = median(recent[: steps // 2]), median(recent[steps // 2 :])
        if self.has_constant:
            return late > LEARNING * max(early, 1) and not self.is_learning
        return self.times(late, max(early, self.first)) > LEARNING

    @property
    def is_dead(self) -> bool:
        """No better than a constant, with a gradient that has all but vanished: saturated units.

        A model on a healthy plateau still has the gradient of its batches' noise.
        """
        share = 1e-3 if self.harmed else 1e-6
        faint = self.is_settled and max(self.norms[-LEVEL // 2 :]) < share * self.peak_norm
        return faint and not self.is_learning

    @property
    def is_learning(self) -> bool:
        """False only if the task gives a constant's loss and the last steps did not beat it."""
        return not (self.has_constant and self.progress) or (
            median(self.progress[-LEVEL:]) <= LEARNING
        )

    @property
    def is_healthy(self) -> bool:
        """Sound enough to vouch for a snapshot: learning, and far from a divergence."""
        if not self.steps or self._above_start > 1:
            return False
        return self.is_learning and self.setback(self.level) < 0.5

    @property
    def has_relapsed(self) -> bool:
        """Above the start again, at a rate that has been cut before."""
        return self.harmed and self.is_settled and self._above_start > 1

    @property
    def is_settled(self) -> bool:
        return self.steps >= LEVEL

    @property
    def _above_start(self) -> float:
        """Above 1, the level is well above the start, which stands in for a missing constant."""
        return 0 if self.has_constant else self.times(self.level, self.first) / 1.3

    def accept_level(self) -> None:
        """Take the present level as the new normal, as when the data has become harder."""
        self.best_level = self.level
        self.first = max(self.first, (self.first + self.level) / 2)  # halfway, to look again soon
        self.level_before_spike = math.inf
        del self.progress[:-LEVEL]


def _stands_out(times_median: float, factor: float, past: Iterable[float]) -> bool:
    """`factor` times the median and 6 robust deviations of the logarithm; or 1,000 times."""
    if times_median <= factor:
        return False
    return times_median > 1000 or math.log(times_median) > 6 * _spread(past)


def _spread(values: Iterable[float]) -> float:
    """A robust standard deviation of the logarithm."""
    logs = [math.log(max(value, TINY)) for value in values]
    centre = median(logs)
    return 1.4826 * median(abs(x - centre) for x in logs)
