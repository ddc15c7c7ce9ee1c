"""MACE's own programs and trainkeel read each other's files."""

import subprocess
import sys

import ase.io
import guests
import numpy as np
import pytest
import torch
import yaml
from ase import Atoms
from mace.calculators import MACECalculator
from support import cells, cli, labelled, records, written

import trainkeel
from trainkeel.atoms import Calculator
from trainkeel.atoms.structures import Frame
from trainkeel.base.findings import Origin
from trainkeel.base.shield import shielded
from trainkeel.commands.exporting import export
from trainkeel.families.mace.config import Interaction
from trainkeel.optim.soap import axes
from trainkeel.registry.models import build

CONFIG = {
    "name": "own",
    "hidden_irreps": "4x0e + 4x1o",
    "max_ell": 2,
    "correlation": 2,
    "radial_MLP": "[8]",
    "r_max": 4.0,
    "batch_size": 4,
    "max_num_epochs": 4,
    "energy_key": "energy",
    "forces_key": "forces",
    "stage_two": True,
    "ema": True,
    "amsgrad": True,
    "plot": False,
}


def mace(program, *words, cwd):
    done = subprocess.run(
        [sys.executable, "-m", f"mace.cli.{program}", *words],
        cwd=cwd,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr


def assert_agree(model, path, atoms, **options):
    ours = Calculator(model.double())
    with shielded():
        torch.set_default_dtype(torch.float64)
        theirs = MACECalculator(
            models=torch.load(path, weights_only=False), default_dtype="float64", **options
        )
        expected = {
            name: theirs.get_property(name, atoms) for name in ("energy", "forces", "stress")
        }
    for name, values in expected.items():
        np.testing.assert_allclose(ours.get_property(name, atoms), values, atol=1e-6, rtol=0)


@pytest.fixture(scope="module")
def foundation(nickel, tmp_path_factory):
    """A model with two heads, which MACE's own program has trained."""
    folder, shifted = tmp_path_factory.mktemp("mace"), cells(12, seed=2)
    for atoms in shifted:
        atoms.calc.results["energy"] -= 16
    files = {"pbe": nickel, "scan": written(folder / "scan.extxyz", shifted)}
    heads = {name: {"train_file": file, "E0s": "average"} for name, file in files.items()}
    extras = {"model": "ScaleShiftMACE", "pair_repulsion": True, "distance_transform": "Agnesi"}
    (folder / "config.yaml").write_text(yaml.safe_dump(CONFIG | extras | {"heads": heads}))
    mace("run_train", "--config", "config.yaml", cwd=folder)
    return folder / "own_stagetwo.model"


def test_its_config_trains_and_its_tools_take_the_export(nickel, tmp_path):
    config = tmp_path / "config.yaml"
    config.write_text(yaml.safe_dump(CONFIG | {"train_file": nickel, "E0s": {28: 4.4, 46: 3.9}}))
    run = trainkeel.train(
        config, settings={"model.elements": ["Pd", "Ni"], "log.every": 1}, out=tmp_path / "run"
    ).out
    assert {line["lr"] for line in records(run, "train")} == {0.01, 0.001}

    export(str(run), "mace", tmp_path / "nickel.model")
    lone = Atoms("Pd", cell=[20, 20, 20], pbc=True)
    for atoms in (cells(1, seed=9)[0], lone):
        assert_agree(trainkeel.load(run), tmp_path / "nickel.model", atoms)
    assert trainkeel.predict(run, [lone])["energy"] == pytest.approx([3.9])
    mace("create_lammps_model", "nickel.model", cwd=tmp_path)
    assert (tmp_path / "nickel.model-lammps.pt").exists()


def test_a_model_trained_in_float32_is_exported_with_its_references_whole(tmp_path):
    frames = cells(12)
    for atoms in frames:
        atoms.calc.results["energy"] -= 8 * 4321.123456
    data = written(tmp_path / "data.extxyz", frames)
    run = trainkeel.train(
        data=data, steps=5, settings=guests.SETTINGS["mace"], out=tmp_path / "run"
    ).out
    export(str(run), "mace", tmp_path / "a.model")
    assert_agree(trainkeel.load(run), tmp_path / "a.model", frames[0])


def test_an_export_with_a_gaussian_basis_is_read_again(nickel, tmp_path):
    settings = guests.SETTINGS["mace"] | {"model.radial_type": "gaussian"}
    run = trainkeel.train(data=nickel, steps=2, settings=settings, out=tmp_path / "run").out
    export(str(run), "mace", path := tmp_path / "a.model")
    assert_agree(trainkeel.load(path, trust_pickle=True), path, cells(1, seed=9)[0])


@pytest.mark.parametrize("first", Interaction.__args__[:2])
def test_bound_atoms_have_their_binding_energy_from_the_first_step(first, nickel, tmp_path):
    free = {"Ni": 4.4, "Pd": 3.9}
    settings = {"model.isolated_atoms": free, "model.interaction_first": first}
    outcome = trainkeel.train(
        data=nickel, steps=1, lr=1e-9, settings=guests.SETTINGS["mace"] | settings, out=tmp_path
    )
    assert outcome.metrics["energy_mae"] < 0.5  # of about 4 eV
    atoms = [Atoms(name, cell=[20, 20, 20], pbc=True) for name in free]
    assert trainkeel.predict(outcome.out, atoms)["energy"] == pytest.approx([4.4, 3.9], abs=1e-5)


@pytest.mark.parametrize("head", ["pbe", "scan"])
def test_a_head_is_chosen_by_its_name(foundation, head):
    model = trainkeel.load(f"{foundation}#{head}", trust_pickle=True)
    assert_agree(model, foundation, cells(1, seed=9)[0], head=head)


def test_a_pickle_needs_trust_and_several_heads_need_a_choice(foundation, nickel, tmp_path):
    with pytest.raises(trainkeel.InputError, match="add --trust-pickle"):
        trainkeel.load(f"{foundation}#pbe")
    config = {
        "train": {"init": f"{foundation}#pbe"},
        "data": {"train": nickel, "trust_pickle": True},
    }
    with pytest.raises(trainkeel.InputError, match="add --trust-pickle"):
        trainkeel.train(config, out=tmp_path)
    with pytest.raises(trainkeel.InputError, match="#pbe, #scan"):
        trainkeel.load(foundation, trust_pickle=True)
    with pytest.raises(trainkeel.InputError, match="Did you mean 'scan'"):
        trainkeel.load(f"{foundation}#scam", trust_pickle=True)


def test_its_config_for_a_fine_tune_with_replay(foundation, nickel, tmp_path):
    bare = [Atoms(a.symbols, a.positions, cell=a.cell, pbc=True) for a in ase.io.read(nickel, ":")]
    config = {
        "foundation_model": str(foundation),
        "foundation_head": "pbe",
        "pt_train_file": written(tmp_path / "old.extxyz", bare),
        "train_file": written(tmp_path / "new.extxyz", cells(20, seed=3, guest="Cu")),
        "freeze": 1,
    }
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(CONFIG | config))
    done = cli("train", "config.yaml", "--trust-pickle", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert records(tmp_path / "runs/config", "valid")[0]["old_force_mae"] < 1e-9
    export(f"{tmp_path}/runs/config#1", "mace", tmp_path / "new.model")
    assert_agree(
        trainkeel.load(f"{tmp_path}/runs/config#1"), tmp_path / "new.model", cells(1, guest="Cu")[0]
    )


@pytest.mark.parametrize("kind", Interaction.__args__)
def test_more_elements_change_no_prediction(kind):
    section = guests.MACE | {"name": "mace", "precision": "float64", "interaction": kind}
    section |= {} if "Att" in kind else {"interaction_first": kind}
    small, large = (
        build(section | {"elements": names}) for names in (["Ni", "Pd"], ["Au", "Pd", "Ni"])
    )
    large.load_state_dict(large.state_dict() | small.state_for([0, 1, 0]))
    frames = [Frame.from_atoms(labelled(cells(1)[0]), Origin(None, 0))]
    np.testing.assert_allclose(
        large.predict(frames)[0]["forces"], small.predict(frames)[0]["forces"], atol=1e-12
    )


def test_soap_has_a_basis_for_each_block_of_a_flat_weight():
    model = build(guests.MACE | {"name": "mace", "elements": ["Ni", "Pd"]})
    shapes = {n: w.shape for n, w in model.named_parameters() if "interactions.1.skip_tp" in n}
    assert [axes(shape) for shape in shapes.values()] == [[4, 2, 4]]
    assert all(weight.ndim > 1 for weight in model.parameters())
