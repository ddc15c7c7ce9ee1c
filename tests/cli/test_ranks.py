"""Real processes under torchrun, on loopback."""

import json
import os
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path
from uuid import uuid4

import numpy as np
import pytest
import torch
from support import (
    FLOAT64,
    LOOPBACK,
    RENDEZVOUS,
    TINY,
    flags,
    records,
    same,
    wait_until,
    weights,
    write_alloys,
)

import trainkeel

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="finds the workers in /proc")

TESTS = str(Path(__file__).parents[1])
ENVIRONMENT = (
    os.environ
    | LOOPBACK
    | {
        "PYTHONPATH": os.pathsep.join(filter(None, [TESTS, os.environ.get("PYTHONPATH")])),
    }
)
SETTINGS = TINY | FLOAT64 | {"train.batch_size": 3, "train.validate_every": 20, "log.every": 1}
SETTINGS |= {"checkpoint.every": 7, "data.valid_fraction": 0.3}


@contextmanager
def torchrun(*words, options=("--nproc-per-node=2",)):
    line = [sys.executable, "-m", "torch.distributed.run", *RENDEZVOUS, *options, *map(str, words)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(line, env=ENVIRONMENT, **pipes) as agent:
        try:
            yield agent
        finally:
            if agent.poll() is None:
                for pid in [*workers(agent), agent.pid]:
                    os.kill(pid, signal.SIGKILL)


def workers(agent):
    """Their process ids, in the order of their ranks."""
    found = []
    for stat in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError):
            if stat.read_text().rpartition(")")[2].split()[1] == str(agent.pid):
                found.append(int(stat.parent.name))
    return sorted(found)


def finish(agent, succeeds=True):
    output = agent.communicate(timeout=240)[0]
    assert (agent.returncode == 0) == succeeds, output
    return output


def training(data, out, steps=60, settings=SETTINGS):
    return [
        "-m",
        "trainkeel",
        "train",
        "--data",
        data,
        "--steps",
        steps,
        "--out",
        out,
        *flags(settings),
    ]


def logged(out, count):
    file = out / "metrics.jsonl"
    return lambda: file.exists() and file.read_bytes().count(b"\n") >= count


def assert_close(a, b):
    torch.testing.assert_close(weights(a), weights(b), rtol=1e-6, atol=1e-8)


def without_clocks(run):
    clocks = ("time", "samples_per_second", "peak_memory_mb")
    return [{k: v for k, v in line.items() if k not in clocks} for line in records(run)]


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    """Frames of different sizes, and one with a NaN that only the guard will meet."""

    def spoil(frames):
        for frame in frames[::3]:
            results = frame.calc.results
            del frame[20:]
            frame.calc = type(frame.calc)(frame, **results | {"forces": results["forces"][:20]})
        frames[5].calc.results["forces"][0, 0] = np.nan

    return write_alloys(tmp_path_factory.mktemp("data") / "mixed.extxyz", spoil=spoil)


UNCHECKED = SETTINGS | {"check.enabled": False}


@pytest.fixture(scope="module")
def unbroken(mixed, tmp_path_factory):
    out = tmp_path_factory.mktemp("two")
    with torchrun(*training(mixed, out, settings=UNCHECKED)) as agent:
        return out, finish(agent)


def test_two_ranks_match_one_and_name_the_bad_sample_once(mixed, unbroken, tmp_path):
    two, output = unbroken
    trainkeel.train(data=mixed, steps=60, settings=UNCHECKED, out=tmp_path)
    assert_close(tmp_path, two)
    for alone, together in zip(without_clocks(tmp_path), without_clocks(two), strict=True):
        assert together.pop("split") == alone.pop("split")
        assert together == pytest.approx(alone, rel=1e-6)
    (incident,) = (json.loads(p.read_text()) for p in two.glob("incidents/*/incident.json"))
    assert incident["samples"] == [{"file": mixed, "index": 5}]
    assert output.count("Quarantined") == output.count("Training:") == 1
    assert "2 ranks share each batch. The first has 3 samples" in output


def test_kill_9_of_one_rank_and_torchrun_restarts_bit_for_bit(mixed, unbroken, tmp_path):
    options = "--nproc-per-node=2", "--max-restarts=1"
    with torchrun(*training(mixed, tmp_path, settings=UNCHECKED), options=options) as agent:
        wait_until(logged(tmp_path, 17), agent)
        os.kill(workers(agent)[1], signal.SIGKILL)
        assert "Resuming after step" in finish(agent)
    assert same(weights(tmp_path), weights(unbroken[0]))
    assert without_clocks(tmp_path) == without_clocks(unbroken[0])


@contextmanager
def two_nodes(folder, words, *options):
    """Two agents, that of rank 0 first: torchrun orders them by their addresses."""
    options = (
        "--nnodes=2",
        "--nproc-per-node=1",
        f"--rdzv-endpoint={folder / uuid4().hex}",
        *options,
    )
    with (
        torchrun(*words(0), options=options) as first,
        torchrun(*words(1), options=(*options, "--local-addr=localhost")) as second,
    ):
        yield first, second


def test_two_nodes_that_share_no_disk_resume_bit_for_bit(mixed, unbroken, tmp_path):
    def nodes():
        return two_nodes(tmp_path, lambda n: training(mixed, tmp_path / str(n), settings=UNCHECKED))

    with nodes() as (first, second):
        wait_until(logged(tmp_path / "0", 17), first)
        os.kill(workers(second)[0], signal.SIGKILL)
        assert "another rank has gone" in finish(first, succeeds=False)
    with nodes() as (first, second):
        assert "Resuming after step" in finish(first)
        finish(second)
    assert same(weights(tmp_path / "0"), weights(unbroken[0]))
    assert not (tmp_path / "1").exists()


def test_a_signal_to_one_rank_stops_all_for_good_and_one_rank_goes_on(mixed, unbroken, tmp_path):
    options = "--nproc-per-node=2", "--max-restarts=1"
    with torchrun(*training(mixed, tmp_path, settings=UNCHECKED), options=options) as agent:
        wait_until(logged(tmp_path, 10), agent)
        assert listening_addresses([agent.pid, *workers(agent)]) == {"0100007F"}  # 127.0.0.1
        os.kill(workers(agent)[1], signal.SIGUSR1)
        assert "Resuming" not in finish(agent, succeeds=False)
    status = json.loads((tmp_path / "status.json").read_text())
    assert (status["state"], status["step"] < 60) == ("stopped", True)
    trainkeel.train(data=mixed, steps=60, settings=UNCHECKED, out=tmp_path)
    assert_close(tmp_path, unbroken[0])


def test_a_stop_on_two_nodes_waits_for_a_slow_upload_and_is_not_restarted(tmp_path, monkeypatch):
    monkeypatch.setitem(ENVIRONMENT, "XDG_CACHE_HOME", str(tmp_path / "cache"))
    words = Path(__file__).with_name("slow_store.py"), tmp_path / "store"
    with two_nodes(tmp_path, lambda _: words, "--max-restarts=1") as agents:
        output = "".join([finish(agent, succeeds=False) for agent in agents])
    assert "Resuming" not in output
    status = json.loads((tmp_path / "store/status.json").read_text())
    assert (status["state"], status["step"]) == ("stopped", 4)
    assert (tmp_path / "store/checkpoints/step-0000000004/manifest.json").exists()


def listening_addresses(pids):
    """As /proc writes them, in hexadecimal."""
    files = set()
    for link in (link for pid in pids for link in Path(f"/proc/{pid}/fd").iterdir()):
        with suppress(OSError):
            files.add(str(link.readlink()))
    lines = [
        line for file in Path("/proc/net").glob("tcp*") for line in file.read_text().split("\n")
    ]
    rows = [row for row in map(str.split, lines) if row and row[3] == "0A"]
    return {row[1].partition(":")[0] for row in rows if f"socket:[{row[9]}]" in files}


def test_the_manual_gives_the_options_that_these_tests_use():
    page = (Path(__file__).parents[2] / "docs/cluster.md").read_text()
    assert "TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1" in page
    assert " ".join(RENDEZVOUS) in page


def test_the_cases_that_need_code_on_each_rank(tmp_path):
    with torchrun(Path(__file__).with_name("two_ranks.py"), tmp_path) as agent:
        finish(agent)
    assert len(list(tmp_path.glob("passed-*"))) == 2


def test_the_slurm_script_saves_and_requeues_when_warned(mixed, tmp_path):
    """SLURM's programs are stood in for. torchrun, the signal and the run are real."""
    programs = {"srun": 'exec "$@"', "scontrol": f'echo "$@" >> {tmp_path}/calls'}
    for name, body in (programs | {"squeue": "echo RUNNING"}).items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)
    path = os.pathsep.join([str(tmp_path), str(Path(sys.executable).parent), os.environ["PATH"]])
    job = {"SLURM_JOB_ID": "7", "SLURM_JOB_NUM_NODES": "1", "RANKS_PER_NODE": "1", "PATH": path}
    script, run = Path(__file__).parents[2] / "examples/train.sbatch", tmp_path / "run"
    line = ["bash", script, run, "--data", mixed, "--steps", "100000", *flags(UNCHECKED)]
    with subprocess.Popen(line, env=ENVIRONMENT | job, stderr=subprocess.DEVNULL) as batch:
        try:
            wait_until(logged(run, 3), batch)
        finally:
            batch.send_signal(signal.SIGUSR1)
    assert batch.returncode == 75
    assert (tmp_path / "calls").read_text() == "requeue 7\n"
    assert json.loads((run / "status.json").read_text())["state"] == "stopped"
