"""Several models of tracks together, and a run for each of the data's folds."""

import csv
import json
from pathlib import Path

import h5py
import numpy as np
import pytest
from genome_files import final, learnable_records, write_folder, write_genome, write_params

import trainkeel


def test_folds_are_trained_scored_and_averaged(run, tmp_path):
    splits = {f"fold{k}": learnable_records(6, k) for k in range(4)}
    data, params = write_folder(tmp_path / "data", splits), write_params(tmp_path / "params.json")
    folds = run.train(params, "--folds", 2, data=[data])
    members = [folds / "fold-0", folds / "fold-1"]
    alone = [run.json("test", m, data, "--split", f"fold{k}") for k, m in enumerate(members)]
    scores = json.loads((folds / "folds.json").read_text())
    assert scores["mean"]["pearsonr"] == pytest.approx(np.mean([s["pearsonr"] for s in alone]))
    rows = csv.DictReader((folds / "out-of-fold.csv").read_text().splitlines())
    assert [(row["identifier"], row["fold"]) for row in rows][:3] == [
        ("a+", "0"),
        ("a+", "1"),
        ("a-", "0"),
    ]

    run("predict", folds, data, "--out", "p.h5", status=2)
    assert "differ in their part" in run.said
    run("predict", folds, data, "--split", "fold3", "--out", "p.h5")
    each = []
    for member in members:
        run("predict", member, data, "--split", "fold3", "--out", "one.h5")
        with h5py.File("one.h5") as file:
            each.append(file["preds"][:])
            assert "preds_std" not in file
    with h5py.File("p.h5") as file:
        assert file["preds"][:] == pytest.approx(np.mean(each, axis=0))
        assert file["preds_std"][:] == pytest.approx(np.std(each, axis=0), abs=1e-6)


def test_models_of_other_tracks_are_not_averaged(run, run3, sets, alloy_run, tmp_path):
    other = run.train(write_params(tmp_path / "params.json"), data=[sets[1]])
    Path("a.fa").write_text(">a\n" + "ACGT" * 16)
    with pytest.raises(trainkeel.InputError, match="differ in their tracks"):
        trainkeel.predict([run3, other], "a.fa")
    with pytest.raises(trainkeel.InputError, match="other kinds of data"):
        trainkeel.predict([run3, alloy_run], "a.fa")


@pytest.mark.parametrize(
    ("scale", "old", "message"),
    [(2, False, r"scale 2, not 1, for track 0 \(b\)"), (1, True, "data.old_transform True")],
)
def test_models_of_other_scales_are_not_averaged(run, tmp_path, scale, old, message):
    genome = write_genome(tmp_path / "g")
    params = write_params(tmp_path / "params.json", head_human=final(1))
    for out, own_scale, is_old in [("first", 1, False), ("second", scale, old)]:
        table = f"identifier\tfile\tsum_stat\tscale\nb\t2.bw\tsum_sqrt\t{own_scale}\n"
        (genome / f"{out}.txt").write_text(table)
        settings = {"data.fasta": str(genome / "genome.fa"), "data.old_transform": is_old}
        settings["data.valid_chromosomes"] = "chr2"
        run.train(params, "--steps", 1, data=[genome / f"{out}.txt"], settings=settings, out=out)
    with pytest.raises(trainkeel.InputError, match=message):
        trainkeel.predict(["first", "second"], genome / "genome.fa")
