"""M3GNet's layers, from a graph to each atom's features.

The features of an atom are v_i and those of a bond e_ij, each with `width` numbers. They start
from the atom's element and from the bond's radial basis h_ij. Each block then updates them:

    t_ij  = f_c(r_ij) Σ_k≠j f_c(r_ik) j_l(z_ln r_ik / r_c) Y_l(θ_jik) sigmoid(W v_k + b)_ln
    e_ij += φ_t(t_ij)
    e_ij += φ_e(v_i ⊕ v_j ⊕ e_ij) W_e h_ij
    v_i  += Σ_j φ_v(v_i ⊕ v_j ⊕ e_ij) swish(W_v h_ij)

Each φ is a gated net, and ⊕ concatenates. The three-body sum t_ij has a column for each degree l
and each zero z_ln of the spherical Bessel function j_l. It covers only the short bonds, those
within the three-body cutoff, at which the envelope f_c falls to zero. r_c is the bond cutoff.
"""

from collections.abc import Sequence
from typing import cast

import torch
from torch import Tensor, nn
from torch.nn.functional import silu

from trainkeel.atoms.nn.layers import Activation, Stack, dense, full_precision
from trainkeel.atoms.nn.periodic_table import element_table
from trainkeel.families.m3gnet import basis
from trainkeel.families.m3gnet.angles import AngleBasis, Angles
from trainkeel.families.m3gnet.config import M3GNetConfig
from trainkeel.families.m3gnet.fast import gated
from trainkeel.families.m3gnet.fast.activations import gate, swish
from trainkeel.families.m3gnet.graph import AngleGraph, Links

#: The bond basis is about 0.05. Without this gain on its weights, the elements' features drown
#: out the geometry, and training starts on a long plateau.
_RADIAL_GAIN = 5


class Gated(nn.Module):
    """The gated net φ(x) = main(x) gate(x). Both have the same `widths`; the gate ends in 0..1."""

    def __init__(self, widths: Sequence[int], last: Activation = silu, bias: bool = True) -> None:
        super().__init__()
        self.main = Stack(widths, silu, last, bias)
        self.gate = Stack(widths, silu, torch.sigmoid, bias)

    def forward(self, inputs: Tensor) -> Tensor:
        """Map (..., widths[0]) to (..., widths[-1])."""
        return self.main(inputs) * self.gate(inputs)

    def layers(self, depth: int) -> list[nn.Linear]:
        """Return the layer at this depth of `main`, and that of `gate`."""
        return cast(list[nn.Linear], [self.main[depth], self.gate[depth]])

    def joined(self, inputs: Tensor) -> Tensor:
        """Compute `forward` of (n, widths[0]), with one product for both branches of each layer."""
        main, gate = self.layers(0)
        bias = None if main.bias is None else torch.cat([main.bias, gate.bias])
        weight = torch.cat([main.weight, gate.weight])
        return self.after_first(nn.functional.linear(inputs, weight, bias))

    def after_first(self, hidden: Tensor) -> Tensor:
        """Finish `joined`, from the first layer's two outputs side by side, (n, 2 * widths[1])."""
        branches = hidden.unflatten(1, (2, -1)).transpose(0, 1)
        for depth in range(1, len(self.main)):
            weights = torch.stack([layer.weight for layer in self.layers(depth)])
            biases = torch.stack([layer.bias for layer in self.layers(depth)])
            branches = torch.baddbmm(biases[:, None], swish(branches), weights.mT)
        if self.main.last is silu:
            return gate(branches)
        values, gates = branches.unbind()
        return self.main.last(values) * gates.sigmoid()


class Block(nn.Module):
    """One round of message passing: from angles to bonds, and from bonds to atoms."""

    def __init__(self, config: M3GNetConfig) -> None:
        super().__init__()
        width, columns = config.width, config.max_l * config.max_n
        self.angle_gate = dense(width, columns)
        self.angle_update = Gated([columns, width], bias=False)
        for weight in self.angle_update.parameters():
            weight.data *= _RADIAL_GAIN * 1.6
        self.bond_update = Gated([3 * width, width, width])
        self.bond_weight = dense(config.max_n, width, bias=False, gain=_RADIAL_GAIN)
        self.atom_update = Gated([3 * width, width, width])
        self.atom_weight = dense(config.max_n, width, bias=False, gain=_RADIAL_GAIN)

    def forward(
        self, v: Tensor, e: Tensor, h: Tensor, links: Links, angles: Angles
    ) -> tuple[Tensor, Tensor]:
        """Update v, (n_atoms, width), and e, (n_bonds, width). The basis h is (n_bonds, max_n)."""
        with full_precision(v):
            t = angles.sum_over_triplets(self.angle_gate(v).sigmoid())
        ends = links.centres.spread(v), links.neighbours.spread(v)
        e = e + links.short.sum(self.angle_update(t))
        e = e + self.bond_update(torch.cat([*ends, e], dim=1)) * self.bond_weight(h)
        messages = self.atom_update(torch.cat([*ends, e], dim=1)) * silu(self.atom_weight(h))
        return v + links.centres.sum(messages.to(v)), e

    def joined(
        self, v: Tensor, e: Tensor, scales: Sequence[Tensor], links: Links, angles: Angles
    ) -> tuple[Tensor, Tensor]:
        """Compute `forward` in few operations, given the `scales` W_e h and swish(W_v h)."""
        w_centre, w_neighbour, w_bond, bias = self._first_layers()
        ends = links.centres.spread(nn.functional.linear(v, w_centre, bias))
        ends = ends + links.neighbours.spread(nn.functional.linear(v, w_neighbour))
        (bond_ends, atom_ends), (w_e, w_v) = ends.chunk(2, dim=1), w_bond.chunk(2)
        e = e + links.short.sum(self.angle_update.joined(self.three_body(v, angles)))
        e = e + self.bond_update.after_first(bond_ends.addmm(e, w_e.T)) * scales[0]
        messages = self.atom_update.after_first(atom_ends.addmm(e, w_v.T)) * scales[1]
        return v + links.centres.sum(messages.to(v)), e

    def dense_layers(self) -> list[nn.Linear]:
        """List the layers of the three nets, in the order that the CPU's kernel takes them."""
        layers = self.angle_update.layers(0)
        layers += [*self.bond_update.layers(0), *self.bond_update.layers(1), self.bond_weight]
        return [*layers, *self.atom_update.layers(0), *self.atom_update.layers(1), self.atom_weight]

    def three_body(self, v: Tensor, angles: Angles) -> Tensor:
        """Compute t, (n_short, max_l * max_n), without forming any triplet."""
        with full_precision(v):
            return angles.sum_over_bonds(self.angle_gate(v).sigmoid())

    def _first_layers(self) -> tuple[Tensor, ...]:
        """Join the first layers of φ_e and φ_v. Give their weights for v_i, v_j, e_ij, and biases.

        The products with v can then be taken once for each atom, and not for each of its bonds.
        """
        layers = self.bond_update.layers(0) + self.atom_update.layers(0)
        weights = torch.cat([layer.weight for layer in layers]).chunk(3, dim=1)
        return *weights, torch.cat([layer.bias for layer in layers])


class Trunk(nn.Module):
    """The embeddings and the blocks, which the potential and the property model share."""

    blocks: Sequence[Block]

    def __init__(self, config: M3GNetConfig) -> None:
        super().__init__()
        self.config = config
        self.elements = element_table(config.elements or (), config.width)
        self.elements.weight.data *= 0.3
        self.bonds = dense(config.max_n, config.width, bias=False, gain=2 * _RADIAL_GAIN)
        blocks = nn.ModuleList(Block(config) for _ in range(config.blocks))
        self.blocks = cast(Sequence[Block], blocks)
        self.to(getattr(torch, config.precision))  # before the bases, whose tables stay in float64
        self.bond_basis = basis.bond_basis(config.max_n, config.cutoff)
        self.angle_basis = AngleBasis(config)

    def is_fused(self) -> bool:
        """Tell whether the CPU's kernel can run the blocks, in their present device and type."""
        return gated.applies(self.config, self.bonds.weight)

    def forward(self, graph: AngleGraph, shortcuts: bool) -> Tensor:
        """Compute the atoms' final features, (n_atoms, width)."""
        v, links = self.elements(graph.types), Links.of(graph)
        lengths = graph.vectors.square().sum(dim=1, keepdim=True).sqrt()
        with full_precision(v):
            h, angles = self.bond_basis(lengths, v.dtype), self.angle_basis(graph, links, lengths)
        if shortcuts and self.is_fused():
            return self._fused(v, h, links, angles)
        with full_precision(v):
            e = (swish if shortcuts else silu)(self.bonds(h))
        if shortcuts:
            for block, *scales in zip(self.blocks, *self._scales(h), strict=True):
                v, e = block.joined(v, e, scales, links, angles)
        else:
            for block in self.blocks:
                v, e = block(v, e, h, links, angles)
        return v

    def _fused(self, v: Tensor, h: Tensor, links: Links, angles: Angles) -> Tensor:
        """Run the blocks in the CPU's kernel, where the first one also embeds the bonds."""
        run, e = gated.Blocks(self.config, links), None
        for block in self.blocks:
            layers = block.dense_layers() + ([self.bonds] if e is None else [])
            v, e = run(layers, v, e, block.three_body(v, angles), h)
        return v

    def _scales(self, h: Tensor) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
        """Compute W_e h for all blocks at once, and swish(W_v h) too."""
        w_e = torch.cat([block.bond_weight.weight for block in self.blocks])
        w_v = torch.cat([block.atom_weight.weight for block in self.blocks])
        count = len(self.blocks)
        return (h @ w_e.T).chunk(count, dim=1), swish(h @ w_v.T).chunk(count, dim=1)
