"""Batch and layer norm with Keras's moving statistics."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from trainkeel.base.ranks import present
from trainkeel.families.seqnn.fast.fused import Normalise
from trainkeel.families.seqnn.fast.kernels import at_least_float32
from trainkeel.families.seqnn.fast.native import norm as native
from trainkeel.families.seqnn.layers import FusesGelu, Mode, new_parameter

#: Keras's.
EPSILON = 1e-3


class LayerNorm(nn.Module):
    """Layer norm over the channels. `gamma` names the initializer of its weight."""

    def __init__(self, channels: int, gamma: str = "ones", eps: float = EPSILON) -> None:
        super().__init__()
        self.eps = eps
        self.weight = new_parameter((channels,), gamma, channels, channels)
        self.bias = nn.Parameter(torch.zeros(channels))

    def forward(self, x: Tensor, mode: Mode) -> Tensor:
        return F.layer_norm(x, self.weight.shape, self.weight, self.bias, self.eps)


class BatchNorm(nn.BatchNorm1d, FusesGelu):
    """Batch norm whose moving variance, as in Keras, follows the batch's biased variance.

    `keep` is Keras's momentum: the share of the old value in a moving statistic.
    """

    running_mean: Tensor
    running_var: Tensor
    num_batches_tracked: Tensor
    momentum: float

    def __init__(
        self,
        channels: int,
        keep: float,
        gamma: str = "ones",
        sync: bool = False,
        eps: float = EPSILON,
    ) -> None:
        super().__init__(channels, eps=eps, momentum=1 - keep)
        #: Under torchrun, the statistics are those of all ranks' samples.
        self.sync = sync
        self.weight = new_parameter((channels,), gamma, channels, channels)

    def forward(self, x: Tensor, mode: Mode) -> Tensor:  # type: ignore[override]
        rows = x.reshape(-1, x.shape[-1])
        if not self.training:
            moving = self.running_mean, self.running_var
            return F.batch_norm(rows, *moving, self.weight, self.bias, eps=self.eps).view_as(x)
        if mode.fast and not self._is_pooled:
            mean, variance = _fast_statistics(rows.detach())
            y = Normalise.apply(rows, mean, variance, self.weight, self.bias, self.eps)
        else:
            mean, variance = _statistics(rows)
            if self._is_pooled:
                mean, variance = _over_ranks(mean, variance, len(rows))
            y = (rows - mean) * (self.weight * (variance + self.eps).rsqrt()) + self.bias
        self._follow(mean, variance, mode)
        return y.to(x.dtype).view_as(x)

    def can_fuse_gelu(self, x: Tensor, mode: Mode) -> bool:
        return mode.fast and native.can_take(x) and not self._is_pooled

    def with_gelu(self, x: Tensor, mode: Mode) -> Tensor:
        rows, mean, variance = x.reshape(-1, x.shape[-1]), self.running_mean, self.running_var
        if self.training:
            mean, variance = native.statistics(rows.detach())
            self._follow(mean, variance, mode)
        affine = self.weight, self.bias
        y = native.NormGelu.apply(rows, mean, variance, *affine, self.eps, self.training)
        return y.view_as(x)

    @property
    def _is_pooled(self) -> bool:
        return self.training and self.sync and present().size > 1

    def _follow(self, mean: Tensor, variance: Tensor, mode: Mode) -> None:
        """Move the moving statistics towards a batch's."""
        if not mode.recomputing:
            moving = [self.running_mean, self.running_var]
            torch._foreach_lerp_(moving, [mean.detach(), variance.detach()], self.momentum)
            self.num_batches_tracked += 1


def _statistics(rows: Tensor) -> tuple[Tensor, Tensor]:
    # PyTorch's CPU batch norm adds channels-last rows one by one in float32, which can put the
    # variance of a million rows off by 0.6%. `mean` adds in a tree, and is quicker than `var`.
    rows = at_least_float32(rows)
    mean = rows.mean(0)
    return mean, (rows - mean).square_().mean(0)


def _fast_statistics(rows: Tensor) -> tuple[Tensor, Tensor]:
    """Compute `_statistics` in one pass over the rows where that is possible."""
    if rows.is_cpu:
        return native.statistics(rows) if native.can_take(rows) else _statistics(rows)
    variance, mean = torch.var_mean(at_least_float32(rows), dim=0, correction=0)
    return mean, variance


def _over_ranks(mean: Tensor, variance: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Combine this rank's statistics of `count` rows with those of the other ranks."""
    wide = mean.double()
    local = count * torch.stack([torch.ones_like(wide), wide, variance + wide.square()])
    counts, sums, squares = _SumOverRanks.apply(local)
    wide = sums / counts
    return wide.to(mean.dtype), (squares / counts - wide.square()).to(mean.dtype)


class _SumOverRanks(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor) -> Tensor:
        return present().pooled(values.detach())

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return _SumOverRanks.apply(grad)
