"""Finding a crystal in rattled data, and its properties against other ways to compute them."""

import numpy as np
import pytest
from ase import Atoms
from ase.build import bulk, fcc111, make_supercell
from ase.calculators.emt import EMT
from ase.optimize import BFGS
from ase.units import J, m

from trainkeel.atoms.probe.crystals import is_bulk, primitive_cell
from trainkeel.atoms.probe.properties import measure_properties
from trainkeel.atoms.probe.subject import Observations

CRYSTALS = [
    bulk("Cu"),
    bulk("Ta"),
    bulk("Si"),
    bulk("Mg"),
    bulk("NaCl", "rocksalt", a=5.6),
    bulk("ZnO", "wurtzite", a=3.25, c=5.2),
]


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("crystal", CRYSTALS, ids=str)
def test_the_primitive_cell_of_any_rattled_supercell(crystal, seed):
    random = np.random.default_rng(seed)
    matrix = np.triu(random.integers(-2, 3, (3, 3)), 1) + np.diag(random.integers(1, 5, 3))
    atoms = make_supercell(crystal, matrix)
    atoms = atoms[random.permutation(len(atoms))]
    atoms.rattle(0.08, rng=random)
    atoms.rotate(40, random.normal(size=3), rotate_cell=True)
    found = primitive_cell(atoms, is_rattled=True)
    assert found.get_chemical_formula() == crystal.get_chemical_formula()
    lengths = (np.sort(each.cell.minkowski_reduce()[0].lengths()) for each in (found, crystal))
    np.testing.assert_allclose(*lengths, atol=1e-6)


def test_a_given_crystal_keeps_its_distortion():
    atoms = bulk("Cu").repeat((2, 1, 1))
    atoms.positions[0] += 0.1
    assert len(primitive_cell(atoms.repeat(2))) == 2


def test_a_liquid_a_vacancy_and_a_slab_are_no_crystals():
    liquid = Atoms("Cu40", np.random.default_rng(0).uniform(0, 8, (40, 3)), cell=[8] * 3, pbc=True)
    for atoms in (liquid, bulk("Cu").repeat(3)[1:]):
        assert len(primitive_cell(atoms, is_rattled=True)) == len(atoms)
    assert is_bulk(bulk("Cs"))
    assert not is_bulk(fcc111("Cu", (1, 1, 4), vacuum=5, periodic=True))


def measured(crystal):
    measure_properties(EMT(), crystal, found := Observations())
    return found


@pytest.mark.slow
def test_copper_by_emt():
    tilted = bulk("Cu", a=3.7)
    tilted.rotate(25, [1, 2, 3], rotate_cell=True)
    found = measured(tilted).properties
    assert (found["lattice"], found["imaginary_phonons"]) == ("FCC", 0)
    assert found["a"] == pytest.approx(3.590, abs=1e-3)
    # Those of Jacobsen, Stoltze and Nørskov's parameters.
    assert [found[c] for c in ("C11", "C12", "C44")] == pytest.approx([173, 116, 90], rel=0.02)
    assert found["bulk_modulus"] == pytest.approx((found["C11"] + 2 * found["C12"]) / 3, rel=0.01)
    assert found["vacancy"] == pytest.approx(1.19, abs=0.05)
    assert found["phonon_highest"] == pytest.approx(7.9, abs=0.3)

    slab = fcc111("Cu", (1, 1, 8), a=found["a"], vacuum=6)
    slab.calc = EMT()
    BFGS(slab, logfile=None).run(0.01)
    excess = slab.get_potential_energy() - 8 * EMT().get_potential_energy(bulk("Cu", a=found["a"]))
    assert found["surface_111"] == pytest.approx(
        excess / 2 / slab.cell.area(2) * m**2 / J, rel=0.01
    )


@pytest.mark.slow
def test_an_unstable_lattice_has_imaginary_phonons_and_a_compound_no_one_vacancy():
    assert measured(bulk("Cu", "sc", a=2.4)).properties["imaginary_phonons"] > 0
    assert "chemical potentials" in measured(bulk("NiAl", "cesiumchloride", a=3.0)).notes[0]
