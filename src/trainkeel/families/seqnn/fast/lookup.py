"""The first convolution as a look-up, fused with its pool.

Over one-hot bases, four neighbouring taps of a kernel can give only 5⁴ results. A position is
therefore a sum of a few rows from small tables. The pool is taken a chunk at a time, so the
network's largest tensor never exists, in the forward pass or in the backward pass.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.nn.grad import conv2d_weight

from trainkeel.families.seqnn.fast.kernels import as_image, as_sequence, chunk_factor
from trainkeel.families.seqnn.fast.native import lookup as native
from trainkeel.families.seqnn.fast.native.loops import WORD, WORDS
from trainkeel.families.seqnn.layers import same_padding
from trainkeel.genome.window_stats import N
from trainkeel.kernels.library import last_derivative

#: The position of the maximum in its window is kept in a byte.
LARGEST_POOL = 256
#: The size of a chunk before the pool.
_CHUNK_VALUES = 2**19


def one_hot(bases: Tensor, dtype: torch.dtype) -> Tensor:
    """Turn (..., length) codes into (..., length, 4). N becomes four zeros."""
    return F.embedding(bases.int(), torch.eye(5, 4, dtype=dtype, device=bases.device))


def look_up(bases: Tensor, weight: Tensor, bias: Tensor | None, pool: int) -> Tensor:
    """Convolve (batch, length) codes, then take the maximum of each `pool` positions."""
    device = bases.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else weight.dtype
    # N is four zeros, so it serves as padding.
    padded = F.pad(bases, same_padding(bases.shape[1], weight.shape[2], 1), value=N)
    needs_grad = torch.is_grad_enabled() and weight.requires_grad
    if native.can_take(bases, weight, bias):
        words = _words(padded, weight.shape[2])
        return native.look_up(words, _tables(weight, bias), bases.shape[1] // pool, pool)
    with torch.autocast(device, enabled=False):
        return _LookUp.apply(padded, weight, bias, pool, dtype, needs_grad)


def _tables(weight: Tensor, bias: Tensor | None) -> Tensor:
    """Compute what each word adds at each place in the kernel: (words × 625, channels)."""
    codes = torch.arange(5, device=weight.device)
    words = one_hot(torch.cartesian_prod(*[codes] * WORD), weight.dtype)
    taps = F.pad(weight, (0, -weight.shape[2] % WORD)).unflatten(2, (-1, WORD))
    tables = torch.einsum("wtb,cbpt->pwc", words, taps).flatten(0, 1).contiguous()
    if bias is not None:
        tables[:WORDS] += bias
    return tables


def _words(padded: Tensor, width: int) -> Tensor:
    """Number the word that starts at each position of (batch, length) codes."""
    codes = F.pad(padded, (0, -width % WORD), value=N).short()
    pairs = torch.add(codes[:, 1:], codes[:, :-1], alpha=5)
    return torch.add(pairs[:, 2:], pairs[:, :-2], alpha=25)


def _rows(words: Tensor, width: int, positions: slice) -> Tensor:
    """Find the rows of the tables that these positions add up: (batch × positions, words)."""
    taps = enumerate(range(0, width, WORD))
    rows = [words[:, tap:][:, positions].int() + n * WORDS for n, tap in taps]
    return torch.stack(rows, dim=2).flatten(0, 1)


def _chunks(out: Tensor, pool: int) -> Iterator[tuple[slice, slice]]:
    """Yield each chunk's positions after the pool, and before it."""
    batch, bins, channels = out.shape
    step = max(_CHUNK_VALUES * chunk_factor(out) ** 2 // (max(batch, 1) * pool * channels), 1)
    for start in range(0, bins, step):
        stop = min(start + step, bins)
        yield slice(start, stop), slice(start * pool, stop * pool)


class _LookUp(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        padded: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        pool: int,
        dtype: torch.dtype,
        needs_grad: bool,
    ) -> Tensor:
        channels, _, width = weight.shape
        tables, words = _tables(weight, bias), _words(padded, width)
        shape = len(padded), (padded.shape[1] - width + 1) // pool, channels
        out = weight.new_empty(shape, dtype=dtype)
        argmax = torch.empty_like(out, dtype=torch.uint8) if needs_grad and pool > 1 else None
        for after, before in _chunks(out, pool):
            sums = F.embedding_bag(_rows(words, width, before), tables, mode="sum")
            windows, chunk = sums.unflatten(0, (-1, pool)), out[:, after]
            if argmax is None:
                chunk.copy_(windows.amax(1).view_as(chunk))
            else:
                best, place = F.max_pool2d(as_image(windows), (1, pool), return_indices=True)
                chunk.copy_(as_sequence(best).view_as(chunk))
                argmax[:, after] = as_sequence(place).view_as(chunk)
        ctx.save_for_backward(padded, weight, argmax)
        ctx.pool = pool
        return out

    @staticmethod
    @last_derivative
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        padded, weight, argmax = ctx.saved_tensors
        width = weight.shape[2]
        grad_bias = grad.sum((0, 1), dtype=weight.dtype) if ctx.needs_input_grad[2] else None
        if not ctx.needs_input_grad[1]:
            return None, None, grad_bias, None, None, None
        total = torch.zeros_like(weight).unsqueeze(2)
        places = torch.arange(ctx.pool, device=grad.device).to(torch.uint8)[:, None]
        for after, before in _chunks(grad, ctx.pool):
            chunk = grad[:, after, None].to(weight.dtype)
            if argmax is not None:
                chunk = chunk * (argmax[:, after, None] == places).view(torch.uint8)
            bases = one_hot(padded[:, before.start : before.stop + width - 1], weight.dtype)
            total += conv2d_weight(as_image(bases), total.shape, as_image(chunk.flatten(1, 2)))
        return None, total.squeeze(2), grad_bias, None, None, None
