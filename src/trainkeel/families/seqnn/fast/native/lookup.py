"""The look-up and its pool in C. The backward pass visits only the positions that won."""

from typing import Any

import torch
from torch import Tensor

from trainkeel.families.seqnn.fast.native import loops
from trainkeel.genome.window_stats import N
from trainkeel.kernels.library import GROUP, last_derivative


def can_take(bases: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    """Tell whether the loops can take these. They check no code, and their maximum skips NaN."""
    if not (loops.can_take(weight) and bases.is_cpu and bases.numel()) or len(weight) % GROUP:
        return False
    lowest, highest = bases.aminmax()
    is_finite = all(x.sum().isfinite() for x in (weight, bias) if x is not None)
    return is_finite and bool(lowest >= 0 and highest <= N)


def look_up(words: Tensor, tables: Tensor, bins: int, pool: int) -> Tensor:
    """Add up the rows of `tables` that (batch, n) words select, and take each pool's maximum."""
    by_group = tables.unflatten(1, (-1, GROUP)).transpose(0, 1).contiguous()
    return _LookUp.apply(words.short().contiguous(), by_group, bins, pool)


class _LookUp(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, words: Tensor, tables: Tensor, bins: int, pool: int) -> Tensor:
        out = tables.new_empty(len(words), bins, len(tables) * GROUP)
        argmax = torch.empty_like(out, dtype=torch.uint8) if ctx.needs_input_grad[1] else None
        ctx.sizes = *out.shape, pool, tables.shape[1] // loops.WORDS, words.shape[1]
        loops.run("look_up", (*ctx.sizes, words, argmax), tables, out, torch.get_num_threads())
        ctx.save_for_backward(words, argmax)
        ctx.shape = tables.shape
        return out

    @staticmethod
    @last_derivative
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        lookup, sums = (*ctx.sizes, *ctx.saved_tensors), grad.new_zeros(len(grad), *ctx.shape)
        loops.run("look_up_backward", lookup, grad.contiguous(), sums, torch.get_num_threads())
        return None, sums.sum(0), None, None
