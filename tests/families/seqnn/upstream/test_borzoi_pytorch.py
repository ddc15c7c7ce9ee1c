"""Files and refusals. tests/libraries holds the numbers against the package itself."""

import json
import os

import pytest
import torch
from safetensors.torch import load_file, save_file
from seqnn_weights import random_model, thin_borzoi, write_export, write_json
from support import same

import trainkeel
from trainkeel.base.errors import InputError
from trainkeel.commands.exporting import export
from trainkeel.families.seqnn import SeqNN
from trainkeel.families.seqnn.config import SeqNNConfig
from trainkeel.families.seqnn.upstream.borzoi_pytorch import network
from trainkeel.families.seqnn.upstream.params import from_baskerville
from trainkeel.registry.models import open_model

FIRST = "conv_dna.conv_layer.weight"


@pytest.fixture(scope="module")
def model():
    return random_model(thin_borzoi("mouse", bins_to_return=100))


@pytest.fixture(scope="module")
def folder(model, tmp_path_factory):
    file = tmp_path_factory.mktemp("borzoi") / "model.safetensors"
    return write_export(model, "borzoi-pytorch", file).parent


def test_a_folder_goes_through_keras_and_comes_back(model, folder, tmp_path):
    export(str(folder), "keras", tmp_path / "model.h5")
    export(str(tmp_path / "model.h5"), "borzoi-pytorch", tmp_path / "back")
    read = trainkeel.load(tmp_path / "back")
    assert same(read.state_dict(), model.state_dict())
    assert (read.config.head_names, read.output_shape()) == (["mouse"], (100, 2608))
    config = json.loads((tmp_path / "back/config.json").read_text())
    assert (config["enable_human_head"], config["enable_mouse_head"]) == (False, True)


def test_a_file_alone_has_its_sizes_read_from_its_tensors(model, folder, tmp_path):
    tensors = load_file(folder / "model.safetensors")
    torch.save({f"module.{name}": v for name, v in tensors.items()}, tmp_path / "pytorch_model.bin")
    read = open_model(tmp_path / "pytorch_model.bin", finetune=model.config).model
    assert same(read.state_dict(), model.state_dict())
    assert read.output_shape() == (6144, 2608)


@pytest.mark.parametrize("key", ["state_dict", "model_state_dict"])
def test_a_checkpoint_of_a_wrapping_module_is_read(model, folder, tmp_path, key):
    tensors = {f"net.borzoi.{k}": v for k, v in load_file(folder / "model.safetensors").items()}
    tensors["net.borzoi.human_head_bak.bias"] = torch.ones(3)
    torch.save({"epoch": 3, key: tensors}, path := tmp_path / "last.ckpt")
    assert same(trainkeel.load(path).state_dict(), model.state_dict())
    torch.save({key: tensors | {"net.own_head.bias": torch.ones(1)}}, path)
    with pytest.raises(InputError, match=r"net\.own_head\.bias is left over"):
        trainkeel.load(path)
    torch.save({"epoch": 3, "net": {FIRST: torch.ones(1)}}, path)
    with pytest.raises(InputError, match="holds 'epoch', which is no tensor"):
        trainkeel.load(path)


def test_it_is_the_network_of_borzois_own_params(shared):
    files = (json.loads(p.read_text())["model"] for p in shared.glob("data/seqnn-params/*.json"))
    full = [SeqNNConfig(**from_baskerville(m)) for m in files if m["seq_length"] == 524_288]
    ours = network.config_of(network.Settings(), network.TRACKS, "")
    assert [config for config in full if not config.trunk_changes(ours)]


@pytest.mark.parametrize(
    ("keys", "bins"),
    [({"return_center_bins_only": False}, 16352), ({"bins_to_return": -1}, 16384)],
)
def test_the_cropping_follows_the_config(keys, bins):
    with torch.device("meta"):
        assert SeqNN(thin_borzoi("human", **keys)).output_shape() == (bins, 7611)


@pytest.mark.parametrize(
    ("names", "config", "message"),
    [
        (["transformer.0.0.fn.1.mha.Wqkv.weight"], {}, "Flashzoi"),
        (["unet2.1.norm.weight"], {}, "Borzoi Prime"),
        ([], {"attn_dim_value": 64}, "attn_dim_value is 512, but dim is 1536"),
        ([], {"depth": "many"}, r"config\.json: depth is 'many'"),
        ([], {}, rf"does not fit(?s:.*){FIRST} is \(2,\), and not \(512, 4, 15\)"),
    ],
)
def test_other_networks_are_refused_by_name(names, config, message, tmp_path):
    save_file({name: torch.ones(2) for name in [FIRST, *names]}, tmp_path / "model.safetensors")
    write_json(tmp_path / "config.json", {"model_type": "borzoi"} | config)
    with pytest.raises(InputError, match=message):
        trainkeel.load(tmp_path)


def test_a_download_that_is_not_whole_is_named(folder, tmp_path):
    write_json(tmp_path / "config.json", {"model_type": "borzoi"})
    with pytest.raises(InputError, match=r"has no model\.safetensors"):
        trainkeel.load(tmp_path)
    with (folder / "model.safetensors").open("rb") as file:
        (tmp_path / "model.safetensors").write_bytes(file.read(100_000))
    with pytest.raises(InputError, match="cut short"):
        trainkeel.load(tmp_path)


def test_a_pickle_runs_no_code(tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save({FIRST: torch.ones(2), "x": Payload()}, tmp_path / "pytorch_model.bin")
    with pytest.raises(InputError, match="holds Python objects"):
        trainkeel.load(tmp_path, trust_pickle=True)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("block", "changes", "message"),
    [
        (None, {"seq_length": 393_216}, "takes 393,216 bases"),
        (None, {"gelu_form": "exact"}, "exact_gelu.*and Borzoi has the .*activation gelu"),
        (None, {"norm_epsilon": 1e-4}, "BatchNorm with epsilon 0.0001"),
        (None, {"heads": {"a": {"name": "final", "units": 68}}}, r"heads of \[68\] tracks"),
        (None, {"heads": {"a": {"name": "final", "units": 2608}}}, "Borzoi has .* softplus"),
        (0, {"kernel_size": 11}, "width 11 .* at trunk.stages.0.body.0, and Borzoi has .* 15"),
        (3, {"seqlen_train": 1024}, "for length 1024"),
        (3, {"dense_expansion": 4}, "a dense layer to 32 channels"),
        (4, {"upsample_conv": False}, "Borzoi has a dense layer"),
        (6, {"cropping": [2, 4]}, "a cropping of 2 and 4"),
    ],
)
def test_the_export_names_the_difference_from_borzoi(block, changes, message, tmp_path):
    section = thin_borzoi("mouse")
    (section if block is None else section["trunk"][block]).update(changes)
    with torch.device("meta"), pytest.raises(InputError, match=message):
        write_export(SeqNN(section), "borzoi-pytorch", tmp_path / "model.safetensors")
