"""Layers with Keras's padding and initial values. All take (batch, length, channels)."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from trainkeel.families.seqnn.fast.fused import SumOfSquares
from trainkeel.families.seqnn.fast.kernels import (
    LongConv,
    as_image,
    as_sequence,
    pointwise,
    suits_onednn,
)
from trainkeel.families.seqnn.fast.native import conv as native

#: The standard deviation of a unit normal that is truncated at ±2.
_TRUNCATED_STD = 0.87962566103423978


class Mode(NamedTuple):
    """How to run a pass. It is an argument, so a recomputed pass runs as the first one did."""

    fast: bool = False
    #: Checkpointing runs the pass a second time, so the moving statistics must not move again.
    recomputing: bool = False


class KernelSpec(NamedTuple):
    """A kernel's initializer, and the factors of its L2 and L1 penalties."""

    initializer: str = "glorot_uniform"
    l2: float = 0.0
    l1: float = 0.0


def new_parameter(
    shape: tuple[int, ...], initializer: str, fan_in: int, fan_out: int
) -> nn.Parameter:
    """Make a parameter with the values of the Keras initializer of this name."""
    values = torch.empty(shape)
    if values.is_meta:
        return nn.Parameter(values)
    if initializer in ("zeros", "ones"):
        values.fill_(initializer == "ones")
    elif initializer == "glorot_uniform":
        limit = math.sqrt(6 / (fan_in + fan_out))
        values.uniform_(-limit, limit)
    else:
        gain = {"he_normal": 2, "lecun_normal": 1}[initializer]
        std = math.sqrt(gain / fan_in) / _TRUNCATED_STD
        nn.init.trunc_normal_(values, std=std, a=-2 * std, b=2 * std)
    return nn.Parameter(values)


def same_padding(length: int, reach: int, stride: int) -> tuple[int, int]:
    """Give Keras's `same` padding, left and right, for a window that spans `reach` positions."""
    total = max((math.ceil(length / stride) - 1) * stride + reach - length, 0)
    return total // 2, total - total // 2


class Kernel(nn.Module):
    """A layer whose `weight`, (out, in) or (out, in, width), may be penalised."""

    def __init__(
        self, shape: tuple[int, ...], spec: KernelSpec, bias: bool, groups: int = 1
    ) -> None:
        super().__init__()
        self.spec = spec
        width = math.prod(shape[2:])
        fans = width * shape[1] * groups, width * shape[0] // groups
        self.weight = new_parameter(shape, spec.initializer, *fans)
        self.bias = nn.Parameter(torch.zeros(shape[0])) if bias else None

    def extra_repr(self) -> str:
        return " × ".join(map(str, self.weight.shape))


def penalty_of(kernels: Sequence[Kernel], mode: Mode) -> Tensor | None:
    """Add up the L2 and L1 terms that are turned on, or return None if none is."""
    terms = [k.spec.l1 * k.weight.abs().sum() for k in kernels if k.spec.l1]
    for factor in dict.fromkeys(k.spec.l2 for k in kernels if k.spec.l2):
        weights = [k.weight for k in kernels if k.spec.l2 == factor]
        if mode.fast and not weights[0].is_cpu:
            terms.append(factor * SumOfSquares.apply(*weights))
        else:
            terms += [factor * weight.square().sum() for weight in weights]
    return torch.stack(terms).sum() if terms else None


class Dense(Kernel):
    """A linear layer at each position."""

    def __init__(self, inputs: int, outputs: int, spec: KernelSpec, bias: bool = True) -> None:
        super().__init__((outputs, inputs), spec, bias)

    def forward(self, x: Tensor, mode: Mode) -> Tensor:
        if mode.fast and native.can_take(x, kernel := self.weight[..., None]):
            y = native.Convolve.apply(x.reshape(1, -1, x.shape[-1]), kernel, self.bias)
            return y.view(*x.shape[:-1], -1)
        apply = pointwise if mode.fast and suits_onednn(x) else F.linear
        return apply(x, self.weight, self.bias)


class ConvWindow(NamedTuple):
    """The positions that a convolution reads for each output."""

    width: int = 1
    stride: int = 1
    dilation: int = 1

    @property
    def reach(self) -> int:
        """The number of positions from its first tap to its last."""
        return (self.width - 1) * self.dilation + 1


class Conv(Kernel):
    """A convolution along the sequence. With `padding` set to `valid`, it shortens the sequence."""

    def __init__(
        self,
        inputs: int,
        outputs: int,
        window: ConvWindow,
        spec: KernelSpec,
        bias: bool,
        groups: int = 1,
        padding: str = "same",
    ) -> None:
        super().__init__((outputs, inputs // groups, window.width), spec, bias, groups)
        self.window, self.groups, self.padding = window, groups, padding

    def forward(self, x: Tensor, mode: Mode) -> Tensor:
        width, stride, dilation = self.window
        is_padded = self.padding == "same"
        is_plain = is_padded and stride == dilation == self.groups == 1
        if mode.fast and is_plain and native.can_take(x, self.weight):
            return native.Convolve.apply(x, self.weight, self.bias)
        if width == stride == self.groups == 1 and mode.fast and suits_onednn(x):
            return pointwise(x, self.weight, self.bias)
        left, right = same_padding(x.shape[1], self.window.reach, stride) if is_padded else (0, 0)
        if right > left:
            x = F.pad(x, (0, 0, 0, right - left))
        if mode.fast and suits_onednn(x) and is_plain:
            return LongConv.apply(x, self.weight, self.bias, left)
        image, kernel = as_image(x), self.weight.unsqueeze(2)
        y = F.conv2d(image, kernel, self.bias, (1, stride), (0, left), (1, dilation), self.groups)
        return as_sequence(y)


class Separable(nn.Module):
    """A convolution within each channel, and then one of width 1 across the channels."""

    def __init__(
        self,
        inputs: int,
        outputs: int,
        window: ConvWindow,
        spec: KernelSpec,
        bias: bool,
        padding: str = "same",
    ) -> None:
        super().__init__()
        self.depthwise = Conv(
            inputs, inputs, window, spec, bias=False, groups=inputs, padding=padding
        )
        self.pointwise = Conv(inputs, outputs, ConvWindow(), spec, bias)

    def forward(self, x: Tensor, mode: Mode) -> Tensor:
        return self.pointwise(self.depthwise(x, mode), mode)


class Scale(nn.Module):
    """A learnt factor for each channel, which starts at 0."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(channels))

    def forward(self, x: Tensor, mode: Mode) -> Tensor:
        return x * self.weight


class WheezeExcite(nn.Module):
    """Squeeze-and-excitation whose squeeze is the mean over an odd window around each position."""

    def __init__(self, channels: int, size: int) -> None:
        super().__init__()
        self.size = size
        self.down = Dense(channels, channels // 4, KernelSpec())
        self.up = Dense(channels // 4, channels, KernelSpec())

    def forward(self, x: Tensor, mode: Mode) -> Tensor:
        half = self.size // 2
        mirrored = torch.cat([x[:, :half].flip(1), x, x[:, x.shape[1] - half :].flip(1)], dim=1)
        means = F.avg_pool1d(mirrored.mT, self.size, stride=1).mT.contiguous()
        # Baskerville has a relu before the sigmoid, so the gate never closes below a half.
        return x * self.up(self.down(means, mode).relu(), mode).relu().sigmoid()


class Dropout(nn.Module):
    """Dropout that needs a quarter of the random draws of PyTorch's."""

    def __init__(self, rate: float) -> None:
        super().__init__()
        self.rate = rate

    def forward(self, x: Tensor, mode: Mode) -> Tensor:
        if not self.training or not self.rate:
            return x
        # Each draw serves four values, which sets the rate to within 1e-5.
        draws = x.new_empty(math.ceil(x.numel() / 4), dtype=torch.int64).random_(-(2**63), None)
        bits = draws.view(torch.int16)[: x.numel()].view(x.shape)
        kept = bits >= min(round(self.rate * 2**16), 2**16 - 1) - 2**15
        return x * kept.view(torch.uint8) / (1 - self.rate)


class Crop(nn.Module):
    """Removes positions from the ends of the sequence."""

    def __init__(self, left: int, right: int) -> None:
        super().__init__()
        self.left, self.right = left, right

    def forward(self, x: Tensor, mode: Mode) -> Tensor:
        return x[:, self.left : x.shape[1] - self.right].contiguous()


class Flatten(nn.Module):
    """Joins all positions into one."""

    def forward(self, x: Tensor, mode: Mode) -> Tensor:
        return x.reshape(len(x), 1, -1)


class FusesGelu(ABC):
    """A layer that may apply a GELU after it in the same pass."""

    @abstractmethod
    def can_fuse_gelu(self, x: Tensor, mode: Mode) -> bool:
        """Tell whether it can do so for this input."""

    @abstractmethod
    def with_gelu(self, x: Tensor, mode: Mode) -> Tensor:
        """Apply the layer, and then GELU."""


def starts_fused(layers: Sequence[nn.Module], x: Tensor, mode: Mode) -> bool:
    """Tell whether the first two of these layers take `x` in one pass."""
    is_gelu = len(layers) > 1 and getattr(layers[1], "name", None) == "gelu"
    return is_gelu and isinstance(layers[0], FusesGelu) and layers[0].can_fuse_gelu(x, mode)


def apply_in_turn(layers: Sequence[Any], x: Tensor, mode: Mode) -> Tensor:
    """Apply layers in turn, and two at once where they can be fused."""
    while layers:
        if starts_fused(layers, x, mode):
            x, layers = layers[0].with_gelu(x, mode), layers[2:]
        else:
            x, layers = layers[0](x, mode), layers[1:]
    return x


class Chain(nn.ModuleList):
    """Applies its layers in turn. A None among them is left out."""

    def __init__(self, *layers: nn.Module | None) -> None:
        super().__init__(layer for layer in layers if layer is not None)

    def forward(self, x: Tensor, mode: Mode) -> Tensor:
        return apply_in_turn(list(self), x, mode)


class Residual(Chain):
    """A chain whose input is added to its output."""

    def forward(self, x: Tensor, mode: Mode) -> Tensor:
        return x + super().forward(x, mode)
