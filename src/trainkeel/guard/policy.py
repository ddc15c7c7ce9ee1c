"""Whether the weights have got worse: a pure decision on plain numbers."""

import math
from dataclasses import dataclass
from operator import sub
from statistics import fmean
from typing import Literal, NamedTuple

from trainkeel.guard.cap import Trial
from trainkeel.guard.history import LEVEL
from trainkeel.guard.thresholds import (
    DRIFT,
    HEALED,
    OPENING,
    PATIENCE,
    SPIKE,
    THROWN,
    THROWN_ONCE_LEARNT,
)

Ruling = Literal["healed", "wait", "worse", "collapsed"]


class Comparison(NamedTuple):
    """The losses of the same batches on three sets of weights, under the loss as it is now.

    Where a method takes a `gain`, that is how much a sound rate would improve the snapshot.
    """

    present: list[float]
    snapshot: list[float]
    untrained: list[float]
    #: How far a stored batch's loss on the snapshot is from the one recorded then.
    drift: float = 0.0
    #: Whether that batch got worse too. If not, the new batches may come from the model itself.
    is_worse_on_old: bool = True
    #: The noise that earlier comparisons have met. Rare labels are not in every few batches.
    known_noise: float = 0.0

    @property
    def gap(self) -> float:
        return fmean(map(sub, self.present, self.snapshot))

    @property
    def learnt(self) -> float:
        return fmean(map(sub, self.untrained, self.snapshot))

    @property
    def noise(self) -> float:
        mean = fmean(self.snapshot)
        return max(fmean(abs(loss - mean) for loss in self.snapshot), self.known_noise)

    @property
    def doubt(self) -> float:
        """The differences that mean nothing: those between batches, and the objective's own."""
        return max(self.noise, DRIFT * self.drift)

    def unit(self, gain: float = 0.0) -> float:
        """Give all that there is to lose."""
        return max(-self.learnt, max(self.learnt, 0) + gain, self.doubt)

    def harm(self, gain: float = 0.0) -> float:
        """Give the share of that which is lost. At 1, the model is as good as untrained."""
        return (self.gap + gain) / unit if (unit := self.unit(gain)) else 0.0

    def is_consistent(self, gain: float = 0.0) -> bool:
        """Tell whether nearly all batches agree that something is lost."""
        agree = [now + gain > then for now, then in zip(self.present, self.snapshot, strict=True)]
        return fmean(agree) >= 0.75


@dataclass
class Watch:
    """A suspicion that the weights have got worse. While it lasts, the snapshot is pinned."""

    #: In steps of its head, from 0 at the first alarm.
    age: int = -1
    #: Whether it is more than one hard batch, and so is worth an experiment.
    is_serious: bool = False
    #: Whether the learning rate has leapt, and whether it is above the snapshot's at all.
    has_leapt: bool = False
    is_rate_higher: bool = False
    #: Whether the weights have grown severalfold since the snapshot.
    has_grown: bool = False
    #: Whether the run has long been no better than a constant.
    is_flat: bool = False
    #: Whether the net is dead now, and whether it has been at any time in this watch.
    is_dead: bool = False
    has_died: bool = False
    #: The highest loss of a step.
    peak: float = -math.inf
    #: The latest trial, and whether it was long enough to show what there is to learn.
    trial: Trial | None = None
    has_long_trial: bool = False
    #: The loss that the stored batch had, and the most by which the objective has moved since.
    anchor_loss: float | None = None
    drift: float = 0.0

    @property
    def is_due(self) -> bool:
        """Whether to look at the weights now. That is often at first, and then ever more seldom."""
        interval = LEVEL if self.age <= 4 * LEVEL else 2 * LEVEL
        return self.age in (2, 4, 8) or (self.age > 0 and self.age % interval == 0)


def judge_weights(found: Comparison, watch: Watch, patience: int, collapse_steps: int) -> Ruling:
    """Rule on a watch. A ruling against the weights stands if it outlasts a fresh trial."""
    case = _Case(found, watch, patience, collapse_steps)
    if case.is_worse():
        return "worse"
    if case.has_collapsed():
        return "collapsed"
    return "healed" if case.can_be_closed() else "wait"


class _Case:
    """A comparison, seen in the light of its watch."""

    def __init__(self, found: Comparison, watch: Watch, patience: int, collapse_steps: int) -> None:
        self.found, self.watch = found, watch
        self.patience, self.collapse_steps = patience, collapse_steps
        trial = watch.trial or Trial(None)
        self.gain, unit = trial.gain, found.unit(trial.gain)
        self.harm = found.harm(self.gain)
        # An optimizer's first steps overshoot, however short the run and so its patience is.
        span = patience if watch.age >= OPENING else PATIENCE
        #: The harm that is tolerated at this age. In the end it is that of an untrained model.
        self.allowed = max(span / max(watch.age, 1), 1) ** 2
        # If the rate that was used works in a trial, a mild setback has a cause outside the run.
        has_cause = trial.blames_rate or watch.has_died or self.harm > SPIKE * self.allowed
        self.is_shown = has_cause and found.is_consistent(self.gain)
        #: Whether the model is no better than an untrained one, and the harm at its worst step.
        self.is_blank = found.gap - found.learnt > -HEALED * unit
        self.throw = (watch.peak - fmean(found.snapshot)) / unit if unit else 0.0
        had_learnt = found.learnt > SPIKE * found.doubt
        self.was_thrown = self.throw > (THROWN_ONCE_LEARNT if had_learnt else THROWN)
        self.is_stuck = watch.is_flat or watch.has_grown or watch.has_died

    def is_worse(self) -> bool:
        """Tell whether the harm is more than its age allows."""
        found, watch = self.found, self.watch
        if self.is_shown and found.is_worse_on_old and self.harm > self.allowed:
            return True
        # A leap of the rate or of the weights is a second witness, so far less harm is enough.
        witnesses = watch.has_leapt + watch.has_grown
        if not (witnesses and found.is_consistent()):
            return False
        has_had_time = watch.age >= self.patience or witnesses == 2
        return found.harm() > HEALED * self.allowed or (has_had_time and found.gap > found.doubt)

    def has_collapsed(self) -> bool:
        """Tell whether the run is overdue, and lacks half of what a sound rate gains."""
        found, watch = self.found, self.watch
        if self.is_stuck:
            is_overdue = watch.age >= OPENING
        elif self.was_thrown:
            is_overdue = watch.age >= self.patience
        else:
            is_overdue = self.is_blank and watch.age >= self.collapse_steps
        at_stake = max(found.learnt + self.gain, found.doubt)
        lacks_half = self.is_shown and found.gap + self.gain > at_stake / 2
        is_lost = lacks_half or (watch.is_dead and self.is_blank)
        return is_overdue and (is_lost or not watch.has_long_trial)

    def can_be_closed(self) -> bool:
        """Tell whether the run has caught up, or has lasted so long that it is the new normal."""
        found, watch, age = self.found, self.watch, self.watch.age
        # Under a rising rate even a small setback keeps the snapshot, as such setbacks add up.
        is_sliding = watch.is_rate_higher and self.is_shown and found.gap > found.doubt
        if is_sliding and age < 5 * self.collapse_steps:
            return False
        has_moved = age >= self.patience and DRIFT * found.drift > abs(found.gap + self.gain)
        if has_moved or age >= self.collapse_steps:
            return True
        is_early = age < self.patience and (watch.has_leapt or self.was_thrown)
        is_early |= self.is_stuck and age < OPENING
        return not (self.harm > HEALED or is_early or (self.is_blank and self.throw > SPIKE))
