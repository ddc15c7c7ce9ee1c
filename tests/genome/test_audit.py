"""The audit of tracks."""

import numpy as np
import pytest
import torch
from genome_files import final, write_learnable, write_params

from trainkeel.base.findings import Origin
from trainkeel.genome.audit.tallies import Tallies
from trainkeel.genome.audit.tracks import audit_tracks
from trainkeel.genome.tracks import Tracks
from trainkeel.genome.windows import Interval, Window

ASSAYS = ("RNA:a+", "RNA:a-", "RNA:b", "RNA:c", "RNA:d", "CHIP:x", "CHIP:y", "CHIP:z")
TRACKS = Tracks(tuple(range(8)), ASSAYS, ASSAYS, (1, 0, 2, 3, 4, 5, 6, 7))


def suspects(spoil, seed=0):
    """The ChIP tracks are shallow, and so have a fifth of the others' r."""
    random = np.random.default_rng(seed)
    rates = random.gamma(0.5, 1, (24, 64, 8)) * ([10] * 5 + [0.05] * 3)
    labels = random.poisson(rates).astype("f2")
    spoil(labels, random)
    places = [Interval(f"chr{1 + i // 8}", i, i + 1) for i in range(24)]
    windows = [Window(Origin("f", 0), at, None, y) for at, y in zip(places, labels, strict=True)]
    tallies = Tallies(TRACKS)
    tallies.add(windows, torch.tensor(rates).float(), is_for_r=True)
    return {s.index: s.reason for s in audit_tracks([("data", tallies)]).suspects}


def assign(where, values):
    return lambda labels, random: labels.__setitem__(where, values(labels, random))


@pytest.mark.parametrize("seed", range(3))
def test_a_hard_assay_is_no_suspect(seed):
    assert suspects(lambda *_: None, seed) == {}


@pytest.mark.parametrize(
    ("spoil", "tracks", "cause"),
    [
        (assign(np.s_[..., 2], lambda y, r: r.permutation(y[..., 2])), {2}, "another assembly"),
        (assign(np.s_[..., 3], lambda y, _: np.roll(y[..., 3], 2, 1)), {3}, "2 bins after"),
        (assign(np.s_[..., :2], lambda y, _: y[..., [1, 0]]), {0, 1}, "the other strand"),
        (assign(np.s_[..., 4], lambda y, _: y[..., 2]), {4}, "values of track 2"),
        (assign(np.s_[16:, :, 3], lambda *_: 0), {3}, "no coverage on chr3"),
    ],
)
def test_a_wrong_track_is_named_with_its_cause(spoil, tracks, cause):
    found = suspects(spoil)
    assert {i: cause in reason for i, reason in found.items()} == dict.fromkeys(tracks, True), found


def test_a_track_of_another_assembly_is_named_and_gets_no_weight(run, tmp_path):
    def spoil(splits):
        for number, (_, targets) in enumerate(record for own in splits.values() for record in own):
            targets[:, 2] = np.random.default_rng(number).poisson(2, 8)
        splits["train"][3][1][0, 0] = np.nan

    data = write_learnable(tmp_path / "data", 48, names=["a", "b", "noise"], spoil=spoil)
    params = write_params(tmp_path / "params.json", {"train_epochs_max": 12}, head_human=final(3))
    folder = run.train(params, data=[data])
    found = run.json("audit", folder, "--out", data / "clean.txt")["suspects"]
    assert [(s["index"], s["id"], s["found_by"]) for s in found[1:]] == [(2, "noise", "model")]
    assert found[0]["found_by"] == "check"
    scores = run.json("test", folder, data / "clean.txt")
    assert scores["pearsonr"] > run.json("test", folder, data)["pearsonr"] + 0.1
