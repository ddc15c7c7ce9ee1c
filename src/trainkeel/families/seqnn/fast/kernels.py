"""Steering PyTorch to its quicker kernels.

Channels stay last in memory. A convolution sees them as a channels-last image of height 1, which
needs no copy and is the layout that the convolution libraries are quickest in.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from trainkeel.kernels.library import last_derivative

_SEGMENT = 2048  # positions


def as_image(x: Tensor) -> Tensor:
    """View (batch, length, channels) as (batch, channels, 1, length)."""
    return x.unsqueeze(1).permute(0, 3, 1, 2)


def as_sequence(image: Tensor) -> Tensor:
    """View (batch, channels, 1, length) as (batch, length, channels)."""
    return image.permute(0, 2, 3, 1).squeeze(1)


def at_least_float32(x: Tensor) -> Tensor:
    """Convert a half-precision tensor to float32, and leave any other as it is."""
    return x.float() if x.element_size() < 4 else x


def chunk_factor(x: Tensor) -> int:
    """Give the factor on chunks that fit a CPU's cache. An accelerator needs larger ones."""
    return 1 if x.is_cpu else 16


def suits_onednn(x: Tensor) -> bool:
    """Tell whether oneDNN can take `x`.

    On an AMD CPU with AVX-512, it multiplies matrices twice as fast as PyTorch's BLAS.
    """
    usable = torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled
    single = x.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    return bool(usable) and x.is_cpu and single


def pointwise(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Apply a linear layer at each position, as a oneDNN convolution."""
    # A dilation means nothing at width 1, but it makes PyTorch choose oneDNN.
    image = as_image(x.reshape(1, -1, x.shape[-1]))
    y = F.conv2d(image, weight.view(len(weight), -1, 1, 1), bias, dilation=2)
    return as_sequence(y).reshape(*x.shape[:-1], -1)


def _conv_gradients(
    grad: Tensor, x: Tensor, kernel: Tensor, padding: int, wanted: list[bool]
) -> tuple[Tensor, Tensor, Tensor]:
    """Differentiate a convolution with no stride or dilation, by its input, kernel and bias."""
    steps = (1, 1), (0, padding), (1, 1), False, (0, 0), 1
    images = as_image(grad), as_image(x)
    return torch.ops.aten.convolution_backward(*images, kernel, [len(kernel)], *steps, wanted)


class LongConv(torch.autograd.Function):
    """A convolution whose kernel gradient is taken over segments of the sequence.

    oneDNN's runs at half speed on a sequence that outgrows the cache.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, padding: int) -> Tensor:
        ctx.save_for_backward(x, weight.unsqueeze(2))
        ctx.padding = padding
        return as_sequence(F.conv2d(as_image(x), weight.unsqueeze(2), bias, padding=(0, padding)))

    @staticmethod
    @last_derivative
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, kernel = ctx.saved_tensors
        grad, padding = grad.contiguous(), ctx.padding
        grad_x = grad_weight = None
        if ctx.needs_input_grad[0]:
            grad_x = as_sequence(_conv_gradients(grad, x, kernel, padding, [True, False, False])[0])
        if ctx.needs_input_grad[1]:
            if grad.shape[1] > 4 * _SEGMENT and grad.shape[1] % _SEGMENT == 0:
                reach = _SEGMENT + kernel.shape[3] - 1
                x = F.pad(x, (0, 0, padding, padding)).unfold(1, reach, _SEGMENT).mT.flatten(0, 1)
                padding = 0
            segments = grad.view(len(x), -1, grad.shape[2])
            grad_kernel = _conv_gradients(segments, x, kernel, padding, [False, True, False])[1]
            grad_weight = grad_kernel.squeeze(2)
        grad_bias = grad.sum((0, 1)) if ctx.needs_input_grad[2] else None
        return grad_x, grad_weight, grad_bias, None
