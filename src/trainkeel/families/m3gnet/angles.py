"""M3GNet's three-body sum t_ij, whose formula is in `layers`."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor, nn

from trainkeel.atoms.segments import Segments
from trainkeel.families.m3gnet import basis
from trainkeel.families.m3gnet.config import M3GNetConfig
from trainkeel.families.m3gnet.fast import triplets
from trainkeel.families.m3gnet.graph import AngleGraph, Links


class AngleBasis(nn.Module):
    """Expands the short bonds of a graph into what every block's three-body sum needs."""

    spread: Tensor  # (max_l * max_n, max_l² * max_n) repeats the column (l, n) for every m
    repeat: Tensor  # (max_l², max_l² * max_n) repeats the column (l, m) for every n

    def __init__(self, config: M3GNetConfig) -> None:
        super().__init__()
        self.degrees, self.zeros, self.cutoff = config.max_l, config.max_n, config.threebody_cutoff
        self.radial = basis.bessel_basis(config.max_l, config.max_n, config.cutoff)
        self.harmonics = basis.Harmonics(config.max_l)
        dtype, degree = getattr(torch, config.precision), torch.arange(config.max_l**2).sqrt()
        by_degree = nn.functional.one_hot(degree.long()).T.contiguous()
        spread = by_degree.kron(torch.eye(config.max_n, dtype=dtype))
        repeat = torch.eye(len(degree), dtype=dtype).repeat_interleave(config.max_n, dim=1)
        self.register_buffer("spread", spread, persistent=False)
        self.register_buffer("repeat", repeat, persistent=False)

    def forward(self, graph: AngleGraph, links: Links, lengths: Tensor) -> "Angles":
        """Expand a graph, whose bonds have these `lengths`, (n_bonds, 1) in Å."""
        short, n_atoms, dtype = links.short, links.centres.count, self.spread.dtype
        vectors, lengths = short.spread(graph.vectors), short.spread(lengths)
        return Angles(
            self,
            Segments(short.spread(graph.centre), n_atoms, is_sorted=True),
            Segments(short.spread(graph.neighbour), n_atoms),
            (vectors / lengths).to(dtype),
            basis.envelope(lengths, self.cutoff).to(dtype),
            self.radial(lengths, dtype),
        )


@dataclass(frozen=True, eq=False)
class Angles:
    """The short bonds' geometry. Both sums take the atoms' gates, (n_atoms, max_l * max_n)."""

    basis: AngleBasis
    centres: Segments
    neighbours: Segments
    directions: Tensor  # (n_short, 3) unit vectors
    envelope: Tensor  # (n_short, 1) f_c
    radial: Tensor  # (n_short, max_l * max_n) j_l, normalised

    def sum_over_triplets(self, gates: Tensor) -> Tensor:
        """Compute t_ij, (n_short, max_l * max_n), by its definition."""
        first, second = _triplets(self.centres.index)
        cosines = (self.directions[first] * self.directions[second]).sum(dim=1)
        degrees = self.basis.degrees
        angular = basis.legendre(cosines, degrees).repeat_interleave(gates.shape[1] // degrees, 1)
        terms = (self.envelope * self.radial * self.neighbours.spread(gates))[second] * angular
        return Segments(first, len(self.radial), is_sorted=True).sum(terms) * self.envelope

    def sum_over_bonds(self, gates: Tensor) -> Tensor:
        """Compute the same t_ij without forming any triplet.

        By the addition theorem, P_l(cos θ_jik) = Σ_m Y_lm(r_ij) Y_lm(r_ik). So the sum over k is
        taken once for each atom i, and each bond then subtracts its term with k = j.
        """
        if self._loops:
            return self._loops.sum(self._angular, self.radial * self.neighbours.spread(gates))
        of_j, of_k = self._factors
        terms = of_k * self.neighbours.spread(gates @ self.basis.spread)
        others = self.centres.spread(self.centres.sum(terms)) - terms
        return (of_j * others) @ self.basis.spread.T

    @cached_property
    def _loops(self) -> triplets.Triplets | None:
        loops = triplets.library(self.basis.degrees, self.basis.zeros)
        return triplets.Triplets(loops, self.centres) if loops.can_take(self.radial) else None

    @cached_property
    def _angular(self) -> Tensor:
        """f_c Y_lm, (n_short, max_l²)."""
        return self.basis.harmonics(self.directions) * self.envelope

    @cached_property
    def _factors(self) -> tuple[Tensor, Tensor]:
        """What a bond brings to a triplet as j and as k, each (n_short, max_l² * max_n)."""
        angular = self._angular @ self.basis.repeat
        return angular, angular * (self.radial @ self.basis.spread)


def _triplets(centre: Tensor) -> tuple[Tensor, Tensor]:
    """List every ordered pair of different bonds that share a centre. `centre` must be sorted."""
    start = torch.searchsorted(centre, centre)
    count = torch.searchsorted(centre, centre, right=True) - start
    first = torch.repeat_interleave(count)
    shift = start + count - count.cumsum(0)
    second = torch.arange(len(first), device=first.device) + shift[first]
    return first[first != second], second[first != second]
