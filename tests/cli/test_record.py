"""What a model remembers, and how new data is matched to it."""

import json
import shlex
from pathlib import Path

import numpy as np
import pytest
from ase import Atoms, units
from ase.calculators.fd import calculate_numerical_forces
from ase.calculators.singlepoint import SinglePointCalculator
from support import SMALL_M3GNET, TINY, cells, flags, labelled, write_system, written

import trainkeel
from trainkeel.atoms import Calculator

POTENTIALS = {"deeppot": TINY, "m3gnet": SMALL_M3GNET}
MEGNET = {"model.name": "megnet", "model.blocks": 1, "model.widths": [8, 8, 4], "model.cutoff": 3.2}


@pytest.fixture(scope="module")
def narrow(tmp_path_factory):
    """A run on Ni6Pd2 alone, whose model also has a place for platinum."""
    folder = tmp_path_factory.mktemp("narrow")
    data, settings = (
        written(folder / "secret.xyz", cells(12, guests=[2])),
        TINY | {"model.elements": ["Pd", "Ni", "Pt"]},
    )
    return trainkeel.train(data=data, steps=3, settings=settings, out=folder / "run").out


def test_info_tells_what_the_model_knows_and_no_path(run, narrow):
    facts = json.loads(run("info", narrow, "--json")[1])
    assert (facts["elements"], facts["trained_elements"]) == (["Pd", "Ni", "Pt"], ["Pd", "Ni"])
    assert (facts["compositions"], facts["version"]) == (["Ni6Pd2"], trainkeel.__version__)
    assert facts["samples"] == {"train": 11, "valid": 1, "test": 0}
    assert "Ni6Pd2" in run("info", narrow)[1]
    assert b"secret" not in (narrow / "best.safetensors").read_bytes()


@pytest.mark.parametrize(
    "command",
    [
        "test {model} new.xyz",
        "predict {model} new.xyz --out out.xyz",
        "export {model} --format deepmd --out out.dp",
        "deviation {model} {model}/last.safetensors --data new.xyz",
    ],
)
def test_an_untrained_element_is_refused_until_the_printed_flag_is_added(run, narrow, command):
    written("new.xyz", cells(3, guest="Pt"))
    words = command.format(model=narrow).split()
    status, _, err = run(*words)
    assert (status, "holds Pt" in err, list(Path().glob("out.*"))) == (2, True, [])
    assert run(*words, *shlex.split(err.rpartition("add: ")[2]))[0] == 0


def test_the_calculator_refuses_it_each_time(narrow):
    atoms = cells(1, guest="Pt")[0]
    atoms.calc = Calculator(narrow)
    for _ in range(2):
        with pytest.raises(trainkeel.InputError, match="holds Pt"):
            atoms.get_forces()


def test_an_undetermined_composition_loses_only_its_energy(narrow):
    known, other = cells(1, 5, guests=[2])[0], cells(1, 5, guests=[3])[0]
    predicted = trainkeel.predict(narrow, [known, known.repeat((1, 2, 1)), other])
    assert np.isnan(predicted["energy"]).tolist() == [False, False, True]
    scores, alone = trainkeel.test(narrow, [known, other]), trainkeel.test(narrow, [known])
    assert (scores["frames"], scores["energy_mae"]) == (2, pytest.approx(alone["energy_mae"]))

    other.calc = Calculator(narrow, exact=True)
    assert other.get_forces() == pytest.approx(predicted["forces"][2])
    with pytest.raises(trainkeel.InputError, match="Ni5Pd3 is not determined"):
        other.get_potential_energy()
    other.calc = Calculator(narrow, allow="energy-undetermined")
    assert np.isfinite(other.get_potential_energy())


def test_a_label_of_the_input_never_passes_for_a_withheld_energy(run, narrow):
    assert (
        run("predict", narrow, written("new.xyz", cells(1, guests=[3])), "--out", "out.xyz")[0] == 0
    )
    assert "energy" not in Path("out.xyz").read_text()


def test_a_fidelity_that_was_not_trained_is_refused(tmp_path):
    rows = {"structure": cells(12), "gap": np.arange(12.0), "level": [0, 2] * 6}
    settings = MEGNET | {"data.keys.fidelity": "level"}
    trainkeel.train(data=rows, target="gap", steps=1, settings=settings, out=tmp_path)
    assert trainkeel.predict(tmp_path, cells(1), settings={"data.fidelity": 2})["prediction"].size
    with pytest.raises(trainkeel.InputError, match="trained only on 0, 2"):
        trainkeel.predict(tmp_path, cells(1), settings={"data.fidelity": 1})


def test_state_keys_are_matched_by_name(tmp_path):
    rows = {
        "structure": cells(12),
        "gap": np.arange(12.0),
        "T": np.arange(12) * 90,
        "P": [1, 5] * 6,
    }
    settings = MEGNET | {"data.keys.state": ["T", "P"]}
    trainkeel.train(data=rows, target="gap", steps=1, settings=settings, out=tmp_path)
    swapped = trainkeel.predict(tmp_path, rows, settings={"data.keys.state": ["P", "T"]})
    assert (
        swapped["prediction"].tolist() == trainkeel.predict(tmp_path, rows)["prediction"].tolist()
    )


def sorted_cells(count):
    return [labelled(a[np.argsort(a.numbers, kind="stable")]) for a in cells(count, guests=[2])]


def test_types_keep_the_order_of_the_data_and_name_those_of_a_bare_system(tmp_path):
    frames = sorted_cells(8)
    named = write_system(tmp_path / "named", frames, ["Pd", "Ni"])
    bare = write_system(tmp_path / "bare", frames, ["Pd", "Ni"], named=False)
    model = trainkeel.load(
        trainkeel.train(data=named, steps=2, settings=TINY, out=tmp_path / "r").out
    )
    assert model.elements == ["Pd", "Ni"]
    assert trainkeel.predict(model, bare)["energy"] == pytest.approx(
        trainkeel.predict(model, frames)["energy"]
    )


def test_an_order_that_we_chose_names_no_types(tmp_path):
    frames = sorted_cells(8)
    bare = write_system(tmp_path / "bare", frames, ["Pd", "Ni"], named=False)
    out = trainkeel.train(data=frames, steps=2, settings=TINY, out=tmp_path / "r").out
    with pytest.raises(trainkeel.InputError, match=r"data\.type_map"):
        trainkeel.predict(out, bare)
    told = trainkeel.predict(out, bare, settings={"data.type_map": ["Pd", "Ni"]})
    assert told["energy"] == pytest.approx(trainkeel.predict(out, frames)["energy"])


def test_a_remembered_unit_holds_only_for_formats_that_have_none(tmp_path):
    frames, in_bohr = cells(12), []
    for atoms in frames:
        scaled = Atoms(
            atoms.numbers, atoms.positions / units.Bohr, cell=atoms.cell / units.Bohr, pbc=True
        )
        labels = {"energy": atoms.get_potential_energy(), "forces": atoms.get_forces() * units.Bohr}
        scaled.calc = SinglePointCalculator(scaled, **labels)
        in_bohr.append(scaled)
    data, settings = written(tmp_path / "bohr.xyz", in_bohr), TINY | {"data.units.length": "Bohr"}
    model = trainkeel.load(
        trainkeel.train(data=data, steps=20, settings=settings, out=tmp_path / "r").out
    )
    expected = trainkeel.predict(model, data)["energy"][0]
    for source in (written(tmp_path / "POSCAR", frames[0]), frames[:1]):
        assert trainkeel.predict(model, source)["energy"][0] == pytest.approx(expected, abs=1e-6)
    with pytest.raises(trainkeel.InputError, match=r"data\.units\.length=Angstrom"):
        trainkeel.predict(model, written(tmp_path / "angstrom.xyz", frames))


def free_atoms(**energies):
    atoms = [Atoms(name, cell=[12, 12, 12], pbc=True) for name in energies]
    for atom, energy in zip(atoms, energies.values(), strict=True):
        atom.calc = SinglePointCalculator(atom, energy=energy, forces=np.zeros((1, 3)))
    return atoms


@pytest.mark.parametrize("settings", POTENTIALS.values(), ids=POTENTIALS)
@pytest.mark.parametrize("source", ["data", "config"])
def test_a_free_atom_has_just_its_reference_energy(tmp_path, settings, source):
    energies, frames = {"Ni": 4.44, "Pd": 3.9}, cells(16, guests=[2])
    data = frames + free_atoms(**energies) * (source == "data")
    given = {"model.isolated_atoms": energies} if source == "config" else {}
    outcome = trainkeel.train(
        data=data, steps=5, lr=1e-5, settings=settings | given, out=tmp_path / "r"
    )
    assert outcome.metrics["energy_mae"] < 0.3  # though the atoms are bound by 4 eV
    pair = Atoms("NiPd", [[0, 0, 0], [9, 0, 0]])
    assert trainkeel.predict(outcome.out, [pair])["energy"] == pytest.approx([8.34], abs=1e-4)
    pair.calc = Calculator(outcome.out)
    assert pair.get_potential_energies() == pytest.approx([4.44, 3.9], abs=1e-4)


@pytest.mark.parametrize("distance", [1.5, 2.3, 2.9, 3.4])
def test_forces_are_the_energys_slope_while_atoms_come_free(distance):
    section = {"elements": ["H", "O"], "cutoff": 3.5, "threebody_cutoff": 3, "precision": "float64"}
    model = trainkeel.atoms.M3GNet(section | {"isolated_atoms": {"H": 2.0, "O": 3.0}})
    atoms = Atoms("HOH", [[0, 0, 0], [distance, 0.2, 0], [2 * distance, 0, 0.5]])
    atoms.calc = Calculator(model, exact=True)
    assert atoms.get_forces() == pytest.approx(calculate_numerical_forces(atoms, 1e-5), abs=1e-6)


def test_isolated_atoms_cost_m3gnet_nothing_on_bound_ones(tmp_path):
    options = {"data": cells(12), "steps": 6}
    plain = trainkeel.train(**options, settings=SMALL_M3GNET, out=tmp_path / "a")
    settings = SMALL_M3GNET | {"model.isolated_atoms": {"Ni": 4.44, "Pd": 3.9}}
    assert (
        trainkeel.train(**options, settings=settings, out=tmp_path / "b").metrics == plain.metrics
    )


def test_an_export_keeps_the_free_atoms_energy(run):
    data = written("data.xyz", cells(12) + free_atoms(Ni=4.44, Pd=3.9))
    assert run("train", "--data", data, "--steps", 5, *flags(TINY), "--out", "r")[0] == 0
    assert run("export", "r", "--format", "deepmd", "--out", "m.dp")[0] == 0
    ours, theirs = (trainkeel.predict(model, data)["energy"] for model in ("r", "m.dp"))
    assert theirs == pytest.approx(ours, abs=1e-8)
    assert theirs[-2:] == pytest.approx([4.44, 3.9])


def test_free_atoms_that_disagree_are_refused_with_a_cure(run):
    data = written("data.xyz", cells(12) + free_atoms(Ni=4.44) + free_atoms(Ni=4.1))
    train = ["train", "--data", data, "--steps", 1, *flags(TINY), "--out", "r"]
    status, _, err = run(*train)
    assert (status, "isolated-conflict" in err) == (2, True)
    assert (
        run(*train, *shlex.split(err.partition("To cure this, add: ")[2].splitlines()[0]))[0] == 0
    )


def test_a_small_sel_is_refused_with_a_cure(run):
    data = written("data.xyz", cells(12))
    train = [
        "train",
        "--data",
        data,
        "--steps",
        1,
        *flags(TINY | {"model.sel": [4, 4]}),
        "--out",
        "r",
    ]
    status, _, err = run(*train)
    assert (status, "sel-small" in err) == (2, True)
    assert (
        run(*train, *shlex.split(err.partition("To cure this, add: ")[2].splitlines()[0]))[0] == 0
    )


@pytest.mark.parametrize("settings", POTENTIALS.values(), ids=POTENTIALS)
def test_free_atoms_settle_the_energy_of_compositions_that_the_data_leaves_open(tmp_path, settings):
    core, frames = {"Ni": -4000.0, "Pd": -100.0}, cells(12, guests=[2])
    for atoms in frames:
        atoms.calc.results["energy"] += sum(map(core.get, atoms.symbols))
    data = frames + free_atoms(Ni=core["Ni"] + 4.44, Pd=core["Pd"] + 3.9)
    trainkeel.train(data=data, steps=2, lr=1e-5, settings=settings, out=tmp_path)
    (other,) = cells(1, guests=[5])
    expected = other.get_potential_energy() + sum(map(core.get, other.symbols))
    assert trainkeel.predict(tmp_path, [other])["energy"] / 8 == pytest.approx(
        [expected / 8], abs=0.6
    )


def test_an_element_that_was_only_ever_free_is_known_only_so(tmp_path):
    lone = free_atoms(Ni=4.44, Pd=3.9, Pt=5.85)
    trainkeel.train(data=cells(12) + lone, steps=1, settings=SMALL_M3GNET, out=tmp_path)
    assert trainkeel.predict(tmp_path, lone)["energy"] == pytest.approx([4.44, 3.9, 5.85])
    with pytest.raises(trainkeel.InputError, match="holds Pt"):
        trainkeel.predict(tmp_path, cells(1, guest="Pt"))


def test_free_atoms_of_another_method_are_refused():
    settings = {"model.isolated_atoms": {"Ni": -150.0, "Pd": -120.0}}
    found = trainkeel.check(data=cells(12), settings=settings)
    assert [f.code for f in found if f.severity == "error"] == ["isolated-conflict"]
