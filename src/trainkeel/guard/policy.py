"""What an alarm meant and what it may cost: pure decisions on plain numbers."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import median
from typing import Literal

from trainkeel.guard.history import Alarm, History, Reading

Verdict = Literal["too_large", "transient", "fast_path", "bad_state", "bad_sample", "kept"]

#: How many times the controls' loss makes a sample extreme. Clean heavy-tailed labels reach
#: 17,000 times the median sample; forces in the wrong unit give about 1,000,000.
EXTREME = 3e4
#: Steps in a row that are skipped, for a fault of neither data nor weights, before giving up.
LONGEST_OUTAGE = 20
#: So many steps after the rate has leapt, the controls are tried although there is no alarm.
PROBATION = (1, 2, 4, 8, 16, 32)


@dataclass
class Evidence:
    """What the replays showed. They stop as soon as the verdict is settled."""

    alarm: Alarm
    #: Names of the weights, buffers and moments that are not finite.
    poisoned: list[str] = field(default_factory=list)
    #: Names of the weights and buffers that have leapt in size, and do harm by it.
    swollen: list[str] = field(default_factory=list)
    repeats: bool = True
    plain_passes: bool = False
    controls_fail: bool = False
    #: The controls fail on the proven snapshot too, so the weights are not the cause.
    fails_on_both: bool = False
    #: They fail on the proven snapshot, but not on the initial state.
    start_passes: bool = False
    fails_on_present_only: bool = False
    #: Positions in the batch. With `whole_batch`, no single one of them can be blamed.
    culprits: list[int] = field(default_factory=list)
    whole_batch: bool = False
    control_loss: float | None = None
    control_loss_before: float | None = None
    culprit_loss: float | None = None


def verdict(evidence: Evidence) -> Verdict:
    """The first verdict that fits. Doubt keeps the step."""
    if evidence.alarm == "out_of_memory":
        return "too_large"
    if not evidence.repeats:
        return "transient"
    if evidence.plain_passes:
        return "fast_path"
    if evidence.poisoned or evidence.controls_fail or evidence.fails_on_present_only:
        return "bad_state"
    if evidence.swollen or evidence.alarm == "collapse":
        return "bad_state"
    return "bad_sample" if evidence.culprits else "kept"


def typical(readings: Sequence[Reading]) -> Reading:
    """The median, in which a reading that is not finite counts as the worst."""
    worst = Reading(math.inf, math.inf)
    readings = [reading if reading.finite else worst for reading in readings]
    return Reading(median(r.loss for r in readings), median(r.norm for r in readings))


def informative(readings: Sequence[Reading]) -> Reading | None:
    """The typical one of those that have a loss at all. A fully masked sample tells nothing."""
    readings = [reading for reading in readings if reading.loss != 0]
    return typical(readings) if readings else None


def is_cured(replay: Reading, first: Reading, history: History) -> bool:
    """Whether a replay is free of the fault that the first pass had."""
    if not (first.finite and replay.finite):
        return replay.finite
    changed = history.times(first.loss, replay.loss) > 2 or first.norm > 2 * replay.norm
    return changed and not history.is_spike(replay)


def look_ill(controls: Sequence[Reading], history: History, alarm: Alarm) -> bool:
    """Whether samples that were healthy a moment ago now show the alarm's fault themselves."""
    now = typical(controls)
    if not now.finite:
        return True
    if not history.steps:
        return False
    # Where rare labels make most of the loss, the usual sample can get worse as the model learns.
    if history.times(history.mean, max(now.loss, history.level)) > 2 and not history.has_relapsed:
        return False
    if alarm == "divergence":
        return True
    return history.times(now.loss, history.level) > 5 and history.setback(now.loss) > 1


def got_worse(
    now: Sequence[Reading], before: Sequence[Reading], untrained: Reading | None, history: History
) -> bool:
    """The same controls on two states. Pairing them cancels how hard each one is."""
    if not (usual := typical(now)).finite:
        return True
    # A classifier with a wild rate is right on most controls, and worse than none on the whole.
    if history.has_relapsed and untrained and history.times(history.level, untrained.loss) > 1.3:
        return True
    ratios = [
        history.times(a.loss, b.loss) if a.finite else math.inf
        for a, b in zip(now, before, strict=True)
        if b.finite and b.loss != 0
    ]
    share = history.times(usual.loss, untrained.loss) if untrained else 1
    # A few noisy controls can double by chance, but hardly all of them get worse.
    if not ratios or (share < 10 and sum(ratio > 1 for ratio in ratios) < 0.85 * len(ratios)):
        return False
    if share < 0.1 and history.lift(usual.loss) < 1e4 * history.best:
        return False  # it still knows most of what it learnt, and such a bump heals by itself
    return median(ratios) > (2 if len(ratios) >= 6 else 5)


def lost_ground(
    now: Sequence[Reading], before: Sequence[Reading], history: History, linear: bool
) -> bool:
    """A leap of the rate is a witness of its own, so 1.5 times the error is enough."""
    pairs = zip(now, before, strict=True)
    ratios = [history.times(a.loss, b.loss) for a, b in pairs if a.finite and b.finite and b.loss]
    nearly_all = len(ratios) >= 6 and sum(ratio > 1 for ratio in ratios) >= 0.85 * len(ratios)
    return nearly_all and median(ratios) > (1.5 if linear else 1.5**2)


def is_extreme(
    sample: Reading, controls: Sequence[Reading], history: History, linear: bool = False
) -> bool:
    """Far beyond the controls, and beyond all that the run has learnt from.

    The second half keeps a hard sample, which falls behind as the model masters the others.
    """
    if not sample.finite:
        return True
    if (usual := informative(controls)) is None:
        return False
    loss_limit = max(_extreme(linear) * history.lift(usual.loss), 10 * history.peak_loss)
    norm_limit = max(_extreme(linear) * usual.norm, 10 * history.peak_norm) or math.inf
    return history.lift(sample.loss) > loss_limit or sample.norm > norm_limit


def is_beyond_hard(
    sample: Reading, untrained: Reading | None, history: History, linear: bool = False
) -> bool:
    """A sample is only hard while it fares about as every sample does on an untrained model."""
    if untrained is None or not sample.finite:
        return True
    steep = sample.norm > _extreme(linear) * untrained.norm
    return steep or history.times(sample.loss, untrained.loss) > 100


def _extreme(linear: bool) -> float:
    """The same error convicts a sample, whether the loss squares it or not."""
    return math.sqrt(EXTREME) if linear else EXTREME


def quarantine_cap(share: float, population: int | None, seen: int) -> int:
    """With the size of the set unknown: a share of the samples seen so far, but at least 8."""
    if population is not None:
        return math.ceil(share * population)
    return max(math.ceil(share * seen), 8 if share else 0)


@dataclass
class Recovery:
    """The cap on the learning rate, and the budget of rollbacks."""

    spent: int = 0
    cap: float | None = None
    lowest_failed: float = math.inf
    #: The highest rate that has moved the weights since the proven snapshot.
    highest_used: float = 0.0
    healthy_steps: int = 0
    forgave_stray: bool = False
    #: Steps in a row that failed on any weights and any samples.
    outage: int = 0
    last_rate: float = 0.0
    peak_rate: float = 0.0
    #: While a leap of the rate is on probation: the rate before it, and the steps since.
    before_leap: float | None = None
    since_leap: int = 0

    def after_proof(self, scheduled_rate: float) -> None:
        self.highest_used = min(scheduled_rate, self.cap or math.inf)

    def after_step(self, rate: float) -> None:
        self.highest_used = max(self.highest_used, rate)
        self.since_leap += 1
        # A warm restart goes no higher than the rate has been, and a warm-up rises smoothly.
        if rate > 5 * self.last_rate > 0 and rate > 1.5 * self.peak_rate:
            self.before_leap, self.since_leap = (
                self.last_rate if self.healthy_steps > 4 else None,
                1,
            )
        elif self.since_leap > PROBATION[-1]:
            self.before_leap = None
        self.last_rate, self.peak_rate = rate, max(self.peak_rate, rate)
        self.healthy_steps += 1
        self.outage = 0
        if self.cap is not None and self.healthy_steps % 200 == 0:
            self.cap = max(self.cap, min(1.25 * self.cap, self.lowest_failed / 2))
        if self.healthy_steps % 1000 == 0:
            self.spent = max(self.spent - 1, 0)
            self.forgave_stray &= self.spent > 0

    def after_rollback(self, evidence: Evidence, from_start: bool) -> bool:
        """Pay for a rollback, and return whether it lowered the cap."""
        stray = bool(evidence.poisoned or evidence.swollen)
        stray &= not (self.forgave_stray or self.before_leap)
        self.forgave_stray |= stray
        rate, self.highest_used = self.highest_used, 0.0
        sound, self.before_leap = self.before_leap, None
        self.spent += 1
        self.healthy_steps = 0
        self.outage = int(evidence.fails_on_both)
        if stray or evidence.fails_on_both or rate == 0:
            return False
        self.lowest_failed = min(self.lowest_failed, rate)
        cut = _first_cut(evidence) if from_start else 4
        self.cap = min(self.cap or math.inf, sound or rate / cut)
        return True


def _first_cut(evidence: Evidence) -> float:
    """A rate that never earned a snapshot is likely to be wrong by orders of magnitude.

    The loss after too long a step grows about as its square, which tells by how many.
    """
    now, before = evidence.control_loss, evidence.control_loss_before
    if now is None or before is None or not 0 < before < now:
        return 10
    return min(max(math.sqrt(now / before), 10), 100)
