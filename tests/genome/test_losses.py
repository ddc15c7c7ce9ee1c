import json
import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from trainkeel.base.errors import InputError
from trainkeel.base.settings import parse
from trainkeel.genome.losses import READS, TrackLossConfig, bin_weights, sample_losses, terms

CONFIGS = [TrackLossConfig(kind=kind) for kind in READS] + [
    TrackLossConfig(kind="poisson_mn", total_weight=0.2, weight_range=8, weight_exp=3)
]


def reference(shared, number):
    case = json.loads((shared / "reference/seqnn/losses.json").read_text())["cases"][number]
    golden = np.load(shared / "reference/seqnn/losses.npz")
    p = torch.tensor(golden[case["y_pred"]], requires_grad=True)
    config = TrackLossConfig(kind=case["loss"], lopsided_weights=True, **case["args"])
    return case, golden, (p, torch.tensor(golden[case["y_true"]]), config)


def tracks(*shape, seed=0):
    return torch.rand(2, *shape, generator=torch.Generator().manual_seed(seed))


@pytest.mark.parametrize("number", range(20))
def test_values_and_gradients_match_baskerville(shared, number):
    case, golden, arguments = reference(shared, number)
    unreduced, gradient = (golden[f"{case['id']}_{key}"] for key in ("unreduced", "grad"))
    np.testing.assert_allclose(terms(*arguments).detach(), unreduced, rtol=2e-6, atol=2e-6)
    value = sample_losses(*arguments).mean()
    value.backward()
    assert value.item() == pytest.approx(case["value"], rel=1e-6)
    np.testing.assert_allclose(arguments[0].grad, gradient, rtol=1e-5, atol=1e-7)


def test_a_dead_track_stays_finite_and_spoils_no_other(shared):
    _, golden, arguments = reference(shared, 20)
    values = terms(*arguments)
    values.mean().backward()
    for ours, name in ((values.detach(), "c20_unreduced"), (arguments[0].grad, "c20_grad")):
        sound = np.isfinite(golden[name])
        assert ours.isfinite().all()
        np.testing.assert_allclose(ours[sound], golden[name][sound], rtol=1e-5, atol=1e-7)


def test_a_dead_track_is_scored_as_a_flat_shape():
    config = TrackLossConfig(kind="poisson_mn", total_weight=0)
    loss = sample_losses(torch.zeros(1, 16, 1), torch.full((1, 16, 1), 3.0), config)
    assert loss.item() == pytest.approx(3 * math.log(16), rel=1e-5)


def test_the_multinomial_is_accurate_for_long_and_deep_tracks():
    p, y = 1000 * tracks(1, 6144, 3)
    config = TrackLossConfig(kind="poisson_mn", total_weight=0)
    exact = -(y.double() * (p.double() / p.double().sum(dim=1)).log()).mean(dim=1)
    np.testing.assert_allclose(terms(p, y, config), exact, rtol=1e-6)


@given(st.integers(1, 40), st.floats(1, 100), st.integers(1, 7))
def test_the_intended_weights_peak_in_the_centre(bins, ratio, power):
    config = TrackLossConfig(kind="poisson_mn", weight_range=ratio, weight_exp=power)
    weights = bin_weights(bins, config)
    torch.testing.assert_close(weights, weights.flip(0))
    assert weights[bins // 2].item() == pytest.approx(1)
    if bins % 2 and bins > 1:
        assert weights[0].item() == pytest.approx(1 / ratio)


def test_logits_agree_with_probabilities_and_never_saturate():
    p, y = tracks(2, 5, 3).double()
    config = TrackLossConfig(kind="bce")
    torch.testing.assert_close(
        terms(p.logit(), y, config, logits=True), terms(p, y, config), rtol=1e-4, atol=0
    )
    logit = torch.full((1, 1, 1), -50.0, requires_grad=True)
    loss = sample_losses(logit, torch.ones(1, 1, 1), config, logits=True)
    loss.backward()
    assert (loss.item(), logit.grad.item()) == (50, -1)


@pytest.mark.parametrize("config", CONFIGS, ids=lambda config: config.kind)
class TestEveryLoss:
    @pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
    def test_half_precision_is_widened_first(self, config, dtype):
        p, y = tracks(2, 64, 3).to(dtype)
        with torch.autocast("cpu", dtype):
            losses = sample_losses(p, y, config)
        assert losses.dtype == torch.float32
        assert torch.equal(losses, sample_losses(p.float(), y.float(), config))

    @pytest.mark.parametrize("side", [0, 1])
    def test_a_nan_shows_in_its_own_sample_alone(self, config, side):
        pair = tracks(3, 8, 2)
        sound = sample_losses(*pair, config)
        pair[side, 1, 4, 0] = math.nan
        losses = sample_losses(*pair, config)
        assert losses[1].isnan()
        assert torch.equal(losses[::2], sound[::2])

    def test_the_inputs_are_not_changed(self, config):
        pair = tracks(2, 8, 3)
        sample_losses(*pair, config)
        assert torch.equal(pair, tracks(2, 8, 3))

    def test_no_value_is_read_from_the_device(self, config):
        assert sample_losses(*tracks(2, 8, 3).to("meta"), config).shape == (2,)


def test_refusals():
    with pytest.raises(InputError, match=r"\(2, 8, 3\) and the target \(2, 8, 1\)"):
        terms(torch.ones(2, 8, 3), torch.ones(2, 8, 1), TrackLossConfig())
    with pytest.raises(InputError, match="takes no logits"):
        terms(*tracks(1, 2, 3), TrackLossConfig(), logits=True)
    with pytest.raises(InputError, match="no effect with the loss 'poisson'"):
        parse(TrackLossConfig, {"total_weight": 0.2}, "loss")
    with pytest.raises(InputError, match="greater than or equal to 1"):
        parse(TrackLossConfig, {"kind": "poisson_mn", "weight_range": 0.5}, "loss")
