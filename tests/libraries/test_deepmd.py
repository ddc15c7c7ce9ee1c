"""DeePMD-kit's own package and trainkeel read each other's files."""

import json

import guests
import numpy as np
import pytest
import torch
from support import cells, sorted_cells, write_system

import trainkeel
from trainkeel.atoms import Calculator
from trainkeel.base.shield import shielded
from trainkeel.commands.exporting import export
from trainkeel.families.deepmd.package import imported, normalised

TYPES = ["Ni", "Pd"]


def write_input(folder, model, steps=4, **parameters):
    """An input with two systems. Each parameter gives its array for a system's number."""
    systems = [write_system(folder / f"data/{k}", sorted_cells(6, k), TYPES) for k in range(2)]
    for name, values in parameters.items():
        for k in range(2):
            np.save(folder / f"data/{k}/set.000/{name}.npy", values(k))
    training = {"training_data": {"systems": systems, "batch_size": 2}, "numb_steps": steps}
    (folder / "input.json").write_text(
        json.dumps({"model": {"type_map": TYPES, **model}, "training": training})
    )
    return folder / "input.json"


def assert_agree(model, path, **parameters):
    atoms = cells(1, seed=9, guests=(1,))[0]
    types = [TYPES.index(symbol) for symbol in atoms.symbols]
    with shielded():
        theirs = imported("deepmd.infer").DeepPot(str(path))
        energy, forces, virial = theirs.eval(
            atoms.positions[None], atoms.cell.array[None], types, **parameters
        )
    atoms.info |= parameters
    atoms.calc = Calculator(model)
    np.testing.assert_allclose(atoms.get_potential_energy(), energy.item(), atol=1e-6, rtol=0)
    np.testing.assert_allclose(atoms.get_forces(), forces[0], atol=1e-6, rtol=0)
    stress = atoms.get_stress(voigt=False)
    np.testing.assert_allclose(-stress.ravel() * atoms.get_volume(), virial[0], atol=1e-6, rtol=0)


@pytest.mark.parametrize(
    ("name", "suffix"),
    [("dpa1", ".pth"), ("dpa2", ".pt"), ("dpa3", ".pth"), ("se_e3", ".pt"), ("hybrid", ".dp")],
)
def test_an_input_trains_and_the_package_agrees_with_the_export(name, suffix, tmp_path):
    run = trainkeel.train(write_input(tmp_path, guests.network(name)), out=tmp_path / "run").out
    export(str(run), "deepmd", path := tmp_path / f"model{suffix}")
    if suffix == ".dp":  # which runs without forces, until it is converted
        with shielded():
            convert = imported("deepmd.entrypoints.convert_backend").convert_backend
            convert(INPUT=str(path), OUTPUT=str(path.with_suffix(".pth")))
    for model in (run, path):
        assert_agree(model, path.with_suffix(".pth") if suffix == ".dp" else path)


def test_frame_and_atom_parameters(tmp_path):
    model = guests.network(numb_fparam=2, numb_aparam=1)
    model["descriptor"] = {"type": "se_e2_a", "rcut": 4.0, "neuron": [4, 8]}
    random = np.random.default_rng(0)
    config = write_input(
        tmp_path, model, fparam=lambda k: np.full((6, 2), k), aparam=lambda k: random.random((6, 8))
    )
    run = trainkeel.train(config, out=tmp_path / "run").out
    export(str(run), "deepmd", tmp_path / "model.pt")
    assert_agree(run, tmp_path / "model.pt", fparam=np.array([0.3, 0.8]), aparam=random.random(8))

    atoms = sorted_cells(1, 0)[0]
    atoms.calc, energies = Calculator(tmp_path / "model.pt"), set()
    with pytest.raises(trainkeel.InputError, match="fparam"):
        atoms.get_potential_energy()
    for value in (0, 1):
        atoms.info |= {"fparam": [value, value], "aparam": np.zeros(8)}
        energies.add(atoms.get_potential_energy())
    assert len(energies) == 2
    tuned = trainkeel.train(data=tmp_path / "data/1", init=run, steps=2, out=tmp_path / "tuned")
    assert trainkeel.load(tuned.out).config.takes_atom_state

    (tmp_path / "data/1/set.000/fparam.npy").unlink()
    with pytest.raises(trainkeel.InputError, match=r"no set.000/fparam\.npy"):
        trainkeel.train(config, out=tmp_path / "other")


def test_a_pair_table_stays_with_the_model(tmp_path):
    distances = np.linspace(0, 4, 401)
    np.savetxt(tmp_path / "table.txt", np.transpose([distances, *3 * [(4 - distances) ** 3]]))
    model = guests.network() | {
        "use_srtab": "table.txt",
        "sw_rmin": 2.0,
        "sw_rmax": 2.6,
        "smin_alpha": 0.1,
    }
    run = trainkeel.train(write_input(tmp_path, model), out=tmp_path / "run").out
    (tmp_path / "table.txt").unlink()
    export(str(run), "deepmd", tmp_path / "model.pth")
    assert_agree(run, tmp_path / "model.pth")


def test_auto_is_counted_once_and_a_fine_tune_resumes(tmp_path):
    model = guests.network()
    model["descriptor"] = model["descriptor"] | {"sel": "auto:2"}
    config = write_input(tmp_path, model)
    first = trainkeel.train(config, out=tmp_path / "a").out
    assert trainkeel.load(first).config.network["descriptor"]["sel"] == 36  # 18 neighbours
    export(str(first), "deepmd", start := tmp_path / "a.pt")
    for steps in (2, 4):
        settings = {"model.descriptor.sel": "auto"}
        second = trainkeel.train(
            config, init=start, steps=steps, settings=settings, out=tmp_path / "b"
        )
    assert trainkeel.load(second.out).config.network["descriptor"]["sel"] == 36
    with pytest.raises(trainkeel.InputError, match=r"descriptor.attn is 16, but .* has 8"):
        trainkeel.train(
            config, init=start, settings={"model.descriptor.attn": 16}, out=tmp_path / "c"
        )


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model.descriptor.sel": 10}, "sel is 10, but an atom has up to 18"),
        ({"model.descriptor.atn": 10}, "atn"),
        ({"model.descriptor.type": "se_a_mask"}, "se_a_mask|cannot build|refuses"),
    ],
)
def test_what_cannot_be_trained_is_refused(settings, message, tmp_path):
    with pytest.raises(trainkeel.InputError, match=message):
        trainkeel.train(
            write_input(tmp_path, guests.network()), settings=settings, out=tmp_path / "run"
        )


def test_a_branch_of_a_multi_task_checkpoint_is_chosen_by_its_name(tmp_path):
    section = normalised(guests.network() | {"type_map": TYPES})
    with shielded():
        networks = {
            name: imported("deepmd.pt.model.model").get_model(section) for name in ("a", "b")
        }
    wrap = imported("deepmd.pt.train.wrapper").ModelWrapper
    whole = wrap(networks, model_params={"model_dict": dict.fromkeys(networks, section)})
    torch.save({"model": whole.state_dict()}, tmp_path / "all.pt")
    torch.save({"model": wrap(networks["b"], model_params=section).state_dict()}, tmp_path / "b.pt")
    assert_agree(f"{tmp_path}/all.pt#b", tmp_path / "b.pt")
    with pytest.raises(trainkeel.InputError, match="#a, #b"):
        trainkeel.load(tmp_path / "all.pt")


def test_auto_leaves_room_for_an_element_that_the_data_lacks(tmp_path):
    descriptor = {"type": "se_e2_r", "sel": "auto", "rcut": 4.0, "rcut_smth": 1.0, "neuron": [4]}
    network = {"descriptor": descriptor, "fitting_net": {"neuron": [8]}}
    settings = {"model.network": network, "model.elements": ["Ni", "Au", "Pd"]}
    outcome = trainkeel.train(
        model="deepmd", data=cells(12), steps=2, settings=settings, out=tmp_path
    )
    assert (outcome.state, outcome.incidents) == ("done", 0)
