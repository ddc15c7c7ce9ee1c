"""The maximum of pairs in C."""

from typing import Any

import torch
from torch import Tensor

from trainkeel.families.seqnn.fast.native import loops
from trainkeel.kernels.library import GROUP, last_derivative


def can_take(x: Tensor) -> bool:
    """Tell whether the loops can take (batch, length, channels)."""
    return x.shape[2] >= GROUP and loops.can_take(x)


class MaxOfPairs(torch.autograd.Function):
    """What `fused.MaxOfPairs` computes, in one pass each way."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        batch, length, channels = x.shape
        out, ctx.sizes = x.new_empty(batch, length // 2, channels), (batch * length // 2, channels)
        winners = torch.empty_like(out, dtype=torch.uint8) if ctx.needs_input_grad[0] else None
        loops.run("pool_pairs", x.contiguous(), *ctx.sizes, out, winners, torch.get_num_threads())
        ctx.save_for_backward(winners)
        return out

    @staticmethod
    @last_derivative
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        (batch, length, channels), (winners,) = grad.shape, ctx.saved_tensors
        out, threads = grad.new_empty(batch, 2 * length, channels), torch.get_num_threads()
        loops.run("pool_pairs_backward", grad.contiguous(), *ctx.sizes, out, winners, threads)
        return out
