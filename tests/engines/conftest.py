import pytest
from ase.build import bulk
from support import SMALL_M3GNET, TINY, cells

import trainkeel

PRECISE = {
    "m3gnet": SMALL_M3GNET | {"model.blocks": 2, "model.precision": "float64"},
    "deeppot": TINY | {"model.fitting.precision": "float64", "model.repulsion": "zbl"},
}


@pytest.fixture(scope="session", params=PRECISE)
def run(request, tmp_path_factory):
    """A run on nickel and palladium, with or without message passing."""
    out, settings = tmp_path_factory.mktemp(request.param), PRECISE[request.param]
    return trainkeel.train(data=cells(24), steps=200, settings=settings, out=out).out


@pytest.fixture(scope="session")
def alloy():
    """Makes a rattled triclinic cell. Unless it is repeated, it is thinner than the cutoff."""

    def make(repeat=(1, 1, 2), rattle=0.08):
        atoms = bulk("Ni", a=3.6).repeat(repeat)
        atoms.symbols[::2] = "Pd"
        atoms.set_cell(
            atoms.cell @ [[1.04, 0.03, 0], [0, 1.02, 0.02], [0, 0, 1.05]], scale_atoms=True
        )
        atoms.rattle(rattle, seed=1)
        atoms.set_cell(atoms.cell.standard_form()[0], scale_atoms=True)  # as LAMMPS has it
        return atoms

    return make
