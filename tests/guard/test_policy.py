"""The decisions, on plain numbers."""

import math
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from trainkeel.guard import policy
from trainkeel.guard.history import History, Reading
from trainkeel.guard.policy import Evidence, Recovery


def history_of(losses, constant=None):
    history = History()
    for loss in losses:
        history.add(Reading(loss, 1.0), 1, constant, keep=1000)
    return history


def alarms(losses, constant=None):
    """The first step of each kind of alarm."""
    history, found = History(), {}
    for step, loss in enumerate(losses, start=1):
        spike = history.is_spike(Reading(loss, 1.0))
        found.setdefault("spike" if spike else history.trend(200), step)
        history.add(Reading(loss, 1.0), 1, constant, keep=1000)
    found.pop(None)
    return found


def noisy(losses, sigma=0.3):
    draw = random.Random(0)
    return [loss * draw.lognormvariate(0, sigma) for loss in losses]


FALLING = [0.1 + 10 * 0.99**step for step in range(1500)]


def test_healthy_curves_raise_no_alarm():
    assert alarms(noisy(FALLING), constant=10) == {}
    assert alarms([loss - 5 for loss in noisy(FALLING)]) == {}  # a likelihood can go negative
    assert alarms(noisy([1.0] * 400 + [x / 10 for x in FALLING], 0.02), constant=1) == {}
    near_zero = [max(0.97**step, 1e-12) for step in range(1000)] + [1e-8] * 100
    assert "divergence" not in alarms(near_zero)


def test_a_spike_is_seen_from_the_second_step():
    assert alarms([700, 98_000]) == {"spike": 2}


def test_a_heavy_tail_widens_the_range_but_not_without_limit():
    history = history_of(noisy([1.0] * 64, sigma=2))
    assert not history.is_spike(Reading(300, 1))
    assert history.is_spike(Reading(1e6, 1))
    assert history_of([1.0] * 64).is_spike(Reading(300, 1))


def test_gradient_norms_get_more_room_than_losses():
    assert not history_of([1.0] * 64).is_spike(Reading(1, 51))
    assert history_of([1.0] * 64).is_spike(Reading(1, 500))


def test_divergence():
    rising = [0.1 * 1.02**step for step in range(200)]
    assert 1600 < alarms(noisy(FALLING + rising))["divergence"] < 1660


def test_collapse_is_called_sooner_after_harm():
    assert alarms([1, 5] + [1.0] * 1100, constant=1)["collapse"] == 201
    assert alarms([1.0] * 1100, constant=1)["collapse"] == 1001


def test_a_short_run_ends_collapsed_only_if_it_was_harmed():
    def collapsed(losses):
        return history_of(losses, constant=1).has_collapsed(200)

    assert collapsed([1, 5] + [1.0] * 40)
    assert collapsed([1, 50, 50])
    assert collapsed([1.0] * 1000)
    assert not collapsed([1.0] * 300)
    assert not collapsed([1, 5, 2, 1.1])
    assert not collapsed([1, 5] + [0.5] * 40)


def test_with_no_constant_a_collapse_takes_a_spike_that_never_came_back():
    start = [1.0, 0.6, 0.4, 0.4, 0.4]
    assert "collapse" in alarms([*start, 100] + [1.1] * 300)
    assert "collapse" not in alarms([*start, 100] + [0.4] * 300)
    assert "collapse" not in alarms([1.0] * 1100)
    assert history_of([1.0] * 200).is_stagnant(200)


def test_a_hard_sample_is_not_extreme():
    history, controls = history_of([1.0] * 10), [Reading(1, 1)] * 8
    assert not policy.is_extreme(Reading(17_000, 130), controls, history)
    assert policy.is_extreme(Reading(1e6, 1000), controls, history)
    # The others are mastered, and it is no worse than everything was at the start.
    assert not policy.is_extreme(Reading(5, 5), [Reading(1e-6, 1e-6)] * 8, history)


def test_one_bad_control_does_not_turn_the_verdict():
    assert policy.typical([Reading(1, 1), Reading(math.nan, 1), Reading(3, 3)]) == (3, 3)


@pytest.mark.parametrize(
    ("evidence", "verdict"),
    [
        (Evidence("out_of_memory"), "too_large"),
        (Evidence("nonfinite", repeats=False, culprits=[0]), "transient"),
        (Evidence("nonfinite", plain_passes=True, controls_fail=True), "fast_path"),
        (Evidence("spike", controls_fail=True, culprits=[0]), "bad_state"),
        (Evidence("nonfinite", fails_on_present_only=True), "bad_state"),
        (Evidence("nonfinite", poisoned=["weight w"]), "bad_state"),
        (Evidence("collapse"), "bad_state"),
        (Evidence("spike", culprits=[2]), "bad_sample"),
        (Evidence("spike"), "kept"),
        (Evidence("divergence"), "kept"),
    ],
)
def test_the_first_verdict_that_fits_stands(evidence, verdict):
    assert policy.verdict(evidence) == verdict


def test_only_the_first_stray_nan_is_free_of_a_cap():
    recovery, stray = Recovery(), Evidence("nonfinite", poisoned=["weight w"])
    caps = []
    for _ in range(2):
        recovery.after_step(0.1)
        recovery.after_rollback(stray, from_start=False)
        caps.append(recovery.cap)
    assert caps == [None, 0.025]


@pytest.mark.parametrize(("loss", "cap"), [(20, 0.1), (2500, 0.02), (math.inf, 0.01)])
def test_a_worse_blow_up_at_the_start_gets_a_deeper_cut(loss, cap):
    recovery = Recovery(highest_used=1.0)
    evidence = Evidence("spike", controls_fail=True, control_loss=loss, control_loss_before=1)
    recovery.after_rollback(evidence, from_start=True)
    assert recovery.cap == cap


@given(st.lists(st.tuples(st.floats(1e-6, 10), st.integers(1, 3000)), min_size=1, max_size=4))
def test_the_cap_eases_but_never_up_to_a_rate_that_failed(stretches):
    recovery, failed = Recovery(), math.inf
    for scheduled, steps in stretches:
        used = 0
        for _ in range(steps):
            used = max(used, min(scheduled, recovery.cap or math.inf))
            recovery.after_step(min(scheduled, recovery.cap or math.inf))
        assert used < failed
        failed = min(failed, used)
        recovery.after_rollback(Evidence("spike", controls_fail=True), from_start=True)
    cap = recovery.cap
    for _ in range(5000):
        recovery.after_step(recovery.cap)
    assert cap < recovery.cap < failed
    assert recovery.spent == 0


def test_a_net_whose_gradient_has_vanished_at_the_constant_is_a_collapse_at_once():
    def after(norm):
        history = History()
        for step in range(40):
            history.add(Reading(1.0, 1.0 if step < 5 else norm), 4, constant=1.0, keep=1000)
        return history.trend(200), history.has_collapsed(200)

    assert after(1e-9) == ("collapse", True)
    assert after(1e-2) == (None, False)
