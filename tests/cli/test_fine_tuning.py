"""A fine-tune keeps what its start knew, and changes only what the new data asks for."""

import hashlib
import json
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
from ase import units
from ase.build import fcc111
from ase.calculators.singlepoint import SinglePointCalculator
from support import SMALL_M3GNET, TINY, cells, labelled, same, weights, written

import trainkeel

KCAL = units.kcal / units.mol
OLD = cells(30)
STILL = {"steps": 1, "lr": 1e-12}


def relabelled(frames, factor=1.0, sign=1, shift=0.0):
    copies = [atoms.copy() for atoms in frames]
    for copy, atoms in zip(copies, frames, strict=True):
        energy = factor * atoms.get_potential_energy() + shift * len(atoms)
        copy.calc = SinglePointCalculator(
            copy, energy=energy, forces=sign * factor * atoms.get_forces()
        )
    return copies


def energies(model, frames=OLD):
    return trainkeel.predict(model, frames)["energy"] / 8


def forces(model, frames=OLD):
    return np.array(trainkeel.predict(model, frames)["forces"])


@pytest.fixture(scope="module")
def start(tmp_path_factory):
    """An accurate model, whose data was in kcal/mol and had a test fold."""
    folder = tmp_path_factory.mktemp("start")
    data = written(folder / "old.xyz", relabelled(OLD, 1 / KCAL))
    settings = TINY | {"data.units.energy": "kcal/mol", "data.split.folds": 5}
    return trainkeel.train(data=data, steps=800, settings=settings, out=folder / "first").out


def test_it_keeps_the_units_the_split_and_the_offsets(start, tmp_path):
    data = written(tmp_path / "more.xyz", relabelled(cells(10, 1) + OLD[::-1], 1 / KCAL))
    tuned = trainkeel.train(init=start, data=data, **STILL, out=tmp_path / "r").out
    assert energies(tuned) == pytest.approx(energies(start), abs=1e-8)
    before, after = (trainkeel.load(model).record for model in (start, tuned))
    for part, samples in before.samples.items():
        assert np.isin(samples, after.samples[part]).all(), part
    checksum = hashlib.sha256((start / "best.safetensors").read_bytes()).hexdigest()
    assert after.parent == {"name": "first", "version": trainkeel.__version__, "sha256": checksum}


def test_what_its_start_trained_on_is_never_unseen(start, tmp_path):
    tuned = trainkeel.train(init=start, data=cells(10, 1), **STILL, out=tmp_path).out
    assert trainkeel.test(tuned, OLD)["frames"] == trainkeel.test(start, OLD)["frames"] < 10


def test_structures_of_a_new_kind_do_not_move_the_offsets(start, tmp_path):
    slabs = [fcc111("Ni", (2, 2, 2), vacuum=6, periodic=True) for _ in range(8)]
    for seed, slab in enumerate(slabs):
        slab.rattle(0.08, seed=seed)
    tuned = trainkeel.train(init=start, data=list(map(labelled, slabs)), **STILL, out=tmp_path).out
    assert energies(tuned) == pytest.approx(energies(start), abs=1e-8)


@pytest.mark.parametrize(("shift", "moved"), [(0.7, 0), (-30, -30)])
def test_one_frame_beside_a_new_element_proves_only_a_gross_shift(start, tmp_path, shift, moved):
    """The start is made to have the right forces for a slab, and the wrong energy."""
    slab = fcc111("Ni", (2, 2, 2), vacuum=6, periodic=True)
    slab.rattle(0.08, seed=0)
    own = trainkeel.predict(start, [slab], settings={"check.allow": ["energy-undetermined"]})
    slab.calc = SinglePointCalculator(slab, energy=own["energy"][0], forces=own["forces"][0])
    data = relabelled([slab], shift=shift) + cells(12, 1, guest="Cu", guests=[8])
    settings = {"data.valid_fraction": 0, "data.split.folds": None, "check.enabled": False}
    tuned = trainkeel.train(init=start, data=data, **STILL, settings=settings, out=tmp_path).out
    pure = cells(2, guests=[0])
    assert energies(tuned, pure) == pytest.approx(energies(start, pure) + moved, abs=1e-3)


@pytest.mark.parametrize("frames", [OLD, cells(20, 1)], ids=["old", "new"])
def test_another_baseline_does(start, tmp_path, frames):
    tuned = trainkeel.train(
        init=start, data=relabelled(frames, shift=-0.2), **STILL, out=tmp_path
    ).out
    assert energies(tuned) == pytest.approx(energies(start) - 0.2, abs=0.02)


@pytest.mark.parametrize("change", [{}, {"factor": 1 / KCAL, "sign": -1}], ids=["unit", "sign"])
def test_labels_unlike_the_starts_are_refused_with_a_cure(run, start, change):
    data = written("new.xyz", relabelled(cells(12, 1), **change))
    train = ["train", "--init", start, "--data", data, "--steps", 1, "--lr", 1e-12, "--out", "r"]
    status, _, err = run(*train)
    assert status == 2
    assert (
        run(*train, *shlex.split(err.partition("To cure this, add: ")[2].splitlines()[0]))[0] == 0
    )
    assert trainkeel.test("r", data, split="train")["force_mae"] < 0.2


@pytest.mark.parametrize("seed", range(4))
def test_a_weak_start_is_no_witness(tmp_path, seed):
    weak = trainkeel.train(data=OLD, **STILL, seed=seed, settings=TINY, out=tmp_path).out
    assert trainkeel.check(data=cells(20, 1), settings={"train.init": str(weak)}) == []


@pytest.mark.parametrize("settings", [TINY, SMALL_M3GNET], ids=["deeppot", "m3gnet"])
def test_a_new_element_is_learnt_and_changes_nothing_for_the_old(tmp_path, settings):
    first = trainkeel.train(data=OLD, steps=20, settings=settings, out=tmp_path / "first").out
    new = cells(12, 1, guest="Cu", guests=[2, 3, 4])
    second = trainkeel.train(init=first, data=OLD + new, **STILL, out=tmp_path / "second").out
    assert trainkeel.load(second).record.trained_elements == ["Ni", "Pd", "Cu"]
    assert forces(second) == pytest.approx(forces(first), abs=1e-4)
    assert energies(second) == pytest.approx(energies(first), abs=1e-4)
    assert np.isfinite(energies(second, new)).all()


def test_sel_grows_and_the_model_keeps_its_forces(start, tmp_path):
    dense = cells(10, 1, guests=[7], size=3.7)
    tuned = trainkeel.train(init=start, data=OLD + dense, **STILL, out=tmp_path).out
    assert trainkeel.load(tuned).config.sel[1] > trainkeel.load(start).config.sel[1]
    assert np.abs(forces(tuned) - forces(start)).mean() < 0.02 * np.abs(forces(start)).mean()


def test_a_loaded_model_is_a_start_and_the_same_call_resumes(start, tmp_path):
    options = {"data": cells(10, 1), "steps": 3}
    trainkeel.train(init=start, **options, out=tmp_path / "path")
    for _ in range(2):
        trainkeel.train(init=trainkeel.load(start), **options, out=tmp_path / "loaded")
    assert same(weights(tmp_path / "path"), weights(tmp_path / "loaded"))


def test_a_resume_keeps_the_record_when_the_start_is_gone(run, start, tmp_path):
    copy = shutil.copytree(start, tmp_path / "copy")
    options = {"init": copy, "data": cells(10, 1, guest="Cu"), "out": tmp_path / "r"}
    trainkeel.train(**options, steps=2)
    before = json.loads(run("info", "r/last.safetensors", "--json")[1])
    shutil.rmtree(copy)
    assert trainkeel.train(**options, steps=4).step == 4
    assert json.loads(run("info", "r/last.safetensors", "--json")[1]) == before


def parts_of(run_folder):
    return json.loads((run_folder / "split-used.json").read_text())["used"][0]


def test_new_frames_of_a_group_get_its_part_and_one_new_group_is_learnt(tmp_path):
    def groups(seed, names):
        return [a for k, name in enumerate(names) for a in cells(3, seed + k, walk=name)]

    settings = TINY | {"data.keys.group": "walk", "data.split.folds": 3}
    first = trainkeel.train(
        data=groups(0, "abcdefghi"), **STILL, settings=settings, out=tmp_path / "a"
    )
    data = groups(20, "abcdefghi") + cells(12, 50, walk="new")
    second = trainkeel.train(init=first.out, data=data, **STILL, out=tmp_path / "b")
    assert parts_of(second.out) == parts_of(first.out) + 12 * "t"


def test_a_trajectory_that_has_grown_keeps_its_parts(tmp_path):
    (atoms,), frames = cells(1), []
    for velocity in np.cumsum(np.random.default_rng(0).normal(0, 2e-4, (90, 8, 3)), axis=0):
        atoms.positions += velocity
        frames.append(labelled(atoms))
    settings = TINY | {"data.split.folds": 4}
    first = trainkeel.train(data=frames[:60], **STILL, settings=settings, out=tmp_path / "a").out
    second = trainkeel.train(init=first, data=frames, **STILL, out=tmp_path / "b").out
    assert (set(parts_of(first)), parts_of(second)[:60]) == (set("tvx"), parts_of(first))


def test_an_inherited_key_that_the_data_lacks_has_a_cure(run):
    settings = TINY | {"data.keys.group": "walk"}
    trainkeel.train(
        data=cells(6, walk="a") + cells(6, 1, walk="b"), **STILL, settings=settings, out="a"
    )
    train = [
        "train",
        "--init",
        "a",
        "--data",
        written("new.xyz", cells(9, 2)),
        "--steps",
        1,
        "--out",
        "b",
    ]
    status, _, err = run(*train)
    assert status == 2
    assert (
        run(*train, *shlex.split(err.partition("To cure this, add: ")[2].splitlines()[0]))[0] == 0
    )


MEGNET = {"model.name": "megnet", "model.blocks": 1, "model.widths": [8, 8, 4], "model.cutoff": 3.2}


def test_a_new_fidelity_moves_no_other(tmp_path):
    gaps, settings = np.linspace(0, 1, 30), MEGNET | {"data.keys.fidelity": "level"}
    rows = {"structure": OLD, "gap": gaps, "level": [0, 2] * 15}
    first = trainkeel.train(
        data=rows, target="gap", steps=5, settings=settings, out=tmp_path / "a"
    ).out
    rows |= {"gap": gaps + 5, "level": [1] * 30}
    second = trainkeel.train(init=first, data=rows, **STILL, out=tmp_path / "b").out
    before, after = (
        trainkeel.predict(m, OLD, settings={"data.fidelity": 0}) for m in (first, second)
    )
    assert after["prediction"] == pytest.approx(before["prediction"], abs=1e-6)


def test_a_target_that_is_a_sum_is_learnt_as_one_whatever_the_start_was(tmp_path):
    frames = [atoms.repeat((1, 1 + i % 3, 1)) for i, atoms in enumerate(OLD)]
    rows = {
        "structure": frames,
        "gap": np.linspace(0, 1, 30),
        "mass": [sum(a.get_masses()) for a in frames],
    }
    first = trainkeel.train(
        data=rows, target="gap", **STILL, settings=MEGNET, out=tmp_path / "a"
    ).out
    second = trainkeel.train(init=first, data=rows, target="mass", **STILL, out=tmp_path / "b").out
    one, two = trainkeel.predict(second, [OLD[0], OLD[0].repeat((2, 1, 1))])["prediction"]
    assert two == pytest.approx(2 * one, rel=1e-4)


def test_a_start_from_the_other_domain_is_refused(tmp_path):
    genome_model = Path(__file__).parents[1] / "fixtures/v1/seqnn.safetensors"
    with pytest.raises(trainkeel.InputError, match=r"model.name is m3gnet, but .* has seqnn"):
        trainkeel.train(model="m3gnet", init=genome_model, data=OLD, **STILL, out=tmp_path / "r")
