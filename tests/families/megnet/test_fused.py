"""MEGNet's fused CPU kernels, against the plain path in float64."""

import math
import shutil
from copy import deepcopy

import pytest
import torch
from ase import Atoms
from ase.build import bulk

import trainkeel
from trainkeel.atoms.structures import Frame
from trainkeel.base.findings import Origin
from trainkeel.registry.models import build

pytestmark = pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")

MODEL = {"name": "megnet", "elements": ["O", "Cu"], "targets": ["a", "b"], "blocks": 2}


def oxide(copies, rattle=0.1):
    atoms = bulk("CuO", "rocksalt", a=4.3).repeat((copies, 1, 1))
    atoms.rattle(rattle, seed=copies)
    return atoms


def frames_of(*structures):
    return [Frame.from_atoms(atoms, Origin(None, 0)) for atoms in structures]


def results(model, frames, shortcuts=True):
    with model.using(None, shortcuts):
        value = model(model.graph(frames))["value"]
    loss = (value * torch.randn(value.shape, generator=torch.Generator().manual_seed(0))).sum()
    weights = {name: w for name, w in model.named_parameters() if w.requires_grad}
    gradients = torch.autograd.grad(loss, list(weights.values()))
    return {"value": value} | dict(zip(weights, gradients, strict=True))


def assert_twins(model, frames):
    assert model._is_fused(graph := model.graph(frames))
    fast, plain = results(model, frames), results(deepcopy(model).double(), frames, False)
    for name, value in plain.items():
        assert (fast[name] - value).norm() <= 2e-4 * (value.norm() + 1e-3), name
    with torch.no_grad():  # which keeps no hidden layer
        assert torch.equal(model(graph)["value"], fast["value"])


def trained(changes=None):
    torch.manual_seed(0)
    model = build(MODEL | (changes or {}))
    with torch.no_grad():
        for weight in model.parameters():
            weight += 0.05 * torch.randn_like(weight)  # the biases start at zero
    return model


@pytest.fixture
def threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.mark.parametrize("changes", [{}, {"widths": [112, 16, 48], "centres": 7, "embedding": 5}])
@pytest.mark.parametrize("count", [1, 3])
def test_any_widths_on_any_number_of_threads(changes, count, threads):
    threads(count)
    model, frames = trained(changes), frames_of(oxide(7), Atoms("O"), oxide(2, 0), oxide(5))
    assert_twins(model, frames)
    torch.testing.assert_close(results(model, frames), results(model, frames), rtol=0, atol=0)


@pytest.mark.parametrize("atoms", [Atoms("O"), Atoms("O2", [[0, 0, 0], [0, 0, 1.5]]), oxide(2, 0)])
def test_few_bonds_or_none(atoms):
    assert_twins(trained(), frames_of(atoms))


def test_published_weights(shared):
    model = trainkeel.load(shared / "reference/megnet/mp-2019.4.1/formation_energy.hdf5")
    assert_twins(model, frames_of(oxide(1), oxide(2)))


def test_frozen_layers():
    model = trained()
    for part in (model.element_table, model.bond_input, model.blocks[1].bond_update):
        part.requires_grad_(False)
    assert_twins(model, frames_of(oxide(2)))


def test_other_widths_take_the_plain_path():
    model = trained({"widths": [24, 16, 16]})
    assert not model._is_fused(model.graph(frames_of(oxide(1))))


def test_a_graph_that_is_kept_gives_the_same_gradient_again():
    model = trained()
    loss = model(model.graph(frames_of(oxide(2))))["value"].sum()
    first = torch.autograd.grad(loss, list(model.parameters()), retain_graph=True)
    again = torch.autograd.grad(loss, list(model.parameters()))
    torch.testing.assert_close(first, again, rtol=0, atol=0)
    with pytest.raises(RuntimeError, match="a second time"):
        loss.backward()


def test_a_nan_in_any_weight_reaches_the_output():
    model = trained()
    graph = model.graph(frames_of(oxide(1)))
    for name, _ in model.named_parameters():
        spoilt = deepcopy(model)
        spoilt.get_parameter(name).data[-1] = math.nan
        assert spoilt(graph)["value"].isnan().any(), name
