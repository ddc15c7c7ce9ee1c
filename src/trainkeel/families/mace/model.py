"""MACE, after Batatia et al., NeurIPS 35, 11423 (2022), as a function of pair vectors."""

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from operator import attrgetter
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.jit import optimized_execution  # type: ignore[attr-defined]
from torch.nn.utils.parametrize import is_parametrized, register_parametrization

from trainkeel.atoms.graph import Graph, element_indices
from trainkeel.atoms.neighbours import NeighbourCache
from trainkeel.atoms.nn.potential import Potential
from trainkeel.atoms.offsets.fitting import sample_for_offsets, thinned
from trainkeel.atoms.structures import Structures
from trainkeel.base.settings import Tree, parse
from trainkeel.base.shield import shielded
from trainkeel.engine.sampler import spread
from trainkeel.families.mace.config import MACEConfig
from trainkeel.families.mace.package import build_network

#: A prediction holds about this many numbers for each channel of a pair's message.
_KEPT = 12
#: The root mean square of a balanced message. MACE's own start at a tenth of that, where their
#: squares and cubes, which are all of its many-body terms, are next to nothing.
_MESSAGE = 0.2
_RIDGE = 1e-3


class MACE(Potential):
    """Hosts a `ScaleShiftMACE`, with random weights. The reference energies stay outside it.

    Args:
        config: The `model` section. It sees no data, so give `elements`.
    """

    config: MACEConfig
    readout_parts = ("readouts",)
    anchors_by_constant = True

    def __init__(self, config: MACEConfig | Tree) -> None:
        config = parse(MACEConfig, config, "model")
        super().__init__(config)
        self.net: Any = build_network(config).to(getattr(torch, config.precision))
        for layer in list(self.net.modules()):
            if hasattr(layer, "weight_views") and layer.internal_weights and layer.weight_numel:
                shapes = [view.shape for view in layer.weight_views()]
                register_parametrization(layer, "weight", _Blocks(shapes))

    @property
    def hops(self) -> int:  # type: ignore[override]
        """Each layer passes the atoms' features on by one pair."""
        return self.config.num_interactions

    def bytes_per_pair(self) -> int:
        widths = sum(layer.conv_tp.irreps_out.dim for layer in self.net.interactions)
        return _KEPT * widths * self.net.r_max.itemsize

    def atomic_energies(self, graph: Graph) -> Tensor:
        # TorchScript would optimise after a few calls, and a resumed run would round otherwise.
        with optimized_execution(False), self._in_own_precision():
            return self.net(self.inputs(graph), compute_force=False)["node_energy"]

    def inputs(self, graph: Graph) -> dict[str, Tensor]:
        """Give the network's input. All atoms are at the origin, so a shift is a whole vector."""
        vectors, n_atoms = graph.vectors.to(self.net.r_max.dtype), len(graph.types)
        return {
            "positions": vectors.new_zeros(n_atoms, 3),
            "shifts": -vectors,  # its pairs point towards the centre
            "edge_index": torch.stack([graph.neighbour, graph.centre]),
            "node_attrs": nn.functional.one_hot(graph.types, len(self.elements)).to(vectors.dtype),
            "batch": torch.zeros_like(graph.types),
            "ptr": graph.types.new_zeros(2),  # only its length is read
            "cell": vectors.new_zeros(3, 3),
        }

    @contextmanager
    def _in_own_precision(self) -> Iterator[None]:
        """The repulsion takes powers of atomic numbers, in PyTorch's default precision."""
        before = torch.get_default_dtype()
        try:
            torch.set_default_dtype(self.net.r_max.dtype if self.config.pair_repulsion else before)
            yield
        finally:
            torch.set_default_dtype(before)

    def _when_isolated(self, graph: Graph) -> Tensor:
        """Without a skip in the first layer or a bias at the end, the net needs no call."""
        if "Residual" in self.config.interaction_first or "Bias" in self.config.readout_cls:
            return super()._when_isolated(graph)
        return self.net.scale_shift.shift.expand(len(graph.types))

    @torch.no_grad()
    def initialise(self, train: Structures, neighbours: NeighbourCache, seed: int) -> None:
        """Fit the two scales as MACE's trainer does, but so that no faulty frame can spoil them."""
        sample = sample_for_offsets(train, neighbours, seed)
        count = neighbours.measure(sample)[0].sum() / sample.sizes.sum()
        for layer in self.net.interactions:
            layer.avg_num_neighbors.fill_(self.config.avg_num_neighbors or max(count, 1))
        if self.config.balanced and not self.config.avg_num_neighbors:
            self._balance([self.graph([f], neighbours) for f in spread(list(thinned(sample)), 5)])
        sizes = [np.sqrt(np.mean(f.forces**2)) for f in sample if f.forces is not None]
        if self.config.scaling != "no_scaling" and (sizes := [s for s in sizes if 0 < s < np.inf]):
            self.net.scale_shift.scale.fill_(np.quantile(sizes, 0.6))
        super().initialise(train, neighbours, seed)

    def _balance(self, graphs: Sequence[Graph]) -> None:
        """Divide each layer's messages by what gives them the size `_MESSAGE`."""
        sizes: list[Tensor] = []

        def measure(layer: Any, inputs: Any, outputs: tuple[Tensor, ...]) -> None:
            sizes.append(outputs[0].square().mean().sqrt())

        for layer in self.net.interactions:
            sizes.clear()
            with layer.register_forward_hook(measure):
                for graph in graphs:
                    self.atomic_energies(graph)
            if size := torch.stack(sizes).max():
                layer.avg_num_neighbors *= size / _MESSAGE

    @torch.no_grad()
    def anchor(self, sample: Structures) -> None:
        """Fit the readouts to give each bound atom its binding energy, which is slow to learn."""
        frames, binding = list(thinned(sample)), -self.isolated_corrections()
        types = torch.tensor(element_indices(frames, self.elements))
        free = self._readout_features(self.isolated_graph(self.elements))
        free[[name not in self.config.isolated_energies for name in self.elements]] = 0
        features = (
            torch.cat([self._readout_features(self.graph([f])) for f in frames]) - free[types]
        )
        gram = features.T @ features
        ridge = _RIDGE * gram.diagonal().mean().clamp(min=1e-30) * torch.eye(len(gram))
        changes = torch.linalg.solve(gram + ridge, features.T @ binding[types])
        layers = self._last_layers()
        for layer, change in zip(
            layers, changes.split([x.weight_numel for x in layers]), strict=True
        ):
            layer.weight = layer.weight + change.to(layer.weight)

    def _last_layers(self) -> list[Any]:
        return [getattr(part, "linear_2", None) or part.linear for part in self.net.readouts]

    def _readout_features(self, graph: Graph) -> Tensor:
        """Differentiate each atom's energy by the last layers' weights, (n_atoms, n_weights)."""
        slopes = []

        def record(layer: Any, inputs: tuple[Tensor]) -> None:
            scale = self.net.scale_shift.scale * layer.instructions[0].path_weight
            slopes.append(scale * inputs[0][:, : layer.weight_numel])  # the scalars come first

        with ExitStack() as hooks:
            for layer in self._last_layers():
                hooks.enter_context(layer.register_forward_pre_hook(record))
            self.atomic_energies(graph)
        return torch.cat(slopes, dim=1).double()

    def with_plain_offsets(self) -> Self:
        with shielded():  # copying e3nn's generated code makes TorchScript warn
            return super().with_plain_offsets()

    def state_for(self, rows: Sequence[int]) -> dict[str, Tensor]:
        """e3nn divides by the root of a layer's number of inputs, which counts the elements."""
        state, before = super().state_for(rows), self.state_dict()
        factor = math.sqrt(len(rows) / len(self.elements))
        return {
            name: value * factor if _is_block(name) and value.shape != before[name].shape else value
            for name, value in state.items()
        }

    def native_state(self, names: Sequence[str]) -> dict[str, Tensor]:
        """Give tensors by the names that they have in the package's own `state_dict`."""
        return {name: attrgetter(name)(self.net).detach() for name in names}

    @torch.no_grad()
    def load_native_state(self, state: dict[str, Tensor]) -> None:
        """Copy in tensors that have those names."""
        for name, value in state.items():
            owner, _, attribute = name.rpartition(".")
            present = getattr(layer := self.net.get_submodule(owner), attribute)
            if is_parametrized(layer, attribute):
                setattr(layer, attribute, value.to(present).reshape(present.shape))
            else:
                present.copy_(value.reshape(present.shape))


class _Blocks(nn.Module):
    """Keeps one of e3nn's flat weights as its blocks, so that SOAP sees their axes."""

    def __init__(self, shapes: Sequence[torch.Size]) -> None:
        super().__init__()
        self.shapes = shapes

    def forward(self, *blocks: Tensor) -> Tensor:
        return torch.cat([block.flatten() for block in blocks])

    def right_inverse(self, flat: Tensor) -> list[Tensor]:
        parts = flat.split([shape.numel() for shape in self.shapes])
        return [part.view(shape).clone() for part, shape in zip(parts, self.shapes, strict=True)]


def _is_block(name: str) -> bool:
    return ".parametrizations." in name
