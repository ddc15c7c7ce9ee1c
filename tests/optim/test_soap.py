import copy
import io
import shutil

import pytest
import pytorch_optimizer
import torch
from hypothesis import given
from hypothesis import strategies as st

from trainkeel import InputError
from trainkeel.base.settings import parse
from trainkeel.optim import SOAP, Adam, soap
from trainkeel.optim.config import OptimizerConfig
from trainkeel.optim.soap import axes


def valley(shape):
    """A quadratic whose steep and flat directions lie across the weight's own axes."""
    random = torch.Generator().manual_seed(0)
    size = shape[-1]
    turn = torch.linalg.qr(torch.randn(size, size, generator=random, dtype=torch.float64)).Q
    metric = turn * torch.logspace(0, -2, size, dtype=torch.float64)
    target = torch.randn(shape, generator=random, dtype=torch.float64)
    return lambda weight: ((weight - target) @ metric).square().sum()


def descend(kind, shape, steps, weight=None, state=None, lr=0.03):
    weight = torch.zeros(shape, dtype=torch.float64) if weight is None else weight
    optimizer, loss = kind([weight.requires_grad_()], lr=lr, betas=(0.9, 0.99)), valley(shape)
    if state:
        optimizer.load_state_dict(state)
    for _ in range(steps):
        optimizer.zero_grad()
        loss(weight).backward()
        optimizer.step()
    return weight.detach(), optimizer


@pytest.mark.parametrize("shape", [(12, 16), (4, 3, 16)])
def test_it_descends_a_slanted_valley_sooner_than_adam(shape):
    def best(kind):
        return min(valley(shape)(descend(kind, shape, 200, lr=lr)[0]) for lr in (0.03, 0.1, 0.3))

    assert best(SOAP) < best(Adam) / 2


def updates(kind, shape, steps=800):
    """The last 100 updates, for gradients whose covariance has a known basis along each axis."""
    random, weight = torch.Generator().manual_seed(1), torch.zeros(shape, requires_grad=True)
    factors = [
        torch.linalg.qr(torch.randn(size, size, generator=random)).Q * torch.logspace(0, -1, size)
        for size in shape
    ]
    optimizer, found = kind([weight], lr=0.01, betas=(0.9, 0.99), weight_decay=0), []
    for _ in range(steps):
        gradient = torch.randn(shape, generator=random)
        for factor in factors:
            gradient = torch.tensordot(gradient, factor, dims=[[0], [1]])
        weight.grad, before = gradient, weight.detach().clone()
        optimizer.step()
        found.append(weight.detach() - before)
    return torch.stack(found[-100:])


@pytest.mark.parametrize("shape", [(5, 4), (3, 4, 3)])
def test_once_its_bases_have_settled_it_steps_as_an_independent_soap_does(shape):
    """The two find their bases in different ways, so they agree closely and not exactly."""
    reference = updates(pytorch_optimizer.SOAP, shape)

    def error(kind):
        return (updates(kind, shape) - reference).norm() / reference.norm()

    assert error(SOAP) < 0.15
    assert error(torch.optim.Adam) > 0.7


def test_a_vector_moves_as_under_adam():
    ours, adam = (descend(kind, (16,), 30)[0] for kind in (SOAP, Adam))
    torch.testing.assert_close(ours, adam, rtol=0, atol=1e-3)


def test_it_resumes_bit_for_bit():
    weight, optimizer = descend(SOAP, (12, 16), 17)
    torch.save(optimizer.state_dict(), file := io.BytesIO())
    state = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    resumed, _ = descend(SOAP, (12, 16), 18, weight, state)
    assert torch.equal(resumed, descend(SOAP, (12, 16), 35)[0])


SHAPES = [(6, 4), (4,), (6, 4), (4, 6), (), (6, 4), (3, 2, 4), (4,), (3, 2, 4), (1, 4), (0, 4)]


def zeros():
    return [torch.zeros(shape, dtype=torch.float64, requires_grad=True) for shape in SHAPES]


def step_at_random(optimizers, weights, steps):
    """At every third step, one weight has no gradient."""
    for step in steps:
        random = torch.Generator().manual_seed(step)
        for i, weight in enumerate(weights):
            gradient = 10.0 ** (i % 4) * torch.randn(weight.shape, generator=random).double()
            weight.grad = None if step == 3 * (i + 2) else gradient
        for optimizer in optimizers:
            optimizer.step()


def test_weights_move_together_as_each_does_alone():
    together, alone = zeros(), zeros()
    step_at_random([SOAP(together, weight_decay=0.1)], together, range(33))
    step_at_random([SOAP([weight], weight_decay=0.1) for weight in alone], alone, range(33))
    torch.testing.assert_close(together, alone, rtol=0, atol=1e-10)


@pytest.mark.parametrize("key", ["exp_avg", "exp_avg_sq", "covariances", "bases"])
def test_a_part_of_the_state_that_is_replaced_goes_on_being_updated(key):
    weights, twins = zeros(), zeros()
    optimizer, twin = SOAP(weights), SOAP(twins)
    step_at_random([optimizer], weights, range(3))
    optimizer.state[weights[2]][key] = copy.deepcopy(optimizer.state[weights[2]][key])
    step_at_random([optimizer], weights, range(3, 5))
    step_at_random([twin], twins, range(5))
    states = [each.state_dict()["state"] for each in (optimizer, twin)]
    torch.testing.assert_close(*states, rtol=0, atol=0)


def test_a_weight_that_sits_out_keeps_no_stack_alive():
    optimizer = SOAP(weights := zeros())
    step_at_random([optimizer], weights, range(7))
    moment = optimizer.state[weights[0]]["exp_avg"]
    assert moment.untyped_storage().nbytes() == moment.nbytes


def test_an_accelerators_bases_are_those_of_qr_even_after_one_gradient():
    direction = torch.nn.functional.normalize(torch.randn(2, 256, 1), dim=1)
    moved = 256 * direction @ direction.mT + soap._DAMPING * torch.eye(256)
    found, expected = soap._cholesky_q(moved), torch.linalg.qr(moved.double()).Q.float()
    torch.testing.assert_close((found.mT @ expected).abs(), torch.eye(256).expand(2, -1, -1))


def test_a_gradient_of_zero_or_a_sparse_one_moves_nothing_else():
    still, table = torch.nn.Linear(4, 4), torch.nn.Embedding(6, 4, sparse=True)
    before = still.weight.detach().clone(), table.weight.detach().clone()
    optimizer = SOAP([*still.parameters(), *table.parameters()])
    for _ in range(12):
        optimizer.zero_grad()
        (0 * still(torch.ones(4)).sum() + table(torch.tensor([1])).square().sum()).backward()
        optimizer.step()
    assert torch.equal(still.weight, before[0])
    assert ((table.weight - before[1]).abs().amax(1) > 1e-6).tolist() == [0, 1, 0, 0, 0, 0]


@given(st.lists(st.integers(1, 5000), max_size=4))
def test_the_turned_axes_are_short_and_make_up_the_weight(shape):
    found = torch.Size(axes(shape))
    assert not found or (found.numel() == torch.Size(shape).numel() and max(found) <= 256)


def test_it_has_no_keras_form():
    with pytest.raises(InputError, match="convention"):
        parse(OptimizerConfig, {"name": "soap", "convention": "keras"}, "optimizer")


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
def test_the_loops_step_as_pytorchs_operations_do(monkeypatch):
    shapes = [*SHAPES, (37, 50), (3, 300)]
    in_c, in_torch = ([torch.zeros(s).double().requires_grad_() for s in shapes] for _ in range(2))
    step_at_random([optimizer := SOAP(in_c, weight_decay=0.1)], in_c, range(33))
    assert optimizer._stacks[0].suits_loops()
    monkeypatch.setattr(soap, "_LOOPS", {})
    step_at_random([SOAP(in_torch, weight_decay=0.1)], in_torch, range(33))
    torch.testing.assert_close(in_c, in_torch, rtol=0, atol=1e-10)


def test_autograd_knows_that_a_step_has_changed_the_weights():
    weight = torch.ones(3, 4, requires_grad=True)
    loss = weight.square().sum()
    loss.backward(retain_graph=True)
    SOAP([weight]).step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_the_state_of_a_model_of_other_sizes_is_an_error():
    small, large = (torch.nn.Linear(n, n) for n in (4, 64))
    optimizers = [SOAP(model.parameters()) for model in (small, large)]
    for model in (small, large):
        model(torch.ones(model.in_features)).sum().backward()
    optimizers[0].step()
    optimizers[1].load_state_dict(optimizers[0].state_dict())
    with pytest.raises(RuntimeError, match="invalid for input of size"):
        optimizers[1].step()


@pytest.mark.parametrize("before", [torch.float32, torch.float64])
@pytest.mark.parametrize("after", [torch.float32, torch.float64])
def test_the_state_follows_a_model_to_another_type(before, after):
    def train(*dtypes):
        torch.manual_seed(0)
        model, inputs = torch.nn.Linear(8, 8), torch.randn(32, 8)
        optimizer = SOAP(model.parameters())
        for dtype in dtypes * 4:
            optimizer.zero_grad()
            model.to(dtype)(inputs.to(dtype)).square().mean().backward()
            optimizer.step()
        return model.weight.double()

    assert (train(before, after) - train(torch.float64, torch.float64)).abs().max() < 1e-4
