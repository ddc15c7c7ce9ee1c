"""Our potentials in the real TorchSim, against the calculator."""

import numpy as np
import pytest
import torch
import torch_sim
from ase.build import bulk
from torch_sim.models.interface import validate_model_outputs

from trainkeel import InputError
from trainkeel.atoms import Calculator
from trainkeel.integrations.torchsim import Model
from trainkeel.registry.models import build

CPU = torch.device("cpu")


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("own", [{"name": "m3gnet"}, {"name": "deeppot", "sel": [90] * 5}])
def test_it_passes_torchsims_validation(own, dtype):
    potential = build({"elements": ["Si", "Mg", "Fe", "C", "H"]} | own)
    validate_model_outputs(Model(potential, device=CPU, dtype=dtype), CPU, dtype)


def test_a_batch_agrees_with_the_calculator_as_its_systems_change(run, alloy):
    model, calculator = Model(run, device=CPU, dtype=torch.float64), Calculator(run)
    for batch in ([alloy(), alloy((6, 5, 4))], [alloy((2, 1, 1)), alloy(rattle=0.3), alloy()]):
        found = model(torch_sim.io.atoms_to_state(batch, CPU, torch.float64))
        forces = found["forces"].split([len(atoms) for atoms in batch])
        for k, atoms in enumerate(batch):
            atoms.calc = calculator
            assert float(found["energy"][k]) == pytest.approx(
                atoms.get_potential_energy(), abs=1e-8
            )
            np.testing.assert_allclose(forces[k], atoms.get_forces(), atol=1e-8)
            np.testing.assert_allclose(found["stress"][k], atoms.get_stress(voigt=False), atol=1e-8)


def test_the_energy_is_conserved(run, alloy):
    model = Model(run, device=CPU)
    state = torch_sim.io.atoms_to_state([alloy((3, 3, 4), 0.02)], CPU, torch.float64)
    state.rng = 0
    state, totals = torch_sim.nve_init(state, model, kT=0.05), []
    for _ in range(1000):
        state = torch_sim.nve_step(state, model, dt=0.0982)  # 1 fs
        totals.append(float(state.energy + (state.momenta**2 / state.masses[:, None]).sum() / 2))
    assert abs(np.polyfit(np.linspace(0, 1, 1000), totals, 1)[0]) / 36 < 1e-4


def test_an_unknown_element_is_refused(run):
    with pytest.raises(InputError, match="holds the element Cu"):
        Model(run)(torch_sim.io.atoms_to_state([bulk("Cu")], CPU, torch.float64))
