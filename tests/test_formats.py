"""What was stored by any released version opens whole."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from fixtures.write_run import STOP, guarded_line, guarded_steps, outputs, write_run

import trainkeel
from trainkeel.base import formats, migrations, tensorfile
from trainkeel.base.errors import InputError
from trainkeel.base.settings import flatten
from trainkeel.commands.replaying import replay
from trainkeel.guard.incidents import read_incidents
from trainkeel.report.page import write_report

STORED = sorted((Path(__file__).parent / "fixtures").glob("v*"), key=lambda p: int(p.name[1:]))


@pytest.fixture(params=STORED, ids=lambda path: path.name)
def run(request, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(request.param, tmp_path / "copy"))
    return Path("run")


def test_its_model_gives_the_same_numbers(run):
    expected = dict(flatten(json.loads(Path("scores.json").read_text())))
    found = dict(flatten(trainkeel.test(run, "data.extxyz")))
    assert {name: found[name] for name in expected} == pytest.approx(expected, rel=1e-9)


def test_the_other_kinds_of_model_predict_the_same(run):
    for name, expected in json.loads(Path("outputs.json").read_text()).items():
        found = outputs(trainkeel.load(f"{name}.safetensors"))
        assert found == pytest.approx(expected, rel=1e-4, abs=1e-8), name


def test_its_report_can_be_written(run):
    assert write_report([run], Path("report.html")) == []  # no note of a file that it cannot read


def test_it_resumes(run):
    outcome = trainkeel.train(run / "config.yaml", steps=30, out=run)
    assert (outcome.step, outcome.incidents) == (30, 1)  # the quarantine is remembered


@pytest.mark.parametrize("config", ["config.json", "run/config.yaml"])
def test_a_stopped_run_goes_on_with_its_split_to_the_same_weights(run, monkeypatch, config):
    monkeypatch.chdir("stopped")
    assert formats.read_json("run", run / "status.json")["step"] == STOP
    assert {incident.action for _, incident in read_incidents(run)} == {"rollback", "quarantine"}
    outcome = trainkeel.train(config, out=run)
    assert (outcome.state, outcome.incidents) == ("done", 2)
    found, expected = (
        formats.read_model(path)["weights"]
        for path in (run / "last.safetensors", Path("finished.safetensors"))
    )
    torch.testing.assert_close(found, expected, rtol=1e-5, atol=1e-7)


def test_a_corrected_reading_is_named_as_the_cause_of_changed_data(run):
    """Version 1 passed over weights, so to it the file is the one that it trained on."""
    data = Path("data.extxyz")
    data.write_text(data.read_text().replace("Lattice", "config_weight=2 Lattice"))
    with pytest.raises(InputError, match="has changed") as refusal:
        trainkeel.train(run / "config.yaml", steps=30, out=run)
    is_older = (
        formats.read_json("versions", run / "versions.json")["trainkeel"] != trainkeel.__version__
    )
    assert ("corrects how the data is read" in str(refusal.value)) == is_older


def test_a_lost_best_model_comes_back_from_the_checkpoint(run):
    expected = formats.read_model(run / "best.safetensors")
    (run / "best.safetensors").unlink()
    trainkeel.train(run / "config.yaml", out=run)
    found = formats.read_model(run / "best.safetensors")
    assert found.keys() == expected.keys()
    assert "data" in found["record"]
    torch.testing.assert_close(found["weights"], expected["weights"], rtol=0, atol=0)


def test_its_guard_goes_on_in_a_users_loop(run):
    model, optimizer, guard = guarded_line()
    saved = torch.load("guard.pt", weights_only=True)
    for name, part in {"model": model, "optimizer": optimizer, "guard": guard}.items():
        part.load_state_dict(saved[name])
    model.weight.data.fill_(torch.nan)
    guarded_steps(model, guard, range(32, 50))
    assert [i.action for i in guard.incidents] == ["quarantine", "rollback", "rollback"]
    expected = json.loads(Path("guard-weights.json").read_text())
    assert model.weight.tolist()[0] == pytest.approx(expected, rel=1e-9)


def test_each_step_runs_once_and_in_order(monkeypatch):
    steps = [lambda tree, n=n: tree | {"seen": [*tree.get("seen", []), n]} for n in (2, 3)]
    monkeypatch.setitem(migrations.STEPS, "guard", steps)
    assert formats.read_guard_state({}) == {"seen": [2, 3]}
    assert formats.read_guard_state({"format": "trainkeel.guard", "version": 2}) == {"seen": [3]}
    with pytest.raises(InputError, match="reads up to 3"):
        formats.read_guard_state({"format": "trainkeel.guard", "version": 4})


def test_its_incident_replays(run):
    ((folder, incident),) = read_incidents(run)
    assert incident.samples[0].index == 3
    assert replay(folder, incident)["reproduced"]


def keys(tree, prefix=""):
    """Less the settings and an incident's details, where new keys may appear."""
    if isinstance(tree, list):
        return {key for item in tree for key in keys(item, prefix)}
    if not isinstance(tree, dict) or prefix.endswith(("settings", "config", "details")):
        return {prefix}
    return {prefix} | {key for name, node in tree.items() for key in keys(node, f"{prefix}/{name}")}


def shape(run):
    kinds = {"state": "checkpoint", "bundle": "bundle", "best": "model", "last": "model"}
    trees = {p.name: json.loads(p.read_text()) for p in run.rglob("*.json")}
    trees |= {p.name: tensorfile.load(kinds[p.stem], p) for p in run.rglob("*.safetensors")}
    del trees["state.safetensors"]["optimizer"]  # PyTorch's own
    return keys(trees)


def test_no_format_changes_shape_without_a_new_fixture(tmp_path):
    write_run(tmp_path)
    assert not shape(tmp_path / "run") ^ shape(STORED[-1] / "run")


def test_it_can_be_audited_from_its_model(run, monkeypatch):
    monkeypatch.chdir("stopped")
    [incident] = (i for _, i in read_incidents(run) if i.action == "quarantine")
    results = trainkeel.audit(run)
    assert (results["total"], results["suspects"][0]["index"]) == (20, incident.samples[0].index)
