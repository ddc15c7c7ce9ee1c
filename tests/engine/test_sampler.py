from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from trainkeel.engine.sampler import MixedSampler, PackedSampler, Sampler, spread


@given(st.integers(1, 60), st.integers(1, 9), st.integers(0, 2**70))
def test_each_epoch_has_every_sample_once(count, size, seed):
    sampler = Sampler([(range(count), size)], seed)
    for lap in range(2):
        steps = range(lap * sampler.epoch, (lap + 1) * sampler.epoch)
        assert sorted(i for step in steps for i in sampler[step]) == list(range(count))


def test_epochs_and_seeds_give_other_orders():
    first, second = (Sampler([(range(50), 50)], seed) for seed in (1, 2**32 + 1))
    assert first[0] != first[1]
    assert first[0] != second[0]


def systems():
    return Sampler([(range(10), 3), (range(10, 15), 1)], seed=3, shares=[0.8, 0.2])


def test_a_batch_depends_on_the_step_alone():
    walked = systems()
    batches = [walked[step] for step in range(9000)]
    for step in (8999, 4096, 17, 4095):
        assert systems()[step] == batches[step]


def test_systems_are_drawn_by_their_shares_and_used_up_evenly():
    sampler = systems()
    batches = [sampler[step] for step in range(9000)]
    assert all(max(batch) < 10 or len(batch) == 1 for batch in batches)
    assert sum(batch[0] < 10 for batch in batches) / 9000 == pytest.approx(0.8, abs=0.02)
    seen = Counter(i for batch in batches for i in batch)
    assert max(seen[i] for i in range(10)) - min(seen[i] for i in range(10)) <= 1


def test_spread():
    assert spread(range(100), 4) == [12, 37, 62, 87]
    assert spread(range(3), 4) == [0, 1, 2]


@pytest.mark.parametrize("is_packed", [False, True])
def test_repeats_come_in_different_batches_and_lengthen_no_epoch(is_packed):
    repeats = np.array([1] * 38 + [5, 5])
    if is_packed:
        sampler = PackedSampler(np.full(40, 10), 40, seed=0, repeats=repeats)
    else:
        sampler = Sampler([(range(40), 4)], seed=0, repeats=repeats)
    assert sampler.epoch == 10
    for lap in range(3):
        batches = [sampler[step] for step in range(12 * lap, 12 * (lap + 1))]
        assert np.bincount(np.concatenate(batches)).tolist() == repeats.tolist()
        assert all(len(set(batch)) == 4 for batch in batches)


def test_mixed_batches_add_each_other_sample_in_turn():
    main = Sampler([(range(10), 2)], seed=3)
    mixed = MixedSampler(main, range(10, 16), per_step=1.5, seed=3)
    assert mixed.epoch == main.epoch
    assert [mixed[step][:2] for step in range(4)] == [main[step] for step in range(4)]
    assert sorted(i for step in range(4) for i in mixed[step][2:]) == list(range(10, 16))
