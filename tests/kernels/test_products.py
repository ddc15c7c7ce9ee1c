import pytest
import torch

from trainkeel.kernels import products


@pytest.fixture(autouse=True)
def on_any_cpu(monkeypatch):
    monkeypatch.setattr(products, "_is_quicker", lambda *_: True)
    torch.manual_seed(0)


def matrices(*shape, transposed=False, dtype=torch.float64):
    values = torch.randn(*shape, dtype=dtype)
    return (values.mT.contiguous().mT if transposed else values).requires_grad_()


def derivatives(multiply, a, b):
    out = multiply(a, b)
    first = torch.autograd.grad(out.square().sum(), (a, b), create_graph=True)
    return out, *first, *torch.autograd.grad(sum(g.square().sum() for g in first), (a, b))


@pytest.mark.parametrize(("dtype", "error"), [(torch.float64, 1e-13), (torch.float32, 1e-5)])
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(
    ("left", "right"),
    [
        ((1, 1), (1, 1)),
        ((16, 7), (7, 64)),
        ((261, 259), (259, 37)),
        ((5, 9), (3, 9, 16)),
        ((3, 9, 4), (4, 1)),
        ((2, 3, 4), (2, 4, 5)),
    ],
)
def test_a_product_and_two_derivatives_are_pytorchs(left, right, transposed, dtype, error):
    a, b = (matrices(*shape, transposed=transposed, dtype=dtype) for shape in (left, right))
    ours, theirs = derivatives(products.product, a, b), derivatives(torch.matmul, a, b)
    assert ours[0].grad_fn.name() == "_ProductBackward"
    for found, expected in zip(ours, theirs, strict=True):
        assert found.shape == expected.shape
        assert (found - expected).norm() <= error * expected.norm()


def test_a_gradient_that_nobody_asked_for_is_not_computed(monkeypatch):
    a, b, calls, multiply = matrices(3, 4), matrices(4, 5), [], products.multiply
    out = products.product(a, b)
    monkeypatch.setattr(products, "multiply", lambda *args: calls.append(1) or multiply(*args))
    torch.autograd.grad(out.sum(), a)
    assert len(calls) == 1


def test_threads_change_no_bit(monkeypatch):
    a, b = matrices(3, 300, 300), matrices(3, 300, 50)
    alone = products.multiply(a, b, summed=True)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    assert torch.equal(products.multiply(a, b, summed=True), alone)
