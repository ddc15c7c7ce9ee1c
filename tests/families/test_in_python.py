"""What users do with a model in Python, and which a fast path must not get wrong."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from ase.build import bulk
from torch.nn.utils import prune

import trainkeel
from trainkeel.atoms import Calculator
from trainkeel.atoms.structures import Frame
from trainkeel.base.findings import Origin
from trainkeel.kernels.library import Library
from trainkeel.registry.models import build

SECTIONS = {
    "deeppot": {"name": "deeppot", "sel": [100]},
    "m3gnet": {"name": "m3gnet", "width": 16, "blocks": 2},
    "m3gnet-property": {"name": "m3gnet", "width": 16, "blocks": 2, "targets": ["a"]},
    "megnet": {"name": "megnet", "targets": ["a"]},
}
GRAPH_NETS = list(SECTIONS)[1:]
PLAIN = {"train.fast_path": False}


def new(name, **settings):
    torch.manual_seed(0)
    return build(SECTIONS[name] | {"elements": ["Cu"]} | settings)


def copper(repeats=1):
    atoms = bulk("Cu", cubic=True).repeat(repeats)
    atoms.rattle(0.1, seed=1)
    return atoms


def predicted(model, **options):
    columns = trainkeel.predict(model, [copper(2)], **options)
    return np.ravel(columns.get("forces", columns.get("prediction")))


def gradients(model, create_graph):
    outputs = model.run([Frame.from_atoms(copper(), Origin(None, 0))])
    loss = (outputs.get("forces", outputs.get("prediction")) - 1).square().sum()
    weights = list(model.parameters())
    found = torch.autograd.grad(loss, weights, create_graph=create_graph, materialize_grads=True)
    return torch.cat([gradient.flatten() for gradient in found])


@pytest.mark.parametrize("name", GRAPH_NETS)
def test_the_plain_path_has_a_second_derivative_by_the_weights(name):
    model = new(name, precision="float64")
    model.shortcuts, weights = False, list(model.parameters())
    start = torch.nn.utils.parameters_to_vector(weights).detach()
    direction, step = torch.randn_like(start), 1e-6
    slope = gradients(model, create_graph=True) @ direction
    parts = torch.autograd.grad(slope, weights, materialize_grads=True)
    sides = []
    for sign in (1, -1):
        torch.nn.utils.vector_to_parameters(start + sign * step * direction, weights)
        sides.append(gradients(model, create_graph=False))
    expected = (sides[0] - sides[1]) / (2 * step)
    assert (torch.cat([x.flatten() for x in parts]) - expected).norm() < 1e-5 * expected.norm()


@pytest.mark.parametrize(
    ("name", "precision"), [*((name, "float32") for name in GRAPH_NETS), ("m3gnet", "float64")]
)
def test_a_fast_path_refuses_that_derivative(name, precision):
    with pytest.raises(NotImplementedError, match="shortcuts"):
        gradients(new(name, precision=precision), create_graph=True)


@pytest.mark.parametrize("name", SECTIONS)
def test_a_pruned_model_predicts_with_its_present_weights(name):
    model = new(name)
    layers = [m for m in model.modules() if getattr(m, "weight", torch.ones(1)).ndim == 2]
    for layer in layers:
        prune.l1_unstructured(layer, "weight", 0.3)
        layer.weight_orig.data *= 1.2
    found = predicted(model)
    for layer in layers:
        prune.remove(layer, "weight")
    assert found == pytest.approx(predicted(model), rel=1e-3, abs=1e-4 * np.abs(found).max())


@pytest.mark.parametrize("name", SECTIONS)
def test_predict_takes_the_plain_path_if_asked(name, monkeypatch):
    model, calls, run = new(name), [], Library.run
    monkeypatch.setattr(Library, "run", lambda *args: calls.append(args[1]) or run(*args))
    predicted(model, settings=PLAIN)
    assert not calls
    predicted(model)
    assert calls


def test_predictions_work_in_inference_mode(alloy_run):
    expected, atoms = predicted(trainkeel.load(alloy_run), settings=PLAIN), copper(2)
    with torch.inference_mode():
        model = trainkeel.load(alloy_run)
        inside, atoms.calc = predicted(model), Calculator(model)
        forces = atoms.get_forces().ravel()
    for found in (inside, forces, predicted(model)):
        assert found == pytest.approx(expected, abs=1e-4)


def test_threads_leave_a_shared_model_as_it_was():
    model, first_is_in, second_is_in = new("m3gnet"), threading.Event(), threading.Event()

    def first():
        with model.using(None, shortcuts=False):
            first_is_in.set()
            second_is_in.wait(0.2)

    with ThreadPoolExecutor() as pool:
        running = pool.submit(first)
        first_is_in.wait()
        with model.using(None, shortcuts=False):
            second_is_in.set()
            running.result()
    assert model.shortcuts
