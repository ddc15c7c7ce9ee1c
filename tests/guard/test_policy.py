"""The decisions, on plain numbers."""

import math
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from trainkeel.guard.cap import Recovery, Trial
from trainkeel.guard.history import History, Progress, StepStats, Suspect
from trainkeel.guard.policy import Comparison, Watch, judge_weights

PATIENCE, COLLAPSE = 48, 200


def noisy(level, count, seed=0):
    draw = random.Random(seed)
    return [level * draw.lognormvariate(0, 0.2) for _ in range(count)]


def alarms(losses):
    """List the steps that are spikes, and those at which the loss has risen."""
    history, spikes, rises = History(), [], []
    for step, loss in enumerate(losses, start=1):
        stats = StepStats(loss, 1.0)
        spikes += [step] * history.is_spike(stats)
        rises += [step] * history.has_risen()
        history.add(stats, size=1, is_linear=False)
        if step % 50 == 0:
            history.after_snapshot()
    return spikes, rises


def test_a_noisy_falling_loss_raises_no_alarm():
    assert alarms([loss * 0.99**t for t, loss in enumerate(noisy(1, 600))]) == ([], [])


def test_one_high_loss_is_a_spike_and_does_not_hide_the_next():
    losses = noisy(1, 100)
    losses[40] = losses[45] = 20
    assert alarms(losses)[0] == [41, 46]


def test_a_slow_rise_is_seen_although_each_interval_hides_it():
    spikes, rises = alarms([loss * 1.002**t for t, loss in enumerate(noisy(1, 600))])
    assert not spikes
    assert rises


@given(st.integers(0, 50), st.integers(-20, 20), st.integers(-1000, 1000))
def test_no_alarm_depends_on_the_scale_or_the_offset(seed, exponent, offset):
    draw = random.Random(seed)
    # Whole numbers and powers of two, so that rounding decides nothing.
    losses = [round(draw.paretovariate(1.5) * (100 + t)) for t in range(200)]
    assert alarms([2.0**exponent * (loss + offset) for loss in losses]) == alarms(losses)


def test_a_suspect_is_bad_only_if_it_is_unlearnt_and_alone():
    assert Suspect(step=0, excess=100.0).is_bad(95.0, power=2)
    assert not Suspect(step=0, excess=100.0).is_bad(40.0, power=2)
    assert not Suspect(step=0, excess=100.0, rival=5.0).is_bad(95.0, power=2)


def test_a_run_may_start_on_a_plateau_but_not_return_to_one():
    def after(losses):
        progress = Progress()
        for step, loss in enumerate(losses, start=1):
            progress.add(step, loss, constant=1.0)
        return progress.has_collapsed(COLLAPSE)

    assert not after([1.0] * 900)
    assert after([1.0] * 1000)
    assert after([0.2] * 50 + [1.0] * 50)


def compared(present, snapshot=0.1, untrained=1.1, **more):
    """Six batches, on which the snapshot has learnt 1."""
    jitter = [0.01 * i for i in range(6)]
    losses = ([level + j for j in jitter] for level in (present, snapshot, untrained))
    return Comparison(*losses, **more)


def ruling(found, age, **watch):
    return judge_weights(found, Watch(age, is_serious=True, **watch), PATIENCE, COLLAPSE)


@pytest.mark.parametrize(
    ("present", "age", "expected"),
    [
        (0.12, 2, "healed"),
        (5.0, 4, "wait"),
        (1e4, 2, "worse"),
        (5.0, 32, "worse"),
        (1.5, 32, "wait"),
        (1.5, 48, "worse"),
        (0.6, 96, "wait"),
        (0.6, 224, "healed"),
        (math.inf, 2, "worse"),
    ],
)
def test_a_bump_may_be_ever_less_harmful_as_it_ages(present, age, expected):
    assert ruling(compared(present), age) == expected


def test_a_leap_of_the_rate_makes_a_mild_setback_count():
    assert ruling(compared(0.4), 48) == "wait"
    assert ruling(compared(0.4), 48, has_leapt=True) == "worse"


def test_a_run_that_was_thrown_far_must_win_half_of_it_back():
    assert ruling(compared(0.8), 48, peak=2.0) == "wait"
    assert ruling(compared(0.8), 32, peak=6.0) == "wait"
    after_trial = {"peak": 6.0, "trial": Trial(0.01), "has_long_trial": True}
    assert ruling(compared(0.8), 48, **after_trial) == "collapsed"
    assert ruling(compared(0.4), 48, **after_trial) == "wait"
    assert ruling(compared(0.8, known_noise=0.5), 48, **after_trial) == "wait"


def test_a_setback_with_a_cause_outside_the_weights_is_no_fault():
    assert ruling(compared(3.0), 48) == "worse"
    assert ruling(compared(3.0, drift=0.5), 48) == "healed"
    assert ruling(compared(3.0, is_worse_on_old=False), 48) == "wait"
    assert ruling(compared(3.0), 48, trial=Trial(None, blames_rate=False)) == "wait"


def test_a_plateau_is_a_collapse_only_if_a_lower_rate_leaves_it():
    def after(trial):
        return ruling(compared(1.1, 1.1), 16, is_flat=True, trial=trial, has_long_trial=True)

    assert after(Trial(0.01, gain=0.5)) == "collapsed"
    assert after(Trial(0.01, gain=0.0)) == "healed"
    assert after(Trial(None, gain=0.5, blames_rate=False)) == "wait"


@given(
    st.lists(st.tuples(*[st.integers(0, 1000)] * 3), min_size=1, max_size=7),
    st.sampled_from([2, 8, 48, 224]),
    st.integers(-20, 20),
    st.integers(-1000, 1000),
)
def test_no_ruling_depends_on_the_scale_or_the_offset(rows, age, exponent, offset):
    def rule(scale, shift):
        columns = (
            [scale * (loss + shift) for loss in column] for column in zip(*rows, strict=True)
        )
        return ruling(Comparison(*columns), age)

    assert rule(2.0**exponent, offset) == rule(1, 0)


def after_rates(*rates):
    recovery = Recovery()
    for rate in rates:
        recovery.after_step(rate)
    return recovery


@pytest.mark.parametrize(
    ("rates", "expected"),
    [
        ([1] * 9 + [30], True),
        ([1] * 9 + [7, 45, 300], True),
        ([1] * 9 + [10], False),
        ([100] + [1] * 9 + [100], False),
        (range(1, 100), False),
    ],
    ids=["leap", "ramp", "tenfold", "warm restart", "warm-up"],
)
def test_what_is_a_leap(rates, expected):
    assert after_rates(*rates).has_leapt == expected


@pytest.mark.parametrize("failed", [0.1, 3.0, 1e9])
def test_the_trial_finds_a_rate_that_works_however_far_down(failed):
    def gain_at(rate):
        return -math.inf if rate > 0.05 else min(rate / 0.005, 1)

    trial = after_rates(failed).choose_cap(gain_at, unit=lambda gain: 1)
    assert 0.002 < trial.cap < 0.025


def test_a_rate_that_does_no_harm_is_forgiven_once():
    recovery, caps = after_rates(1.0), []
    for _ in range(2):
        caps.append(recovery.choose_cap(lambda rate: 0.0, lambda gain: 1, is_stray=True).cap)
        recovery.after_rollback(caps[-1])
        recovery.after_step(1.0)
    assert caps == [None, 0.25]


def test_the_cap_decays_with_the_schedule_and_yields_to_a_rate_that_is_mended():
    recovery = Recovery(cap=0.01, scheduled=4.0)
    limits = [recovery.limit(rate) for rate in (4.0, 2.0, 1.0, 8.0, 0.02)]
    assert limits == pytest.approx([0.01, 0.005, 0.0025, 0.01, 0.02])
