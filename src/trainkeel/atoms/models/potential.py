"""What all potentials share: from atomic energies to energy, forces and virial."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from trainkeel.atoms.graph import Graph, build_graph, sum_by
from trainkeel.atoms.neighbours import Pairs, find_pairs
from trainkeel.atoms.structures import Frame
from trainkeel.base.tensorfile import map_tensors

#: Gives what `Potential.energies_and_gradient` does, or None to decline a batch.
FastPath = Callable[[Graph], tuple[Tensor, Tensor] | None]


class Potential(nn.Module):
    """An energy that is a sum over atoms, each a function of the vectors to its neighbours."""

    config: Any  # the `model` section
    offsets: Tensor  # (elements,) reference energies in eV, always float64

    def __init__(self, elements: Sequence[str], cutoff: float) -> None:
        super().__init__()
        self.elements = list(elements)
        self.cutoff = cutoff
        self._fast_path: FastPath | None = None
        self.register_buffer("offsets", torch.zeros(len(elements), dtype=torch.float64))

    def atomic_energies(self, graph: Graph) -> Tensor:
        """(atoms,) in eV, without the offsets."""
        raise NotImplementedError

    def energies_and_gradient(self, graph: Graph) -> tuple[Tensor, Tensor]:
        """Atomic energies, and the gradient of their sum by `graph.vectors`."""
        return energies_and_gradient(
            lambda vectors: self.atomic_energies(graph._replace(vectors=vectors)), graph.vectors
        )

    @contextmanager
    def using(self, fast_path: FastPath | None) -> Iterator[None]:
        """Outside of this, a model always takes the plain path."""
        self._fast_path = fast_path
        try:
            yield
        finally:
            self._fast_path = None

    def graph(
        self, frames: Sequence[Frame], neighbours: Callable[[Frame], Pairs] | None = None
    ) -> Graph:
        """The model's input, on the CPU."""
        neighbours = neighbours or partial(find_pairs, cutoff=self.cutoff)
        return build_graph(frames, self.elements, neighbours)

    def forward(self, graph: Graph, virial: bool = True) -> dict[str, Tensor]:
        """`energy` (frames,), `energies` (atoms,), `forces` (atoms, 3), `virial` (frames, 3, 3)."""
        fast = self._fast_path(graph) if self._fast_path else None
        energies, gradient = fast or self.energies_and_gradient(graph)
        energies = energies.double() + self.offsets[graph.types]
        gradient = gradient.double()
        frames, atoms = len(graph.sizes), len(graph.types)
        pulled = sum_by(gradient, graph.centre, atoms)
        result = {
            "energy": sum_by(energies, graph.frame, frames),
            "energies": energies,
            "forces": pulled - sum_by(gradient, graph.neighbour, atoms),
        }
        if virial:
            products = graph.vectors[:, :, None] * gradient[:, None, :]
            result["virial"] = -sum_by(products, graph.frame[graph.centre], frames)
        return result

    @torch.no_grad()
    def predict(self, frames: Sequence[Frame]) -> list[dict[str, np.ndarray]]:
        """The outputs of `forward` for each frame, as NumPy arrays."""
        graph = map_tensors(lambda tensor: tensor.to(self.offsets.device), self.graph(frames))
        sizes = [len(frame) for frame in frames]
        parts = {
            name: value.cpu().split(sizes) if name in ("energies", "forces") else value.cpu()
            for name, value in self(graph).items()
        }
        return [{name: part[i].numpy() for name, part in parts.items()} for i in range(len(sizes))]


def energies_and_gradient(
    energies_of: Callable[[Tensor], Tensor], inputs: Tensor
) -> tuple[Tensor, Tensor]:
    """Works under `no_grad` too; outside it, the gradient can itself be differentiated."""
    training = torch.is_grad_enabled()
    with torch.enable_grad():
        inputs = inputs.detach().requires_grad_()
        energies = energies_of(inputs)
        (gradient,) = torch.autograd.grad(
            energies.sum(), inputs, create_graph=training, materialize_grads=True
        )
    return energies if training else energies.detach(), gradient
