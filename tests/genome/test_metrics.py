import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from trainkeel.base.errors import InputError
from trainkeel.genome.metrics import (
    auprc,
    auroc,
    histograms,
    mean_over_tracks,
    moments,
    pearsonr,
    r2,
)

SCORES = [(moments, pearsonr), (moments, r2), (histograms, auroc), (histograms, auprc)]
INPUTS = {
    moments: {"": ("p", "y"), "_degenerate": ("p_degenerate", "y_degenerate")},
    histograms: {
        "": ("p_prob", "y_bin"),
        "_degenerate": ("p_prob", "y_bin_degenerate"),
        "_soft": ("p_prob", "y_soft"),
    },
}


@pytest.fixture(autouse=True)
def deterministic():
    before = torch.are_deterministic_algorithms_enabled()
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(before)


def noise(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


@pytest.mark.parametrize(("gather", "score"), SCORES)
def test_running_values_match_baskerville(shared, gather, score):
    golden = np.load(shared / "reference/seqnn/metrics.npz")
    for suffix, names in INPUTS[gather].items():
        p, y = (torch.tensor(golden[name]) for name in names)
        sums = 0
        for batch, expected in enumerate(golden[score.__name__ + suffix]):
            sums = sums + gather(p[batch], y[batch])
            np.testing.assert_allclose(score(sums), expected, rtol=0, atol=3e-6)
            finite = expected[np.isfinite(expected)]
            assert mean_over_tracks(score(sums)) == pytest.approx(finite.mean(), abs=3e-6)


def test_a_large_mean_costs_no_accuracy():
    y = 1000 + noise(3, 30_000, 2)
    p = y + noise(3, 30_000, 2, seed=1)
    sums = moments(p, y)
    for track in range(2):
        a, b = (values[..., track].double().flatten().numpy() for values in (p, y))
        assert pearsonr(sums)[track].item() == pytest.approx(np.corrcoef(a, b)[0, 1], abs=1e-8)
        assert r2(sums)[track].item() == pytest.approx(
            1 - np.mean((a - b) ** 2) / b.var(), abs=1e-8
        )


@given(st.floats(-65504, 65504, width=32), st.integers(2, 3000), st.integers(1, 300))
def test_any_constant_is_found(value, bins, batches):
    varied, constant = noise(1, bins, 2), torch.full((1, bins, 2), value)
    sums = sum([moments(varied, constant)] * batches)
    assert pearsonr(sums).isnan().all()
    assert r2(sums).isneginf().all()
    assert math.isnan(mean_over_tracks(r2(sums)))
    assert pearsonr(sum([moments(constant, varied)] * batches)).tolist() == [0, 0]


def test_a_faint_or_nearly_constant_target_is_not_taken_for_a_constant():
    y = torch.tensor([0.0, 1000.0]).repeat(1, 10_000, 1)
    y[0, 7] += torch.tensor([1e-10, 1])
    p = torch.zeros_like(y)
    p[0, 7] = 1
    assert pearsonr(moments(p, y)).tolist() == pytest.approx([1, 1], abs=1e-4)


def test_buckets_agree_with_comparing_every_threshold():
    thresholds = torch.tensor([-1e-7, *(i / 199 for i in range(1, 199)), 1 + 1e-7])
    p = torch.cat([noise(500).sigmoid(), thresholds[1:-1], torch.tensor([0, 1, 7])])
    y = noise(len(p), seed=1).relu()
    called = p[:, None] > thresholds
    expected = torch.stack([called[y == 0].sum(dim=0), called[y != 0].sum(dim=0)])
    counts = histograms(p[None, :, None], y[None, :, None])[..., 0]
    assert torch.equal(counts.flip(1).cumsum(1).flip(1), expected.double())


@pytest.mark.parametrize("gather", [moments, histograms])
@given(
    st.integers(0, 3),
    st.sampled_from([1, 3, 1500]),
    st.sampled_from([torch.float32, torch.bfloat16]),
)
def test_pieces_add_up_in_any_layout_and_precision(gather, cut, tracks, dtype):
    p = noise(3, tracks, 20).sigmoid().to(dtype).mT.requires_grad_()
    y = noise(3, 20, tracks, seed=1).relu().half()
    whole = gather(p.float().contiguous(), y.float())
    assert (whole.dtype, whole.requires_grad) == (torch.float64, False)
    pieces = gather(p[:cut], y[:cut]) + gather(p[cut:], y[cut:])
    torch.testing.assert_close(pieces, whole, rtol=1e-13, atol=0)


@pytest.mark.parametrize(("gather", "score"), SCORES)
def test_a_nan_prediction_shows_in_its_own_track(gather, score):
    p, y = noise(2, 9, 3).sigmoid(), noise(2, 9, 3, seed=1).relu()
    p[1, 4, 1] = math.nan
    assert score(gather(p, y)).isnan().tolist() == [False, True, False]


@pytest.mark.parametrize(("gather", "score"), SCORES)
def test_no_value_is_read_from_the_device(gather, score):
    assert score(gather(*torch.empty(2, 2, 9, 3, device="meta"))).shape == (3,)


@pytest.mark.parametrize("gather", [moments, histograms])
def test_shapes_must_agree(gather):
    with pytest.raises(InputError, match=r"\(2, 8, 3\) and the target \(2, 8, 1\)"):
        gather(torch.ones(2, 8, 3), torch.ones(2, 8, 1))
