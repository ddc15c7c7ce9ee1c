import json
import shutil

import h5py
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from trainkeel.base.errors import InputError
from trainkeel.families.seqnn.blocks import Shape
from trainkeel.families.seqnn.config import SeqNNConfig
from trainkeel.families.seqnn.layers import Mode
from trainkeel.families.seqnn.upstream.keras_layers import from_keras_layout
from trainkeel.families.seqnn.upstream.params import from_baskerville
from trainkeel.families.seqnn.upstream.weights import is_keras_seqnn, load_keras

SMALL = ["basenji2_small", "borzoi_small", "borzoi_mini_small"]
both_paths = pytest.mark.parametrize("fast", [False, True], ids=["plain", "fast"])


def config_in(folder, edit=lambda section: None):
    section = from_baskerville(json.loads((folder / "params.json").read_text())["model"])
    edit(section)
    return SeqNNConfig(**section)


def codes(one_hot):
    return torch.tensor(np.where(one_hot.any(-1), one_hot.argmax(-1), 4), dtype=torch.uint8)


def close(ours, theirs, floor=0.0):
    ours, theirs = ours.detach().numpy(), np.asarray(theirs)
    assert ours.shape == theirs.shape
    assert np.abs(ours - theirs).max() <= 1e-4 * np.abs(theirs).max() + floor


@pytest.fixture(scope="module")
def borzoi(shared):
    return shared / "reference/seqnn/borzoi_small"


@pytest.fixture
def copy(borzoi, tmp_path):
    return shutil.copyfile(borzoi / "model0.h5", tmp_path / "model.h5")


@both_paths
@pytest.mark.parametrize("name", SMALL)
def test_predictions_match_baskerville(shared, name, fast):
    folder = shared / "reference/seqnn" / name
    golden, config = np.load(folder / "inference.npz"), config_in(folder)
    bases = codes(golden["x"])
    for head in range(len(config.heads)):
        loaded = load_keras(folder / f"model{head}.h5", config)
        model = loaded.model
        model.fast = fast
        assert (loaded.head, len(model.heads)) == (head, 1)
        paired = name.startswith("borzoi")  # only a model with augment_rc stores them
        assert loaded.strand_pair == (golden[f"strand_pair{head}"].tolist() if paired else None)
        close(model(bases), golden[f"head{head}"])
        close(model(torch.tensor(golden["x"]).float()), golden[f"head{head}"])
        close(model.embed(bases), golden["trunk"])
        close(model.penalty(), golden[f"l2_head{head}"].reshape(()))
    outputs = []
    for stage in model.trunk.stages:
        stage.register_forward_hook(lambda _, __, output: outputs.append(output))
    model.trunk(bases[:1], Mode())
    kept = model._build(Shape(config.seq_length, 4), config.trunk, "trunk").kept
    names = sorted(key for key in golden if key.startswith("repr"))
    for (place, _), key in zip(kept, names, strict=True):
        tensor = outputs[place.stage][0 if place.pooled else 1][0]
        close(tensor, golden[key].reshape(tensor.shape))


def reference_loss(train, y, p):
    if train.get("loss") != "poisson_mn":
        return (p - y * (p + 1e-7).log()).mean()
    place = torch.linspace(-1, 1, y.shape[1])[:, None]
    weight = train.get("weight_range", 1) ** -(place ** train.get("weight_exp", 1))
    weight = weight / weight.max()
    y, p = y * weight, p * weight
    total = p.sum(1)
    profile = -((y + 1e-7) * ((p + 1e-7) / total[:, None]).log()).sum(1)
    poisson = total - y.sum(1) * (total + 1e-7).log()
    return ((profile + train["total_weight"] * poisson) / weight.sum()).mean()


def without_dropout(section):
    for block in section["trunk"]:
        if "dropout" in block:
            block["dropout"] = 0
        if block["name"] == "transformer_tower":
            block |= {"attention_dropout": 0, "position_dropout": 0}


@both_paths
@pytest.mark.parametrize("name", SMALL)
def test_a_training_step_matches_baskerville(shared, name, fast):
    folder = shared / "reference/seqnn" / name
    golden = np.load(folder / "train_step.npz")
    loaded = load_keras(folder / "model0.h5", config_in(folder, without_dropout))
    model = loaded.model.train()
    model.fast = fast
    output = model(codes(np.load(folder / "inference.npz")["x"]))
    train = json.loads((folder / "params.json").read_text())["train"]
    loss = reference_loss(train, torch.tensor(golden["y"]), output) + model.penalty()
    loss.backward()
    close(output, golden["output"])
    close(loss, golden["loss"].reshape(()))
    ours = {f"grad/{loaded.names[n]}": p.grad for n, p in model.named_parameters()}
    ours |= {f"after/{loaded.names[n]}": b for n, b in model.named_buffers() if n in loaded.names}
    assert set(ours) == {key for key in golden if "/" in key}
    for key, tensor in ours.items():
        # The floor is for biases that feed a batch norm, whose gradient is only rounding.
        floor = 1e-6 * key.endswith("bias:0")
        close(tensor, from_keras_layout(key, torch.tensor(golden[key])), floor)


@both_paths
def test_the_trained_model_matches_baskerville(shared, fast):
    folder = shared / "data/genome-tiny/eval"
    model = load_keras(folder / "model.h5", config_in(folder)).model
    model.fast = fast
    with np.load(shared / "reference/seqnn/records.npz") as records, torch.no_grad():
        output = model(codes(records["hg38_test_0_onehot"][None]))
    close(output, np.load(shared / "reference/seqnn/eval_model.npz")["fwd_first2"][:1])
    penalty = json.loads((shared / "reference/seqnn/eval_model.json").read_text())["l2_penalty"]
    assert model.penalty().item() == pytest.approx(penalty, rel=1e-5)


def test_other_files_are_not_taken_for_it(shared, borzoi, tmp_path):
    assert is_keras_seqnn(borzoi / "model0.h5")
    for other in (
        shared / "reference/megnet/mp-2019.4.1/log10K.hdf5",
        shared / "reference/deeppot/small.dp",
        shared / "data/deepmd-layouts/hdf5/test.hdf5",
        borzoi / "params.json",
        borzoi,
    ):
        assert other.exists()
        assert not is_keras_seqnn(other)
    assert not is_keras_seqnn(tmp_path / "absent.h5")


def set_layers(file, names):
    file["model_weights"].attrs["layer_names"] = [name.encode() for name in names]


def test_a_trunk_only_file_has_no_head(borzoi, copy):
    with h5py.File(copy, "r+") as file:
        set_layers(file, [n for n in file["model_weights"] if n != "dense_8"])
    trunk, whole = (load_keras(p, config_in(borzoi)) for p in (copy, borzoi / "model0.h5"))
    assert (trunk.head, len(trunk.model.heads)) == (None, 0)
    torch.testing.assert_close(trunk.model.trunk.state_dict(), whole.model.trunk.state_dict())
    with pytest.raises(InputError, match="only a trunk"):
        trunk.model(torch.zeros(1, 1024, dtype=torch.uint8))


@settings(max_examples=4)
@given(shift=st.integers(1, 200), order=st.randoms(), sync=st.booleans())
def test_only_the_order_of_counters_matters(borzoi, tmp_path_factory, shift, order, sync):
    """Also the layout of `save_weights`, with the layers at the root and no model_config."""
    path = tmp_path_factory.mktemp("weights") / "model.h5"
    with h5py.File(borzoi / "model0.h5") as old, h5py.File(path, "w") as new:
        for name, group in old["model_weights"].items():
            if len(group.attrs["weight_names"]):
                kind, _, number = name.rpartition("_")
                kind, number = (kind, int(number)) if number.isdigit() else (name, 0)
                kind = f"sync_{kind}" if sync and kind == "batch_normalization" else kind
                old.copy(group, new, f"{kind}_{number + shift}")
        new.attrs["layer_names"] = order.sample(list(new), len(new))
    moved, whole = (load_keras(p, config_in(borzoi)) for p in (path, borzoi / "model0.h5"))
    torch.testing.assert_close(moved.model.state_dict(), whole.model.state_dict())
    assert moved.strand_pair is None


def test_heads_of_one_width_must_be_told_apart(borzoi):
    config = config_in(borzoi, lambda section: section["heads"]["mouse"].update(units=5))
    with pytest.raises(InputError, match=r"head 0 \(human\) or 1 \(mouse\). Say which"):
        load_keras(borzoi / "model0.h5", config)
    loaded = load_keras(borzoi / "model0.h5", config, head=1)
    assert (loaded.head, list(loaded.model.config.heads)) == (1, ["mouse"])


@pytest.mark.parametrize(
    ("edit", "head", "message"),
    [
        (lambda s: None, 1, r"dense_8/kernel:0 gives \(5, 20\), but heads\S+ is \(3, 20\)"),
        (lambda s: None, 2, "there is no head 2"),
        (lambda s: s["trunk"][0].update(kernel_size=9), None, r"conv1d/kernel:0 gives \(8, 4, 15"),
        (lambda s: s["trunk"][0].update(use_bias=False), None, "conv1d/bias:0 is left over"),
        (lambda s: s["trunk"][1].update(num_convs=2), None, r"(?s)gives.*and \d+ more"),
        (lambda s: s["trunk"].append({"name": "conv_nac"}), None, "the kernel of conv1d layer 6"),
    ],
)
def test_a_tensor_that_does_not_fit_is_named(borzoi, edit, head, message):
    with pytest.raises(InputError, match=message):
        load_keras(borzoi / "model0.h5", config_in(borzoi, edit), head)


def rename(file, layer, old, new):
    group = file["model_weights"][layer]
    group.move(f"{layer}/{old}", f"{layer}/{new}")
    group.attrs["weight_names"] = [name.replace(old, new) for name in group.attrs["weight_names"]]


def test_lora_is_read_once_it_is_merged(borzoi, copy):
    with h5py.File(copy, "r+") as file:
        rename(file, "multihead_attention", "r_w_bias:0", "r_w_bias:0:0")
    merged, whole = (load_keras(p, config_in(borzoi)) for p in (copy, borzoi / "model0.h5"))
    torch.testing.assert_close(merged.model.state_dict(), whole.model.state_dict())
    with h5py.File(copy, "r+") as file:
        rename(file, "multihead_attention", "q_layer/kernel:0", "q_layer/lora_a/kernel:0")
    with pytest.raises(InputError, match=r"not merged.*model_best\.mergeW\.h5"):
        load_keras(copy, config_in(borzoi))


def test_damage_is_refused(borzoi, copy):
    with h5py.File(copy, "r+") as file:
        file["model_weights/conv1d_2/conv1d_2/kernel:0"][0, 0, 0] = np.nan
    with pytest.raises(InputError, match="conv1d_2/kernel:0 holds NaN"):
        load_keras(copy, config_in(borzoi))
    copy.write_bytes(copy.read_bytes()[:50_000])
    with pytest.raises(InputError, match="cut short"):
        load_keras(copy, config_in(borzoi))
