"""`trainkeel audit`, the audit at a run's end, and training that turns wrong labels down."""

import json
import math
import shutil
from pathlib import Path

import ase.io
import numpy as np
import pytest
from ase.calculators.singlepoint import SinglePointCalculator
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
from trainkeel.atoms.config import DataConfig
from trainkeel.atoms.readers import read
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


def cleaned(run, data, *options, out="clean.extxyz"):
    """Too few frames for any to be a suspect, so that the file must read as the data did."""
    status, _, error = run(
        "train", "--data", data, *flags(TINY), *options, "--steps=1", "--out=run"
    )
    assert status == 0, error
    return run("audit", "run", "--out", out)


@pytest.mark.parametrize("out", ["clean.extxyz", "clean.traj"])
def test_the_clean_file_has_the_labels_and_weights_that_the_run_read(run, out):
    frames = cells(10)
    for i, atoms in enumerate(frames):
        results = atoms.calc.results
        virial = np.diag([1.0, 2, i])
        atoms.info |= {"cc": results["energy"] + 1, "dft_energy": i, "REF_virials": virial}
        atoms.info |= {"virials_weight": 3, "stress_weight": 0, "weight": i, "job": f"00{i}"}
        results["magmoms"] = np.arange(len(atoms)) / 2
    frames[-1].pbc, frames[-1].cell = False, None
    frames[-1].calc = SinglePointCalculator(frames[-1], energy=1.0)
    frames[-1].info["cc"] = 2.0
    data, keys = written("data.extxyz", frames), {"energy": "cc", "group": "job"}
    assert "1 sample of weight 0" in cleaned(run, data, *flags({"data.keys": keys}), out=out)[1]

    theirs = read([data], DataConfig(keys=keys)).structures.subset(range(1, 10))
    ours = read([out], DataConfig(keys={"group": "job"})).structures
    for a, b in zip(ours, theirs, strict=True):
        for name in ("energy", "forces", "virial", "weights"):
            assert getattr(a, name) == pytest.approx(getattr(b, name))
        assert a.group == b.group
    atoms = ase.io.read(out, 0)
    assert atoms.info["input_energy"] == pytest.approx(atoms.get_potential_energy() - 1)
    assert atoms.info["input_dft_energy"] == 1
    assert (atoms.calc.results | atoms.info)["magmoms"][3] == 1.5


def test_a_systems_copies_become_weights(run):
    system = write_system("s", sorted_cells(8, 0), ["Ni", "Pd"])
    np.save(f"{system}/set.000/numb_copy.npy", [5, 0, 1, 1, 1, 1, 1, 2])
    assert cleaned(run, system)[0] == 0
    assert frames_of("clean.extxyz").weight.tolist() == [5, 1, 1, 1, 1, 1, 2]


def test_types_that_are_no_elements_are_not_written_as_one(run):
    system = write_system("s", sorted_cells(8, 0), ["Ni", "Pd"])
    Path(system, "type_map.raw").write_text("Ni1\nPd_x\n")
    status, _, error = cleaned(run, system)
    assert (status, "the types Ni1" in error, Path("clean.extxyz").exists()) == (2, True, False)


def test_a_tables_ids_are_kept_and_its_columns_may_have_any_name(run):
    rows = ["file,stress,Lattice"]
    for i, atoms in enumerate(cells(10)):
        ase.io.write(f"{i}.cif", atoms)
        rows.append(f"{i}.cif,{i / 2},{i}")
    Path("t.csv").write_text("\n".join(rows))
    trainkeel.train(data="t.csv", target="stress", steps=1, settings=MEGNET, out="run")
    assert "End --out in .traj" in run("audit", "run", "--out", "clean.extxyz")[2]
    assert run("audit", "run", "--out", "clean.traj")[0] == 0
    ours = read(["clean.traj"], DataConfig(keys={"targets": ["stress"]})).structures
    assert [(f.id, *f.targets) for f in ours] == [(f"{i}.cif", i / 2) for i in range(10)]
    assert run("predict", "run", "t.csv", "--out", "p.extxyz")[0] == 0
    assert ase.io.read("p.extxyz").info["input_stress"] == 4.5

    kept = Path("clean.traj").read_bytes(), Path("run/audit.json").read_bytes()
    for file in Path().glob("[1-9].cif"):
        file.unlink()
    status, _, error = run("audit", "run", "--out", "clean.traj")
    assert (status, "only 1 sample can be judged, and 9 have errors" in error) == (2, True)
    assert (Path("clean.traj").read_bytes(), Path("run/audit.json").read_bytes()) == kept


def test_the_callers_atoms_stay_as_they_are_and_a_result_can_be_the_property(tmp_path):
    frames, run, out = cells(10), tmp_path / "run", tmp_path / "clean.extxyz"
    trainkeel.train(data=frames, model="megnet", target="energy", steps=1, settings=MEGNET, out=run)
    trainkeel.audit(run, data=frames, out=out)
    for given, before, after in zip(frames, cells(10), ase.io.read(out, ":"), strict=True):
        assert (given.info, given.calc.results.keys()) == (before.info, before.calc.results.keys())
        assert after.get_potential_energy() == pytest.approx(before.get_potential_energy())
        assert after.get_forces() == pytest.approx(before.get_forces(), abs=1e-7)


def test_a_frame_that_its_own_fold_cannot_predict_is_judged_by_another(run, caplog):
    data = written("t.extxyz", [*cells(24, guests=range(1, 7)), *cells(4, guest="Au", guests=[2])])
    settings = flags(TINY | {"data.split.by_composition": True, "data.valid_fraction": 0})
    assert (
        run("train", "--data", data, *settings, "--steps", 1, "--folds", 2, "--out", "cv")[0] == 0
    )
    assert trainkeel.audit("cv")["total"] == 28
    shutil.rmtree("cv/fold-1")
    assert "only 1 of the 2 folds" in run("audit", "cv")[1]
    trainkeel.predict("cv", cells(1))
    assert "cv holds only one run" in caplog.text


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
    results = trainkeel.audit(run, data=table(), out=tmp_path / "clean.extxyz")
    found, [_] = results["suspects"], results["notes"]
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
    trainkeel.train(data=table(), target="gap", steps=1, lr=1e-9, settings=MEGNET, out="flat")
    assert "learnt little" in trainkeel.audit("flat", data=table())["notes"][0]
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
