"""What all potentials share: from atomic energies to energy, forces and virial."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from trainkeel.atoms.graph import Graph, sum_by
from trainkeel.atoms.models.model import AtomicModel

#: Gives what `Potential.energies_and_gradient` does, or None to decline a batch.
FastPath = Callable[[Graph], tuple[Tensor, Tensor] | None]


class Potential(AtomicModel):
    """An energy that is a sum over atoms, each a function of the vectors to its neighbours."""

    offsets: Tensor  # (elements,) reference energies in eV
    per_atom = ("energies", "forces")

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self.register_buffer("offsets", torch.zeros(len(self.elements), dtype=torch.float64))

    @property
    def is_fused(self) -> bool:
        """Whether it has kernels of its own here, which a compiler would not better."""
        return False

    def atomic_energies(self, graph: Graph) -> Tensor:
        """(atoms,) in eV, without the offsets."""
        raise NotImplementedError

    def energies_and_gradient(self, graph: Graph) -> tuple[Tensor, Tensor]:
        """Atomic energies, and the gradient of their sum by `graph.vectors`."""
        return energies_and_gradient(
            lambda vectors: self.atomic_energies(graph._replace(vectors=vectors)), graph.vectors
        )

    def forward(self, graph: Graph, virial: bool = True) -> dict[str, Tensor]:
        """`energy` (frames,), `energies` (atoms,), `forces` (atoms, 3), `virial` (frames, 3, 3)."""
        least = graph.folded.graph if graph.folded else graph
        fast = self._fast_path(least) if self._fast_path else None
        energies, gradient = fast or self.energies_and_gradient(least)
        if graph.folded:
            energies = energies.index_select(0, graph.folded.atoms)
            gradient = gradient.index_select(0, graph.folded.pairs)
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
