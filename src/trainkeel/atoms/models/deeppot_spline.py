"""DeepPot-SE's fast path: the embedding as a spline.

The embedding is a function of one scalar, so G(s) = sum over k of B_k(s) C_k, with B-splines B
that have no parameters and coefficients C fitted to the net at a few hundred nodes. Then

    A = T C,  where  T[c, atom, k] = sum over neighbours of R_c B_k

is pure geometry. Autograd runs from T to the energy; the step from dE/dT to the pair vectors is
written out below. No net is evaluated for any pair, and no pair is differentiated twice.
"""

import math

import torch
from torch import Tensor

from trainkeel.atoms.graph import Graph
from trainkeel.atoms.models.deeppot import DeepPot
from trainkeel.atoms.models.potential import energies_and_gradient

ORDER = 6  # quintic: each pair touches six coefficients
#: Knots are even in log(1 + s / KNEE): nearly even in s, but sparser for very close pairs.
KNEE = 3.0


def _polynomials() -> Tensor:
    """(2, ORDER, ORDER): from powers of the place in an interval to the B-splines and slopes."""
    n = ORDER - 1

    def coefficient(j: int, power: int) -> float:
        terms = (
            (-1) ** (i - j) * math.comb(ORDER, i - j) * (n - i) ** (n - power)
            for i in range(j, ORDER)
        )
        return math.comb(n, power) * sum(terms) / math.factorial(n)

    table = [[coefficient(j, power) for power in range(ORDER)] for j in range(ORDER)]
    values = torch.tensor(table, dtype=torch.float64)
    return torch.stack([values, (values * torch.arange(ORDER)).roll(-1, dims=1)])


class SplinePath:
    """Covers distances from `shortest` to the cutoff with `intervals` pieces."""

    def __init__(self, model: DeepPot, shortest: float, intervals: int) -> None:
        self.model = model
        self.shortest = shortest
        self.intervals = intervals
        self.size = intervals + ORDER - 1
        self.dtype = getattr(torch, model.config.embedding.precision)
        self.stretch = intervals / math.log1p(1 / (shortest + model.config.protection) / KNEE)

        # Least squares on two nodes an interval needs no rule for the ends.
        self.polynomials = _polynomials()
        places = torch.linspace(0, intervals, 2 * intervals + ORDER, dtype=torch.float64)
        columns, values, _ = self._basis(places)
        design = places.new_zeros(self.size, len(places)).scatter(0, columns, values)
        device = model.offsets.device
        self.solver = torch.linalg.pinv(design.T).to(device)
        self.nodes = (KNEE * torch.expm1(places / self.stretch)).to(device)
        self.polynomials = self.polynomials.to(device)

    def __call__(self, graph: Graph) -> tuple[Tensor, Tensor] | None:
        """As `Potential.energies_and_gradient`, or None if a pair is closer than is covered."""
        model, count = self.model, len(self.model.elements)
        vectors = graph.vectors.T.contiguous()  # pairs on the last axis, where SIMD works
        r = vectors.square().sum(dim=0).sqrt()
        if (r < self.shortest).any():
            return None

        centre, neighbour = graph.types[graph.centre], graph.types[graph.neighbour]
        weight, weight_slope = model.switch(r)
        inverse = 1 / (r + model.config.protection)
        s = weight * inverse
        s_slope = (weight_slope - s) * inverse
        radial, angular = (
            (model.sees / model.deviation[:, c, None]).flatten()[centre * count + neighbour]
            for c in (0, 1)
        )
        h = angular * s * inverse  # the last three numbers of a row are h times the vector
        h_slope = angular * (s_slope - s * inverse) * inverse
        rows = torch.cat([(radial * (s - model.mean[:, 0][centre]))[None], h * vectors])
        columns, basis, basis_slope = self._basis(self.stretch * torch.log1p(s / KNEE))
        basis_slope *= self.stretch * s_slope / (KNEE + s)

        # T has its atoms in order of element, so that each element's are one slice.
        order = graph.types.argsort(stable=True)
        place = order.argsort()
        index = (columns + (place[graph.centre] * count + neighbour) * self.size).flatten()
        rows, basis, basis_slope = (x.to(self.dtype) for x in (rows, basis, basis_slope))
        sums = self._empty_slot_sums(graph, order)
        for c in range(4):
            sums[c].view(-1).scatter_add_(0, index, (basis * rows[c]).flatten())

        energies, gradient = energies_and_gradient(lambda t: self._energies(graph, t), sums)

        by_row, by_distance = [], torch.zeros_like(r)
        for c, by_sum in enumerate(gradient.unbind()):
            touched = by_sum.flatten().gather(0, index).view_as(basis)
            by_row.append((touched * basis).sum(dim=0))
            by_distance = by_distance + (touched * basis_slope).sum(dim=0) * rows[c]
        by_direction = torch.stack(by_row[1:])
        by_distance = by_distance + by_row[0] * (radial * s_slope)
        by_distance = by_distance + (by_direction * vectors).sum(dim=0) * h_slope
        return energies[place], (by_direction * h + by_distance * (vectors / r)).T

    def _basis(self, places: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Each (ORDER, places): which B-splines are not zero, their values and their slopes."""
        interval = places.floor().clamp(0, self.intervals - 1)
        within = places - interval
        powers = [torch.ones_like(within)]
        while len(powers) < ORDER:
            powers.append(powers[-1] * within)
        values, slopes = self.polynomials @ torch.stack(powers)
        return interval.long() + torch.arange(ORDER, device=places.device)[:, None], values, slopes

    def _empty_slot_sums(self, graph: Graph, order: Tensor) -> Tensor:
        """(4, atoms, elements, size): T of the empty slots alone, which sit at s = 0."""
        model = self.model
        row = (-model.mean[:, 0] / model.deviation[:, 0])[graph.types, None]
        empty = (row * model.empty_slots(graph))[order]
        sums = empty.new_zeros(4, *empty.shape, self.size, dtype=self.dtype)
        sums[0, ..., :ORDER] = empty[..., None] * self.polynomials[0, :, 0]
        return sums

    def tables(self, centres: list[int]) -> Tensor:
        """(centres, elements, size, M): the coefficients C, over the number of slots."""
        values = self.embeddings(centres, self.nodes)
        return (self.solver / self.model.slots @ values.double()).to(self.dtype)

    def embeddings(self, centres: list[int], s: Tensor) -> Tensor:
        """(centres, elements, len(s), M): the nets themselves."""
        model = self.model
        inputs = (s - model.mean[centres, :1]) / model.deviation[centres, :1]
        # A net that all centres share runs once for them all.
        if model.config.one_side:
            values = [model.embed(0, u, inputs[..., None]) for u in range(len(model.elements))]
        else:
            values = [
                torch.stack(
                    [model.embed(t, u, x[:, None]) for t, x in zip(centres, inputs, strict=True)]
                )
                for u in range(len(model.elements))
            ]
        return torch.stack(values, dim=1)

    def _energies(self, graph: Graph, sums: Tensor) -> Tensor:
        groups = dict(self.model.atoms_by_element(graph))
        blocks = sums.flatten(2).transpose(0, 1).split([len(atoms) for atoms in groups.values()])
        return torch.cat(
            [
                self.model.fit(t, block.contiguous() @ table.flatten(0, 1))
                for t, block, table in zip(groups, blocks, self.tables(list(groups)), strict=True)
            ]
        )
