"""M3GNet's activations, with cheap second derivatives.

Training on forces differentiates twice. Autograd then takes about twice as many passes over each
activation as these closed forms do, and those cost more than the matrix products between them.
A tracer gets the plain operations.
"""

from typing import Any

import torch
from torch import Tensor, nn

from trainkeel.kernels.library import is_traced, last_derivative


def swish(x: Tensor) -> Tensor:
    """Compute x sigmoid(x)."""
    if not x.requires_grad or is_traced():
        return nn.functional.silu(x)
    return _Swish.apply(x)


def gate(branches: Tensor) -> Tensor:
    """Compute swish(a) sigmoid(b), from a and b stacked as (2, ...)."""
    if not branches.requires_grad or is_traced():
        return nn.functional.silu(branches[0]) * branches[1].sigmoid()
    return _Gate.apply(branches)


class _Swish(torch.autograd.Function):
    """y = x s, where s = sigmoid(x). Its slope is s + y (1 - s)."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        s = x.sigmoid()
        y = x * s
        ctx.save_for_backward(x, s, y)
        ctx.slope = None
        return y

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        x, s, y = ctx.saved_tensors
        y = y.detach()
        slope = _times_rest(y, s).add_(s) if ctx.slope is None else ctx.slope
        ctx.slope = slope if torch.is_grad_enabled() else None  # for the weights' backward pass
        return _SwishGradient.apply(gradient, x, s, y, slope)


class _SwishGradient(torch.autograd.Function):
    """The backward pass of `_Swish`, whose second derivative is (1 - s) (2 slope - y)."""

    @staticmethod
    def forward(
        ctx: Any, gradient: Tensor, x: Tensor, s: Tensor, y: Tensor, slope: Tensor
    ) -> Tensor:
        ctx.save_for_backward(gradient, s, y, slope)
        return gradient * slope

    @staticmethod
    @last_derivative
    def backward(ctx: Any, move: Tensor) -> tuple[Tensor | None, ...]:
        gradient, s, y, slope = ctx.saved_tensors
        bend = y.sub(slope, alpha=2).mul_(s - 1)
        return move * slope, bend.mul_(gradient).mul_(move), None, None, None


class _Gate(torch.autograd.Function):
    """y = a p, where p is the product of s = (sigmoid(a), sigmoid(b))."""

    @staticmethod
    def forward(ctx: Any, branches: Tensor) -> Tensor:
        s = branches.sigmoid()
        y = (s[0] * s[1]).mul_(branches[0])
        ctx.save_for_backward(branches, s, y)
        return y

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        branches, s, y = ctx.saved_tensors
        return _GateGradient.apply(gradient, branches, s, y.detach())


class _GateGradient(torch.autograd.Function):
    """The backward pass of `_Gate`, whose slopes are y (1 - s) + (p, 0)."""

    @staticmethod
    def forward(ctx: Any, gradient: Tensor, branches: Tensor, s: Tensor, y: Tensor) -> Tensor:
        slopes = _times_rest(y, s)
        slopes[0].addcmul_(s[0], s[1])
        ctx.save_for_backward(gradient, s, y, slopes)
        return slopes * gradient

    @staticmethod
    @last_derivative
    def backward(ctx: Any, move: Tensor) -> tuple[Tensor, Tensor, None, None]:
        gradient, s, y, slopes = ctx.saved_tensors
        moved_y = (slopes[0] * move[0]).addcmul_(slopes[1], move[1])
        moved_log_s = _times_rest(move, s)
        moved_slopes = _times_rest(moved_y, s).addcmul_(y * s, moved_log_s, value=-1)
        moved_slopes[0].addcmul_(s[0] * s[1], moved_log_s[0] + moved_log_s[1])
        return moved_y, moved_slopes.mul_(gradient), None, None


def _times_rest(values: Tensor, s: Tensor) -> Tensor:
    """Compute values (1 - s) in one pass."""
    return values.addcmul(values, s, value=-1)
