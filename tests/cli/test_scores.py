"""A score is of samples that the model has not seen, and is given by group."""

import csv
import json
from pathlib import Path

import numpy as np
import pytest
from ase.build import fcc111
from support import TINY, cells, flags, labelled, written

import trainkeel
from trainkeel.base import group_errors


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A run on four fifths of `all.xyz`, which holds two kinds of cell."""
    folder = tmp_path_factory.mktemp("scores")
    frames = cells(30, config_type="dense") + cells(10, 1, size=3.8, config_type="wide")
    data, settings = written(folder / "all.xyz", frames), TINY | {"data.split.folds": 5}
    trainkeel.train(data=data, steps=20, settings=settings, out=folder / "run")
    return folder


def sizes(folder):
    parts = json.loads((folder / "run/split-used.json").read_text())
    return {name: len(parts[name]) for name in ("train", "valid", "test")}


def test_trained_samples_are_scored_apart_under_any_name_and_order(folder, tmp_path):
    frames = cells(30, config_type="dense") + cells(10, 1, size=3.8, config_type="wide")
    scores = trainkeel.test(folder / "run", written(tmp_path / "other.traj", frames[::-1]))
    parts = {
        name: trainkeel.test(folder / "run", folder / "all.xyz", split=name)
        for name in sizes(folder)
    }
    assert {name: own["frames"] for name, own in parts.items()} == sizes(folder)
    assert scores["frames"] == parts["valid"]["frames"] + parts["test"]["frames"]
    assert scores["trained"]["energy_mae"] == pytest.approx(parts["train"]["energy_mae"], rel=1e-5)
    held = [parts["valid"], parts["test"]]
    mean = np.average([p["force_mae"] for p in held], weights=[p["frames"] for p in held])
    assert scores["force_mae"] == pytest.approx(mean, rel=1e-5)


def test_the_validation_part_scores_as_it_did_in_the_run(folder):
    expected = json.loads((folder / "run/status.json").read_text())["metrics"]
    found = trainkeel.test(folder / "run", folder / "all.xyz", split="valid")
    for name in ("loss", "energy_mae", "force_rmse"):
        assert found[name] == pytest.approx(expected[name], rel=1e-3), name


def test_the_figures_are_absent_if_every_sample_was_trained_on(run, folder):
    run("predict", folder / "run", folder / "all.xyz", "--split", "train", "--out", "seen.xyz")
    scores = json.loads(run("test", folder / "run", "seen.xyz", "--json")[1])
    assert (scores["frames"], "energy_mae" in scores) == (0, False)
    assert scores["trained"]["frames"] == sizes(folder)["train"]


def test_errors_by_file_by_kind_and_by_sample(run, folder):
    new = cells(5, 7, config_type="dense") + cells(3, 8, size=3.8, config_type="=wide")
    files = written("a.xyz", new[:6]), written("b.xyz", new[6:])
    status, out, _ = run("test", folder / "run", *files, "--out", "errors.csv")
    assert (status, all(name in out for name in (*files, "dense", "=wide"))) == (0, True)
    groups = trainkeel.test(folder / "run", list(files))["groups"]
    counts = {name: own["frames"] for name, own in groups.items()}
    assert counts == {"a.xyz": 6, "b.xyz": 2, "dense": 5, "=wide": 3}
    misses = trainkeel.predict(folder / "run", new)["energy"] - [
        a.get_potential_energy() for a in new
    ]
    assert groups["=wide"]["energy_mae"] == pytest.approx(np.abs(misses[5:]).mean() / 8, rel=1e-5)
    rows = list(csv.DictReader(Path("errors.csv").read_text().splitlines()))
    assert [float(row["energy_error"]) for row in rows] == pytest.approx(misses / 8, abs=1e-6)
    assert [rows[-1][key] for key in ("file", "index", "group")] == ["b.xyz", "1", "'=wide"]


def test_the_table_by_sample_never_replaces_the_data(run, folder):
    written("cell.cif", cells(1))
    Path("table.csv").write_text(text := "file,energy\ncell.cif,1.0\n")
    status, _, err = run("test", folder / "run", "table.csv", "--out", "table.csv")
    assert (status, "would be lost" in err, Path("table.csv").read_text()) == (2, True, text)


def test_other_data_is_in_no_part_of_the_split(run, folder):
    status, _, err = run(
        "test", folder / "run", written("new.xyz", cells(40, 5)), "--split", "test"
    )
    assert (status, "none of this data in test" in err) == (2, True)


def test_the_split_does_not_follow_the_seed_of_the_run(folder, tmp_path):
    settings = TINY | {"data.split.folds": 5}
    trainkeel.train(data=folder / "all.xyz", steps=1, seed=9, settings=settings, out=tmp_path)
    assert (tmp_path / "split-used.json").read_text() == (
        folder / "run/split-used.json"
    ).read_text()


def test_validation_frames_that_are_trained_on_do_not_count(tmp_path):
    train, unseen = cells(12), cells(3, 1)
    options = {"data": train, "steps": 3, "settings": TINY}
    leaky = trainkeel.train(**options, valid=unseen + train[:6], out=tmp_path / "leaky")
    clean = trainkeel.train(**options, valid=unseen, out=tmp_path / "clean")
    allowed = trainkeel.train(
        **options, valid=unseen + train[:6], allow="split-leak", out=tmp_path / "all"
    )
    assert leaky.metrics == pytest.approx(clean.metrics)
    assert allowed.metrics != pytest.approx(clean.metrics)
    assert trainkeel.load(allowed.out).record.allowed == ["split-leak"]


def test_a_test_part_that_a_split_file_leaks_is_found_and_scored_apart(tmp_path):
    frames = cells(10)
    data = written(tmp_path / "data.xyz", [*frames, frames[0]])
    (tmp_path / "split.yaml").write_text(
        "train: [0, 1, 2, 3, 4, 5, 6]\nvalid: [7]\ntest: [8, 9, 10]"
    )
    settings = {"data.split.file": str(tmp_path / "split.yaml")}
    trainkeel.train(data=data, steps=1, settings=TINY | settings, out=tmp_path / "run")
    findings = trainkeel.check(data=data, settings=TINY | settings)
    assert [(f.code, f.index) for f in findings] == [("split-leak", 10)]
    scores = trainkeel.test(tmp_path / "run", data, split="test", settings=settings)
    assert (scores["frames"], scores["trained"]["frames"]) == (2, 1)


def test_a_run_ends_with_the_errors_of_groups_that_no_key_names(run):
    slabs = [fcc111("Ni", (1, 1, 3), a=a, vacuum=6, periodic=True) for a in (3.5, 3.6)]
    data = written("data.xyz", cells(30, guests=[0]) + [labelled(slab) for slab in slabs])
    status, out, _ = run(
        "train", "--data", data, "--steps", 2, "--lr", 1e-9, *flags(TINY), "--out", "r"
    )
    groups = json.loads(Path("r/status.json").read_text())["groups"]
    assert (status, groups["Ni3"]["train"]["frames"], "valid" in groups["Ni8"]) == (0, 2, True)
    expected = trainkeel.test("r", data)["groups"]["Ni3"]["trained"]["energy_mae"]
    assert groups["Ni3"]["train"]["energy_mae"] == pytest.approx(expected, rel=1e-6)
    assert f"{expected:.4g}" in out
    assert "Ni3" in Path("r/report.html").read_text().partition("<h2>Errors by group")[2]


def test_a_group_that_is_not_fitted_is_named():
    def named(**errors):
        totals = {"bulk": 900, "liquid": 100, "slab": 2}
        train = {name: {"energy_mae": e, "total": totals[name]} for name, e in errors.items()}
        return group_errors.unfitted({name: {"train": own} for name, own in train.items()})

    assert named(bulk=0.002, liquid=0.006, slab=0.08).endswith(": slab (0.08).")
    assert named(bulk=0.002, liquid=0.006, slab=0.008) == ""
