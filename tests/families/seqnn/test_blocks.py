"""Dense blocks, gates and valid padding, against their definitions."""

import pytest
import torch
from torch.nn import functional as F

from trainkeel.families.seqnn.layers import Conv, Dense, Mode, WheezeExcite
from trainkeel.families.seqnn.model import SeqNN
from trainkeel.families.seqnn.norms import BatchNorm

both_paths = pytest.mark.parametrize("fast", [False, True], ids=["plain", "fast"])
BASES = torch.randint(5, (3, 31), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
ONE_HOT = F.one_hot(BASES.long(), 5)[..., :4].float()


def trunk(*blocks, fast=False, **keys):
    torch.manual_seed(0)
    model = SeqNN({"seq_length": 31, "activation": None, "trunk": list(blocks)} | keys)
    model.fast = fast
    return model


def only(kind, model):
    (layer,) = (module for module in model.modules() if isinstance(module, kind))
    return layer


@both_paths
@pytest.mark.parametrize("window", [{}, {"stride": 2}, {"dilation_rate": 3}])
def test_valid_padding_reaches_the_convolution_and_the_pool_of_conv_nac(window, fast):
    block = {"name": "conv_nac", "filters": 5, "kernel_size": 4, "pool_size": 3, "padding": "valid"}
    model = trunk(block | window, fast=fast)
    conv = only(Conv, model)
    steps = {"stride": window.get("stride", 1), "dilation": window.get("dilation_rate", 1)}
    expected = F.max_pool1d(F.conv1d(ONE_HOT.mT, conv.weight, conv.bias, **steps), 3).mT
    torch.testing.assert_close(model.embed(BASES), expected)
    assert model.geometry().bins == expected.shape[1]


@both_paths
@pytest.mark.parametrize("name", ["conv_dna", "conv_block"])
def test_elsewhere_it_reaches_only_the_pool(name, fast):
    block = {"name": name, "kernel_size": 5, "pool_size": 4, "padding": "valid"}
    model = trunk(block | {"activation": "linear"}, fast=fast)
    conv = only(Conv, model)
    expected = F.max_pool1d(F.conv1d(ONE_HOT.mT, conv.weight, conv.bias, padding=2), 4).mT
    torch.testing.assert_close(model.embed(BASES), expected)


def test_res_tower_pads_its_pool_whatever_it_says():
    tower = {"name": "res_tower", "filters_init": 4, "filters_mult": 1, "kernel_size": 3}
    assert trunk(tower | {"padding": "valid"}).embed(BASES).shape[1] == 15  # 29 before the pool


@both_paths
def test_a_dense_block_flattens_and_has_a_bias_only_without_a_norm(fast):
    block = {"name": "dense_block", "units": 7, "flatten": True, "activation": "tanh"}
    model = trunk(block | {"activation_end": "sigmoid"}, norm_type="batch", l1_scale=0.5, fast=fast)
    dense = only(Dense, model)
    rows = ONE_HOT.tanh().flatten(1) @ dense.weight.T
    expected = F.batch_norm(rows, None, None, training=True, eps=1e-3).sigmoid()
    torch.testing.assert_close(model.embed(BASES), expected[:, None])
    assert dense.bias is None
    assert dense.spec.l1 == 0.5
    assert only(Dense, trunk(block)).bias is not None


def test_a_residual_dense_block_starts_as_the_identity():
    model = trunk({"name": "dense_block", "residual": True}, norm_type="batch")
    assert not only(BatchNorm, model).weight.any()
    torch.testing.assert_close(model.embed(BASES), ONE_HOT)


@pytest.mark.parametrize("size", [1, 5])
def test_wheeze_excite_mirrors_the_ends(size):
    torch.manual_seed(0)
    layer, x = WheezeExcite(8, size), torch.randn(2, 6, 8)
    places = [1, 0, *range(6), 5, 4] if size == 5 else list(range(6))
    means = torch.stack([x[:, places[i : i + size]].mean(1) for i in range(6)], dim=1)
    gate = ((means @ layer.down.weight.T).relu() @ layer.up.weight.T).relu().sigmoid()
    torch.testing.assert_close(layer(x, Mode()), x * gate)
