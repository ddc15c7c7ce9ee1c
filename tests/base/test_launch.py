import os

import pytest

from trainkeel.base import launch
from trainkeel.base.errors import InputError
from trainkeel.base.ranks import joined


def set_all(monkeypatch, variables):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)


@pytest.mark.parametrize("variable", ["SLURM_STEP_NUM_TASKS", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE"])
def test_tasks_that_would_each_train_alone_are_refused(variable, monkeypatch):
    monkeypatch.setenv(variable, "8")
    with pytest.raises(InputError, match=r"8 tasks.*torchrun.*WORLD_SIZE=1"), joined():
        pass


@pytest.mark.parametrize(
    "variables",
    [
        {"SLURM_NTASKS": "8", "SLURM_PROCID": "0"},
        {"SLURM_NTASKS": "8", "SLURM_STEP_NUM_TASKS": "1"},
        {"SLURM_STEP_NUM_TASKS": "8", "SLURM_PTY_PORT": "1234"},
        {"SLURM_STEP_NUM_TASKS": "8", "WORLD_SIZE": "1"},
    ],
    ids=["batch script", "one task", "shell", "a run each"],
)
def test_a_process_that_is_meant_to_be_alone_runs(variables, monkeypatch):
    set_all(monkeypatch, variables)
    with joined() as ranks:
        assert ranks.size == 1


@pytest.mark.parametrize(("on_this_node", "is_loopback"), [("4", True), ("2", False)])
def test_only_a_run_on_one_node_is_kept_on_loopback(on_this_node, is_loopback, monkeypatch):
    set_all(monkeypatch, {"WORLD_SIZE": "4", "LOCAL_WORLD_SIZE": on_this_node})
    set_all(monkeypatch, {"MASTER_ADDR": "localhost", "TORCHELASTIC_USE_AGENT_STORE": "True"})
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "ib0")
    before = dict(os.environ)
    with launch.on_loopback_if_one_node():
        assert os.environ["GLOO_SOCKET_IFNAME"].startswith("lo") == is_loopback
    assert os.environ == before
