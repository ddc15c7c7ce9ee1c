from copy import deepcopy

import numpy as np
import pytest
import torch
from ase.calculators.singlepoint import SinglePointCalculator
from ase.io import read
from hypothesis import given
from hypothesis import strategies as st

import trainkeel
from trainkeel.atoms import Calculator, DeepPot
from trainkeel.atoms.neighbours import find_pairs
from trainkeel.atoms.neighbours.skin import SkinList
from trainkeel.atoms.readers import read_atoms
from trainkeel.atoms.structures import Frame
from trainkeel.base.findings import Origin
from trainkeel.families.deeppot.fast import table
from trainkeel.families.deeppot.fast.table import tabulate


def listed(pairs):
    return sorted(np.column_stack([pairs.centre, pairs.neighbour, pairs.shift]).tolist())


@given(
    st.integers(0, 1000),
    st.tuples(*[st.booleans()] * 3),
    st.sampled_from([0, 0.05, 0.3]),
    st.sampled_from([0, 0.04]),
    st.booleans(),
)
def test_the_skin_gives_the_pairs_of_a_new_search(seed, pbc, step, strain, atoms_follow):
    random, skin = np.random.default_rng(seed), SkinList(3.0)
    cell = (4 * np.eye(3) + random.normal(0, 0.4, (3, 3))) * np.array(pbc)[:, None]
    positions = random.uniform(-2, 7, (12, 3))
    for _ in range(12):
        frame = Frame(Origin(None, 0), np.full(12, "H"), positions, cell, np.array(pbc))
        found, fresh = skin(frame), find_pairs(frame, 3.0)
        assert listed(found) == listed(fresh)
        assert found.closest == pytest.approx(fresh.closest)
        deformation = np.eye(3) * (1 - strain) + random.normal(0, strain / 2, (3, 3))
        cell, positions = cell @ deformation, positions @ deformation if atoms_follow else positions
        positions = positions + random.normal(0, step, (12, 3))


def test_a_result_does_not_depend_on_the_steps_before(alloy_run, alloy_file):
    atoms, model = read(alloy_file, 0), trainkeel.load(alloy_run)
    atoms.calc = Calculator(model)
    for step in range(30):
        atoms.rattle(0.04, seed=step)
        atoms.set_cell(atoms.cell * 1.001, scale_atoms=True)
        atoms.get_forces()
    assert 1 < atoms.calc._members[0]._neighbours.searches < 5
    for other in (atoms.copy(), atoms[::-1], atoms[:5]):
        fresh = Calculator(model)
        assert np.array_equal(atoms.calc.get_forces(other), fresh.get_forces(other))
        assert np.array_equal(atoms.calc.get_stress(other), fresh.get_stress(other))


def test_the_stated_error_on_water(shared):
    model = trainkeel.load(shared / "reference/deeppot/model.ckpt.pt")
    frame, atoms = next(read_atoms(str(shared / "data/water/data/data_3")))
    plain, fast = model.predict([frame])[0], Calculator(model)
    assert 1e-12 < abs(fast.get_forces(atoms) - plain["forces"]).max() < 1e-7
    assert fast.get_potential_energy(atoms) == pytest.approx(plain["energy"], abs=1e-7, rel=0)
    assert abs(Calculator(model, exact=True).get_forces(atoms) - plain["forces"]).max() < 1e-12


def test_the_stated_error_of_predict_and_test_on_water(shared):
    model = trainkeel.load(shared / "reference/deeppot/model.ckpt.pt")
    frame, atoms = next(read_atoms(str(shared / "data/water/data/data_3")))
    plain, exact = model.predict([frame])[0], {"train.fast_path": False}
    fast = trainkeel.predict(model, [atoms])
    assert 1e-13 < abs(fast["forces"][0] - plain["forces"]).max() < 1e-9
    assert fast["energy"][0] == pytest.approx(plain["energy"], abs=1e-9, rel=0)
    forces = trainkeel.predict(model, [atoms], settings=exact)["forces"][0]
    assert np.array_equal(forces, plain["forces"])

    atoms.calc = SinglePointCalculator(atoms, energy=float(plain["energy"]), forces=forces)
    assert 1e-13 < trainkeel.test(model, [atoms])["force_rmse"] < 1e-9
    assert trainkeel.test(model, [atoms], settings=exact)["force_rmse"] < 1e-14


def test_predict_builds_one_table_and_only_for_enough_work(alloy_run, alloy_file, monkeypatch):
    built, frames = [], read(alloy_file, ":")
    monkeypatch.setattr(table, "tabulate", lambda *args: built.append(1) or tabulate(*args))
    trainkeel.predict(alloy_run, frames[:1])
    assert not built
    trainkeel.predict(alloy_run, frames * 2)
    assert len(built) == 1


def test_a_table_serves_later_calls_until_a_weight_changes(alloy_run, alloy_file, monkeypatch):
    built, frames, model = [], read(alloy_file, ":") * 2, trainkeel.load(alloy_run)
    monkeypatch.setattr(table, "tabulate", lambda *args: built.append(1) or tabulate(*args))
    first, again = (trainkeel.predict(model, frames)["energy"] for _ in range(2))
    assert (len(built), first.tolist()) == (1, again.tolist())
    for weight in (*model.embedding[1].parameters(), *model.fitting[0].parameters()):
        weight.data *= 1.1  # which leaves no trace but the values
        fast, plain = (
            trainkeel.predict(model, frames, settings={"train.fast_path": is_fast})["energy"]
            for is_fast in (True, False)
        )
        assert fast == pytest.approx(plain, abs=1e-6)
        model.fitting[0] = deepcopy(model.fitting[0])
        model.fitting[0].layers[-1].weight.data *= 1.1


@pytest.mark.parametrize(
    ("net", "has_table", "error"),
    [({}, True, 1e-8), ({"precision": "float32"}, True, 1e-5), ({"activation": "relu"}, False, 0)],
)
def test_other_nets_and_close_pairs(alloy_file, net, has_table, error):
    torch.manual_seed(0)
    shape = {"embedding": {"layers": [8, 16]} | net, "fitting": {"layers": [8]}, "one_side": False}
    model = DeepPot({"elements": ["Au", "Cu"], "sel": [30, 30], "cutoff": 4.0, "axis": 2} | shape)
    frame, atoms = next(read_atoms(alloy_file))
    model.fit_statistics([model.graph([frame])])
    assert bool(tabulate(model)) == has_table
    fast, exact = Calculator(model), Calculator(model, exact=True)
    assert abs(fast.get_forces(atoms) - exact.get_forces(atoms)).max() <= error
    atoms.positions[0] = atoms.positions[1] + 0.2
    assert np.array_equal(fast.get_forces(atoms), exact.get_forces(atoms))
