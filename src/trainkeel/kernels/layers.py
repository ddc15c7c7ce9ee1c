"""Dense layers in the form that the kernels take: the `Layer` of layers.h."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from trainkeel.kernels.library import GROUP, Library, last_derivative, struct

_LIBRARY = Library(Path(__file__).with_suffix(".c"))
ROWS_PER_THREAD = 192


def can_take(weight: Tensor) -> bool:
    """Tell whether layers that have weights like this one can be packed."""
    return _LIBRARY.can_take(weight)


def threads_for(rows: int) -> int:
    """Give the number of threads that can share so many rows with profit."""
    return max(1, min(torch.get_num_threads(), rows // ROWS_PER_THREAD))


def total(parts: Tensor) -> Tensor:
    """Add up the threads' sums, which lie along the first axis."""
    return parts[0] if parts.shape[0] == 1 else parts.sum(dim=0)


class Packed:
    """Layers, packed for one pass. It keeps alive the memory that its table points to.

    Attributes:
        table: The layers, as an array in C.
        size: The number of floats in the kernels.
        weights: Each layer's weight, and then its bias if it has one.
    """

    def __init__(self, layers: Sequence[nn.Linear]) -> None:
        self.weights: list[Tensor] = []
        self.size, self._count, rows = 0, len(layers), []
        for layer in layers:
            weight = layer.weight.contiguous()
            bias = None if layer.bias is None else layer.bias.contiguous()
            outputs, inputs = weight.shape
            self.weights += [weight] if bias is None else [weight, bias]
            rows.append((inputs, outputs, inputs, self.size, weight, bias))
            self.size += (inputs + 1) * outputs
            self.size += -self.size % GROUP
        self._kernels = self.weights[0].new_empty(self.size)
        start = self._kernels.data_ptr()
        self.table = struct([field for row in rows for field in (*row, start + 4 * row[3])])
        _LIBRARY.run("transpose_weights", self.table, self._count)

    def new_sums(self, threads: int) -> Tensor:
        """Make zeros to which each thread can add its gradient by the kernels."""
        return self._kernels.new_zeros(threads, self.size)

    def kernels(self) -> Tensor:
        """Give the one tensor that stands for all the weights in autograd's graph."""
        return _Kernels.apply(self, *self.weights)


class _Kernels(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, packed: Packed, *weights: Tensor) -> Tensor:
        ctx.packed = packed
        ctx.save_for_backward(*weights)
        return packed._kernels.detach()

    @staticmethod
    @last_derivative
    def backward(ctx: Any, sums: Tensor) -> tuple[Tensor | None, ...]:
        packed, flat = ctx.packed, sums.new_empty(sums.shape)
        _LIBRARY.run("transpose_gradients", packed.table, packed._count, sums.contiguous(), flat)
        return None, *torch._utils._unflatten_dense_tensors(flat, ctx.saved_tensors)
