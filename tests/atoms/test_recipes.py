import pytest
import torch
from support import SMALL_M3GNET, TINY, cells

import trainkeel
from trainkeel.commands.checking import prepare
from trainkeel.registry.merge import assemble

DATA = {"data.train": "frames.extxyz"}


@pytest.mark.parametrize("model", ["deeppot", "m3gnet"])
def test_the_rate_follows_the_optimizer(model):
    def optimizer(**settings):
        keys = {f"optimizer.{key}": value for key, value in settings.items()}
        return assemble(None, DATA | {"model.name": model} | keys).optimizer

    assert optimizer().name == "soap"
    assert optimizer(convention="keras").name == "adam"
    assert optimizer(name="sgd").lr == optimizer(name="adam").lr <= optimizer().lr
    assert optimizer(lr=0.5).lr == 0.5


def test_a_deepmd_input_keeps_its_own_settings(shared):
    config = assemble(shared / "data/water/se_e2_a/input.json", {})
    assert (config.optimizer.name, config.optimizer.beta2) == ("adam", 0.999)
    assert (config.schedule.name, config.schedule.warmup_ratio) == ("exponential", None)
    assert (config.train.ema, config.model.balanced) == (None, False)
    assert config.model.fitting.precision == "float64"


def test_a_model_that_is_fine_tuned_keeps_its_own_settings(alloy_run):
    config = assemble(None, DATA | {"train.init": str(alloy_run)})
    assert config.model.model_fields_set == {"name"}


def test_a_balanced_deeppot_starts_at_its_offsets(alloy_file):
    def start(balanced):
        settings = TINY | {"data.train": alloy_file, "model.balanced": balanced}
        task = prepare(assemble(None, settings)).task()
        with torch.no_grad():
            return abs(task.model.atomic_energies(task.model.graph(list(task.train))).mean())

    assert start(True) < 0.05 < start(False)


@pytest.mark.parametrize(
    ("given", "intensive", "energy", "virial"),
    [
        ({}, True, (1, 300), (1, 150)),
        ({"loss.virial": 0}, True, (1, 300), (0, 0)),
        ({"loss.energy": [0.1, 2]}, False, (0.1, 2), (0.02, 1)),
        ({"loss.kind": "mae"}, False, (0.02, 1), (0.02, 1)),
        ({"loss.intensive": False}, False, (0.02, 1), (0.02, 1)),
    ],
)
def test_a_deeppot_weight_of_the_users_keeps_its_meaning(
    alloy_file, given, intensive, energy, virial
):
    loss = prepare(assemble(None, TINY | {"data.train": alloy_file} | given)).config.loss
    assert (loss.intensive, loss.energy, loss.virial) == (intensive, energy, virial)


@pytest.mark.slow
def test_a_cutoff_that_reaches_no_neighbour_is_refused(tmp_path):
    settings = SMALL_M3GNET | {"model.cutoff": 1.0, "model.threebody_cutoff": 1.0}
    with pytest.raises(trainkeel.InputError, match="no atom has a neighbour"):
        trainkeel.train(data=cells(12), steps=1, settings=settings, out=tmp_path)
