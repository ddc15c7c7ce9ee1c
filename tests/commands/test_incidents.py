"""The guard around a real potential."""

import json
import math
import shutil

import numpy as np
import pytest
import torch
from ase.build import bulk
from support import TINY, cli, labelled, records, same, weights, write_alloys

import trainkeel
from trainkeel import GaveUp
from trainkeel.atoms.training.potential_task import PotentialTask
from trainkeel.commands.replaying import replay
from trainkeel.families.deeppot import residual
from trainkeel.families.deeppot.fast import spline as deeppot_spline
from trainkeel.guard.incidents import read_incidents

UNCHECKED = TINY | {"check.enabled": False}


@pytest.fixture(scope="module")
def valid(tmp_path_factory):
    return write_alloys(tmp_path_factory.mktemp("valid") / "valid.extxyz", count=6, seed=1)


@pytest.fixture(scope="module")
def clean(alloy_file, valid, tmp_path_factory):
    return train(tmp_path_factory.mktemp("clean"), alloy_file, valid)


def train(out, data, valid, settings=None, steps=300):
    settings = UNCHECKED | (settings or {})
    return trainkeel.train(data=data, valid=valid, steps=steps, settings=settings, out=out)


def incidents(run):
    return [incident for _, incident in read_incidents(run)]


def overlap(frames, gap=0.0):
    frames[5].positions[9] = frames[5].positions[2] + gap


def near_overlap(frames):
    overlap(frames, 1e-4)


def nan_label(frames):
    frames[5].calc.results["forces"][9, 0] = np.nan


def wrong_unit(frames):
    frames[5].calc.results["forces"] *= 1000


@pytest.mark.parametrize(
    ("spoil", "atoms"),
    [(overlap, [2, 9]), (near_overlap, [2, 9]), (nan_label, [9]), (wrong_unit, [])],
)
def test_a_bad_frame_is_named_and_does_no_harm(tmp_path, valid, clean, spoil, atoms):
    data = write_alloys(tmp_path / "data.extxyz", spoil=spoil)
    outcome = train(tmp_path / "run", data, valid)
    ((folder, incident),) = read_incidents(tmp_path / "run")
    assert [(sample.file, sample.index) for sample in incident.samples] == [(data, 5)]
    assert (incident.verdict, incident.atoms) == ("bad_sample", [atoms])
    assert outcome.metrics["force_rmse"] < 1.1 * clean.metrics["force_rmse"]
    assert replay(folder, incident)["reproduced"]


@pytest.mark.parametrize("spoil", [overlap, nan_label, wrong_unit])
def test_without_the_guard_a_bad_frame_ruins_the_run(tmp_path, valid, clean, spoil):
    data = write_alloys(tmp_path / "data.extxyz", spoil=spoil)
    try:
        error = train(tmp_path / "run", data, valid, {"guard.enabled": False}).metrics["force_rmse"]
    except GaveUp:
        error = np.inf
    assert error > 1.5 * clean.metrics["force_rmse"]


def test_an_incident_replays_in_a_fresh_process_without_the_data(tmp_path, valid):
    data = write_alloys(tmp_path / "data.extxyz", spoil=overlap)
    train(tmp_path / "run", data, valid, steps=30)
    shutil.move(tmp_path / "run/incidents", tmp_path / "elsewhere/incidents")
    shutil.rmtree(tmp_path / "run")
    (tmp_path / "data.extxyz").unlink()
    (told,) = json.loads(cli("explain", tmp_path / "elsewhere", "--replay", "--json").stdout)[
        "incidents"
    ]
    assert told["samples"] == [{"file": data, "index": 5}]
    assert "in module DeepPot at" in told["operation"]
    assert told["replay"]["reproduced"]
    assert told["replay"]["operation"] == told["operation"]


def test_a_rate_that_is_too_high_is_survived(tmp_path, alloy_file, valid, clean):
    settings = {"optimizer.lr": 3.0, "schedule.final_lr": 1e-3}
    errors = []
    for seed in range(3):  # so small a net ends anywhere within a factor of two
        outcome = train(
            tmp_path / str(seed), alloy_file, valid, settings | {"train.seed": seed}, 700
        )
        assert {(i.verdict, len(i.samples)) for i in incidents(outcome.out)} == {("bad_state", 0)}
        errors.append(outcome.metrics["force_rmse"])
    assert np.median(errors) < 1.5 * clean.metrics["force_rmse"]
    with pytest.raises(GaveUp, match="collapsed"):
        train(tmp_path / "off", alloy_file, valid, settings | {"guard.enabled": False})


def test_a_run_on_labels_that_hardly_vary_has_not_collapsed(tmp_path):
    strains = np.random.default_rng(0).normal(0, 0.003, (30, 3, 3))
    crystals = [bulk("Pd", a=3.878) for _ in strains]
    for atoms, strain in zip(crystals, strains, strict=True):
        atoms.set_cell(atoms.cell @ (np.eye(3) + strain), scale_atoms=True)
    data = list(map(labelled, crystals))
    settings = TINY | {"optimizer.name": "soap", "train.batch_size": 4}
    outcome = trainkeel.train(data=data, steps=40, settings=settings, out=tmp_path)
    assert (outcome.state, outcome.metrics["energy_mae"] < 0.01) == ("done", True)


def from_step(monkeypatch, step):
    """A list that becomes true once training has reached `step`."""
    reached, before_step = [], PotentialTask.before_step

    def watching(task, done):
        before_step(task, done)
        reached.extend([True] * (done == step))

    monkeypatch.setattr(PotentialTask, "before_step", watching)
    return reached


def test_a_fault_of_the_fast_path_alone_turns_it_off(tmp_path, alloy_file, valid, monkeypatch):
    broken, tables = from_step(monkeypatch, 12), deeppot_spline.Spline.tables

    def faulty(path, centres):
        return tables(path, centres).sqrt() if broken else tables(path, centres)

    monkeypatch.setattr(deeppot_spline.Spline, "tables", faulty)
    assert train(tmp_path, alloy_file, valid, steps=30).state == "done"
    (incident,) = incidents(tmp_path)
    assert (incident.step, incident.verdict, incident.samples) == (13, "fast_path", [])
    assert incident.operation.startswith("sqrt")
    assert train(tmp_path, alloy_file, valid, steps=40).incidents == 1  # it stays off


def test_an_explosion_is_not_blamed_on_the_path_that_overflows_first(
    tmp_path, alloy_file, valid, monkeypatch
):
    before_step, loss, blown = PotentialTask.before_step, PotentialTask.loss, []

    @torch.no_grad()
    def blow_up(task, done):
        before_step(task, done)
        if done == 12 and not blown:
            blown.append(task.model.fitting_layer(0, -1).weight.mul_(1e8))

    def overflowing(task, batch):
        terms = loss(task, batch)
        overflows = task.compute_mode.fast_path and terms["forces"].max() > 1e4
        return terms | {"forces": terms["forces"] * (math.inf if overflows else 1)}

    monkeypatch.setattr(PotentialTask, "before_step", blow_up)
    monkeypatch.setattr(PotentialTask, "loss", overflowing)
    assert train(tmp_path, alloy_file, valid, steps=30).state == "done"
    assert [incident.verdict for incident in incidents(tmp_path)] == ["bad_state"]


def test_a_faulty_kernel_is_named_and_the_best_model_is_intact(
    tmp_path, alloy_file, valid, monkeypatch
):
    broken = from_step(monkeypatch, 130)
    monkeypatch.setitem(
        residual.ACTIVATIONS, "tanh", lambda x: (x.abs() + 2).atanh() if broken else x.tanh()
    )
    with pytest.raises(GaveUp, match="the fault has lasted"):
        train(tmp_path, alloy_file, valid)
    assert all(
        i.operation.startswith("atanh in module") and not i.samples for i in incidents(tmp_path)
    )
    status = json.loads((tmp_path / "status.json").read_text())
    assert (status["state"], status["best_step"]) == (
        "gave_up",
        records(tmp_path, "valid")[0]["step"],
    )
    assert all(tensor.isfinite().all() for tensor in weights(tmp_path, "best").values())


def test_a_one_off_nan_changes_nothing(tmp_path, alloy_file, valid, clean, monkeypatch):
    due = from_step(monkeypatch, 77)
    monkeypatch.setitem(
        residual.ACTIVATIONS, "tanh", lambda x: x * torch.nan if due and due.pop() else x.tanh()
    )
    train(tmp_path, alloy_file, valid)
    assert [incident.verdict for incident in incidents(tmp_path)] == ["transient"]
    assert same(weights(tmp_path), weights(clean.out))


def test_data_that_is_all_bad_ends_the_run(tmp_path, valid):
    def spoil(frames):
        for atoms in frames:
            atoms.calc.results["forces"][0, 0] = np.inf

    with pytest.raises(GaveUp):
        train(tmp_path / "run", write_alloys(tmp_path / "a.extxyz", spoil=spoil), valid)
    assert "guard.quarantine allows" in incidents(tmp_path / "run")[-1].details["reason"]
    assert all(tensor.isfinite().all() for tensor in weights(tmp_path / "run", "best").values())
