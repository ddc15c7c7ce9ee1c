"""Activations, by Keras's names."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from trainkeel.families.seqnn.fast.fused import Gelu
from trainkeel.families.seqnn.layers import Mode

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": F.relu,
    "gelu": partial(F.gelu, approximate="tanh"),
    "exact_gelu": F.gelu,
    "sigmoid_gelu": lambda x: x * torch.sigmoid(1.702 * x),
    "silu": F.silu,
    "elu": F.elu,
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
    "softplus": F.softplus,
    "exponential": torch.exp,
    "softmax": partial(torch.softmax, dim=-1),
    "linear": lambda x: x,
}
#: What `gelu` stands for, by the model's `gelu_form`.
GELU_FORMS = {"tanh": "gelu", "sigmoid": "sigmoid_gelu", "exact": "exact_gelu"}
#: An inverse stays so far inside the activation's range, where it still has a slope.
_MARGIN = 1e-3
#: The input that gives each output, for the activations that a head usually ends in.
INVERSES: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": lambda y: y.clamp(min=_MARGIN),
    "sigmoid": partial(torch.logit, eps=_MARGIN),
    "softplus": lambda y: (y := y.clamp(min=_MARGIN)) + torch.log(-torch.expm1(-y)),
    "exponential": lambda y: y.clamp(min=_MARGIN).log(),
    "linear": lambda y: y,
}


def activate(name: str, x: Tensor, mode: Mode) -> Tensor:
    """Apply the activation of this name."""
    if name == "gelu" and mode.fast and x.is_cpu and x.element_size() >= 4:
        return Gelu.apply(x)
    return _ACTIVATIONS[name](x)


class Activate(nn.Module):
    """An activation as a layer."""

    def __init__(self, name: str) -> None:
        super().__init__()
        self.name = name

    def forward(self, x: Tensor, mode: Mode) -> Tensor:
        return activate(self.name, x, mode)

    def extra_repr(self) -> str:
        return self.name
