"""GELU, max pooling, batch norm and the L2 penalty, in less memory or fewer kernels."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from trainkeel.base import foreach
from trainkeel.kernels.library import last_derivative

_LINEAR = 2 * math.sqrt(2 / math.pi)
_CUBIC = 0.044715 * _LINEAR


class Gelu(torch.autograd.Function):
    """GELU's tanh form, as x sigmoid(a x + b x³). On a CPU one sigmoid costs less than two tanh."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        linear = x.new_tensor(_LINEAR)
        gate = torch.addcmul(linear, x, x, value=_CUBIC).mul_(x).sigmoid_()
        if not ctx.needs_input_grad[0]:
            return gate.mul_(x)
        y = gate * x
        tail = torch.addcmul(y, y, gate, value=-1)  # 0 for a large x, whose cube would overflow
        ctx.save_for_backward(gate.addcmul_(tail, torch.addcmul(linear, x, x, value=3 * _CUBIC)))
        return y

    @staticmethod
    @last_derivative
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        (slope,) = ctx.saved_tensors
        return grad * slope


class MaxOfPairs(torch.autograd.Function):
    """A max pool that saves a byte for each pair. `max_pool2d` saves both values and an int64."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        first, second = x.unflatten(1, (-1, 2)).unbind(2)
        if ctx.needs_input_grad[0]:
            ctx.save_for_backward(first >= second)
        return torch.maximum(first, second)

    @staticmethod
    @last_derivative
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        (first_won,) = ctx.saved_tensors
        pairs = grad.new_empty(*grad.shape[:2], 2, grad.shape[2])
        first, second = pairs.unbind(2)
        torch.mul(grad, first_won.view(torch.uint8), out=first)  # uint8 converts faster than bool.
        torch.sub(grad, first, out=second)
        return pairs.flatten(1, 2)


class SumOfSquares(torch.autograd.Function):
    """The sum of the squares of many tensors, in a few kernels for all of them."""

    @staticmethod
    def forward(ctx: Any, *tensors: Tensor) -> Tensor:
        ctx.save_for_backward(*tensors)
        return foreach.norms(tensors).square().sum()

    @staticmethod
    @last_derivative
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, ...]:
        return tuple(torch._foreach_mul(ctx.saved_tensors, 2 * grad))


class Normalise(torch.autograd.Function):
    """PyTorch's batch norm kernels, given the batch's statistics. The gradient has their part."""

    @staticmethod
    def forward(
        ctx: Any, rows: Tensor, mean: Tensor, var: Tensor, weight: Tensor, bias: Tensor, eps: float
    ) -> Tensor:
        ctx.save_for_backward(rows, weight, mean, (var + eps).rsqrt())
        ctx.eps = eps
        return F.batch_norm(rows, mean, var, weight, bias, eps=eps)

    @staticmethod
    @last_derivative
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        rows, weight, mean, inverse = ctx.saved_tensors
        grad_rows, grad_weight, grad_bias = torch.ops.aten.native_batch_norm_backward(
            grad.contiguous(), rows, weight, None, None, mean, inverse, True, ctx.eps, [True] * 3
        )
        return grad_rows, None, None, grad_weight, grad_bias, None
