import json

import h5py
import numpy as np
import pytest
import torch
from genome_files import MODEL, TRAIN, final, write_learnable
from seqnn_weights import random_model, write_export, write_json
from support import same

import trainkeel
from trainkeel.base.errors import InputError
from trainkeel.base.record import Record
from trainkeel.commands.exporting import export
from trainkeel.families.seqnn import SPEC
from trainkeel.registry.models import open_model

FIRST = {"name": "conv_dna", "filters": 8, "pool_size": 2}
TOWER = {"name": "res_tower", "filters_init": 8, "filters_mult": 1, "num_convs": 1}
RESIDUAL = {"name": "conv_nac", "residual": True, "dropout": 0.1}


def section(*blocks, **keys):
    shared = {"seq_length": 32, "activation": "gelu", "norm_type": "batch"}
    return shared | {"trunk": [FIRST, *blocks], "heads": {"a": final(2)}} | keys


def adapted(adapter, *in_head):
    return section(RESIDUAL, heads={"a": [*in_head, final(2)]}, adapter=adapter, conv_select=1)


def weighted_layers(path):
    """Each layer's weights in the order in which Keras loads them, without the counters."""
    with h5py.File(path) as file:
        root = file.get("model_weights", file)
        groups = (root[name] for name in root.attrs["layer_names"])
        layers = [[(n, g[n][()]) for n in g.attrs["weight_names"]] for g in groups]
    return [[(name.partition("/")[2], v) for name, v in layer] for layer in layers if layer]


@pytest.mark.parametrize("name", ["basenji2_small", "borzoi_small", "borzoi_mini_small"])
def test_baskervilles_own_files_are_written_again_tensor_for_tensor(shared, name, tmp_path):
    original = shared / "reference/seqnn" / name / "model0.h5"
    export(str(original), "keras", tmp_path / "model.h5")
    np.testing.assert_equal(weighted_layers(tmp_path / "model.h5"), weighted_layers(original))


@pytest.mark.parametrize(
    ("keys", "order"),
    [
        ({}, "batch_normalization_2 batch_normalization_3 dense"),
        ({"upsample_conv": True}, "batch_normalization_2 batch_normalization_3 dense dense_1"),
        (
            {"upsample_conv": True, "activation": "linear"},
            "batch_normalization_2 dense batch_normalization_3 dense_1",
        ),
    ],
)
def test_the_branches_of_a_unet_interleave_as_in_keras(keys, order, tmp_path):
    model = random_model(section(TOWER, {"name": "unet_conv"} | keys))
    with h5py.File(write_export(model, "keras", tmp_path / "model.h5")) as file:
        assert list(file.attrs["layer_names"][4:-2]) == order.split()


def test_each_head_has_a_file_and_keeps_its_number(tmp_path):
    blocks = (
        {"name": "wheeze_excite", "pool_size": 3},
        {"name": "conv_nac", "kernel_size": 3, "padding": "valid", "conv_type": "separable"},
        {"name": "transformer", "key_size": 2, "qkv_width": 3},
        {"name": "conv_block", "pool_size": 2, "pool_type": "softmax"},
    )
    heads = {"mouse": final(2), "human": [{"name": "dense_block"}, final(3)]}
    model = random_model(section(*blocks, heads=heads, l1_scale=0.1))
    write_export(model, "keras", tmp_path / "model.h5")
    bases = torch.randint(5, (2, 32), dtype=torch.uint8)
    for head, name in enumerate(["model.h5", "model-head1.h5"]):
        read = open_model(tmp_path / name, head=head).model
        assert torch.equal(read(bases), model(bases, head))
        assert read.penalty() == model.penalty(head)
    # Baskerville fails on a model's l1_scale, which it would hand to conv_dna.
    assert "l1_scale" not in json.loads((tmp_path / "params.json").read_text())["model"]


def test_a_run_scores_the_same_after_its_export(tmp_path):
    data, out = str(write_learnable(tmp_path / "data")), tmp_path / "keras/model.h5"
    params = {"train": TRAIN | {"loss": "poisson_mn", "total_weight": 0.2}, "model": MODEL}
    run = trainkeel.train(params, data=data, steps=2, out=tmp_path / "run").out
    export(str(run), "keras", out)
    assert trainkeel.test(out, data)["loss"] == pytest.approx(trainkeel.test(run, data)["loss"])

    export(str(run), "keras", out.with_name("twin.h5"))  # It has the same params.
    other = write_export(random_model(section()), "keras", tmp_path / "other/model.h5")
    with pytest.raises(InputError, match=r"needs its own params\.json"):
        export(str(other), "keras", out.with_name("third.h5"))
    assert not out.with_name("third.h5").exists()
    with pytest.raises(InputError, match=r"that of twin\.h5 is there"):
        export(str(other), "keras", out)
    out.with_name("twin.h5").unlink()
    export(str(other), "keras", out)  # The model and its params are replaced together.
    assert same(trainkeel.load(out).state_dict(), trainkeel.load(other).state_dict())
    with pytest.raises(InputError, match="--head is for Keras weights"):
        export(str(run), "keras", out, head=0)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        (section(gelu_form="sigmoid"), "model.gelu_form sigmoid"),
        (section(norm_epsilon=1e-4), "model.norm_epsilon 0.0001"),
        (section(activation="silu"), "model.activation silu"),
        (section({"name": "conv_nac", "use_bias": False}), "model.trunk.1.use_bias False"),
        (section({"name": "conv_block", "conv_padding": "valid"}), "conv_padding valid"),
        (section(heads={"a": [{"name": "norm_act"}, final(2)]}), "heads.a.0.name norm_act"),
        (section(heads={}), "only a trunk"),
        (adapted("houlsby_se", {"name": "conv_nac"}), "Baskerville adapts those too"),
        (adapted("houlsby", RESIDUAL), "Baskerville adapts those too"),
    ],
)
def test_what_baskerville_lacks_is_named(values, message, tmp_path):
    with pytest.raises(InputError, match=message):
        write_export(random_model(values), "keras", tmp_path / "model.h5")


def test_an_adapter_that_baskerville_put_into_a_head_is_not_read_as_the_trunks(tmp_path):
    # The same tensors make a trunk of three blocks, or one of two with a longer head.
    whole = section(RESIDUAL, {"name": "conv_nac"}, adapter="houlsby_se", conv_select=1)
    file = write_export(random_model(whole), "keras", tmp_path / "model.h5")
    params = json.loads(file.with_name("params.json").read_text())
    params["model"]["head_a"].insert(0, params["model"]["trunk"].pop())
    write_json(file.with_name("params.json"), params)
    with pytest.raises(InputError, match="Baskerville adapts those too"):
        trainkeel.load(file)


def test_a_head_with_no_data_is_left_out_and_the_strands_are_kept(tmp_path, caplog):
    data, out = str(write_learnable(tmp_path / "data")), tmp_path / "keras/model.h5"
    params = {"train": TRAIN, "model": MODEL | {"head_mouse": final(2)}}
    run = trainkeel.train(params, data=data, steps=2, out=tmp_path / "run").out
    export(str(run), "keras", out)
    assert "no data to train on: the head mouse" in caplog.text
    assert {path.name for path in out.parent.iterdir()} == {"model.h5", "params.json"}
    assert trainkeel.load(out).trained_tracks()[0].strand_pair == (1, 0, 2)

    params = json.loads(out.with_name("params.json").read_text())
    params["model"]["strand_pair"] = [[1, 2, 0]]
    write_json(out.with_name("params.json"), params)
    with pytest.raises(InputError, match=r"\[1, 2, 0\] does not pair"):
        trainkeel.load(out)


def test_the_advice_names_the_older_transform(tmp_path):
    model = random_model(section())
    model.record = Record(data=[{"old_transform": True}])
    exported = SPEC.upstream.exporter("keras")(model, "the model", tmp_path / "model.h5", ())
    assert "give hound_snp -u" in exported.advice


def test_a_tensor_with_no_place_is_never_dropped(tmp_path):
    model = random_model(section())
    model.trunk.stages[0].body[0].extra = torch.nn.Linear(2, 2, bias=False)
    with pytest.raises(InputError, match=r"the tensor trunk\.stages\.0\.body\.0\.extra\.weight"):
        write_export(model, "keras", tmp_path / "model.h5")


def test_keras_needs_the_suffix(tmp_path):
    with pytest.raises(InputError, match=r"Use \.h5"):
        write_export(random_model(section()), "keras", tmp_path / "model.keras")
