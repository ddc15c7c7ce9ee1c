"""MEGNet, after Chen et al., Chem. Mater. 31, 3564 (2019).

The features of an atom are v_i, those of a bond e_ij, and those of the global state u. They start
from the atom's element, from Gaussians of the bond's length, and from the structure's state or
fidelity. With nets φ, and ⊕ for concatenation, each block computes

    e'_ij = φ_e(v_i ⊕ v_j ⊕ e_ij ⊕ u)
    v'_i  = φ_v(mean_j e'_ij ⊕ v_i ⊕ u)
    u'    = φ_u(mean_ij e'_ij ⊕ mean_i v'_i ⊕ u)

and adds each to its input. The readout is a net of Set2Set(v) ⊕ Set2Set(e) ⊕ u.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from trainkeel.atoms.config import DataConfig
from trainkeel.atoms.neighbours import NeighbourCache
from trainkeel.atoms.nn.layers import Stack, full_precision, linear
from trainkeel.atoms.nn.model import Neighbours
from trainkeel.atoms.nn.periodic_table import element_table
from trainkeel.atoms.nn.property import PropertyModel
from trainkeel.atoms.structures import Frame, Structures
from trainkeel.base.errors import InputError
from trainkeel.base.settings import Tree, parse
from trainkeel.families.megnet.block import Block, Links, shifted_softplus
from trainkeel.families.megnet.config import MEGNetConfig
from trainkeel.families.megnet.fast import fused
from trainkeel.families.megnet.graph import BondGraph, build_bond_graph
from trainkeel.families.megnet.set2set import Set2Set, pool_sets


class MEGNet(PropertyModel[BondGraph]):
    """The MEGNet property model, with random weights.

    Args:
        config: The `model` section. It sees no data, so give `elements` and `targets`.

    Example:
        >>> MEGNet({"elements": ["Si", "O"], "targets": ["band_gap"]}).targets
        ['band_gap']
    """

    batch_atoms = 1024

    config: MEGNetConfig
    centres: Tensor  # (config.centres,) of the Gaussians, in Å
    state_mean: Tensor  # (state_features,) over the training data
    state_scale: Tensor  # (state_features,) its standard deviation there

    def __init__(self, config: MEGNetConfig | Tree) -> None:
        config = parse(MEGNetConfig, config, "model")
        if config.elements is None or not config.targets:
            raise InputError("MEGNet needs `elements` and `targets`; it sees no data.")
        super().__init__(config)
        hidden, width, narrow = config.widths
        state = config.fidelity_embedding if config.fidelities else config.state_features
        self.element_table = element_table(self.elements, config.embedding)
        self.fidelity_table = nn.Embedding(config.fidelities, state) if config.fidelities else None
        self.atom_input, self.bond_input, self.state_input = (
            Stack([inputs, hidden, width], shifted_softplus)
            for inputs in (config.embedding, config.centres, state)
        )
        self.blocks = nn.ModuleList(Block(config, first=i == 0) for i in range(config.blocks))
        self.atom_pool, self.bond_pool = Set2Set(width, narrow), Set2Set(width, narrow)
        widths = [4 * narrow + width, width, narrow, len(self.targets)]
        self.readout = Stack(widths, shifted_softplus, linear)
        for part in self.children():  # not the buffers, which stay in float64
            part.to(getattr(torch, config.precision))

        first, last = config.centres_span or (0, config.cutoff + 1)
        centres = torch.linspace(first, last, config.centres, dtype=torch.float64)
        self.register_buffer("centres", centres, persistent=False)
        self.register_buffer("state_mean", torch.zeros(config.state_features, dtype=torch.float64))
        self.register_buffer("state_scale", torch.ones(config.state_features, dtype=torch.float64))

    def initialise(self, train: Structures, neighbours: NeighbourCache, seed: int) -> None:
        super().initialise(train, neighbours, seed)
        if train.state.size and not self.config.fidelities:
            deviation = np.where(np.ptp(train.state, axis=0), train.state.std(axis=0), 1)
            self.state_mean[:] = self.offsets.new_tensor(train.state.mean(axis=0))
            self.state_scale[:] = self.offsets.new_tensor(deviation)

    def require_state(self, data: DataConfig) -> None:
        # Without these checks, a missing state would be read as zeros, and a fidelity as a state.
        if self.config.fidelities:
            return
        if data.has_fidelities:
            raise InputError("a fidelity is given, but the model has none. Leave it out.")
        if not data.keys.state and (self.state_mean.any() or (self.state_scale != 1).any()):
            raise InputError(
                "the model was trained with a state. Name its keys in data.keys.state."
            )

    def graph(self, frames: Sequence[Frame], neighbours: Neighbours | None = None) -> BondGraph:  # type: ignore[override]
        state = np.array([self.config.state_of(frame) for frame in frames])
        # On a folded graph, dropout would drop all the copies of a bond together.
        fold = self.shortcuts and not (self.training and self.config.dropout)
        return build_bond_graph(frames, self.elements, neighbours, self.config.reach, state, fold)

    def offsets_of_atoms(self, graph: BondGraph) -> Tensor:
        return super().offsets_of_atoms(graph) * graph.atom_copies[:, None]

    def outputs(self, graph: BondGraph) -> Tensor:
        dtype = self.element_table.weight.dtype
        links, atoms = Links(graph, dtype, self.takes_shortcuts()), self.element_table(graph.types)
        if self.fidelity_table is None:
            state = ((graph.state - self.state_mean) / self.state_scale).to(dtype)
        else:
            state = self.fidelity_table(graph.state[:, 0].long())
        width = self.config.gaussian_width
        lengths, centres = (graph.lengths / width).to(dtype), (self.centres / width).to(dtype)
        if links.shortcuts and self._is_fused(graph):
            packed = fused.pack_graph(self.config, graph, links, lengths, centres)
            return fused.outputs(packed, self._dense_layers(), atoms, state)

        v, u = self.atom_input(atoms), self.state_input(state)
        e = self.bond_input(_gaussians(lengths, centres))
        for block in self.blocks:
            dv, de, du = block(v, e, u, links)
            v, e, u = v + self._dropout(dv), e + self._dropout(de), u + self._dropout(du)
        pools, sets = (self.atom_pool, self.bond_pool), (v.to(dtype), e.to(dtype))
        with full_precision(v):
            pooled = pool_sets(pools, sets, graph, self.config.set2set_steps)
            return self.readout(self._dropout(torch.cat([*pooled, u], dim=1)))

    def _is_fused(self, graph: BondGraph) -> bool:
        """Tell whether the C loops can serve. They have no dropout, nor a gradient by lengths."""
        if graph.lengths.requires_grad or (self.training and self.config.dropout):
            return False
        return fused.applies(self.config, self.element_table.weight)

    def _dense_layers(self) -> list[nn.Linear]:
        """List the layers in the order that the C loops take them."""
        nets = [self.atom_pool, self.bond_pool, self.readout]
        nets += [self.atom_input, self.bond_input, self.state_input]
        nets += [net for block in self.blocks for net in block.children()]
        return [layer for net in nets for layer in net.children()]  # type: ignore[misc]

    def _dropout(self, values: Tensor) -> Tensor:
        rate = self.config.dropout
        return nn.functional.dropout(values, rate, self.training) if rate else values


def _gaussians(lengths: Tensor, centres: Tensor) -> Tensor:
    """Compute exp(-(length - centre)²), (n_bonds, n_centres)."""
    # The far tails are cut to zero, as denormal numbers slow a CPU many times over.
    values = (lengths[:, None] - centres).square_().clamp_(max=30).neg_().exp_()
    return torch.threshold_(values, 1e-12, 0)
