"""The job script's decisions, with stand-ins for SLURM and for torchrun."""

import os
import re
import subprocess
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[2] / "examples/train.sbatch"
#: A run that is stopped by a signal, which the script may get too.
TORCHRUN = """
echo "$@" > arguments
if [ -n "$SIGNAL" ]; then
    kill -"$SIGNAL" $PPID
    until [ -e run/STOP ]; do sleep 0.01; done
fi
mkdir -p run
echo '{"state": "stopped", "reason": "Stopped by SIGTERM."}' > run/status.json
exit 1
"""


def submit(folder, signal="", state="RUNNING", **variables):
    programs = {"srun": 'exec "$@"', "torchrun": TORCHRUN, "squeue": f"echo {state}"}
    programs["scontrol"] = 'if [ "$1" = requeue ]; then touch requeued; else echo localhost; fi'
    for name, body in programs.items():
        (folder / name).write_text(f"#!/bin/sh\n{body}\n")
        (folder / name).chmod(0o755)
    job = {"SLURM_JOB_ID": "7", "SLURM_JOB_NUM_NODES": "1", "SLURM_JOB_NODELIST": "localhost"}
    job |= {"PATH": f"{folder}{os.pathsep}{os.environ['PATH']}", "SIGNAL": signal} | variables
    return subprocess.run(["bash", SCRIPT, "run", "a.yaml"], cwd=folder, env=job, timeout=60)


@pytest.mark.parametrize(
    ("signal", "state", "is_requeued"),
    [
        ("USR1", "RUNNING", True),
        ("", "RUNNING", True),
        ("TERM", "RUNNING", False),
        ("USR1", "CANCELLED", False),
        ("", "COMPLETING", False),
    ],
)
def test_a_cancelled_job_is_not_requeued(signal, state, is_requeued, tmp_path):
    assert submit(tmp_path, signal, state).returncode == 75
    assert (tmp_path / "requeued").exists() == is_requeued
    assert not (tmp_path / "run/STOP").exists()


def test_each_of_several_nodes_gets_its_rank_and_a_port(tmp_path):
    submit(tmp_path, SLURM_JOB_NUM_NODES="3", SLURM_NODEID="2")
    arguments = (tmp_path / "arguments").read_text()
    assert re.match(r"--node-rank=2 --nnodes=3 .*--master-port=\d+ -m trainkeel train", arguments)
