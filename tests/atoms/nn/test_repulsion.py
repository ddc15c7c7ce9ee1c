"""The repulsive core: its physics, its limits, and what it leaves as it was."""

import numpy as np
import pytest
import torch
from ase import Atoms, units
from ase.build import bulk
from ase.md.verlet import VelocityVerlet
from support import SMALL_M3GNET, TINY, cells, labelled, same, weights, write_system

import trainkeel
from trainkeel import InputError
from trainkeel.atoms import Calculator
from trainkeel.atoms.nn.repulsion import zbl
from trainkeel.atoms.structures import Frame
from trainkeel.base.findings import Origin
from trainkeel.commands.exporting import export
from trainkeel.registry.models import build
from trainkeel.testing import PotentialSuite

#: So low that the suite's atoms lie on the slopes of both switches.
LIMITS = {"Cu": [7.0, 2.0], "Au": [9.0, 3.0]}
CORE = {"repulsion": "zbl", "repulsion_limits": LIMITS}


@pytest.mark.slow
class TestM3GNetInItsCore(PotentialSuite):
    name = "m3gnet"
    settings = {"cutoff": 4.0, "threebody_cutoff": 3.5, "width": 8, "blocks": 2} | CORE

    def test_the_core_takes_part(self):
        atoms, model = bulk("Cu", a=3.4), self.model()
        core = Calculator(model).get_potential_energy(atoms)
        with model.without_core():
            assert abs(Calculator(model).get_potential_energy(atoms) - core) > 0.01

    def test_energy_is_conserved(self):
        """The wall is stiff, so Verlet's own error shows. It falls with the square of the step."""

        def error(step):
            atoms = bulk("Cu", a=3.4, cubic=True)
            atoms.rattle(0.1, seed=0)
            atoms.calc, dynamics = Calculator(self.model()), VelocityVerlet(atoms, step * units.fs)
            return np.ptp([atoms.get_total_energy() for _ in dynamics.irun(int(15 / step))])

        assert error(0.5) / error(0.25) == pytest.approx(4, rel=0.05)

    def test_pieces_give_the_same(self):
        atoms, model = bulk("Cu", a=3.4, cubic=True).repeat((12, 2, 2)), self.model()
        atoms.rattle(0.1, seed=0)
        frame = Frame.from_atoms(atoms, Origin(None, 0))
        [whole] = model.predict([frame])
        model.piece_bytes = 6000 * model.bytes_per_pair()
        np.testing.assert_allclose(model.predict([frame])[0]["forces"], whole["forces"], atol=1e-10)


def trained(out, frames=None, steps=4, **settings):
    settings = SMALL_M3GNET | {key.replace("_", ".", 1): value for key, value in settings.items()}
    return trainkeel.train(data=frames or cells(12), steps=steps, settings=settings, out=out).out


def test_zbl_is_that_of_lammps():
    """The energy is that of `pair_style zbl`, for silicon and oxygen at 0.5 Å."""
    assert float(zbl(*torch.tensor([14, 8, 0.5]))) == pytest.approx(299.76787, rel=1e-6)


@pytest.mark.parametrize("name", ["m3gnet", "deeppot"])
def test_a_model_with_no_data_ends_in_zbl(name):
    own = {"sel": [20, 20]} if name == "deeppot" else {}
    model = build({"name": name, "elements": ["Si", "O"], "repulsion": "zbl"} | own)
    energy = Calculator(model).get_potential_energy(Atoms("SiO", [[0, 0, 0], [0, 0, 0.3]]))
    assert energy == pytest.approx(float(zbl(*torch.tensor([14, 8, 0.3]))), rel=1e-5)


@pytest.mark.slow
def test_the_default_changes_nothing_near_the_data_and_is_a_wall_beyond_it(tmp_path):
    core, plain = trained(tmp_path / "a"), trained(tmp_path / "b", model_repulsion="none")
    assert same(weights(core), weights(plain))
    unseen = cells(6, seed=1)
    assert np.array_equal(*(trainkeel.predict(run, unseen)["forces"] for run in (core, plain)))

    squeezed = [unseen[0].copy() for _ in range(16)]
    for scale, atoms in zip(np.linspace(0.85, 0.4, 16), squeezed, strict=True):
        atoms.set_cell(scale * atoms.cell.array, scale_atoms=True)
    assert (np.diff(trainkeel.predict(core, squeezed)["energy"]) > 10).all()


@pytest.mark.slow
def test_a_fine_tune_widens_the_limits_and_never_narrows_them(tmp_path):
    def limit(run):
        return trainkeel.load(run).config.repulsion_limits["Ni"][0]

    first = trained(tmp_path / "a")
    denser, wider = (
        trained(tmp_path / str(size), cells(12, size=size), train_init=str(first))
        for size in (3.3, 3.9)
    )
    assert limit(denser) > 1.5 * limit(first) == 1.5 * limit(wider)
    assert trained(wider, cells(12, size=3.9), 6, train_init=str(first)) == wider  # it resumes
    bare = trained(tmp_path / "b", train_init=str(first), model_repulsion="none")
    assert trainkeel.load(bare).config.repulsion == "none"
    with pytest.raises(InputError, match="Give that data with --replay"):
        trained(tmp_path / "c", train_init=str(bare), model_repulsion="zbl")


@pytest.mark.slow
def test_types_that_are_no_elements_train_without_it(tmp_path, caplog):
    frames = [labelled(atoms[atoms.numbers.argsort()]) for atoms in cells(12, guests=[2])]
    write_system(tmp_path / "system", frames, ["Ni", "Pd"], named=False)
    run = trained(tmp_path / "run", str(tmp_path / "system"))
    assert trainkeel.load(run).config.repulsion == "none"
    assert "no repulsive core" in caplog.text


@pytest.mark.slow
def test_only_an_export_that_holds_it_is_made(tmp_path):
    settings = TINY | {"model.repulsion": "zbl"}
    run = str(trainkeel.train(data=cells(12), steps=2, settings=settings, out=tmp_path / "a").out)
    with pytest.raises(InputError, match="repulsive core, which that format cannot hold"):
        export(run, "deepmd", tmp_path / "a.dp")
    export(run, "lammps", tmp_path / "a.safetensors")
    close = [bulk("Ni", a=2.2)]
    energies = [trainkeel.predict(m, close)["energy"][0] for m in (run, tmp_path / "a.safetensors")]
    assert energies[0] == energies[1] > 20
