"""Attention in C. A tile of queries stays in the cache, and no attention weight is saved."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from trainkeel.families.seqnn.fast.native import loops
from trainkeel.kernels.library import GROUP, last_derivative


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    p: Tensor | None,
    r: Tensor | None,
    dropped: list[Tensor],
    tile: int,
) -> Tensor:
    """Compute what `blockwise.attend` does, for blocks of `tile` queries, a multiple of 16."""
    length, size = v.shape[2:]
    spare = -length % tile
    q, k, v = (_padded(x, 0, spare) for x in (q, k, v))
    if p is not None and r is not None:
        p, r = _padded(p, 0, spare), _padded(r, spare, spare + 1)
    return _Attend.apply(q, k, v, p, r, dropped, length, tile)[:, :, :length, :size]


def _padded(x: Tensor, before: int, after: int) -> Tensor:
    """Add rows of zeros to (..., rows, size), and the columns that the products need."""
    padding = 0, -x.shape[-1] % GROUP, before, after
    return (F.pad(x, padding) if any(padding) else x).contiguous()


def _transposed(x: Tensor, pitch: int) -> Tensor:
    """Turn (..., rows, size) into (..., size, pitch)."""
    return F.pad(x.mT, (0, pitch - x.shape[-2])).contiguous()


class _Call:
    """The inputs, packed as loops.c's `Attention`. It keeps their memory alive."""

    def __init__(self, inputs: tuple[Any, ...], dropped: list[Tensor], length: int, tile: int):
        q, k, v, p, r = inputs
        samples, heads, padded, key_size = q.shape
        threads = torch.get_num_threads()
        # Rows that lie a power of two apart would compete for the same few lines of the cache.
        self.pitch = padded + tile + GROUP
        self.parts = min(math.ceil(threads / (samples * heads)), padded // tile)
        sizes = samples * heads, heads, length, padded, self.pitch, key_size, v.shape[3], tile
        k_t, r_t = _transposed(k, self.pitch), None if r is None else _transposed(r, 2 * self.pitch)
        scratch = q.new_empty(threads, 3, tile, self.pitch)
        counts = addresses = None
        if dropped:
            counts = torch.tensor([len(positions) for positions in dropped], device="cpu")
            addresses = torch.tensor([positions.data_ptr() for positions in dropped], device="cpu")
        self.struct = *sizes, self.parts, threads, q, p, k_t, r_t, scratch, counts, addresses


class _Attend(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        q, k, v, p, r, dropped, length, tile = arguments
        out = torch.empty_like(v)
        loops.run("attend", _Call((q, k, v, p, r), dropped, length, tile).struct, v, out)
        ctx.save_for_backward(out, q, k, v, p, r, *dropped)
        ctx.sizes = length, tile
        return out

    @staticmethod
    @last_derivative
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        out, q, k, v, p, r, *dropped = ctx.saved_tensors
        call = _Call((q, k, v, p, r), dropped, *ctx.sizes)
        grad, padded = grad.contiguous(), q.shape[2]

        def sums(like: Tensor, pitch: int) -> Tensor:
            return q.new_zeros(*q.shape[:2], call.parts, like.shape[-1], pitch)

        given = k, r, _transposed(v, call.pitch), grad, (grad * out).sum(-1)
        grad_q, grad_k, grad_v = torch.empty_like(q), sums(k, call.pitch), sums(v, call.pitch)
        grad_p = grad_r = None
        if r is not None:
            grad_p, grad_r = torch.empty_like(p), sums(r, 2 * call.pitch)
        loops.run("attend_backward", call.struct, (*given, grad_q, grad_p, grad_k, grad_v, grad_r))
        grad_k, grad_v = (each.sum(2)[..., :padded].mT for each in (grad_k, grad_v))
        if grad_r is not None:
            grad_r = grad_r.sum((0, 2))[..., : 2 * padded].mT
        return grad_q, grad_k, grad_v, grad_p, grad_r, None, None, None
