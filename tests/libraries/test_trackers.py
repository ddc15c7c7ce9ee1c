"""The real clients of MLflow, on a local database, and of Weights & Biases, offline."""

import json
import os
import signal
import socket
import subprocess

import pytest
from support import TINY, command, flags, records, wait_until

SETTINGS = TINY | {"log.every": 5, "train.validate_every": 20, "checkpoint.every": 40}


@pytest.fixture(autouse=True)
def _offline(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in [name for name in os.environ if name.startswith(("WANDB_", "MLFLOW_"))]:
        monkeypatch.delenv(name)
    variables = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "HOME": str(tmp_path)}
    for name, value in (variables | {"MLFLOW_DISABLE_TELEMETRY": "true"}).items():
        monkeypatch.setenv(name, value)


def training(data, steps, **settings):
    settings = SETTINGS | {f"log.{name}": value for name, value in settings.items()}
    return command("train", "--data", data, "--steps", steps, "--out", "run", *flags(settings))


def finished(line):
    done = subprocess.run(line, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stderr


def test_mlflow_has_one_run_with_each_record_once_after_a_kill(nickel, tmp_path):
    import mlflow

    uri = f"sqlite:///{tmp_path}/mlflow.db"
    client, line = mlflow.MlflowClient(uri), training(nickel, 600, mlflow=uri)
    experiment = client.create_experiment("trainkeel")

    def points():
        runs = client.search_runs([experiment])
        return client.get_metric_history(runs[0].info.run_id, "train/loss") if runs else []

    with subprocess.Popen(line, stderr=subprocess.DEVNULL) as process:
        wait_until(lambda: len(points()) > 11, process)
        process.send_signal(signal.SIGKILL)
    assert "Could not" not in finished(line)
    [run] = client.search_runs([experiment])
    assert (run.info.status, run.data.params["optimizer.name"]) == ("FINISHED", "soap")
    expected = [(record["step"], record["loss"]) for record in records(tmp_path / "run", "train")]
    assert sorted((point.step, point.value) for point in points()) == expected


def test_wandb_continues_the_same_run(nickel, tmp_path):
    for steps in (20, 40):
        assert "Could not" not in finished(training(nickel, steps, wandb="alloys"))
    name = json.loads((tmp_path / "run/trackers.json").read_text())["id"]
    first, second = (
        path.read_bytes() for path in sorted(tmp_path.glob(f"wandb/off*/run-{name}.wandb"))
    )
    early, late = (repr(record["loss"]).encode() for record in records(tmp_path / "run", "valid"))
    assert (early in first, late in first, late in second) == (True, False, True)
    assert b"alloys" in second


def test_a_server_that_refuses_ends_no_run(nickel, monkeypatch):
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))  # it never listens
        uri = f"http://me:secret@127.0.0.1:{closed.getsockname()[1]}"
        printed = finished(training(nickel, 20, mlflow=uri))
    assert "Could not write to mlflow" in printed
    assert "mlflow lacks the last 6 records" in printed
    assert "secret" not in printed
