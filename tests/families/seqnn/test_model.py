import copy
import json
import math

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from torch.nn import functional as F

from trainkeel.base.errors import InputError
from trainkeel.families.seqnn.attention import Attention, position_features
from trainkeel.families.seqnn.fast import blockwise, kernels, lookup
from trainkeel.families.seqnn.layers import Conv, Mode, Separable
from trainkeel.families.seqnn.model import SeqNN
from trainkeel.families.seqnn.norms import BatchNorm
from trainkeel.families.seqnn.upstream.params import from_baskerville
from trainkeel.guard.batch_norms import BatchNorms

TOWER = {"filters_init": 8, "filters_end": 12, "repeat": 2, "kernel_size": 5}
TRUNKS = {
    "borzoi": [
        {"name": "conv_dna", "filters": 6, "norm_type": None, "activation": None, "pool_size": 2},
        {"name": "res_tower", **TOWER, "num_convs": 1},
        {"name": "transformer_tower", "key_size": 4, "heads": 2},
        {"name": "unet_conv", "kernel_size": 3, "upsample_conv": True},
        {"name": "unet_conv", "kernel_size": 3},
        {"name": "Cropping1D", "cropping": 4},
        {"name": "conv_nac", "filters": 10, "dropout": 0.1},
    ],
    "basenji": [
        {"name": "conv_block", "filters": 6, "kernel_size": 15, "pool_size": 2},
        {"name": "conv_tower", **TOWER, "pool_size": 2},
        {"name": "dilated_residual", "filters": 5, "repeat": 3, "dropout": 0.3},
    ],
    "unusual": [
        {"name": "conv_dna", "filters": 8, "kernel_size": 4, "residual": True, "pool_size": 3},
        {"name": "res_tower", **TOWER, "norm_type": "layer", "dropout": 0.1},
        {"name": "conv_block", "conv_type": "separable", "kernel_size": 4, "stride": 2},
        {"name": "conv_nac", "residual": True, "pool_type": "softmax", "pool_size": 2},
        {"name": "transformer", "key_size": 3, "qkv_width": 3, "content_position_bias": False},
        {"name": "transformer", "key_size": 3, "num_position_features": 0, "dense_expansion": 0},
    ],
}
FINAL = {"name": "final", "units": 3, "activation": "softplus"}
each_trunk = pytest.mark.parametrize("trunk", TRUNKS)


def build(trunk, length=192, head=FINAL, **keys):
    torch.manual_seed(0)
    section = {"seq_length": length, "activation": "gelu", "norm_type": "batch", "l2_scale": 1e-3}
    return SeqNN(section | keys | {"trunk": trunk, "heads": {"only": head}})


def stirred(trunk):
    """No weight is 0, so that every branch counts."""
    model = build(TRUNKS[trunk], 190 if trunk == "unusual" else 192)
    for parameter in model.parameters():
        parameter.data += 0.2 * torch.randn_like(parameter)
    return model


def step(model, **switches):
    """All that a training pass gives and leaves behind."""
    model = copy.deepcopy(model)
    vars(model).update(switches)
    torch.manual_seed(1)
    output = model(torch.randint(5, (3, model.config.seq_length), dtype=torch.uint8))
    assert output.shape[1:] == model.output_shape()
    (output.square().mean() + model.penalty()).backward()
    gradients = {name: p.grad for name, p in model.named_parameters()}
    return {"output": output, "next": torch.rand(1), **gradients, **dict(model.named_buffers())}


@each_trunk
def test_the_fast_path_equals_the_plain_one_dropout_included(trunk, monkeypatch):
    monkeypatch.setattr(blockwise, "_CPU_QUERIES", 32)  # several pieces, the last one short
    monkeypatch.setattr(lookup, "_CHUNK_VALUES", 300)
    monkeypatch.setattr(kernels, "_SEGMENT", 8)
    model = stirred(trunk)  # float32 takes other kernels than float64
    torch.testing.assert_close(step(model, fast=True), step(model), rtol=1e-4, atol=1e-4)
    model.double()
    torch.testing.assert_close(step(model, fast=True), step(model), rtol=1e-8, atol=1e-10)


@settings(max_examples=15)
@given(width=st.integers(1, 6), crop=st.tuples(st.integers(0, 7), st.integers(0, 7)))
@example(width=3, crop=(8, 8))
def test_cropping_early_changes_nothing(width, crop):
    trunk = [
        {"name": "res_tower", "filters_init": 3, "filters_mult": 1, "kernel_size": 4},
        {"name": "unet_conv", "kernel_size": width},
        {"name": "Cropping1D", "cropping": crop},
    ]
    if sum(crop) == 16:  # this one's skip is the uncropped tensor
        trunk.append({"name": "unet_conv"})
    model = build(trunk, 32)
    torch.testing.assert_close(step(model, fast=True), step(model), rtol=1e-4, atol=1e-5)


@each_trunk
@pytest.mark.parametrize("fast", [False, True])
def test_checkpointing_changes_no_bit(trunk, fast):
    model = stirred(trunk)
    again, once = (step(model, fast=fast, checkpointing=on) for on in (True, False))
    torch.testing.assert_close(again, once, rtol=0, atol=0)


def test_the_fast_path_and_checkpointing_each_save_less_for_backward():
    def saved(**switches):
        sizes = {}

        def note(tensor):
            sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor

        model = build(TRUNKS["borzoi"], 1024)
        vars(model).update(switches)
        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            output = model(torch.randint(5, (2, 1024), dtype=torch.uint8))
        assert output.requires_grad
        return sum(sizes.values())

    assert 2 * saved(fast=True, checkpointing=True) < saved(fast=True) < 0.7 * saved()


@each_trunk
@pytest.mark.parametrize("fast", [False, True])
def test_autocast_gives_float32_near_the_exact_output(trunk, fast):
    model = stirred(trunk)
    exact = step(model)["output"]
    model.fast = fast
    torch.manual_seed(1)
    with torch.autocast("cpu", torch.bfloat16):
        output = model(torch.randint(5, (3, model.config.seq_length), dtype=torch.uint8))
    output.square().mean().backward()
    assert output.dtype == torch.float32
    assert 0 < (output - exact).norm() < 0.1 * exact.norm()
    assert all(p.grad.isfinite().all() for p in model.parameters() if p.grad is not None)


@given(
    width=st.integers(1, 17),
    pool=st.integers(1, 5),
    bins=st.integers(1, 9),
    seed=st.integers(0, 99),
)
def test_the_look_up_is_a_convolution_and_a_pool(width, pool, bins, seed):
    torch.manual_seed(seed)
    bases = torch.randint(5, (2, bins * pool), dtype=torch.uint8)
    weight, bias = (torch.randn(s).double().requires_grad_() for s in ((3, 4, width), 3))
    one_hot = F.one_hot(bases.long(), 5)[..., :4].double().mT
    padded = F.pad(one_hot, ((width - 1) // 2, width // 2))
    plain = F.max_pool1d(F.conv1d(padded, weight, bias), pool).mT
    fast = lookup.look_up(bases, weight, bias, pool)
    torch.testing.assert_close(fast, plain)
    grads = (torch.autograd.grad(y.square().sum(), (weight, bias)) for y in (fast, plain))
    torch.testing.assert_close(*grads)


def test_attention_weights_are_dropped_at_the_rate_and_independently():
    torch.manual_seed(0)
    zeros, values = torch.zeros(2, 2, 300, 1), torch.eye(300).expand(2, 2, -1, -1)
    dropped = blockwise.draw_dropped(zeros, 0.2)
    gone = (blockwise.attend(zeros, zeros, values, None, None, dropped) == 0).float()
    assert gone.mean().item() == pytest.approx(0.2, abs=0.003)
    assert gone.sum(-1).var().item() == pytest.approx(300 * 0.2 * 0.8, rel=0.15)
    assert (gone[0] * gone[1]).mean().item() == pytest.approx(0.04, abs=0.002)


@pytest.mark.parametrize("key", ["dropout", "attention_dropout", "position_dropout"])
def test_each_dropout_acts_in_training_only_and_keeps_the_mean(key):
    rates = {"dropout": 0, "attention_dropout": 0, "position_dropout": 0, key: 0.3}
    block = {"name": "transformer", "key_size": 2, "dense_expansion": 0, **rates}
    model = build([block], 8, activation=None)
    for parameter in model.parameters():
        parameter.data = 0.5 * torch.randn_like(parameter)
    x = torch.randn(1, 8, 4)
    branch = (model.eval().embed(x) - x)[0]
    draws = model.train().embed(x.expand(4000, -1, -1)) - x
    assert not torch.allclose(draws[0], branch)
    if key == "position_dropout":  # one mask for the batch, inside the softmax
        torch.testing.assert_close(draws[0], draws[1])
    else:
        assert (draws.mean(0) - branch).norm() < 0.03 * branch.norm()


@pytest.mark.parametrize("fast", [False, True])
def test_batch_statistics_are_exact_over_a_million_positions(fast):
    torch.manual_seed(0)
    x = torch.randn(2, 2**19, 2).round() * 0.3 + 3
    norm = BatchNorm(2, keep=0.0)
    norm(x, Mode(fast))
    exact = x.double().var((0, 1), correction=0).float()
    torch.testing.assert_close(norm.running_var, exact, rtol=1e-5, atol=0)


def test_frozen_statistics_keep_samples_apart():
    model = build(TRUNKS["basenji"][:2])
    model.fast = True
    before = copy.deepcopy(model.state_dict())
    bases = torch.randint(4, (3, 192), dtype=torch.uint8)
    with BatchNorms(model).frozen():
        torch.testing.assert_close(model(bases)[:1], model(bases[:1]))
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert not torch.allclose(model(bases)[:1], model(bases[:1]))


@each_trunk
@pytest.mark.parametrize("tracks", [None, [2, 0]])
def test_a_window_near_a_remembered_one_is_predicted_as_if_anew(trunk, tracks):
    model, random = build(TRUNKS[trunk], 1536).eval().double(), torch.Generator().manual_seed(0)
    for parameter in model.parameters():
        parameter.data += 0.2 * torch.randn_like(parameter)
    predictor, lengths = model.predictor(0, tracks), []
    bases = torch.randint(5, (1, 1536), generator=random, dtype=torch.uint8)
    _, memo = predictor.remember(bases)
    model.trunk.stages[0].register_forward_pre_hook(lambda _, x: lengths.append(x[0].shape[1]))
    places = [[0], [1535], [3, 1500], [700, 701], [600, 760], range(900, 1536)]
    for changed in places + torch.randint(1536, (12, 1), generator=random).tolist():
        other = bases.clone()
        other[0, list(changed)] = (other[0, list(changed)] + 1) % 5
        lengths.clear()
        near = predictor.near(other, memo)
        assert len(changed) > 1 or sum(lengths) < 1536 / 2
        torch.testing.assert_close(
            near, model(other)[..., tracks or slice(None)], rtol=0, atol=1e-9
        )


def test_a_frozen_trunk_trains_only_the_head():
    model = stirred("borzoi")
    model.trunk.requires_grad_(False).eval()
    fast, plain = step(model, fast=True, checkpointing=True), step(model)
    torch.testing.assert_close(fast, plain, rtol=1e-4, atol=1e-5)
    assert all(n.startswith("heads") == (fast[n] is not None) for n, _ in model.named_parameters())


def test_logits_and_penalties():
    head = {"name": "final", "units": 2, "activation": "sigmoid", "flatten": True}
    model = build([{"name": "conv_dna", "filters": 3}], 16, head, l1_scale=0.1).eval()
    bases = torch.randint(4, (2, 16), dtype=torch.uint8)
    assert (model.ends_in_sigmoid(), model.output_shape()) == (True, (1, 2))
    assert not build(TRUNKS["basenji"]).ends_in_sigmoid()
    torch.testing.assert_close(model(bases, logits=True).sigmoid(), model(bases))
    conv, dense = (p for p in model.parameters() if p.ndim > 1)
    expected = 1e-3 * (conv.square().sum() + dense.square().sum()) + 0.1 * dense.abs().sum()
    torch.testing.assert_close(model.penalty(), expected)
    with pytest.raises(InputError, match=r"takes \(batch, 16\).*given \(2, 15\)"):
        model(bases[:, 1:])


def test_position_features(shared):
    counts = json.loads((shared / "reference/seqnn/position_features.json").read_text())["counts"]
    assert len(counts) == 5
    for name, expected in counts.items():
        length, count = map(int, name.removeprefix("length").split("_features"))
        masks, signed = position_features(length, count, length, "cpu").chunk(2, dim=1)
        assert masks[length - 1 :].sum(0).tolist() == expected
        assert masks.equal(masks.flip(0))
        assert signed.equal(masks * torch.arange(1 - length, length).sign()[:, None])


def test_published_models_have_their_sizes(shared):
    sizes = json.loads((shared / "reference/seqnn/model_sizes.json").read_text())
    assert {f"seqnn-params/{p.name}" for p in shared.glob("data/seqnn-params/*.json")} < set(sizes)
    for name, expected in sizes.items():
        with torch.device("meta"):
            model = SeqNN(
                from_baskerville(json.loads((shared / "data" / name).read_text())["model"])
            )
        heads = [
            {
                "output_shape": list(model.output_shape(number)),
                "trainable": sum(p.numel() for m in (model.trunk, head) for p in m.parameters()),
                "non_trainable": sum(b.numel() for b in model.buffers() if b.ndim),
            }
            for number, head in enumerate(model.heads)
        ]
        convs = [m for n, m in model.named_modules() if isinstance(m, Conv) and "wise" not in n]
        length, bins, stride = model.geometry()
        assert expected == {
            "heads": heads,
            "stride": stride,
            "crop_bins": (length // stride - bins) // 2,
            "conv_filters": [len(conv.weight) for conv in convs],
            "dilations": [conv.window.dilation for conv in convs if conv.window.width == 3],
        }


def assert_cut_normal(values, variance):
    assert values.var().item() == pytest.approx(variance, rel=0.1)
    assert abs(values.mean()) < 0.1 * math.sqrt(variance)
    assert 0.95 < values.abs().max() / (2 * math.sqrt(variance) / 0.87962566) <= 1.0001


def assert_uniform(values, limit):
    assert values.var().item() == pytest.approx(limit**2 / 3, rel=0.15)
    assert 0.95 < values.abs().max() / limit <= 1.0001


def test_initial_values():
    trunk = [
        {"name": "conv_block", "filters": 400, "kernel_size": 3},
        {"name": "conv_nac", "filters": 60, "kernel_size": 3, "conv_type": "separable"},
        {"name": "dilated_residual", "filters": 30, "kernel_initializer": "he_normal"},
        {"name": "transformer", "heads": 4, "key_size": 300},
    ]
    model = build(trunk, 8, kernel_initializer="lecun_normal")
    first, second, third, fourth = model.trunk.stages

    def within(stage, kind):
        return [m for m in stage.modules() if isinstance(m, kind)]

    assert_cut_normal(within(first, Conv)[0].weight, 1 / 12)
    assert_uniform(within(first, BatchNorm)[0].weight, math.sqrt(3 / 400))
    assert within(second, BatchNorm)[0].weight.eq(1).all()
    assert_uniform(within(second, Separable)[0].depthwise.weight, math.sqrt(6 / (3 * 400 + 3)))
    assert_uniform(within(second, Separable)[0].pointwise.weight, math.sqrt(6 / (400 + 60)))
    assert_cut_normal(within(third, Conv)[0].weight, 2 / 180)
    assert [norm.weight.unique().tolist() for norm in within(third, BatchNorm)] == [[1], [0]]
    (attention,) = within(fourth, Attention)
    assert_cut_normal(attention.q_layer.weight, 2 / 60)
    assert_cut_normal(attention.r_k_layer.weight, 2 / 14)
    assert_cut_normal(torch.cat([attention.r_w_bias, attention.r_r_bias]), 2 / 4)
    assert not attention.embedding_layer.weight.any()
    assert_cut_normal(fourth.body[1][1].weight, 1 / 60)
    assert not any(p.any() for name, p in model.named_parameters() if name.endswith(".bias"))
