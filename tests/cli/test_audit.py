"""`trainkeel audit`, the audit at a run's end, and training that turns wrong labels down."""

import json
import math
import shutil
from pathlib import Path

import ase.io
import numpy as np
import pytest
from support import (
    TINY,
    cells,
    flags,
    frames_of,
    same,
    sorted_cells,
    weights,
    write_alloys,
    write_system,
    written,
)

import trainkeel
from trainkeel.base import formats
from trainkeel.engine import shutdown

SPOILT = {5: "flipped sign", 11: "kJ against kcal", 23: "another order", 31: "another baseline"}
SETTINGS = TINY | {"train.batch_size": 2, "train.steps": 400, "data.valid_fraction": 0}
MEGNET = {"model.blocks": 1, "model.cutoff": 3.0, "log.tensorboard": False, "train.batch_size": 8}


def spoil(frames):
    results = [atoms.calc.results for atoms in frames]
    results[5]["forces"] *= -1
    results[11]["forces"] *= 4.184
    results[23]["forces"] = results[23]["forces"][::-1]
    results[31]["energy"] += 32 * 0.15
    results[40]["forces"][3, 1] = np.nan
    for i, atoms in enumerate(frames):
        atoms.info["note"] = f"<b>n{i}"


@pytest.fixture(scope="module")
def dirty(tmp_path_factory):
    return write_alloys(tmp_path_factory.mktemp("data") / "<i>dirty.extxyz", 48, spoil=spoil)


@pytest.fixture(scope="module")
def dirty_run(dirty, tmp_path_factory):
    """Tests copy it before they audit it."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(shutdown, "AUDIT_SHARE", math.inf)  # so that the clock has no say
        return trainkeel.train(data=dirty, settings=SETTINGS, out=tmp_path_factory.mktemp("r")).out


def named(results, by="model"):
    return {s["index"]: s["reason"] for s in results["suspects"] if s["found_by"] == by}


def test_it_names_the_wrong_labels_and_writes_the_data_without_them(run, dirty, dirty_run):
    shutil.copytree(dirty_run, "run")
    before = Path(dirty).read_bytes()
    status, out, _ = run("audit", "run", "--json", "--out", "clean.extxyz")
    results = json.loads(out)
    assert (status, results["total"], list(named(results, "check"))) == (0, 48, [40])
    assert {i: SPOILT[i] in why for i, why in named(results).items()} == dict.fromkeys(SPOILT, True)
    scores = [suspect["score"] for suspect in results["suspects"]]
    assert scores == sorted(scores, reverse=True)
    assert {suspect["file"] for suspect in results["suspects"]} == {dirty}

    assert Path(dirty).read_bytes() == before
    kept = [i for i in range(48) if i not in {*SPOILT, 40}]
    assert [a.info["note"] for a in ase.io.read("clean.extxyz", ":")] == [f"<b>n{i}" for i in kept]
    ours, theirs = frames_of("clean.extxyz"), frames_of(dirty).subset(kept)
    for name in ("positions", "energy", "forces", "virial"):
        assert getattr(ours, name) == pytest.approx(getattr(theirs, name))
    assert run("audit", "run", "--out", dirty, "--overwrite")[0] == 2


def test_a_run_ends_with_it_in_the_summary_and_the_report(run, dirty, dirty_run):
    shutil.copytree(dirty_run, "run")
    assert set(named(formats.read_audit(dirty_run, 400))) == set(SPOILT)
    said = run("train", "--data", dirty, *flags(SETTINGS), "--out", "run")[1]
    assert "4 of the 47 samples are probably wrong" in said
    assert "kJ against kcal" in said
    section = Path("run/report.html").read_text().split('id="audit"')[1].split("</section>")[0]
    assert (section.count("<svg"), "flipped sign" in section, "<i>" in section) == (5, True, False)


def test_a_short_run_gives_the_command_in_its_place(run, dirty):
    said = run("train", "--data", dirty, *flags(TINY), "--steps", 3, "--out", "run")[1]
    assert "`trainkeel audit run` looks for wrong labels" in said
    assert not Path("run/audit.json").exists()


def test_an_audit_of_older_weights_is_not_shown(run, dirty, dirty_run, monkeypatch):
    shutil.copytree(dirty_run, "run")
    monkeypatch.setattr(shutdown, "AUDIT_SHARE", 0)
    longer = flags(SETTINGS | {"train.steps": 402})
    assert "probably wrong" not in run("train", "--data", dirty, *longer, "--out", "run")[1]
    assert 'id="audit"' not in Path("run/report.html").read_text()


def test_moved_data_is_given_and_changed_data_is_judged_by_the_model_alone(run, dirty, dirty_run):
    shutil.copytree(dirty_run, "run")
    moved = trainkeel.audit("run", data=shutil.copy(dirty, "moved.extxyz"))
    assert (set(named(moved)), moved["notes"], bool(moved["turned_down"])) == (
        set(SPOILT),
        [],
        True,
    )
    fewer = trainkeel.audit("run", data=written("fewer.extxyz", ase.io.read(dirty, "1:")))
    assert set(named(fewer)) == {i - 1 for i in SPOILT}
    assert ("model alone" in fewer["notes"][0], fewer["turned_down"]) == (True, [])
    shutil.rmtree("run/checkpoints")
    assert set(named(trainkeel.audit("run"))) == set(SPOILT)


def test_turning_down_rescues_the_model(dirty, dirty_run, tmp_path):
    record = formats.read_audit(dirty_run, 400)["turned_down"]
    assert {entry["index"]: list(entry["weights"]) for entry in record} == {
        5: ["forces"],
        11: ["forces"],
        23: ["forces"],
        31: ["energy"],
    }
    settings = SETTINGS | {"data.down_weight": False}
    plain = trainkeel.train(data=dirty, settings=settings, out=tmp_path / "plain").out
    test = write_alloys(tmp_path / "test.extxyz", 12, seed=1)
    ours, without = (trainkeel.test(run, test) for run in (dirty_run, plain))
    assert ours["force_mae"] < 0.93 * without["force_mae"]


def test_it_resumes_bit_for_bit_while_labels_are_turned_down(dirty, dirty_run, tmp_path):
    settings = SETTINGS | {"log.every": 37}
    for stop in (37, 259):  # within an epoch, before and after the first labels are turned down
        outcome = trainkeel.train(
            data=dirty, settings=settings, out=tmp_path, on_record=lambda r, s=stop: r["step"] == s
        )
        assert outcome.state == "stopped"
    trainkeel.train(data=dirty, settings=settings, out=tmp_path)
    assert same(weights(tmp_path), weights(dirty_run))


def test_a_clean_run_is_left_exactly_as_it_was(alloy_file, alloy_run, tmp_path):
    settings = TINY | {"data.down_weight": False}
    plain = trainkeel.train(data=alloy_file, steps=300, settings=settings, out=tmp_path).out
    assert same(weights(plain), weights(alloy_run))
    assert trainkeel.audit(plain)["suspects"] == []


def test_what_the_guard_set_aside_is_listed_under_the_present_name_of_its_file(run, monkeypatch):
    def far_out(frames):
        frames[4].calc.results["forces"] *= 1e4

    data = write_alloys("data.extxyz", spoil=far_out)
    allow = ["--allow", "force-outlier", "--set", "data.valid_fraction=0"]
    assert run("train", "--data", data, *flags(TINY), *allow, "--steps", 60, "--out", "run")[0] == 0
    place = Path.cwd()
    monkeypatch.chdir(place.parent)
    first = trainkeel.audit(place / "run")["suspects"][0]
    assert (first["file"], first["index"], first["found_by"]) == (str(place / data), 4, "guard")


def test_systems_are_written_in_our_units_with_validation_apart(run):
    systems = [write_system(f"s{n}", sorted_cells(8, n), ["Ni", "Pd"]) for n in range(3)]
    for system in systems:
        for name in ("energy", "force"):
            np.save(file := f"{system}/set.000/{name}.npy", 1000 * np.load(file))
    data = ["--data", systems[0], "--data", systems[1], "--valid", systems[2]]
    settings = flags(TINY | {"data.units.energy": "meV"})
    assert run("train", *data, *settings, "--steps", 2, "--out", "run")[0] == 0
    assert "clean-valid.xyz holds the other 8" in run("audit", "run", "--out", "clean.xyz")[1]
    expected = [atoms.get_potential_energy() for n in range(2) for atoms in sorted_cells(8, n)]
    assert frames_of("clean.xyz").energy == pytest.approx(expected)
    assert ase.io.read("clean.xyz").info["source"].endswith("s1")


def table():
    frames = cells(96, guests=range(1, 8))
    for i, atoms in enumerate(frames):
        atoms.calc, atoms.info = None, {"id": f"m{i}", "gap": 1 + atoms.symbols.count("Pd") / 4}
        atoms.info["gap"] += np.random.default_rng(i).normal(0, 0.02)
    frames[10].info["gap"] *= 27.2
    frames[21].info["gap"] = frames[26].info["gap"]
    return frames


def test_a_table_in_memory(tmp_path):
    run = trainkeel.train(data=table(), target="gap", epochs=20, settings=MEGNET, out=tmp_path).out
    with pytest.raises(trainkeel.InputError, match="data="):
        trainkeel.audit(run)
    found = trainkeel.audit(run, data=table(), out=tmp_path / "clean.extxyz")["suspects"]
    assert [suspect["id"] for suspect in found] == ["m10", "m21"]
    assert "eV against hartree" in found[0]["reason"]
    kept = [a.info for i, a in enumerate(table()) if i not in (10, 21)]
    assert [atoms.info for atoms in ase.io.read(tmp_path / "clean.extxyz", ":")] == kept


def test_folds_judge_each_sample_by_the_model_that_never_saw_it(run):
    data = ["--data", written("t.extxyz", table()), "--target", "gap", "--epochs", 15]
    assert run("train", *data, *flags(MEGNET), "--folds", 2, "--out", "cv")[0] == 0
    found = json.loads(run("audit", "cv", "--json")[1])["suspects"]
    assert [(s["id"], s["trained"]) for s in found if s["id"]][-1] == ("m21", False)
    assert {suspect["index"] for suspect in found} == {10, 21}
    assert "<svg" in Path("cv/report.html").read_text()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["nowhere"], "does not exist"),
        (["."], "holds no run"),
        (["{}", "--out", "clean.csv"], "ends in .extxyz"),
        (["{}", "--data", "gone.xyz"], "gone.xyz"),
    ],
)
def test_refusals(run, dirty_run, arguments, message):
    status, _, error = run("audit", *(word.format(dirty_run) for word in arguments))
    assert (status, message in error) == (2, True), error


def test_what_it_lacks_is_said(run, alloy_file):
    trainkeel.train(data=alloy_file, steps=1, settings=TINY, out="weak")
    assert "learnt little" in run("audit", "weak")[1]
    shutil.copy(alloy_file, "mine.extxyz")
    units = {"data.units.files": {"mine.extxyz": {"energy": "eV", "forces": "meV/Angstrom"}}}
    trainkeel.train(
        data="mine.extxyz", steps=1, settings=TINY | units | {"check.enabled": False}, out="run"
    )
    Path("mine.extxyz").rename("other.extxyz")
    assert "Give it with --data" in run("audit", "run")[2]
    assert "under its old name" in run("audit", "run", "--data", "other.extxyz")[2]
    Path("other.extxyz").rename("mine.extxyz")
    shutil.rmtree("run/checkpoints")
    assert "no intact checkpoint" in run("audit", "run")[1]
