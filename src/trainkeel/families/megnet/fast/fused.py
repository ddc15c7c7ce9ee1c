"""MEGNet as one operation on a CPU, which has no second derivative. The loops are in fused.c.

A batch of crystals is so small that the calls of PyTorch's operations take longer than their work.
"""

import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from trainkeel.families.megnet.block import Links
from trainkeel.families.megnet.config import MEGNetConfig
from trainkeel.families.megnet.graph import BondGraph
from trainkeel.kernels import layers
from trainkeel.kernels.library import GROUP, Field, Library, frees_graph, last_derivative

#: The limit comes from the scratch space of a tile, which is on the stack.
_MAX_WIDTH = 256
_LIBRARY = Library(
    Path(__file__).with_suffix(".c"), MAX_WIDTH=_MAX_WIDTH, ROWS_PER_THREAD=layers.ROWS_PER_THREAD
)


def applies(config: MEGNetConfig, weight: Tensor) -> bool:
    """Tell whether the fused form can serve a model with such settings and weights."""
    hidden, width, narrow = config.widths
    widest = max(hidden, width, 4 * narrow, config.centres, len(config.targets))
    fits = widest <= _MAX_WIDTH and not any(each % GROUP for each in config.widths)
    return fits and layers.can_take(weight) and _LIBRARY.can_take(weight)


def pack_graph(
    config: MEGNetConfig, graph: BondGraph, links: Links, lengths: Tensor, centres: Tensor
) -> list[Field]:
    """List fused.c's `Graph`. The `lengths` and the Gaussians' `centres` are in their widths."""
    indices = graph.frame, graph.centre, graph.neighbour, graph.frame[graph.centre]
    shares = links.bond_in_atom, links.bonds_in_frame, links.atom_in_frame
    centres = nn.functional.pad(centres, (0, GROUP))  # for the last vector
    numbers = *shares, graph.atom_copies, graph.bond_copies, lengths, centres
    return [
        *(len(graph.frame), len(lengths), len(graph.sizes), config.blocks, config.set2set_steps),
        *(index.long().contiguous() for index in indices),
        *(values.float().contiguous() for values in numbers),
    ]


def outputs(graph: list[Field], dense: Sequence[nn.Linear], atoms: Tensor, state: Tensor) -> Tensor:
    """Run the model that fused.c's `Layers` list, from the embedded `atoms` and `state`."""
    packed, shape = layers.Packed(dense), (len(state), dense[6].out_features)
    if not torch.is_grad_enabled():
        return _Pass(graph, packed, atoms, state, shape, keeps=False).output
    return _Model.apply(graph, packed, shape, packed.kernels(), atoms, state)


class _Pass:
    """One forward pass. It owns the tape in C, and keeps alive all that the tape points to."""

    def __init__(
        self,
        graph: list[Field],
        packed: layers.Packed,
        atoms: Tensor,
        state: Tensor,
        shape: tuple[int, int],
        keeps: bool,
    ) -> None:
        self._graph, self._packed = graph, packed
        self._inputs = [x.detach().contiguous() for x in (atoms, state)]
        self.output, self._threads = atoms.new_empty(shape), torch.get_num_threads()
        tensors, sizes = (*self._inputs, self.output), (self._threads, keeps, packed.size)
        self._tape = _LIBRARY.run("forward", graph, packed.table, *tensors, *sizes)
        if not self._tape:
            raise MemoryError("MEGNet's forward pass is out of memory")
        weakref.finalize(self, _LIBRARY.run, "release", self._tape)

    def backward(self, by_output: Tensor) -> tuple[Tensor, ...]:
        """Give the gradients by the kernels, the atoms and the state."""
        by_inputs = [torch.empty_like(x) for x in self._inputs]
        sums = self._packed.new_sums(self._threads)
        _LIBRARY.run("backward", self._tape, by_output.contiguous(), *by_inputs, sums)
        return layers.total(sums), *by_inputs


class _Model(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        graph, packed, shape, _, atoms, state = arguments
        ctx.model = _Pass(graph, packed, atoms, state, shape, keeps=True)
        ctx.save_for_backward(atoms, state)
        return ctx.model.output.detach()

    @staticmethod
    @last_derivative
    def backward(ctx: Any, by_output: Tensor) -> tuple[Tensor | None, ...]:
        ctx.saved_tensors  # noqa: B018 (this refuses inputs that have changed, and a freed graph)
        gradients = ctx.model.backward(by_output)
        if frees_graph():
            del ctx.model
        return None, None, None, *gradients
