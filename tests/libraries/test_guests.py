"""The hosted models get all that our own do, and leave the process as they found it."""

import signal
import subprocess
import sys

import guests
import numpy as np
import pytest
from support import cells, command, flags, records, wait_until, written

import trainkeel
from trainkeel.guard.incidents import read_incidents
from trainkeel.registry import lookup
from trainkeel.testing import PotentialSuite

each_guest = pytest.mark.parametrize("name", guests.SETTINGS)


class TestMACE(PotentialSuite):
    name, settings = "mace", guests.MACE | {"precision": "float64", "avg_num_neighbors": 4}


class TestMACEAsInFoundationModels(TestMACE):
    settings = TestMACE.settings | {
        "interaction_first": "RealAgnosticDensityResidualInteractionBlock",
        "distance_transform": "Agnesi",
        "pair_repulsion": True,
    }


class TestDPA1(PotentialSuite):
    name, settings = "deepmd", {"network": guests.network("dpa1")}


class TestDPA2(TestDPA1):
    settings = {"network": guests.network("dpa2")}  # noqa: RUF012


class TestDPA3(TestDPA1):
    settings = {"network": guests.network("dpa3")}  # noqa: RUF012


@each_guest
def test_a_nan_frame_is_named(name, tmp_path):
    frames = cells(24)
    frames[7].calc.results["forces"][2, 1] = np.nan
    data = written(tmp_path / "data.extxyz", frames)
    errors = [
        f for f in trainkeel.check(data=data, settings=guests.SETTINGS[name]) if f.bars_sample
    ]
    assert [found.index for found in errors] == [7]

    settings = guests.SETTINGS[name] | {"check.enabled": False, "data.valid_fraction": 0}
    trainkeel.train(data=data, steps=30, settings=settings, out=tmp_path / "run")
    [(_, incident)] = read_incidents(tmp_path / "run")
    assert [(sample.file, sample.index) for sample in incident.samples] == [(data, 7)]


@each_guest
def test_a_rate_100_times_too_high_is_survived_only_with_the_guard(name, nickel, tmp_path):
    def error(run, rate, **settings):
        settings |= guests.SETTINGS[name]
        outcome = trainkeel.train(
            data=nickel, steps=200, lr=rate, settings=settings, out=tmp_path / run
        )
        return outcome.metrics["force_mae"], outcome.incidents

    usual = lookup(name).recipe("potential").soap_lr
    clean, incidents = error("clean", usual)
    assert incidents == 0
    guarded, incidents = error("guarded", 100 * usual)
    assert incidents > 0
    assert guarded < 2 * clean
    try:
        unguarded, _ = error("unguarded", 100 * usual, **{"guard.enabled": False})
    except trainkeel.GaveUp:
        unguarded = np.inf
    assert unguarded > 2 * guarded


@each_guest
def test_kill_9_resumes_bit_for_bit(name, nickel, tmp_path):
    settings = flags(guests.SETTINGS[name] | {"checkpoint.every": 7, "log.every": 1})
    whole, broken = (
        command("train", "--data", nickel, "--steps", 60, "--out", tmp_path / run, *settings)
        for run in "ab"
    )
    subprocess.run(whole, check=True, capture_output=True)
    metrics = tmp_path / "b/metrics.jsonl"
    with subprocess.Popen(broken, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        wait_until(lambda: metrics.exists() and metrics.read_bytes().count(b"\n") > 24, process)
        process.kill()
    assert process.returncode == -signal.SIGKILL
    assert (
        "Resuming after step"
        in subprocess.run(broken, check=True, capture_output=True, text=True).stderr
    )
    for file in ("last.safetensors", "best.safetensors"):
        assert (tmp_path / "a" / file).read_bytes() == (tmp_path / "b" / file).read_bytes()


@each_guest
def test_a_fine_tune_gains_an_element_and_a_fidelity_and_keeps_what_it_knew(name, nickel, tmp_path):
    first = trainkeel.train(
        data=nickel, steps=60, settings=guests.SETTINGS[name], out=tmp_path / "a"
    ).out
    gold = cells(20, seed=1, guest="Au")
    for atoms in gold:
        atoms.calc.results["energy"] -= 40
    settings = {"data.fidelity": 1, "data.replay.files": [nickel], "train.batch_size": 2}
    data = written(tmp_path / "gold.extxyz", gold)
    outcome = trainkeel.train(
        data=data, init=first, steps=20, settings=settings, out=tmp_path / "b"
    )
    at_start = records(outcome.out, "valid")[0]
    known = trainkeel.test(first, nickel)
    assert at_start["old_force_mae"] == pytest.approx(known["force_mae"], rel=1e-4)
    assert at_start["old_energy_mae"] == pytest.approx(known["energy_mae"], rel=1e-3)
    assert outcome.metrics["energy_mae"] < 0.1


_STATE = """
import logging, multiprocessing, os, sys, warnings
import torch, trainkeel.atoms.domain
from trainkeel.registry.models import build

def state():
    return {
        "environment": dict(os.environ),
        "start method": multiprocessing.get_start_method(allow_none=True),
        "type": torch.get_default_dtype(),
        "threads": (torch.get_num_threads(), torch.get_num_interop_threads()),
        "safe globals": [g for g in torch.serialization.get_safe_globals() if g is slice],
        "random": torch.get_rng_state().tolist(),
        "logging": (logging.root.level, logging.root.handlers[:], logging.root.manager.disable),
        "warnings": warnings.filters[:],
    }

before = state()
exec(sys.argv[1])
print(*(name for name, value in state().items() if value != before[name]), sep=",")
"""


def changed_by(code, monkeypatch):
    for kind in ("INTRA", "INTER"):
        monkeypatch.setenv(f"DP_{kind}_OP_PARALLELISM_THREADS", "3")
    done = subprocess.run([sys.executable, "-c", _STATE, code], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return set(filter(None, done.stdout.splitlines()[-1].split(",")))


def test_the_guests_change_nothing_global(monkeypatch):
    sections = [{"name": "mace", **guests.MACE}, {"name": "deepmd", "network": guests.network()}]
    shielded = f"for section in {sections}: build(section | {{'elements': ['Cu']}})"
    assert changed_by(shielded, monkeypatch) == set()

    library = "sys.modules['deepmd.pt.cxx_op'] = type(sys)('')"  # it needs another PyTorch
    bare = f"m = {library}; m.ENABLE_CUSTOMIZED_OP = False; import mace, deepmd.pt.utils.env"
    assert changed_by(bare, monkeypatch) >= {"environment", "start method", "threads"}
