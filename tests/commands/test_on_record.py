"""The caller's function for each record."""

import sys

import pytest
from support import TINY, records, same, weights

import trainkeel


@pytest.fixture
def train(alloy_file, tmp_path):
    def run(name, on_record=None, **more):
        settings = TINY | {"log.every": 5, "train.validate_every": 10} | more
        return trainkeel.train(
            data=alloy_file, steps=30, settings=settings, out=tmp_path / name, on_record=on_record
        )

    return run


def test_it_gets_every_record_and_a_stopped_run_resumes_exactly(train):
    seen = []
    whole = train("whole", lambda record: seen.append(record) or len(seen))
    assert (whole.state, seen) == ("done", records(whole.out))

    stopped = train("stopped", lambda record: record["split"] == "valid")
    assert (stopped.state, stopped.step) == ("stopped", 10)
    assert "force_mae" in stopped.metrics
    assert same(weights(train("stopped").out), weights(whole.out))


def test_its_exception_comes_after_a_checkpoint(train, tmp_path):
    def prune(record):
        if record["step"] == 15:
            raise KeyError("pruned")

    with pytest.raises(KeyError, match="pruned"):
        train("run", prune)
    seen = []
    train("run", seen.append)
    assert seen[0]["step"] == 20


@pytest.mark.parametrize("name", ["wandb", "mlflow"])
def test_a_missing_tracker_is_refused_before_step_1(name, train, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, name, None)
    with pytest.raises(trainkeel.InputError, match=rf"pip install .*\[{name}\]"):
        train("run", **{f"log.{name}": True})
    assert not (tmp_path / "run").exists()
