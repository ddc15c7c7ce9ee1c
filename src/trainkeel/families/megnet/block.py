"""One round of MEGNet's message passing. model.py has the formulas."""

import math

import torch
from torch import Tensor, nn

from trainkeel.atoms.nn.layers import Stack, linear
from trainkeel.atoms.segments import Segments
from trainkeel.families.megnet.config import MEGNetConfig
from trainkeel.families.megnet.graph import BondGraph


def shifted_softplus(x: Tensor) -> Tensor:
    """Compute log((1 + exp(x)) / 2), which is zero at zero."""
    return nn.functional.softplus(x).sub_(math.log(2))


class Links:
    """What the blocks of one pass share: how the rows are grouped, and which form to use.

    The shares turn sums into means. A mean over no bonds is zero.

    Attributes:
        centres: The bonds, by their first atom.
        neighbours: The bonds, by their second atom.
        frames: The atoms, by their structure.
        bond_in_atom: A bond's share of its centre's bonds, (n_bonds, 1).
        bonds_in_frame: An atom's share of its structure's bonds, (n_atoms, 1).
        atom_in_frame: An atom's share of its structure's atoms, (n_atoms, 1).
    """

    def __init__(self, graph: BondGraph, dtype: torch.dtype, shortcuts: bool) -> None:
        self.shortcuts = shortcuts
        self.centres = centres = Segments(graph.centre, len(graph.frame), is_sorted=True)
        self.neighbours = Segments(graph.neighbour, len(graph.frame))
        self.frames = frames = Segments(graph.frame, len(graph.sizes), is_sorted=True)
        bonds = graph.bond_copies.to(dtype)
        degrees = centres.sum(bonds)
        self.bond_in_atom = (bonds / centres.spread(degrees))[:, None]
        self.bonds_in_frame = (degrees / frames.spread(frames.sum(degrees).clamp(min=1)))[:, None]
        self.atom_in_frame = (graph.atom_copies.to(dtype) / frames.spread(graph.sizes))[:, None]


class Block(nn.Module):
    """One round of message passing, after an input net on each of v, e and u.

    The `first` block has no input nets. The model's own serve it, outside the skip connection.
    """

    def __init__(self, config: MEGNetConfig, first: bool) -> None:
        super().__init__()
        hidden, width, _ = config.widths
        self.atom_input, self.bond_input, self.state_input = (
            nn.Identity() if first else Stack([width, hidden, width], shifted_softplus)
            for _ in range(3)
        )
        self.bond_update, self.atom_update, self.state_update = (
            Stack([parts * width, hidden, hidden, width], shifted_softplus, linear)
            for parts in (4, 3, 3)
        )

    def forward(
        self, v: Tensor, e: Tensor, u: Tensor, links: Links
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Compute v', (n_atoms, width), e', (n_bonds, width), and u', (n_frames, width)."""
        v, e, u = self.atom_input(v), self.bond_input(e), self.state_input(u)
        i, j, u_of_atom = links.centres, links.neighbours, links.frames.spread(u)
        if links.shortcuts:
            e = self.bond_update.on_bonds(v, i, j, e, u_of_atom)
        else:
            e = self.bond_update(torch.cat([i.spread(v), j.spread(v), e, i.spread(u_of_atom)], 1))
        e_of_atom = i.sum(e * links.bond_in_atom)
        v = self.atom_update(torch.cat([e_of_atom, v, u_of_atom], dim=1))
        shares = torch.cat([e_of_atom * links.bonds_in_frame, v * links.atom_in_frame], dim=1)
        u = self.state_update(torch.cat([links.frames.sum(shares), u], dim=1))
        return v, e, u
