"""`trainkeel probe`, from a run to its report and the structures to label."""

import json
import shutil

import ase.io
import pytest
from ase import Atoms
from ase.build import molecule
from support import SMALL_M3GNET, cells, cli, labelled, written

import trainkeel
from trainkeel import InputError

QUICK = {"temperatures": [300], "steps": 20}


@pytest.fixture(scope="module")
def nickel(tmp_path_factory):
    """A file of nickel, and runs on it with and without the core."""
    folder = tmp_path_factory.mktemp("nickel")
    data = written(folder / "nickel.extxyz", cells(30, guests=[0], size=3.5))
    for core in ("zbl", "none"):
        settings = SMALL_M3GNET | {"model.repulsion": core}
        trainkeel.train(data=data, steps=150, settings=settings, out=folder / core)
    return data, folder / "zbl", folder / "none"


def test_models_stand_side_by_side_and_only_the_one_with_no_core_has_holes(nickel, tmp_path):
    data, core, plain = nickel
    done = cli("probe", f"{core},{plain}", "--data", data, "--steps", 40, "--json", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    results = json.loads(done.stdout)
    assert {hole["model"] for hole in results["holes"]} == {str(plain)}
    assert all(hole["elements"] == ["Ni"] and hole["test"] for hole in results["holes"])
    assert [own["lattice"] for own in results["properties"].values()] == ["FCC", "FCC"]

    page = (tmp_path / "probe/report.html").read_text()
    assert all(text in page for text in (results["holes"][0]["message"], "Phonons", "Ni-Ni dimer"))
    failures = ase.io.read(tmp_path / "probe/failures.extxyz", ":")
    assert failures
    assert all(atoms.calc is None for atoms in failures)


def test_a_run_shows_its_probe_until_it_trains_on(nickel, tmp_path):
    data, run = nickel[0], shutil.copytree(nickel[1], tmp_path / "run")
    done = cli("probe", run, "--data", data, data, "--crystal", "Ni", "--temperatures", 300)
    assert done.returncode == 0, done.stderr
    assert "Bulk modulus (GPa)" in done.stdout
    assert "Equation of state" in (run / "report.html").read_text()
    trainkeel.train(
        data=data, steps=152, settings=SMALL_M3GNET | {"model.repulsion": "zbl"}, out=run
    )
    assert "Equation of state" not in (run / "report.html").read_text()


def test_molecules_have_no_properties(tmp_path):
    frames = [molecule("CH3OH") for _ in range(12)]
    for seed, atoms in enumerate(frames):
        atoms.rattle(0.03, seed=seed)
    frames = list(map(labelled, frames))
    run = trainkeel.train(data=frames, steps=5, settings=SMALL_M3GNET, out=tmp_path).out
    results = trainkeel.probe(run, frames, **QUICK)
    assert results["crystal"] is None
    assert "Give --crystal" in results["notes"][0]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"data": cells(2)}, "holds the element Pd"),
        ({"crystal": "Cu"}, "holds the element Cu"),
        ({"crystal": molecule("H2")}, "Give a bulk cell"),
        ({"temperatures": [-3]}, "Give them in K"),
        ({"data": "other.safetensors"}, "Separate the models with commas"),
    ],
)
def test_refusals_leave_nothing_behind(nickel, tmp_path, change, message):
    with pytest.raises(InputError, match=message):
        trainkeel.probe(nickel[1], **{"data": nickel[0], **QUICK, **change}, out=tmp_path)
    assert not list(tmp_path.iterdir())


def test_its_squeezed_dimers_set_no_reference_energy(tmp_path):
    alloy = cells(24, guests=[2])
    dimers = [
        labelled(Atoms("Pd2", [[0, 0, 0], [0, 0, r]], cell=[20] * 3)) for r in (1.7, 1.8, 1.9)
    ]

    def trained(name, **more):
        settings = SMALL_M3GNET | {"data.valid_fraction": 0}
        run = trainkeel.train(
            data=alloy + dimers, steps=1, settings=settings, out=tmp_path / name, **more
        )
        return trainkeel.load(run.out)

    model = trained("masked")
    assert model.record.compositions == [{"Ni": 6, "Pd": 2}]
    assert model.offsets.abs().max() < 1 < 3 < trained("kept", allow="energy-dimer").offsets.max()
