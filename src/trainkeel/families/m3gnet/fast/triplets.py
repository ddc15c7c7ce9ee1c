"""The contraction in M3GNet's three-body sum, on a CPU. The loops are in triplets.c.

Over the other short bonds k of bond j's centre, and for each degree l, it is

    out[j, b] = Σ_k≠j Σ_a p[j, a] q[k, a] x[k, b]

where a counts the orders m and b the zeros n, or the other way round. Each of its gradients is
such a sum again, so it has every derivative.
"""

from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from trainkeel.atoms.segments import Segments
from trainkeel.kernels.layers import threads_for
from trainkeel.kernels.library import Library, wanted_gradients


@cache
def library(degrees: int, radials: int) -> Library:
    """Give the loops for a model with this `max_l` and `max_n`."""
    return Library(Path(__file__).with_suffix(".c"), DEGREES=degrees, RADIALS=radials)


class Triplets:
    """The short bonds of one graph, which `centres` groups in ascending order."""

    def __init__(self, loops: Library, centres: Segments) -> None:
        atoms = torch.arange(centres.count + 1, device="cpu")
        starts = torch.searchsorted(centres.index, atoms)
        self.loops, self.groups = loops, (centres.count, threads_for(len(centres.index)), starts)

    def sum(self, harmonics: Tensor, x: Tensor) -> Tensor:
        """Compute the sum with the harmonics, (n_short, max_l²), as both p and q."""
        return _Sum.apply(self, True, harmonics, harmonics, x)


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, triplets: Triplets, by_order: bool, *factors: Tensor) -> Tensor:
        ctx.triplets, ctx.by_order = triplets, by_order
        ctx.save_for_backward(*factors)
        p, q, x = (factor.contiguous() for factor in factors)
        out = torch.empty_like(x)
        triplets.loops.run("sum_over_others", triplets.groups, by_order, p, q, x, out)
        return out

    @staticmethod
    def backward(ctx: Any, y: Tensor) -> tuple[Tensor | None, ...]:
        (p, q, x), same, other = ctx.saved_tensors, ctx.by_order, not ctx.by_order
        sums = (other, y, x, q), (other, x, y, p), (same, q, p, y)
        by_factors = (
            _Sum.apply(ctx.triplets, *arguments) if is_wanted else None
            for is_wanted, arguments in zip(wanted_gradients(ctx), sums, strict=True)
        )
        return None, None, *by_factors
