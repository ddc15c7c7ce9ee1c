"""Matrix products on a CPU, for two cases in which PyTorch's take twice as long as they need.

Its BLAS leaves AVX-512 unused on AMD's CPUs. And on any CPU, it multiplies one matrix into a stack
by way of transposed copies of the stack and of its gradient.
"""

import sys
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from trainkeel.kernels.library import Library, wanted_gradients

_SOURCE = Path(__file__).with_suffix(".c")
_LIBRARIES = {dtype: Library(_SOURCE, dtype) for dtype in (torch.float32, torch.float64)}


def product(a: Tensor, b: Tensor) -> Tensor:
    """Compute `a @ b`, where each is a matrix or a stack of them. It has every derivative."""
    library = _LIBRARIES.get(a.dtype)
    if not (library and a.numel() and b.numel() and _is_quicker(a, b) and library.can_take(a)):
        return a @ b
    return _Product.apply(a, b, False) if torch.is_grad_enabled() else multiply(a, b, False)


class _Product(torch.autograd.Function):
    """The product of two stacks, or with `summed` its sum over the stack."""

    @staticmethod
    def forward(ctx: Any, a: Tensor, b: Tensor, summed: bool) -> Tensor:
        ctx.save_for_backward(a, b)
        return multiply(a, b, summed)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
        a, b = ctx.saved_tensors
        wants_a, wants_b = wanted_gradients(ctx)
        by_a = _laid_out_as(a, gradient, b.mT) if wants_a else None
        by_b = _laid_out_as(b, a.mT, gradient) if wants_b else None
        return by_a, by_b, None


def _laid_out_as(like: Tensor, a: Tensor, b: Tensor) -> Tensor:
    """Compute `a @ b` with the shape and the strides of `like`, so that it need not be copied."""
    run = _Product.apply if torch.is_grad_enabled() else multiply
    if like.stride(-1) == 1:
        return run(a, b, like.ndim == 2)
    return run(b.mT, a.mT, like.ndim == 2).mT


def multiply(a: Tensor, b: Tensor, summed: bool) -> Tensor:
    """Call products.c, with no gradient."""
    stack = a.shape[:-2] or b.shape[:-2]
    (rows, depth), columns = a.shape[-2:], b.shape[-1]
    out = a.new_empty(*(() if summed else stack), rows, columns)
    fields = [torch.get_num_threads(), stack.numel(), rows, depth, columns]
    for tensor in (a, b, out):
        fields += [tensor.data_ptr(), *(0, *tensor.stride())[-3:]]
    assert a.dtype == b.dtype and depth == b.shape[-2]
    _LIBRARIES[a.dtype].run("multiply_stacks", fields)
    return out


def _is_quicker(a: Tensor, b: Tensor) -> bool:
    # Elsewhere the loops would have one thread.
    return sys.platform == "linux" and (a.ndim < b.ndim or _is_amd_with_avx512())


@cache
def _is_amd_with_avx512() -> bool:
    has_avx512 = torch.backends.cpu.get_cpu_capability() == "AVX512"
    return has_avx512 and "AuthenticAMD" in Path("/proc/cpuinfo").read_text()
