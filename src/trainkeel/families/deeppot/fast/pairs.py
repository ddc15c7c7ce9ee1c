"""The spline's work on each pair: adding it to the sums T, and going from ∂E/∂T to ∂E/∂r_ij.

T is (n_rows, 4, n_elements, basis.size), with a row for each atom and for any padding. On a CPU the
loops of pairs.c do the work, and elsewhere PyTorch does.
"""

import math
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from trainkeel.atoms.segments import Segments
from trainkeel.families.deeppot.fast.basis import KNEE, ORDER, Basis
from trainkeel.families.deeppot.fast.layout import ArrangedGraph
from trainkeel.families.deeppot.network import DeepPotNetwork
from trainkeel.kernels.library import Library, last_derivative, struct

_LIBRARY = Library(Path(__file__).with_suffix(".c"), torch.float64, ORDER=ORDER)


class TorchPairs:
    """A graph's pairs in the spline's basis, with PyTorch's operations on any device."""

    def __init__(self, model: DeepPotNetwork, basis: Basis, graph: ArrangedGraph) -> None:
        self.shape = len(graph.atoms), len(model.elements), basis.size, 4
        r = graph.vectors.norm(dim=1, keepdim=True)
        self.units = graph.vectors / r
        weight, weight_slope = model.switch(r)
        shifted = r + model.config.protection
        s = weight / shifted
        s_slope = (weight_slope - s) / shifted
        h = s / shifted  # R[1:] is h times the vector, before it is standardised

        centre, neighbour = graph.types[graph.centre], graph.types[graph.neighbour]
        scales = (model.sees[..., None] / model.deviation[:, None])[centre, neighbour]
        self.rows = scales * torch.cat([s - model.mean[centre, :1], h * graph.vectors], dim=1)
        # R changes by these slopes as the distance does, and by h as the vector itself does.
        h_slope = (s_slope - h) / shifted
        self.slopes = scales * torch.cat([s_slope, h_slope * graph.vectors], dim=1)
        self.h = scales[:, 1:] * h

        columns, self.basis, by_s = basis.at(s[:, 0])
        self.basis_slope = by_s * s_slope
        blocks = neighbour.add(graph.rows[graph.centre], alpha=len(model.elements))
        places = columns.add(blocks[:, None], alpha=basis.size)
        self.places = Segments(places.flatten(), math.prod(self.shape[:3]))

    def sums(self) -> Tensor:
        """Compute T, the sum of every pair's R ⊗ B."""
        terms = self.basis[:, :, None] * self.rows[:, None]
        return self.places.sum(terms.flatten(0, 1)).view(self.shape).movedim(3, 1).contiguous()

    def by_vectors(self, by_sums: Tensor) -> Tensor:
        """Compute ∂E/∂r_ij, (n_pairs, 3), from ∂E/∂T by the chain rule."""
        touched = self.places.spread(by_sums.movedim(1, 3).reshape(-1, 4)).view(-1, ORDER, 4)
        by_row = (touched * self.basis[:, :, None]).sum(dim=1)
        through_basis = (touched * self.basis_slope[:, :, None]).sum(dim=1) * self.rows
        by_distance = torch.addcmul(through_basis, by_row, self.slopes).sum(dim=1, keepdim=True)
        return torch.addcmul(by_row[:, 1:] * self.h, by_distance, self.units)


class CPairs:
    """The same as `TorchPairs`, with the loops of pairs.c on a CPU."""

    def __init__(self, model: DeepPotNetwork, basis: Basis, graph: ArrangedGraph) -> None:
        config, self.count = model.config, len(graph.centre)
        self.shape = len(graph.atoms), 4, len(model.elements), basis.size
        constants = config.cutoff, config.smooth_from, config.protection, basis.stretch, KNEE
        indices = graph.centre, graph.neighbour, graph.types, graph.rows
        numbers = graph.vectors, model.mean, model.deviation, model.sees, basis.polynomials[0].T
        # The C struct holds only pointers, so the tensors must be kept alive here.
        self._kept = [index.long().contiguous() for index in indices]
        self._kept += [values.double().contiguous() for values in numbers]
        self._kept.append(torch.tensor(constants, dtype=torch.float64))
        self._pairs = struct([self.count, len(model.elements), basis.size, *self._kept])

    def sums(self) -> Tensor:
        return self.run("add_sums", torch.zeros(self.shape, dtype=torch.float64))

    def by_vectors(self, by_sums: Tensor) -> Tensor:
        return _ByVectors.apply(self, by_sums)

    def run(self, name: str, *tensors: Tensor) -> Tensor:
        """Call a function of pairs.c, and return the last tensor, to which it writes."""
        _LIBRARY.run(name, self._pairs, *tensors)
        return tensors[-1]


def expand(model: DeepPotNetwork, basis: Basis, graph: ArrangedGraph) -> TorchPairs | CPairs:
    """Expand a graph's pairs in the basis, in C where that is possible."""
    return (CPairs if _LIBRARY.can_take(graph.vectors) else TorchPairs)(model, basis, graph)


class _ByVectors(torch.autograd.Function):
    """The map from ∂E/∂T to ∂E/∂r_ij. It is linear, so its backward pass is its transpose."""

    @staticmethod
    def forward(ctx: Any, pairs: CPairs, by_sums: Tensor) -> Tensor:
        ctx.pairs = pairs
        return pairs.run("pull", by_sums.contiguous(), by_sums.new_empty(pairs.count, 3))

    @staticmethod
    @last_derivative
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, Tensor]:
        moved = gradient.new_zeros(ctx.pairs.shape)
        return None, ctx.pairs.run("push", gradient.contiguous(), moved)
