"""What was stored by any released version opens whole."""

import json
import shutil
from pathlib import Path

import pytest
from fixtures.write_run import outputs, write_run

import trainkeel
from trainkeel.api.replaying import replay
from trainkeel.api.scoring import score
from trainkeel.base import tensorfile
from trainkeel.guard.incidents import read_incidents
from trainkeel.report.page import write_report

STORED = sorted((Path(__file__).parent / "fixtures").glob("v*"), key=lambda p: int(p.name[1:]))


@pytest.fixture(params=STORED, ids=lambda path: path.name)
def run(request, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(request.param, tmp_path / "copy"))
    return Path("run")


def test_its_model_gives_the_same_numbers(run):
    expected = json.loads(Path("scores.json").read_text())
    found = score(str(run), ["data.extxyz"], {})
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
    assert shape(tmp_path / "run") == shape(STORED[-1] / "run")
