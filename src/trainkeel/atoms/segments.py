"""Sums over groups of rows, such as the pairs of each atom, that never sort twice.

To be deterministic on a GPU, `index_add` sorts its index in every call, and so does the backward
pass of `index_select`. Here the order is found once, and serves every derivative.
"""

from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from trainkeel.atoms.graph import sum_by
from trainkeel.kernels.library import is_traced


class Segments:
    """Rows in groups. Make one for each pass, and use it for all of that pass's sums.

    Args:
        index: The group of each row, (n_rows,).
        count: The number of groups.
        is_sorted: Whether `index` is known to ascend.
        order: The order that sorts `index` stably, if that is known.

    Example:
        >>> groups = Segments(torch.tensor([0, 0, 2]), 3, is_sorted=True)
        >>> groups.sum(torch.tensor([1.0, 2.0, 4.0])).tolist()
        [3.0, 0.0, 4.0]
        >>> groups.spread(torch.tensor([7.0, 8.0, 9.0])).tolist()
        [7.0, 7.0, 9.0]
    """

    def __init__(
        self, index: Tensor, count: int, is_sorted: bool = False, order: Tensor | None = None
    ) -> None:
        self.index, self.count, self._is_sorted, self._order = index, count, is_sorted, order
        # A CPU adds in order as it is, and the compiler knows only PyTorch's own operations.
        self._is_plain = index.is_cpu or is_traced()

    def sum(self, rows: Tensor) -> Tensor:
        """Add up each group's rows: from (n_rows, ...) to (count, ...)."""
        if self._is_plain or not rows.is_floating_point() or not rows.numel():
            return sum_by(rows, self.index, self.count)
        return _Sum.apply(rows, self)

    def spread(self, values: Tensor) -> Tensor:
        """Give each row its group's value: from (count, ...) to (n_rows, ...)."""
        if self._is_plain or not values.requires_grad:
            return values.index_select(0, self.index)
        return _Spread.apply(values, self)

    @cached_property
    def _layout(self) -> tuple[Tensor | None, Tensor]:
        """The order that sorts the rows, and where each group then starts, (count + 1,)."""
        index, order = self.index, self._order
        if order is not None:
            index = index.index_select(0, order)
        elif not self._is_sorted:
            index, order = index.sort(stable=True)
        groups = torch.arange(self.count + 1, device=index.device)
        return order, torch.searchsorted(index, groups)


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, segments: Segments) -> Tensor:
        ctx.segments, (order, starts) = segments, segments._layout
        rows = rows if order is None else rows.index_select(0, order)
        # Its own checks would wait for the device.
        return torch.segment_reduce(rows, "sum", offsets=starts, unsafe=True)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return ctx.segments.spread(gradient), None


class _Spread(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, segments: Segments) -> Tensor:
        ctx.segments = segments
        return values.index_select(0, segments.index)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return ctx.segments.sum(gradient), None
