"""M3GNet, after Chen and Ong, Nat. Comput. Sci. 2, 718 (2022): a potential or a property model.

Both put a readout on the atoms' features v_i. The equations of those are in `layers`.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn.functional import silu

from trainkeel.atoms.folding import translation_classes
from trainkeel.atoms.graph import Graph
from trainkeel.atoms.neighbours import NeighbourCache, Pairs
from trainkeel.atoms.nn.compiled import Compiler
from trainkeel.atoms.nn.fast_path import FastPath
from trainkeel.atoms.nn.layers import Stack, full_precision, linear, mean_by
from trainkeel.atoms.nn.model import Neighbours
from trainkeel.atoms.nn.potential import Potential
from trainkeel.atoms.nn.property import PropertyModel
from trainkeel.atoms.segments import Segments
from trainkeel.atoms.structures import Frame, Structures
from trainkeel.base.settings import Tree, parse
from trainkeel.families.m3gnet.config import M3GNetConfig
from trainkeel.families.m3gnet.graph import AngleGraph, FoldedGraph, fold, mark_short_bonds
from trainkeel.families.m3gnet.layers import Gated, Trunk

#: The cost of a frame however small it is, in pairs.
_FRAME_COST = 300
#: A prediction holds up to this many numbers for each feature of a bond in each block.
_KEPT_BY_KERNEL, _KEPT_BY_AUTOGRAD = 22, 40


class M3GNet(Potential):
    """The M3GNet potential, with random weights. An atom's energy is a gated net of v_i.

    Args:
        config: The `model` section. It sees no data, so give `elements`.

    Example:
        >>> M3GNet({"elements": ["Si", "O"], "width": 32}).cutoff
        5.0
    """

    config: M3GNetConfig
    scale: Tensor  # of the atomic energies, in eV
    batch_atoms = 512

    def __init__(self, config: M3GNetConfig | Tree) -> None:
        config = parse(M3GNetConfig, config, "model")
        super().__init__(config)
        dtype = getattr(torch, config.precision)
        self.trunk = Trunk(config)
        self.readout = _atomic_readout(config.width, 1).to(dtype)
        self.register_buffer("scale", torch.ones((), dtype=torch.float64))

    @property
    def hops(self) -> int:  # type: ignore[override]
        """Each block passes the atoms' features on by one bond."""
        return self.config.blocks

    @property
    def pairs_in_cache(self) -> int:  # type: ignore[override]
        """The loops in C keep their own tiles in the cache, so for them this only saves memory."""
        return 16000 if self.shortcuts and self.trunk.is_fused() else 8000

    def graph(self, frames: Sequence[Frame], neighbours: Neighbours | None = None) -> Graph:
        graph, cutoff = super().graph(frames, neighbours), self.config.threebody_cutoff
        # A graph that a user builds is left whole, as they may change its vectors.
        folded = fold(graph, frames, neighbours, cutoff) if neighbours and self.shortcuts else None
        return folded or mark_short_bonds(graph, cutoff)

    def atomic_energies(self, graph: Graph) -> Tensor:
        shortcuts = self.takes_shortcuts()
        atoms = self.trunk(graph, shortcuts)
        with full_precision(atoms):
            energies = self.readout.joined(atoms) if shortcuts else self.readout(atoms)
        return energies.squeeze(1).double() * self.scale

    def bytes_per_pair(self) -> int:
        is_fused = self.takes_shortcuts() and self.trunk.is_fused()
        kept = _KEPT_BY_KERNEL if is_fused else _KEPT_BY_AUTOGRAD
        return kept * self.config.blocks * self.config.width * self.trunk.bonds.weight.itemsize

    def initialise(self, train: Structures, neighbours: NeighbourCache, seed: int) -> None:
        self.fit_outputs(train)  # its readout starts near zero, so the labels alone decide

    def _atomic_terms(
        self, graph: Graph, virial: bool, counted: Tensor | None = None
    ) -> dict[str, Tensor]:
        if not isinstance(graph, FoldedGraph):
            return super()._atomic_terms(graph, virial, counted)
        # A pair of the primitive cell stands for one pair of each cell, so no factor is needed.
        terms = super()._atomic_terms(graph.primitive, virial)
        copies = Segments(graph.atom_class, len(graph.primitive.types), order=graph.class_order)
        return {name: copies.spread(values) for name, values in terms.items()}

    def fast_path(self, train: Structures, neighbours: NeighbourCache) -> FastPath:
        fields = "types", "centre", "neighbour", "vectors", "short"
        return Compiler(self, train, neighbours, fields, self.trunk.is_fused)

    def cost(self, frame: Frame, pairs: Pairs) -> float:
        classes = translation_classes(frame, pairs)
        return _FRAME_COST + len(classes.pairs if classes else pairs.centre)


class M3GNetProperty(PropertyModel[AngleGraph]):
    """M3GNet for properties. An extensive one sums a gated net of v_i; any other pools v_i."""

    config: M3GNetConfig
    pairs_in_cache = 7000

    def __init__(self, config: M3GNetConfig | Tree) -> None:
        config = parse(M3GNetConfig, config, "model")
        super().__init__(config)
        dtype, shape = getattr(torch, config.precision), (config.width, len(self.targets))
        self.trunk = Trunk(config)
        self.readout = (_atomic_readout(*shape) if config.extensive else Pooling(config)).to(dtype)

    def graph(self, frames: Sequence[Frame], neighbours: Neighbours | None = None) -> AngleGraph:
        return mark_short_bonds(super().graph(frames, neighbours), self.config.threebody_cutoff)

    def outputs(self, graph: AngleGraph) -> Tensor:
        atoms = self.trunk(graph, self.takes_shortcuts())
        with full_precision(atoms):
            if not self.config.extensive:
                return self.readout(atoms, graph)
            frames = Segments(graph.frame, len(graph.sizes), is_sorted=True)
            return frames.sum(self.readout(atoms)) / graph.sizes[:, None]


class Pooling(nn.Module):
    """The readout of an intensive property: head(Σ_i w(v_i) f(v_i) / Σ_i w(v_i)).

    f is the net `values` and w the net `weights`. With `readout: mean`, f(v) = v and w = 1.
    """

    def __init__(self, config: M3GNetConfig) -> None:
        super().__init__()
        width, self.weighted = config.width, config.readout == "weighted"
        if self.weighted:
            self.values = Stack([width] * 3, silu)
            self.weights = Stack([width, width, 1], silu, torch.sigmoid)
        self.head = Stack([width] * 3 + [len(config.targets)], silu, linear)

    def forward(self, atoms: Tensor, graph: Graph) -> Tensor:
        """Map the atoms' features, (n_atoms, width), to (n_frames, n_targets)."""
        weights = self.weights(atoms) if self.weighted else torch.ones_like(atoms[:, :1])
        values = self.values(atoms) if self.weighted else atoms
        return self.head(mean_by(values, weights, graph.frame, len(graph.sizes)))


def _atomic_readout(width: int, outputs: int) -> Gated:
    readout = Gated([width] * 3 + [outputs], last=linear)
    # Start near zero. Otherwise the first steps cut the error by closing the gate, which then
    # has no gradient with which to open again.
    readout.main.get_parameter("2.weight").data *= 0.05
    return readout


def build_m3gnet(config: M3GNetConfig) -> M3GNet | M3GNetProperty:
    """Build the property model if the config has targets, and else the potential."""
    return M3GNetProperty(config) if config.targets else M3GNet(config)
