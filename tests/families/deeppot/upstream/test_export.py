import json

import h5py
import pytest
import torch
from support import TINY, frames_of, same, write_alloys

import trainkeel
from trainkeel.atoms import DeepPot, M3GNet
from trainkeel.atoms.neighbours import find_pairs
from trainkeel.base import tensorfile
from trainkeel.base.errors import InputError
from trainkeel.commands.exporting import export

SMALL = {"elements": ["Cu", "Au"], "sel": [9, 7], "axis": 2}
SMALL |= {"embedding": {"layers": [2, 4]}, "fitting": {"layers": [5, 5]}}


def saved(model, path):
    config = model.config.model_dump(mode="json")
    tensorfile.dump("model", {"model": config, "weights": model.state_dict()}, path)
    return str(path)


@pytest.mark.parametrize(
    ("settings", "suffixes"),
    [
        ({}, ["pb", "pth"]),
        ({"one_side": False, "centre_inputs": False, "variant": "tensorflow"}, ["pb", "pth"]),
        (
            {"embedding": {"layers": [1, 2], "timestep": True, "precision": "float32"}},
            ["pb", "pth"],
        ),
        ({"protection": 0.1}, ["pth"]),
        ({"exclude": [(0, 1)]}, ["pth"]),
        ({"exclude": [(0, 1)], "variant": "tensorflow"}, ["pb"]),
        ({"fitting": {"layers": [8], "activation": "gelu"}}, ["pth"]),
        ({"fitting": {"layers": [3, 6]}, "variant": "tensorflow"}, ["pb"]),
    ],
)
def test_the_round_trip_is_exact(tmp_path, caplog, settings, suffixes):
    model = DeepPot(SMALL | settings)
    for buffer in (model.offsets, model.mean, model.deviation, model.closest):
        buffer.uniform_(1, 2)
    advice = export(saved(model, tmp_path / "model"), "deepmd", tmp_path / "a.dp")
    commands = advice.splitlines()[1:]
    assert [command.rpartition(".")[2] for command in commands] == suffixes
    assert ("do not convert" in caplog.text) == (len(suffixes) == 1)
    back = trainkeel.load(tmp_path / "a.dp")
    trained = {"fitting": {"trainable"}}  # it comes back as a list
    assert back.config.model_dump(exclude=trained) == model.config.model_dump(exclude=trained)
    assert same(back.state_dict(), model.state_dict())


def test_the_tree_is_the_one_that_deepmd_kit_writes(shared, tmp_path):
    def flat(node, file, key=""):
        if isinstance(node, str) and node.startswith("/variable_"):
            return {key: (file[node].dtype, file[node][()].tolist())}
        if not isinstance(node, dict | list) or not node:
            return {key: node}
        items = node.items() if isinstance(node, dict) else enumerate(node)
        return {k: v for name, item in items for k, v in flat(item, file, f"{key}/{name}").items()}

    source = shared / "reference/deeppot/small.dp"
    export(str(source), "deepmd", tmp_path / "a.dp")
    with h5py.File(source) as a, h5py.File(tmp_path / "a.dp") as b:
        theirs, ours = (flat(json.loads(file.attrs["json"])["model"], file) for file in (a, b))
    assert ours.keys() == theirs.keys()
    # Theirs says `resnet` even where the widths allow no skip.
    differing = {key.rpartition("/")[2] for key in ours if ours[key] != theirs[key]}
    assert differing == {"out_std", "out_bias", "bias_atom_e", "resnet"}
    assert ours["/@variables/out_std"][1] == [[[1.0], [1.0]]]


def test_the_smallest_distance_lasts_through_export_and_fine_tuning(tmp_path):
    def squeeze(frames):
        frames[1].set_distance(0, 1, 1.9)

    def train(data, **options):
        settings = TINY | {"data.valid_fraction": 0}
        out = tmp_path / f"{data}-run"
        return trainkeel.train(data=tmp_path / data, steps=1, settings=settings, out=out, **options)

    tight = write_alloys(tmp_path / "tight.xyz", 4, spoil=squeeze)
    write_alloys(tmp_path / "loose.xyz", 4)
    closest = min(find_pairs(frame, 4).closest for frame in frames_of(tight))
    export(str(train("tight.xyz").out), "deepmd", tmp_path / "a.dp")
    assert trainkeel.load(train("loose.xyz", init=tmp_path / "a.dp").out).closest == closest <= 1.91


def test_refusals(tmp_path):
    def refused(model, message, kind="deepmd", name="a.dp"):
        with pytest.raises(InputError, match=message):
            export(saved(model, tmp_path / "model"), kind, tmp_path / name)
        assert [path.name for path in tmp_path.iterdir()] == ["model"]

    model = DeepPot(SMALL)
    refused(model, "Choose from: .*deepmd", kind="onnx")
    refused(model, "dp convert-backend .*a.dp .*a.pb", name="a.pb")
    refused(model, "would be lost", name="model")
    refused(M3GNet({"elements": ["Cu"], "width": 4}), "holds M3GNet")
    neither = {"variant": "tensorflow", "protection": 0.1, "exclude": [(0, 0)]}
    refused(DeepPot(SMALL | neither), "TensorFlow.*model.protection.*PyTorch.*model.exclude")
    model.offsets[0] = torch.nan
    refused(model, "NaN or Inf in offsets")
