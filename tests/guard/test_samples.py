"""The record of each sample, on plain numbers."""

import numpy as np
import pytest
import torch

from trainkeel.base.ranks import ALONE
from trainkeel.guard.samples import SampleRecord


@pytest.mark.parametrize("seed", range(5))
def test_it_does_not_matter_when_visits_are_settled(seed):
    random, often, once = np.random.default_rng(seed), SampleRecord(), SampleRecord()
    seen = [[] for _ in range(12)]
    for step in range(60):
        ids = random.choice(11, 3, replace=False).tolist()
        marks = torch.tensor(random.normal(size=(3, 2)))
        for i, row in zip(ids, marks.tolist(), strict=True):
            seen[i].append(row)
        often.note(step, ids, marks), once.note(step, ids, marks)
        if random.random() < 0.5:
            often.settle(ALONE, 12)
    often.settle(ALONE, 12), once.settle(ALONE, 12)
    np.testing.assert_array_equal(often.marks(), once.marks())
    mean = once.marks()[1]
    assert mean[:11] == pytest.approx(np.array([np.mean(v, axis=0) for v in seen[:11]]), abs=1e-6)
    assert np.isnan(mean[11]).all()


def test_a_label_goes_down_if_it_stays_far_out_and_comes_back_once_it_is_learnt():
    record, history = SampleRecord(), []
    for steady, passing in [(2, 9), (2, 0), (1.2, 9), (0.9, 0)]:
        record.judge(np.array([[0, steady], [passing, 0]]))
        history.append(record.turned_down)
    assert [list(down) for down in history] == [[], [0], [0], []]
    assert history[1][0] == pytest.approx([1, 0.025])
