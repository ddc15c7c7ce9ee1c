"""`mace_run_train`'s configs are translated without MACE's package."""

import json

import pytest

from trainkeel import InputError
from trainkeel.registry.merge import assemble

USUAL = """
name: run
model: MACE
num_channels: 32
max_L: 2
r_max: 4.5
train_file: train.xyz
valid_fraction: 0.05
test_file: test.xyz
E0s: "{1: -13.6, 8: -2042.5}"
config_type_weights: '{"Default":1.0}'
energy_key: dft_energy
stress_key: dft_stress
batch_size: 5
max_num_epochs: 200
swa: True
start_swa: 150
stage_two_forces_weight: 10
ema: True
amsgrad: True
patience: 20
eval_interval: 2
radial_MLP: "[32, 32]"
clip_grad: None
restart_latest: True
device: cuda
"""


def read(tmp_path, text=USUAL, **settings):
    (tmp_path / "config.yaml").write_text(text)
    return assemble(tmp_path / "config.yaml", settings)


def test_a_usual_config(tmp_path):
    config = read(tmp_path)
    model, schedule, train = config.model, config.schedule, config.train
    assert (model.hidden_irreps, model.cutoff, model.radial_MLP) == (
        "32x0e+32x1o+32x2e",
        4.5,
        [32, 32],
    )
    assert (model.isolated_atoms, model.precision) == ({"H": -13.6, "O": -2042.5}, "float64")
    assert config.data.train == [str(tmp_path / "train.xyz")]
    assert (config.data.keys.energy, config.data.keys.stress) == ("dft_energy", None)
    assert (config.loss.energy, config.loss.forces, config.loss.stress) == (
        (1, 1000),
        (100, 10),
        (0, 0),
    )
    assert (schedule.name, schedule.stage_two, schedule.stage_two_lr) == ("plateau", 0.75, 1e-3)
    assert (train.ema, train.patience, train.min_epochs, train.device) == (0.99, 40, 190, "cuda")
    assert (config.optimizer.amsgrad, config.optimizer.clip_global_norm) == (True, None)


def test_the_command_line_takes_the_keys_of_either_program(tmp_path):
    config = read(tmp_path, r_max=3, correlation=2, **{"optimizer.name": "soap"})
    assert (config.model.cutoff, config.model.correlation, config.optimizer.name) == (3, 2, "soap")


@pytest.mark.parametrize(
    ("model", "first"),
    [
        ("MACE", "RealAgnosticInteractionBlock"),
        ("ScaleShiftMACE", "RealAgnosticResidualInteractionBlock"),
    ],
)
def test_the_first_layer_follows_the_model(tmp_path, model, first):
    assert read(tmp_path, f"model: {model}\ntrain_file: a.xyz").model.interaction_first == first


def test_reference_energies_come_from_files_too(tmp_path):
    (tmp_path / "e0.json").write_text('{"1": -13.6}')
    (tmp_path / "statistics.json").write_text(
        json.dumps({"atomic_energies": "{8: -2.5}", "r_max": 6})
    )
    assert read(tmp_path, E0s="e0.json").model.isolated_atoms == {"H": -13.6}
    model = read(tmp_path, E0s=None, statistics_file="statistics.json").model
    assert (model.isolated_atoms, model.cutoff) == ({"O": -2.5}, 6)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("lora", True),
        ("heads", {"a": {"train_file": "a.xyz"}}),
        ("loss", "dipole"),
        ("radial_type", "chebyshev"),
        ("optimizer", "schedulefree"),
        ("config_type_weights", {"bulk": 3}),
        ("foundation_model", "medium"),
        ("hidden_irreps", "many"),
        ("MLP_irreps", "16x1o"),
        ("E0s", "{H: 1}"),
        ("bach_size", 3),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(tmp_path, key, value):
    with pytest.raises(InputError, match=key):
        read(tmp_path, f"train_file: a.xyz\n{key}: {json.dumps(value)}")
