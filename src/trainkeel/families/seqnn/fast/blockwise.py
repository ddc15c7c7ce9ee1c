"""Attention with relative positions, a block of queries at a time.

A block's logits stay in the cache, and only its softmax is kept for the backward pass. A block of
c queries meets only length + c - 1 of the 2 length - 1 distances, which nearly halves the position
term. PyTorch's fused attention could take that term only as a whole (length, length) mask, and on
a CPU it has no dropout.
"""

import math
from collections.abc import Iterator
from itertools import product
from typing import Any

import torch
from torch import Tensor

from trainkeel.families.seqnn.fast.kernels import at_least_float32, suits_onednn
from trainkeel.families.seqnn.fast.native import attention as native
from trainkeel.families.seqnn.fast.native import loops
from trainkeel.kernels.library import last_derivative

_CPU_QUERIES, _DEVICE_QUERIES = 64, 256


def blocks(q: Tensor) -> Iterator[tuple[int | slice, int | slice, slice]]:
    """Yield each block's samples, heads and queries. `q` is (batch, heads, length, size).

    On a CPU a block is of one head. An accelerator takes all heads of all samples together.
    """
    batch, heads, length, _ = q.shape
    step = _CPU_QUERIES if q.is_cpu else _DEVICE_QUERIES
    queries = [slice(start, min(start + step, length)) for start in range(0, length, step)]
    if q.is_cpu:
        return product(range(batch), range(heads), queries)
    return ((slice(None), slice(None), rows) for rows in queries)


def draw_dropped(q: Tensor, rate: float) -> list[Tensor]:
    """Draw, for each block, the flat positions of the attention weights to drop.

    A Poisson number of uniform hits leaves each position untouched with probability 1 - rate,
    independently. At the usual 5% that takes a twentieth of the draws that a mask does.
    """
    batch, heads, length, _ = q.shape
    together = 1 if q.is_cpu else batch * heads
    sizes = [together * (rows.stop - rows.start) * length for *_, rows in blocks(q)]
    means = torch.tensor(sizes, dtype=torch.float64, device="cpu") * -math.log1p(-rate)
    counts = torch.poisson(means).long().tolist()
    return [torch.randint(s, (n,), device=q.device) for s, n in zip(sizes, counts, strict=True)]


def by_key(band: Tensor) -> Tensor:
    """View (..., queries, distances) as (..., queries, keys). Each row starts one step earlier."""
    *_, queries, distances = band.shape
    shape = *band.shape[:-1], distances - queries + 1
    strides = *band.stride()[:-2], band.stride(-2) - 1, 1
    return band.as_strided(shape, strides, band.storage_offset() + queries - 1)


def attend(
    q: Tensor, k: Tensor, v: Tensor, p: Tensor | None, r: Tensor | None, dropped: list[Tensor]
) -> Tensor:
    """Weight the values by softmax(q·k + p·r). Dropped weights are 0, and none is rescaled.

    q, k, v and p are (batch, heads, length, size), and r is (heads, 2 length - 1, size).
    """
    if all(loops.can_take(x) for x in (q, k, v, p, r) if x is not None):
        return native.attend(q, k, v, p, r, dropped, _CPU_QUERIES)
    parts = [t if t is None else t.to(v.dtype).contiguous() for t in (q, k, v, p, r)]
    with torch.autocast(v.device.type, enabled=False):
        return _Attend.apply(*parts, *dropped)


def _matmul(a: Tensor, b: Tensor) -> Tensor:
    """Multiply matrices, by oneDNN where it is quicker. PyTorch has no public way to ask for it."""
    if suits_onednn(a) and hasattr(torch.ops.mkldnn, "_linear_pointwise"):
        return torch.ops.mkldnn._linear_pointwise(a, b.T, None, "none", [], "")
    return a @ b


def _distances(rows: slice, length: int) -> slice:
    """Select the rows of `r` that these queries meet."""
    return slice(length - rows.stop, 2 * length - 1 - rows.start)


def _drop(weights: Tensor, positions: Tensor) -> Tensor:
    return weights.view(-1).index_fill_(0, positions, 0).view_as(weights)


class _Attend(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        q, k, v, p, r, *dropped = inputs
        out, softmaxes = torch.empty_like(v), []
        for block, index in enumerate(blocks(q)):
            sample, head, rows = index
            logits = _matmul(q[index], k[sample, head].mT)
            if r is not None:
                logits += by_key(_matmul(p[index], r[head, _distances(rows, q.shape[2])].mT))
            weights = logits.softmax(-1)
            if any(ctx.needs_input_grad):
                softmaxes.append(weights)
            if dropped:
                weights = _drop(logits.copy_(weights), dropped[block])
            out[index] = _matmul(weights, v[sample, head])
        ctx.save_for_backward(out, q, k, v, p, r, *softmaxes, *dropped)
        ctx.blocks = len(softmaxes)
        return out

    @staticmethod
    @last_derivative
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        out, q, k, v, p, r, *rest = ctx.saved_tensors
        softmaxes, dropped = rest[: ctx.blocks], rest[ctx.blocks :]
        grad = grad.contiguous()
        shared = (grad * out).sum(-1, keepdim=True)  # The softmax's term that a row shares.
        grad_q = torch.empty_like(q)
        grad_p = None if r is None else torch.empty_like(p)
        # Sums over blocks are kept transposed, as the products are quicker that way round.
        grad_k, grad_v, grad_r = (_transposed_zeros(t) for t in (k, v, q[:0] if r is None else r))
        band = q.new_zeros(0, 0)
        for block, index in enumerate(blocks(q)):
            sample, head, rows = index
            weights = softmaxes[block]
            grad_weights = _matmul(grad[index], v[sample, head].mT)
            if dropped:
                _drop(grad_weights, dropped[block])
            grad_logits = grad_weights.sub_(shared[index]).mul_(weights)
            grad_q[index] = _matmul(grad_logits, k[sample, head])
            grad_k[sample, head].add_(_matmul(q[index].mT, grad_logits))
            if grad_p is not None:
                near = _distances(rows, q.shape[2])
                if band.shape[-2] != weights.shape[-2]:  # Its corners stay 0 from block to block.
                    band = q.new_zeros(*weights.shape[:-1], near.stop - near.start)
                by_key(band).copy_(grad_logits)
                grad_p[index] = _matmul(band, r[head, near])
                own = grad_r[head, :, near]
                own.add_(_matmul(p[index].mT, band).sum_to_size(own.shape))
            if dropped:
                weights = _drop(grad_logits.copy_(weights), dropped[block])
            grad_v[sample, head].add_(_matmul(grad[index].mT, weights))
        grads = grad_q, grad_k.mT, grad_v.mT, grad_p, None if r is None else grad_r.mT
        return grads + (None,) * len(dropped)


def _transposed_zeros(like: Tensor) -> Tensor:
    return at_least_float32(like.new_zeros(like.mT.shape))
