"""Pooling layers whose stride is the size of their window."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from trainkeel.families.seqnn.fast.fused import MaxOfPairs
from trainkeel.families.seqnn.fast.kernels import as_image, as_sequence
from trainkeel.families.seqnn.fast.native import pool
from trainkeel.families.seqnn.layers import Mode, same_padding


class MaxPool(nn.Module):
    """The maximum over the window. With `padding` set to `valid`, a last short one is dropped."""

    def __init__(self, size: int, padding: str = "same") -> None:
        super().__init__()
        self.size, self.padding = size, padding

    def forward(self, x: Tensor, mode: Mode) -> Tensor:
        if (rest := x.shape[1] % self.size) and self.padding == "valid":
            x = x[:, :-rest].contiguous()
        elif rest:
            x = F.pad(x, (0, 0, *same_padding(x.shape[1], self.size, self.size)), value=-math.inf)
        if mode.fast and self.size == 2:
            return (pool.MaxOfPairs if pool.can_take(x) else MaxOfPairs).apply(x)
        return as_sequence(F.max_pool2d(as_image(x), (1, self.size)))


class SoftmaxPool(nn.Module):
    """A mean over the window, weighted by the softmax of one learned logit for each position."""

    def __init__(self, size: int, channels: int) -> None:
        super().__init__()
        self.size = size
        self.weight = nn.Parameter(F.pad(torch.full((1, 1), 2.0), (0, channels - 1)))

    def forward(self, x: Tensor, mode: Mode) -> Tensor:
        windows = x.unflatten(1, (-1, self.size))
        return (windows * F.linear(windows, self.weight).softmax(2)).sum(2)
