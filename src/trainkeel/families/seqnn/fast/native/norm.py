"""Batch norm and the GELU after it in C, which saves only their input for the backward pass."""

import math
from typing import Any

import torch
from torch import Tensor

from trainkeel.families.seqnn.fast.native import loops
from trainkeel.kernels.library import GROUP, last_derivative

_CHUNK = 256  # rows, whose sums are in float32


def can_take(x: Tensor) -> bool:
    """Tell whether the loops can take (..., channels)."""
    return loops.can_take(x) and x.numel() % math.lcm(x.shape[-1], GROUP) == 0


def statistics(rows: Tensor) -> tuple[Tensor, Tensor]:
    """Give the mean and the biased variance of each column, with no gradient."""
    matrix = _Matrix(rows)
    sums = matrix.new_sums(torch.float64)
    loops.run("moments", matrix.struct, sums)
    mean, square = matrix.total(sums) / len(rows)
    return mean.float(), (square - mean.square()).clamp(min=0).float()


class NormGelu(torch.autograd.Function):
    """Batch norm and GELU. The statistics' part is in the gradient if they are the batch's own."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        rows, mean, variance, weight, bias, eps, ctx.is_own = arguments
        matrix, inverse = _Matrix(rows), (variance + eps).rsqrt()
        columns, out = matrix.columns(mean, weight * inverse, bias), rows.new_empty(rows.shape)
        loops.run("norm_gelu", matrix.struct, columns, out)
        ctx.save_for_backward(rows, columns, inverse)
        return out

    @staticmethod
    @last_derivative
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        rows, columns, inverse = ctx.saved_tensors
        matrix, grad_rows = _Matrix(rows), rows.new_empty(rows.shape)
        sums = matrix.new_sums(torch.float32)
        loops.run("gelu_backward", matrix.struct, columns, grad.contiguous(), grad_rows, sums)
        grad_bias, centred = matrix.total(sums)
        grad_weight, share = centred * inverse, ctx.is_own / len(rows)
        mean, scale, _ = columns[:, : len(inverse)]
        columns = matrix.columns(mean, scale, share * grad_bias, share * grad_weight * inverse)
        loops.run("norm_backward", matrix.struct, columns, grad_rows)
        return grad_rows, None, None, grad_weight, grad_bias, None, None


class _Matrix:
    """Rows as loops.c's `Norm` takes them: a few are joined, so that they fill whole vectors."""

    def __init__(self, rows: Tensor) -> None:
        self._channels = rows.shape[1]
        self._joined = math.lcm(self._channels, GROUP) // self._channels
        self._wide = rows.contiguous().view(-1, self._joined * self._channels)
        self.struct = *self._wide.shape, _CHUNK, torch.get_num_threads(), self._wide

    def columns(self, *values: Tensor) -> Tensor:
        """Stack values for each channel, and repeat them for each joined row."""
        return torch.stack(values).float().repeat(1, self._joined)

    def new_sums(self, dtype: torch.dtype) -> Tensor:
        height, width = self._wide.shape
        return self._wide.new_zeros(math.ceil(height / _CHUNK), 2, width, dtype=dtype)

    def total(self, sums: Tensor) -> Tensor:
        """Add up the chunks' sums: (2, channels)."""
        return sums.sum(0).view(2, self._joined, self._channels).sum(1)
