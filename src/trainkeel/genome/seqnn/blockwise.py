"""Attention with relative positions, a block of queries at a time.

A block's logits stay in the cache, and the backward pass computes them again instead of keeping
them. A block of c queries meets only length + c - 1 of the 2 length - 1 distances, which nearly
halves the position term. PyTorch's fused attention could take that term only as a whole
(length, length) mask, and on a CPU it has no dropout.
"""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from trainkeel.genome.seqnn.layers import at_least_single, chunk_factor

_QUERIES = 128


def blocks(q: Tensor) -> Iterator[tuple[int, slice]]:
    """A sample and its queries, for (batch, heads, length, size)."""
    batch, _, length, _ = q.shape
    step = _QUERIES * chunk_factor(q)
    for sample in range(batch):
        for start in range(0, length, step):
            yield sample, slice(start, min(start + step, length))


def draw_dropped(q: Tensor, rate: float) -> list[Tensor]:
    """For each block, the flat places of the attention weights to drop.

    A Poisson number of uniform hits leaves each place untouched with probability 1 - rate,
    independently. At the usual 5% that takes a twentieth of the draws that a mask does.
    """
    _, heads, length, _ = q.shape
    sizes = [heads * (rows.stop - rows.start) * length for _, rows in blocks(q)]
    means = torch.tensor(sizes, dtype=torch.float64, device="cpu") * -math.log1p(-rate)
    counts = torch.poisson(means).long().tolist()
    return [torch.randint(s, (n,), device=q.device) for s, n in zip(sizes, counts, strict=True)]


def by_key(band: Tensor) -> Tensor:
    """A view of (..., queries, distances) as (..., queries, keys). Each row starts one earlier."""
    *_, queries, distances = band.shape
    shape = *band.shape[:-1], distances - queries + 1
    strides = *band.stride()[:-2], band.stride(-2) - 1, 1
    return band.as_strided(shape, strides, band.storage_offset() + queries - 1)


def attend(
    q: Tensor, k: Tensor, v: Tensor, p: Tensor | None, r: Tensor | None, dropped: list[Tensor]
) -> Tensor:
    """Values weighted by softmax(q·k + p·r), less the dropped weights and not rescaled.

    q, k, v and p are (batch, heads, length, size), and r is (heads, 2 length - 1, size).
    """
    parts = (t if t is None else t.to(v.dtype).contiguous() for t in (q, k, v, p, r))
    with torch.autocast(v.device.type, enabled=False):
        return _Attend.apply(*parts, *dropped)


def _distances(rows: slice, length: int) -> slice:
    return slice(length - rows.stop, 2 * length - 1 - rows.start)


def _weights(q: Tensor, k: Tensor, p: Any, r: Tensor | None, sample: int, rows: slice) -> Tensor:
    if r is None:
        return (q[sample, :, rows] @ k[sample].mT).softmax(-1)
    band = p[sample, :, rows] @ r[:, _distances(rows, k.shape[2])].mT
    return torch.baddbmm(by_key(band), q[sample, :, rows], k[sample].mT).softmax(-1)


def _drop(weights: Tensor, dropped: Any, block: int) -> Tensor:
    if dropped:
        weights.view(-1).index_fill_(0, dropped[block], 0)
    return weights


class _Attend(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        q, k, v, p, r, *dropped = inputs
        out = torch.empty_like(v)
        for block, (sample, rows) in enumerate(blocks(q)):
            weights = _weights(q, k, p, r, sample, rows)
            out[sample, :, rows] = _drop(weights, dropped, block) @ v[sample]
        ctx.save_for_backward(out, *inputs)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        out, q, k, v, p, r, *dropped = ctx.saved_tensors
        _, heads, length, _ = q.shape
        grad = grad.contiguous()
        shared = (grad * out).sum(-1, keepdim=True)  # the softmax's term common to a row
        by_q, by_p = torch.empty_like(q), None if r is None else torch.empty_like(p)
        # Sums over blocks are kept transposed, as the products are quicker that way round.
        by_k, by_v, by_r = (_transposed_zeros(t) for t in (k, v, q[:0] if r is None else r))
        for block, (sample, rows) in enumerate(blocks(q)):
            here, near = (sample, slice(None), rows), _distances(rows, length)
            weights = _weights(q, k, p, r, sample, rows)
            by_weights = _drop(grad[here] @ v[sample].mT, dropped, block).sub_(shared[here])
            band = q.new_zeros(heads, weights.shape[1], near.stop - near.start)
            by_logits = torch.mul(by_weights, weights, out=by_key(band))
            by_q[here] = by_logits @ k[sample]
            by_k[sample] += q[here].mT @ by_logits
            by_v[sample] += grad[here].mT @ _drop(weights, dropped, block)
            if by_p is not None:
                by_p[here] = band @ r[:, near]
                by_r[..., near] += p[here].mT @ band
        return by_q, by_k.mT, by_v.mT, by_p, None if r is None else by_r.mT, *[None] * len(dropped)


def _transposed_zeros(like: Tensor) -> Tensor:
    return at_least_single(like.new_zeros(like.mT.shape))
