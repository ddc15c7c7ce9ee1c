"""M3GNet's fused CPU kernel, against the plain path in float64."""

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

SMALL = {"name": "m3gnet", "elements": ["O", "Cu"], "blocks": 2, "width": 16, "cutoff": 4.0}


def oxide(copies):
    atoms = bulk("CuO", "rocksalt", a=4.3).repeat((copies, 1, 1))
    atoms.rattle(0.1, seed=copies)
    return atoms


def frames_of(*structures):
    return [Frame.from_atoms(atoms, Origin(None, 0)) for atoms in structures]


def results(model, frames, shortcuts=True):
    with model.using(None, shortcuts):
        outputs = model(model.graph(frames))
    random = torch.Generator().manual_seed(0)
    loss = sum((x * torch.randn(x.shape, generator=random)).sum() for x in outputs.values())
    names, weights = zip(*model.named_parameters(), strict=True)
    return outputs | dict(zip(names, torch.autograd.grad(loss, weights), strict=True))


def assert_twins(model, frames):
    assert model.trunk.is_fused()
    fused, plain = results(model, frames), results(deepcopy(model).double(), frames, False)
    for name, value in plain.items():
        assert (fused[name] - value).norm() <= 2e-4 * (value.norm() + 1e-3), name


@pytest.fixture
def threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.mark.parametrize("changes", [{}, {"max_l": 4, "max_n": 5}, {"targets": ["a", "b"]}])
@pytest.mark.parametrize("count", [1, 3])
def test_fresh_weights_on_any_number_of_threads(changes, count, threads):
    threads(count)
    torch.manual_seed(0)
    model = build(SMALL | changes)
    with torch.no_grad():
        for weight in model.parameters():
            weight += 0.1 * torch.randn_like(weight)  # the biases start at zero
    frames = frames_of(oxide(7), Atoms("O"), oxide(5))
    assert_twins(model, frames)
    torch.testing.assert_close(results(model, frames), results(model, frames), rtol=0, atol=0)


@pytest.mark.parametrize("atoms", [Atoms("O"), Atoms("O2", [[0, 0, 0], [0, 0, 1.5]]), oxide(1)])
def test_few_bonds_or_none(atoms):
    assert_twins(build(SMALL), frames_of(atoms))


def test_published_weights(shared):
    model = trainkeel.load(shared / "reference/m3gnet/MP-2021.2.8-EFS")
    assert_twins(model, frames_of(oxide(1), oxide(2)))


def test_frozen_layers_get_no_gradient_and_the_others_theirs():
    model, frames = build(SMALL), frames_of(oxide(2))
    model.trunk.blocks[1].requires_grad_(False)
    twin = deepcopy(model)
    twin.shortcuts = False
    for each in (model, twin):
        each(each.graph(frames))["forces"].square().sum().backward()
    gradients = ([weight.grad for weight in each.parameters()] for each in (model, twin))
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-7)


def test_second_derivatives_by_the_vectors():
    model, found = build(SMALL), []
    for each in (model, deepcopy(model).double()):
        each.shortcuts = each is model
        graph = each.graph(frames_of(oxide(2)))
        graph.vectors.requires_grad_()
        energy = each.atomic_energies(graph).sum()
        (gradient,) = torch.autograd.grad(energy, graph.vectors, create_graph=True)
        found += torch.autograd.grad(gradient.square().sum(), graph.vectors)
    assert (found[0] - found[1]).norm() < 2e-4 * found[1].norm()


def test_a_graph_that_is_kept_serves_two_losses():
    model, found = build(SMALL), []
    for each in (model, deepcopy(model).double()):
        each.shortcuts = each is model
        outputs = each(each.graph(frames_of(oxide(2))))
        outputs["forces"].square().sum().backward(retain_graph=True)
        outputs["virial"].sum().backward()
        found.append(torch.cat([w.grad.flatten() for w in each.trunk.parameters()]))
    assert (found[0] - found[1]).norm() < 2e-4 * found[1].norm()


def test_a_nan_in_any_weight_reaches_the_energy():
    model = build(SMALL)
    graph = model.graph(frames_of(oxide(1)))
    for name, _ in model.trunk.blocks.named_parameters():
        spoilt = deepcopy(model)
        spoilt.trunk.blocks.get_parameter(name).data.view(-1)[-1] = math.nan
        assert spoilt(graph)["energy"].isnan(), name


def test_a_derivative_that_it_lacks_is_refused():
    model = build(SMALL)
    energy = model.atomic_energies(model.graph(frames_of(oxide(1)))).sum()
    with pytest.raises(NotImplementedError, match="shortcuts"):
        torch.autograd.grad(energy, list(model.parameters()), create_graph=True)
