"""M3GNet's block, with its three gated nets, as one operation on a CPU. The loops are in gated.c.

For a bond with features x from atom i to atom j, and for each of the two halves `main` and `gate`:

    k = swish(x W1 + at_centre[i] + at_neighbour[j]) W2 + b     or, with one layer, k = x W1
    output = swish(k_main) sigmoid(k_gate) scale                with scale = h W3, its swish, or 1

Forces take one derivative of this, and training on them a second. The values before the deep nets'
activations, their `states`, are outputs of the operation too. The second derivative's terms in the
activations' curvature arrive as gradients by those, and join the one backward pass that the energy
needs anyway. So a step costs six times the matrix products of a forward pass.
"""

from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from trainkeel.families.m3gnet.config import M3GNetConfig
from trainkeel.families.m3gnet.graph import Links
from trainkeel.kernels import layers
from trainkeel.kernels.library import (
    GROUP,
    NO_DERIVATIVE,
    Library,
    frees_graph,
    last_derivative,
    wanted_gradients,
)

#: The limit comes from the scratch space of a tile, which is on the stack.
_MAX_WIDTH = 256


class _Flow(NamedTuple):
    """A block's inputs and outputs, or the gradients by them, or their moves: gated.c's `Flow`."""

    v: Any = None  # (n_atoms, width)
    e: Any = None  # (n_bonds, width)
    t: Any = None  # (n_short, max_l * max_n)
    h: Any = None  # (n_bonds, max_n)
    new_v: Any = None
    new_e: Any = None
    bond_state: Any = None  # (n_bonds, 4 * width)
    message_state: Any = None

    @classmethod
    def of(cls, *tensors: Tensor | None) -> "_Flow":
        """Make one that C can read, and that keeps no graph alive."""
        return cls(*(x if x is None else x.detach().contiguous() for x in tensors))


def applies(config: M3GNetConfig, weight: Tensor) -> bool:
    """Tell whether the fused form can serve a model with such settings and weights."""
    fits = config.width % GROUP == 0 and config.width <= _MAX_WIDTH
    return fits and layers.can_take(weight) and _library_for(config).can_take(weight)


class Blocks:
    """Runs blocks on one graph."""

    def __init__(self, config: M3GNetConfig, links: Links) -> None:
        centre, neighbour, short = (each.index.long().contiguous() for each in links)
        shorts_before = torch.searchsorted(short, torch.arange(len(centre) + 1, device="cpu"))
        self.index = centre, neighbour, short, shorts_before
        self.library, self.threads = _library_for(config), layers.threads_for(len(centre))

    def __call__(
        self, dense: Sequence[nn.Linear], v: Tensor, e: Tensor | None, t: Tensor, h: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return the new v and e. `dense` lists gated.c's `Layers`, whose last embeds if no `e`."""
        packed = layers.Packed(dense)
        return _Block.apply(self, packed, packed.kernels(), h, t, v, e)[:2]


def _library_for(config: M3GNetConfig) -> Library:
    return _library(config.width, config.max_l * config.max_n, config.max_n)


@cache
def _library(width: int, columns: int, radials: int) -> Library:
    return Library(Path(__file__).with_suffix(".c"), WIDTH=width, COLUMNS=columns, RADIALS=radials)


class _Pass:
    """One block on one graph. Making it computes the outputs among its `values`."""

    def __init__(self, blocks: Blocks, packed: layers.Packed, x: _Flow) -> None:
        self._blocks, self._packed = blocks, packed
        self._bonds, (self._atoms, self._width) = len(x.h), x.v.shape
        outputs = x.v.clone(), self._on_bonds(), self._on_bonds(4), self._on_bonds(4)
        self.values, angled = _Flow(*x[:4], *outputs), self._on_bonds()
        sizes = self._atoms, self._bonds, blocks.threads, packed.size
        self._struct = *sizes, *blocks.index, packed.table, *self.values, angled
        blocks.library.run("forward", self._struct, self._ends(1))

    def _on_bonds(self, planes: int = 1) -> Tensor:
        return torch.empty(self._bonds, planes * self._width, dtype=torch.float32, device="cpu")

    def _ends(self, copies: int) -> Tensor:
        return torch.empty(copies, self._atoms, 8 * self._width, dtype=torch.float32, device="cpu")

    def backward(
        self, by: _Flow, of_h: bool, of_weights: bool, leaves_trail: bool = False
    ) -> tuple[_Flow, list[Tensor | None], Tensor | None]:
        """Add the gradients by the inputs to `by`. Also give the trail, and that by the kernels."""
        x, threads = self.values, self._blocks.threads
        by_h = torch.zeros_like(x.h) if of_h else None
        by = _Flow(by.new_v.clone(), self._on_bonds(), torch.empty_like(x.t), by_h, *by[4:])
        actives = [self._on_bonds(2) if leaves_trail else None for _ in range(2)]
        # Unless it is to be kept, the gradient by the new e can become that by e in place.
        trail = [self._ends(threads).zero_(), self._on_bonds() if leaves_trail else by.e, *actives]
        sums = self._packed.new_sums(threads) if of_weights else None
        self._blocks.library.run("backward", self._struct, by, trail, sums)
        return by, trail, None if sums is None else layers.total(sums)

    def tangent(
        self, by: _Flow, trail: Sequence[Tensor], moves: _Flow, of_h: bool
    ) -> tuple[_Flow, _Flow, Tensor]:
        """Differentiate `backward`. Give the moves, the bends, and the gradient by the kernels."""
        x, sums = self.values, self._packed.new_sums(self._blocks.threads)
        moves = moves._replace(new_v=moves.v.clone(), new_e=self._on_bonds())
        bends = _Flow(
            t=torch.empty_like(x.t),
            h=torch.zeros_like(x.h) if of_h else None,
            bond_state=self._on_bonds(4),
            message_state=self._on_bonds(4),
        )
        run = self._blocks.library.run
        run("tangent", self._struct, by, trail, moves, bends, self._ends(1), sums)
        return moves, bends, layers.total(sums)


class _Block(torch.autograd.Function):
    """The block. Beside the new v and e, it gives the two states."""

    @staticmethod
    def forward(
        ctx: Any, blocks: Blocks, packed: layers.Packed, *inputs: Any
    ) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        kernels, h, t, v, e = inputs
        ctx.block = _Pass(blocks, packed, _Flow.of(v, e, t, h))
        outputs = _Flow.of(*ctx.block.values)[4:]
        ctx.save_for_backward(kernels, h, t, *outputs[2:])
        return outputs

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        saved, (by_v, by_e, *by_states) = ctx.saved_tensors, gradients
        block, (of_weights, of_h, *_) = ctx.block, wanted_gradients(ctx)
        by_v = torch.zeros_like(block.values.v) if by_v is None else by_v
        if torch.is_grad_enabled():
            if of_weights or any(gradient is not None for gradient in by_states):
                raise NotImplementedError(NO_DERIVATIVE)
            return None, None, None, *_Gradient.apply(block, *saved, by_v, by_e)
        given = _Flow.of(None, None, None, None, by_v, by_e, *by_states)
        by, _, by_kernels = block.backward(given, of_h, of_weights)
        if frees_graph():
            del ctx.block
        return None, None, by_kernels, *_by_inputs(block, by)


class _Gradient(torch.autograd.Function):
    """The backward pass of `_Block` that gives forces, with a backward pass of its own."""

    @staticmethod
    def forward(ctx: Any, block: _Pass, *inputs: Any) -> tuple[Tensor | None, ...]:
        given = _Flow.of(None, None, None, None, *inputs[-2:])
        by, trail, _ = block.backward(given, of_h=True, of_weights=False, leaves_trail=True)
        ctx.block, ctx.has_e = block, given.new_e is not None
        ctx.save_for_backward(by.e, by.new_v, *trail)
        return _by_inputs(block, by)

    @staticmethod
    @last_derivative
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        (by_e, by_new_v, *trail), (h, t, v, e) = ctx.saved_tensors, gradients
        by, of_h = _Flow(e=by_e, new_v=by_new_v), wanted_gradients(ctx)[1]
        moves, bends, by_kernels = ctx.block.tangent(by, trail, _Flow.of(v, e, t, h), of_h)
        if frees_graph():
            del ctx.block
        by_saved = by_kernels, bends.h, bends.t, bends.bond_state, bends.message_state
        return None, *by_saved, moves.new_v, moves.new_e if ctx.has_e else None


def _by_inputs(block: _Pass, by: _Flow) -> tuple[Tensor | None, ...]:
    """Order the gradients as `_Block` takes its inputs."""
    return by.h, by.t, by.v, None if block.values.e is None else by.e
