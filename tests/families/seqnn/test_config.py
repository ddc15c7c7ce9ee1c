import json
from contextlib import suppress
from typing import get_args

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from trainkeel.base.errors import InputError
from trainkeel.families.seqnn.block_config import NAMES, AnyBlock
from trainkeel.families.seqnn.config import SeqNNConfig
from trainkeel.families.seqnn.model import SeqNN
from trainkeel.families.seqnn.upstream.params import from_baskerville

FIRST = {"name": "conv_dna", "filters": 6, "pool_size": 2}
FINAL = {"name": "final", "units": 2}


def section(*blocks, **keys):
    trunk = [FIRST, *blocks]
    return {"seq_length": 30, "activation": "gelu", "trunk": trunk, "heads": {"a": FINAL}} | keys


def test_a_null_differs_from_a_key_left_out_also_after_saving():
    blocks = {"name": "conv_nac", "norm_type": None, "activation": None}, {"name": "conv_nac"}
    config = SeqNNConfig(**section(*blocks, norm_type="batch", l2_scale=0.1))
    saved = SeqNNConfig(**json.loads(json.dumps(config.model_dump(mode="json"))))
    assert saved == config
    null, left_out = (saved.resolved(block) for block in saved.trunk[1:])
    assert (null.norm_type, null.activation, null.l2_scale) == (None, None, 0.1)
    assert (left_out.norm_type, left_out.activation) == ("batch", "gelu")


@pytest.mark.parametrize(
    ("model", "block", "final"), [("tanh", "tanh", "tanh"), (None, "relu", None)]
)
def test_activations_are_inherited_or_fall_back(model, block, final):
    config = SeqNNConfig(**section(activation=model))
    assert config.resolved(config.trunk[0]).activation == block
    assert config.resolved(config.heads["a"][0]).activation == final


def test_baskerville_heads_come_in_natural_order():
    theirs = {"seq_length": 30, "activation": "relu", "trunk": [FIRST]}
    heads = {"head_b10": FINAL, "head_b2": [FINAL], "head": FINAL}
    unused = {"augment_rc": True, "verbose": False, "target_length": 3, "bn_momentum": 0}
    native = from_baskerville(theirs | heads | unused | {"batch_norm": False})
    assert list(native.pop("heads").items()) == [("head", FINAL), ("b2", [FINAL]), ("b10", FINAL)]
    assert native == theirs | {"name": "seqnn"}


@pytest.mark.parametrize(
    ("values", "message"),
    [
        (
            section({"name": "conv_nac", "filter": 3}),
            "key 'trunk.1.filter'. Did you mean 'filters'",
        ),
        (section({"name": "transformer", "key_size": 2, "out_size": 4}), "'trunk.1.out_size'"),
        (section({"name": "conv_nac", "norm_type": "bacth"}), "trunk.1: norm_type .*mean 'batch'"),
        (section(activation="gleu"), "activation cannot be 'gleu' .did you mean 'gelu'"),
        (section({"name": "conv_nac", "l2_scale": -1}), "trunk.1.l2_scale is -1"),
        (section({"name": "conv_nac", "l2_scale": True}), "l2_scale is true"),
        (section({"name": "res_towr"}), "trunk.1: the block 'res_towr' .*mean 'res_tower'"),
        (section({"name": "squeeze_excite"}), "'squeeze_excite' is not supported"),
        (section("conv_nac"), "trunk.1: found 'conv_nac', but a block is a section"),
        (section(heads={"a": [{"name": "upper_tri"}]}), "a.0: the block 'upper_tri' .* contact"),
        (section(heads={"a": {"name": "final"}}), "heads.a.units is missing"),
        (section(heads={"a": {"name": "unet_conv"}}), "heads.a has a unet_conv"),
        (section(adapter="prefix"), "houlsby"),
        (section(batch_norm=True), "write norm_type: batch"),
        (
            section({"name": "conv_nac", "kernel_size": 16, "padding": "valid"}),
            "needs 16 .* has 15",
        ),
        (section({"name": "wheeze_excite", "pool_size": 4}), "pool_size is 4. Give an odd one"),
        (section({"name": "dense_block", "flatten": True, "residual": True}), "cannot add"),
        (section(heads={"a": {"name": "norm_act"}}), "heads.a ends in a norm_act"),
        (section({"name": "res_tower", "filters_init": 4}), "filters_end or filters_mult"),
        (section({"name": "unet_conv"}), r"model.trunk.1 \(unet_conv\): no earlier .* length 30"),
        (section({"name": "Cropping1D", "cropping": [8, 7]}), "leaves none of 15 bins"),
        (section({"name": "transformer", "key_size": 2, "heads": 4}), "4 heads cannot share 6"),
        (section({"name": "conv_nac", "filters": 4, "residual": True}), r"\(15, 6\) to \(15, 4\)"),
        (section({"name": "conv_nac", "pool_size": 2, "pool_type": "softmax"}), "must divide"),
    ],
)
def test_refusals_name_the_place_and_the_cause(values, message):
    with pytest.raises(InputError, match=message):
        SeqNN(values)


WORDS = ["relu", "batch", "layer", "separable", "softmax", "zeros", "inherit", "valid", "x"]
VALUES = st.sampled_from([1, 2, 3, 0, -1, 0.5, None, True, [1, 2], {}, *WORDS])


@st.composite
def blocks(draw):
    name, kind = draw(st.sampled_from(list(zip(NAMES, get_args(AnyBlock), strict=True))))
    fields = {key: field for key, field in kind.model_fields.items() if key != "name"}
    block = {k: 2 for k, field in fields.items() if field.is_required() or k == "filters_end"}
    keys = st.sampled_from(list(fields))
    return {"name": name} | block | draw(st.dictionaries(keys, VALUES, max_size=2))


@settings(max_examples=150)
@given(trunk=st.lists(blocks(), min_size=1, max_size=2), head=blocks(), fast=st.booleans())
def test_any_section_is_refused_or_runs_with_the_shape_it_states(trunk, head, fast):
    with suppress(InputError):
        model = SeqNN(section(trunk=trunk, heads={"a": head}, norm_type="batch"))
        model.fast = fast
        assert model(torch.randint(5, (2, 30), dtype=torch.uint8)).shape[1:] == model.output_shape()
