import pytest
import torch
from torch import nn

from trainkeel import Guard


class Energy(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(()))
        self.function = function

    def forward(self, x):
        return self.function(self.scale * x)


def operation(function, forces):
    """What is blamed when a sample of 0 follows healthy ones."""
    model = nn.ModuleDict({"net": Energy(function)})
    guard = Guard(model, torch.optim.SGD(model.parameters(), lr=1e-3))

    def loss(x):
        x = x.clone().requires_grad_()
        y = model["net"](x)
        if forces:
            (y,) = torch.autograd.grad(y.sum(), x, create_graph=True)
        return (y - 1).square().mean()

    for x in ([1.0, 2.0], [1.5, 2.0], [1.0, 0.0]):
        guard.step(loss, torch.tensor(x))
    (incident,) = guard.incidents
    assert [sample.index for sample in incident.samples] == [1]
    return incident.operation


def masked_then_log(x):
    harmless = torch.stack([x, x]).masked_fill(torch.tensor([[True], [False]]), -torch.inf)
    return harmless.softmax(dim=0).sum(dim=0) * x.log()


@pytest.mark.parametrize(
    ("function", "forces", "name", "where"),
    [
        (lambda x: x.log(), False, "log in", "forward pass"),
        (masked_then_log, False, "log in", "forward pass"),
        (lambda x: x.sqrt(), False, "SqrtBackward", "the backward pass"),
        (lambda x: x.sqrt(), True, "SqrtBackward", "force pass"),
        (lambda x: x**1.5, True, "PowBackward", "second backward pass"),
    ],
)
def test_the_operation_its_module_line_and_pass(function, forces, name, where):
    found = operation(function, forces)
    line = function.__code__.co_firstlineno + 2 * (function is masked_then_log)
    assert name in found
    assert f"in module net (Energy) at {__file__}:{line} " in found
    assert found.endswith(where)
