"""Convolutions of width 5 and dense layers in C, for kernels that fit in the cache.

Width 5 uses Winograd's method (Lavin and Gray, 1509.09308), in which 4 outputs take 8 products and
not 20. The kernel and the inputs are taken as polynomials, and multiplied at 8 points. A dense
layer is the same with one point.
"""

from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from trainkeel.families.seqnn.fast.native import loops
from trainkeel.kernels.layers import total
from trainkeel.kernels.library import GROUP, last_derivative

#: For each width. Infinity is one more. Small powers of two keep the rounding errors small.
_POINTS = {1: (), 5: (0, 1, -1, 2, -2, 0.5, -0.5)}
_LARGEST = 2**17  # numbers in a transformed kernel; past that, oneDNN uses the cache better
_TILE = 64  # groups of outputs at a time


def can_take(x: Tensor, weight: Tensor) -> bool:
    """Tell whether the loops can apply an (outputs, inputs, width) kernel to `x`."""
    outputs, inputs, width = weight.shape
    if width not in _POINTS or x.shape[-1] != inputs or min(outputs, inputs) < GROUP:
        return False
    is_small = outputs * inputs * (len(_POINTS[width]) + 1) <= _LARGEST
    return is_small and loops.can_take(x) and loops.can_take(weight)


class Convolve(torch.autograd.Function):
    """A convolution of (batch, length, channels) with `same` padding."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        x = x.contiguous()
        ctx.save_for_backward(x, weight)
        return _convolve(x, weight, bias)

    @staticmethod
    @last_derivative
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), grad = ctx.saved_tensors, grad.contiguous()
        of_x, of_weight, of_bias = ctx.needs_input_grad
        by_x = _convolve(grad, weight.transpose(0, 1).flip(2), None) if of_x else None
        if not (of_weight or of_bias):
            return by_x, None, None
        by_weight, by_bias = _weight_gradients(x, weight, grad)
        return by_x, by_weight, by_bias if of_bias else None


class _Transforms(NamedTuple):
    """Each has a row for each point, and a column for each tap, input or output of a group."""

    taps: Tensor
    inputs: Tensor
    outputs: Tensor


@cache
def _transforms(width: int) -> _Transforms:
    points = _POINTS[width]
    size = len(points) + 1

    def powers(count: int) -> Tensor:
        rows = [[point**n for n in range(count)] for point in points] + [[0] * (count - 1) + [1]]
        return torch.tensor(rows, dtype=torch.float64, device="cpu")

    matrices = powers(width), powers(size).inverse().T, powers(size - width + 1)
    return _Transforms(*(matrix.float().contiguous() for matrix in matrices))


def _whole(channels: int) -> int:
    """Round up to whole vectors."""
    return channels + -channels % GROUP


def _struct(x: Tensor, weight: Tensor) -> tuple[Tensor | int, ...]:
    """Pack loops.c's `Conv`."""
    outputs, inputs, width = weight.shape
    transforms, threads = _transforms(width), torch.get_num_threads()
    pitches = _whole(inputs), _whole(outputs)
    scratch = x.new_zeros(threads, len(transforms.taps) * _TILE * sum(pitches))
    sizes = *x.shape, outputs, *pitches, width, _TILE, threads
    return *sizes, x, transforms.inputs, transforms.outputs, scratch


def _convolve(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    outputs, _, width = weight.shape
    with torch.autocast("cpu", enabled=False):  # The loops would read halves as float32.
        kernel = _transforms(width).taps @ weight.permute(2, 1, 0).flatten(1)
    kernel = F.pad(kernel.view(-1, outputs), (0, _whole(outputs) - outputs)).contiguous()
    bias = x.new_zeros(outputs) if bias is None else bias.contiguous()
    out = x.new_empty(*x.shape[:2], outputs)
    loops.run("convolve", _struct(x, weight), kernel, bias, out)
    return out


def _weight_gradients(x: Tensor, weight: Tensor, grad: Tensor) -> tuple[Tensor, Tensor]:
    outputs, inputs, width = weight.shape
    taps, threads = _transforms(width).taps, torch.get_num_threads()
    by_kernel = x.new_zeros(threads, len(taps), _whole(inputs), _whole(outputs))
    by_bias = x.new_zeros(threads, _whole(outputs))
    loops.run("weight_gradients", _struct(x, weight), grad, by_kernel, by_bias)
    by_weight = total(by_kernel)[:, :inputs, :outputs].permute(2, 1, 0).contiguous() @ taps
    return by_weight, total(by_bias)[:outputs]
