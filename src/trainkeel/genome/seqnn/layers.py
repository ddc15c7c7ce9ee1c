"""Layers with Keras's padding and initial values.

Channels stay last in memory. A convolution sees them as a channels-last image of height 1, which
needs no copy and is the layout that the convolution libraries are quickest in.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

_CUT_DEVIATION = 0.87962566103423978  # of a unit normal that is cut at ±2


class Mode(NamedTuple):
    """How to run a pass. It is an argument, so a recomputed pass runs as the first one did."""

    fast: bool = False
    #: The pass has run before, and has moved the moving statistics.
    again: bool = False


class Style(NamedTuple):
    """How a kernel starts, and its penalties."""

    initializer: str = "glorot_uniform"
    l2: float = 0.0
    l1: float = 0.0


def initial(shape: tuple[int, ...], initializer: str, fan_in: int, fan_out: int) -> nn.Parameter:
    values = torch.empty(shape)
    if values.is_meta:
        pass
    elif initializer in ("zeros", "ones"):
        values.fill_(initializer == "ones")
    elif initializer == "glorot_uniform":
        limit = math.sqrt(6 / (fan_in + fan_out))
        values.uniform_(-limit, limit)
    else:
        gain = {"he_normal": 2, "lecun_normal": 1}[initializer]
        spread = math.sqrt(gain / fan_in) / _CUT_DEVIATION
        nn.init.trunc_normal_(values, std=spread, a=-2 * spread, b=2 * spread)
    return nn.Parameter(values)


def same_padding(length: int, reach: int, stride: int) -> tuple[int, int]:
    """Left and right, for a window that spans `reach` positions."""
    total = max((math.ceil(length / stride) - 1) * stride + reach - length, 0)
    return total // 2, total - total // 2


def as_image(x: Tensor) -> Tensor:
    return x.unsqueeze(1).permute(0, 3, 1, 2)


def as_sequence(image: Tensor) -> Tensor:
    return image.permute(0, 2, 3, 1).squeeze(1)


def at_least_single(x: Tensor) -> Tensor:
    return x.float() if x.element_size() < 4 else x


def chunk_factor(x: Tensor) -> int:
    """Work is cut to fit a CPU's cache. An accelerator needs larger pieces to stay busy."""
    return 1 if x.is_cpu else 16


def suits_onednn(x: Tensor) -> bool:
    """On an AMD CPU with AVX-512, oneDNN multiplies matrices twice as fast as PyTorch's BLAS."""
    usable = torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled
    return bool(usable) and x.is_cpu and x.dtype == torch.float32


def _pointwise(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    # A dilation means nothing at width 1, but it makes PyTorch choose oneDNN.
    image = as_image(x.reshape(1, -1, x.shape[-1]))
    y = F.conv2d(image, weight.view(len(weight), -1, 1, 1), bias, dilation=2)
    return as_sequence(y).reshape(*x.shape[:-1], -1)


class Kernel(nn.Module):
    """A layer whose `weight`, (out, in) or (out, in, width), may be penalised."""

    def __init__(self, shape: tuple[int, ...], style: Style, bias: bool, groups: int = 1) -> None:
        super().__init__()
        self.style = style
        width = math.prod(shape[2:])
        fans = width * shape[1] * groups, width * shape[0] // groups
        self.weight = initial(shape, style.initializer, *fans)
        self.bias = nn.Parameter(torch.zeros(shape[0])) if bias else None

    def penalties(self) -> Iterator[Tensor]:
        if self.style.l2:
            yield self.style.l2 * self.weight.square().sum()
        if self.style.l1:
            yield self.style.l1 * self.weight.abs().sum()

    def extra_repr(self) -> str:
        return " × ".join(map(str, self.weight.shape))


class Dense(Kernel):
    def __init__(self, inputs: int, outputs: int, style: Style, bias: bool = True) -> None:
        super().__init__((outputs, inputs), style, bias)

    def forward(self, x: Tensor, mode: Mode) -> Tensor:
        apply = _pointwise if mode.fast and suits_onednn(x) else F.linear
        return apply(x, self.weight, self.bias)


class Window(NamedTuple):
    width: int = 1
    stride: int = 1
    dilation: int = 1


class Conv(Kernel):
    def __init__(
        self, inputs: int, outputs: int, window: Window, style: Style, bias: bool, groups: int = 1
    ) -> None:
        super().__init__((outputs, inputs // groups, window.width), style, bias, groups)
        self.window, self.groups = window, groups

    def forward(self, x: Tensor, mode: Mode) -> Tensor:
        width, stride, dilation = self.window
        if width == stride == self.groups == 1 and mode.fast and suits_onednn(x):
            return _pointwise(x, self.weight, self.bias)
        left, right = same_padding(x.shape[1], (width - 1) * dilation + 1, stride)
        if right > left:
            x = F.pad(x, (0, 0, 0, right - left))
        steps = (1, stride), (0, left), (1, dilation)
        kernel = self.weight.unsqueeze(2)
        return as_sequence(F.conv2d(as_image(x), kernel, self.bias, *steps, self.groups))


class Separable(nn.Module):
    def __init__(self, inputs: int, outputs: int, window: Window, style: Style, bias: bool) -> None:
        super().__init__()
        self.depthwise = Conv(inputs, inputs, window, style, bias=False, groups=inputs)
        self.pointwise = Conv(inputs, outputs, Window(), style, bias)

    def forward(self, x: Tensor, mode: Mode) -> Tensor:
        return self.pointwise(self.depthwise(x, mode), mode)


class Scale(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(channels))

    def forward(self, x: Tensor, mode: Mode) -> Tensor:
        return x * self.weight


class Dropout(nn.Module):
    def __init__(self, rate: float) -> None:
        super().__init__()
        self.rate = rate

    def forward(self, x: Tensor, mode: Mode) -> Tensor:
        if not self.training or not self.rate:
            return x
        # Drawn by shape, so the mask does not depend on the layout or precision of x.
        kept = torch.rand(x.shape, device=x.device) >= self.rate
        return x * kept / (1 - self.rate)


class Crop(nn.Module):
    def __init__(self, left: int, right: int) -> None:
        super().__init__()
        self.left, self.right = left, right

    def forward(self, x: Tensor, mode: Mode) -> Tensor:
        return x[:, self.left : x.shape[1] - self.right].contiguous()


class Flatten(nn.Module):
    def forward(self, x: Tensor, mode: Mode) -> Tensor:
        return x.reshape(len(x), 1, -1)


class Chain(nn.ModuleList):
    """Layers in turn. A None is left out."""

    def __init__(self, *layers: nn.Module | None) -> None:
        super().__init__(layer for layer in layers if layer is not None)

    def forward(self, x: Tensor, mode: Mode) -> Tensor:
        for layer in self:
            x = layer(x, mode)
        return x


class Residual(Chain):
    def forward(self, x: Tensor, mode: Mode) -> Tensor:
        return x + super().forward(x, mode)
