"""`--init`, from our models and from Keras files."""

import json
import shutil
from pathlib import Path

import h5py
import numpy as np
import pytest
import torch
from genome_files import final, random_records, write_folder, write_learnable, write_params
from support import same, weights

import trainkeel

pytestmark = pytest.mark.slow


def part(state, prefix):
    return {k.removeprefix(prefix): v for k, v in state.items() if k.startswith(prefix)}


def state(model):
    return trainkeel.load(model).state_dict()


#: With so low a rate, a head that was handed over is still seen to be that head.
STILL = "--steps", 1, "--lr", 1e-30


@pytest.mark.parametrize("mode", ["linear", "full"])
def test_a_new_head_on_a_frozen_or_a_free_trunk(run, run3, tmp_path, mode):
    data = write_learnable(tmp_path / "rat", names="pqrs")
    settings = {"transfer.mode": mode, "optimizer.name": "adamw", "optimizer.weight_decay": 0.1}
    settings |= {"train.ema": 0.5, "train.checkpointing": True, "optimizer.lr": 0.1}
    settings |= {"schedule.name": "constant"}
    start = shutil.copy(run3 / "best.safetensors", tmp_path)
    run.train("--init", start, "--epochs", 1, data=[data], settings=settings)
    Path(start).unlink()  # a resume does not need it
    out = run.train("--init", start, "--epochs", 7, data=[data], settings=settings)
    for name in ("last", "best"):
        trunks = part(weights(out, name), "trunk"), part(state(run3), "trunk")
        assert same(*trunks) == (mode == "linear")
    assert run.json("test", out, data)["pearsonr"] > 0.3


@pytest.mark.parametrize(("loss", "scale"), [("poisson", 30), ("mse", 30), ("bce", 0.05)])
def test_a_new_track_starts_at_its_mean(run, run3, tmp_path, loss, scale):
    records = [(x, y * np.float16([scale, scale / 10, scale])) for x, y in random_records(6)]
    data = write_folder(tmp_path / "rat", {"train": records[:4], "valid": records[4:]})
    settings = {"transfer.mode": "full", "loss.kind": loss}
    model = trainkeel.load(run.train("--init", run3, *STILL, data=[data], settings=settings))
    means = np.mean([y for _, y in records[:4]], axis=(0, 1), dtype=float)
    predicted = model(torch.from_numpy(records[5][0])[None]).detach()
    np.testing.assert_allclose(predicted[0], np.tile(means, (8, 1)), rtol=1e-4)


def test_a_fine_tune_of_old_weights_resumes_with_their_gelu(run, tmp_path):
    params, data = write_params(tmp_path / "params.json"), [write_learnable(tmp_path / "data")]
    run.train(params, data=data, settings={"model.gelu_form": "sigmoid"}, out="old")
    run.train(params, "--init", "old", "--epochs", 1, data=data)
    out = run.train(params, "--init", "old", "--epochs", 2, data=data)
    assert trainkeel.load(out).config.gelu_form == "sigmoid"


def test_a_head_is_kept_only_for_the_tracks_that_it_learnt(run, run3, sets, tmp_path):
    other = write_learnable(tmp_path / "rat", names="pqr")
    out = run.train("--init", run3, *STILL, data=[other, sets[2]])
    assert list(trainkeel.load(out).config.heads) == ["new0", "mouse"]
    assert same(part(weights(out), "heads.1"), part(state(run3), "heads.2"))
    again = run.train("--init", out, *STILL, data=[sets[0], other], out="again")
    assert list(trainkeel.load(again).config.heads) == ["new1", "new0"]


def test_a_config_takes_the_heads_of_the_same_tracks(run, run3, sets, tmp_path):
    params = write_params(tmp_path / "p.json", head_rat=final(2), activation="relu")
    data = [sets[1], write_learnable(tmp_path / "rat", seed=4, names="pq")]
    run.train(params, "--init", run3, *STILL, data=data, status=2)
    assert "were trained with activation gelu (here relu)" in run.said
    out = run.train(params, "--init", run3, *STILL, *run.cure(), data=data)
    assert same(part(weights(out), "heads.0"), part(state(run3), "heads.1"))
    assert "The head rat starts afresh" in run.said
    write_params(params, norm_type="layer")
    run.train(params, "--init", run3, data=sets[1:2], out="other", status=2)
    assert "running_mean is (8,) there, and absent here" in run.said


def test_a_potential_is_no_start(run, params3, sets):
    potential = Path(__file__).parents[1] / "fixtures/v1/run"
    run.train(params3, "--init", potential, data=sets, status=2)
    assert "is a deeppot, but this run trains a seqnn" in run.said


@pytest.fixture
def borzoi(shared, tmp_path):
    """A copy of the small Borzoi, with a file of its trunk alone."""
    folder = tmp_path / "borzoi"
    shutil.copytree(shared / "reference/seqnn/borzoi_small", folder, copy_function=shutil.copyfile)
    folder.chmod(0o755)
    with h5py.File(shutil.copyfile(folder / "model0.h5", folder / "trunk.h5"), "r+") as file:
        layers = file["model_weights"].attrs
        layers["layer_names"] = [name for name in layers["layer_names"] if name != "dense_8"]
    return folder


def data_for(model, folder, tracks):
    length, bins, width = model.geometry()
    random = np.random.default_rng(0)
    records = [
        (random.integers(0, 4, length, np.uint8), random.poisson(1, (bins, tracks)).astype("<f2"))
        for _ in range(6)
    ]
    shapes = {"seq_length": length, "target_length": bins, "pool_width": width}
    write_folder(folder, {"train": records[:4], "valid": records[4:]}, num_targets=tracks, **shapes)
    (folder / "targets.txt").unlink()
    (folder / "sequences.bed").unlink()
    return folder


@pytest.mark.parametrize("with_config", [False, True], ids=["alone", "config"])
@pytest.mark.parametrize(
    ("file", "tracks", "mode", "keeps_head"),
    [
        ("model0.h5", 5, None, True),
        ("model0.h5", 5, "linear", False),
        ("model1.h5", 7, "linear", False),
        ("trunk.h5", 7, None, False),
    ],
)
def test_keras_files(run, borzoi, tmp_path, with_config, file, tracks, mode, keeps_head):
    theirs = trainkeel.load(borzoi / file)
    data = data_for(theirs, tmp_path / "data", tracks)
    params = json.loads((borzoi / "params.json").read_text())
    del params["model"]["head_mouse"]
    params["model"]["head_human"]["units"] = tracks
    Path("new.json").write_text(json.dumps(params | ({"transfer": {"mode": mode}} if mode else {})))
    words = ["new.json"] if with_config else ["--set", f"transfer.mode={mode or 'null'}"]
    words += ["--steps", 2, "--lr", 0.1, "--set", "schedule.warmup_steps=0"] if mode else STILL
    ours = trainkeel.load(
        run.train(*words, "--init", borzoi / file, data=[data]) / "last.safetensors"
    )
    assert ours.output_shape()[1] == tracks
    if mode:
        assert same(ours.trunk.state_dict(), theirs.trunk.state_dict())
    else:
        assert same(*(dict(model.trunk.named_parameters()) for model in (ours, theirs)))
    assert same(ours.heads.state_dict(), theirs.heads.state_dict()) == keeps_head


def test_what_a_keras_file_cannot_do(run, borzoi, params3, sets):
    run("test", borzoi / "trunk.h5", sets[0], status=2)
    assert "holds only a trunk" in run.said
    run("test", borzoi / "model0.h5", sets[0], "--head", 1, status=2)
    assert "a --head other than 1" in run.said
    run.train(params3, "--init", borzoi / "model0.h5", data=sets, status=2)
    assert "conv1d/kernel:0 gives" in run.said
