"""The calculator's results for each atom, and for a committee."""

import numpy as np
import pytest
import torch
from support import cells

from trainkeel import InputError
from trainkeel.atoms import Calculator
from trainkeel.atoms.neighbours import find_pairs
from trainkeel.atoms.structures import Frame
from trainkeel.base.findings import Origin
from trainkeel.registry.models import build

SHARED = {"elements": ["Ni", "Pd"], "cutoff": 4.0}
M3GNET = SHARED | {"name": "m3gnet", "width": 8, "blocks": 2, "precision": "float64"}
#: It has too few slots, and so its graph drops pairs and reorders the rest.
DEEPPOT = SHARED | {"name": "deeppot", "sel": [9, 3]}


@pytest.mark.parametrize("section", [M3GNET, DEEPPOT], ids=["m3gnet", "deeppot"])
def test_the_atoms_and_the_pairs_add_up_to_the_whole(section):
    [atoms], model = cells(1, guests=[3]), build(section).double()
    atoms.calc = Calculator(model, exact=True)
    np.testing.assert_allclose(atoms.get_stresses().sum(axis=0), atoms.get_stress(), atol=1e-12)
    assert atoms.get_potential_energies().sum() == pytest.approx(atoms.get_potential_energy())

    frame, forces = Frame.from_atoms(atoms, Origin(None, 0)), np.zeros((len(atoms), 3))
    pairs = find_pairs(frame, model.config.reach)
    with torch.no_grad():
        gradient = sum(model.pair_terms(frame, pairs, own)[1] for own in np.split(np.arange(8), 2))
    np.add.at(forces, pairs.centre, gradient.numpy())
    np.add.at(forces, pairs.neighbour, -gradient.numpy())
    np.testing.assert_allclose(forces, atoms.get_forces(), atol=1e-10)


def test_a_committee_gives_the_mean_and_the_spread():
    [atoms], models = cells(1), [build(M3GNET, seed) for seed in range(3)]
    atoms.calc = Calculator(models)
    for name in ("energy", "forces", "stress"):
        each = np.array([Calculator(model).get_property(name, atoms) for model in models])
        np.testing.assert_allclose(atoms.calc.get_property(name, atoms), each.mean(axis=0))
        np.testing.assert_allclose(atoms.calc.results[f"{name}_std"], each.std(axis=0))
    assert atoms.calc.results["energy_std"] > 0


def test_a_member_counts_only_once(alloy_run):
    with pytest.raises(InputError, match="named twice"):
        Calculator([alloy_run, alloy_run / "best.safetensors"])
