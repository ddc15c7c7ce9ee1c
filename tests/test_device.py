"""`make gpu-check` on the simulated device, in a process of its own, as that cannot be undone."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[1]
#: The most that a healthy step may do: kernels, reads, blocking uploads and sorts.
BUDGETS = {
    "deepmd": (375, 1, 0, 3),
    "deeppot": (525, 1, 0, 3),
    "m3gnet": (1500, 2, 0, 3),
    "megnet": (900, 1, 0, 1),
    "seqnn": (520, 2, 0, 1),
}


@pytest.mark.parametrize("model", BUDGETS)
def test_a_model_passes_every_check_within_its_budget(model, tmp_path):
    command = [sys.executable, "-m", "benchmarks.device_check", "--device", "sim"]
    command += ["--models", model, "--out", tmp_path / "report.json"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "simulated" in done.stdout
    counts = json.loads((tmp_path / "report.json").read_text())["results"][f"{model} speed"]
    most = dict(zip(("kernels", "reads", "uploads", "sorts"), BUDGETS[model], strict=True))
    assert {kind: n for kind, n in counts["figures"].items() if n > most[kind]} == {}


@pytest.mark.parametrize(
    "case", ["a_users_loop_waits_twice_a_step", "seqnns_fast_path_equals_the_plain_one"]
)
def test_a_case(case):
    command = [sys.executable, Path(__file__).with_name("device_cases.py"), case]
    path = os.pathsep.join([str(ROOT), *sys.path])
    done = subprocess.run(
        command, env=os.environ | {"PYTHONPATH": path}, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
