"""Baskerville's adapters, and where in a trunk each goes.

LoRA, LoCon and IA3 compute a layer's weight from the frozen one, so merging them is only to keep
that weight. Houlsby's adapters and the excitations are layers of their own, and stay.
"""

import math
from collections.abc import Iterator
from typing import TypeVar

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import register_parametrization

from trainkeel.base.errors import InputError
from trainkeel.families.seqnn.attention import Attention
from trainkeel.families.seqnn.layers import (
    Chain,
    Conv,
    Dense,
    Dropout,
    Kernel,
    KernelSpec,
    Mode,
    Residual,
)
from trainkeel.families.seqnn.norms import LayerNorm
from trainkeel.genome.adapters import AdapterKeys

T = TypeVar("T")
HOULSBY = "houlsby", "houlsby_se"
#: `lora_conv` and `locon` give attention this rank and alpha, whatever the settings say.
_FIXED_LORA = 8, 16.0


class LowRank(nn.Module):
    """Adds to a kernel a product of low rank, which starts at 0."""

    def __init__(self, kernel: Tensor, rank: int, alpha: float) -> None:
        super().__init__()
        limit = math.sqrt(6 / kernel[0].numel())
        self.down = nn.Parameter(torch.empty(rank, kernel[0].numel()).uniform_(-limit, limit))
        self.up = nn.Parameter(torch.zeros(len(kernel), rank))
        self.scale = alpha / rank

    def forward(self, kernel: Tensor) -> Tensor:
        return kernel + (self.scale * self.up @ self.down).view_as(kernel)


class Factors(nn.Module):
    """Scales each output (axis 0) or each input (axis 1) of a kernel, at first by 1."""

    def __init__(self, kernel: Tensor, axis: int) -> None:
        super().__init__()
        shape = [size if own == axis else 1 for own, size in enumerate(kernel.shape)]
        self.factors = nn.Parameter(torch.ones(shape))

    def forward(self, kernel: Tensor) -> Tensor:
        return kernel * self.factors


class _Bottleneck(nn.Module):
    """Two dense layers that start so near 0 that they hardly change the model."""

    def __init__(self, channels: int, width: int, bias: bool) -> None:
        super().__init__()
        self.down = Dense(channels, width, KernelSpec("zeros"), bias)
        self.up = Dense(width, channels, KernelSpec("zeros"), bias)
        for layer in self.down, self.up:
            if not layer.weight.is_meta:
                nn.init.trunc_normal_(layer.weight, std=1e-3, a=-2e-3, b=2e-3)

    def _through(self, x: Tensor, mode: Mode) -> Tensor:
        return self.up(self.down(x, mode).relu(), mode)


class Houlsby(_Bottleneck):
    """Adds a correction at each position."""

    def forward(self, x: Tensor, mode: Mode) -> Tensor:
        return x + self._through(x, mode)


class Excitation(_Bottleneck):
    """Scales each channel, by from 0 to 2, after a look at the whole sequence."""

    def forward(self, x: Tensor, mode: Mode) -> Tensor:
        return x * (1 + self._through(x.mean(dim=1, keepdim=True), mode).tanh())


def insert(trunk: nn.Module, keys: AdapterKeys) -> None:
    """Put a new adapter into a trunk that has none."""
    convolutions = _selected_convolutions(trunk, keys)
    if keys.adapter in HOULSBY:
        for branch in _required(list(_branches(trunk)), keys, "residual block with dropout"):
            first = branch[0]
            channels = len((first if isinstance(first, LayerNorm) else _last_kernel(branch)).weight)
            branch.append(Houlsby(channels, keys.adapter_latent, bias=True))
        for chain, conv in convolutions:
            excitation = Excitation(len(conv.weight), keys.conv_latent, bias=False)
            chain.insert(list(chain).index(conv) + 1, excitation)
        return
    attentions = [layer for layer in trunk.modules() if isinstance(layer, Attention)]
    if keys.adapter == "ia3":
        for layer in _required(attentions, keys, "transformer"):
            for kernel in map(_last_kernel, (layer.k_layer, layer.v_layer)):
                _adapt(kernel, Factors(kernel.weight, axis=0))
        for branch in _branches(trunk):
            if isinstance(branch[0], LayerNorm) and isinstance(branch[1], Dense):
                _adapt(kernel := _last_kernel(branch), Factors(kernel.weight, axis=1))
        return
    rank, alpha = _FIXED_LORA if convolutions else (keys.adapter_latent, keys.lora_alpha)
    for layer in attentions if convolutions else _required(attentions, keys, "transformer"):
        more = [layer.k_layer, layer.embedding_layer] if keys.adapter == "lora_full" else []
        for kernel in map(_last_kernel, [layer.q_layer, layer.v_layer, *more]):
            _adapt(kernel, LowRank(kernel.weight, rank, alpha))
    unfrozen = _unfrozen(trunk, keys)
    for _, conv in convolutions:
        if conv not in unfrozen:
            _adapt(conv, LowRank(conv.weight, keys.conv_latent, keys.locon_alpha))


def trained_weights(trunk: nn.Module, keys: AdapterKeys) -> list[nn.Parameter]:
    """List the adapter's own weights, and those of the trunk that train with it."""
    kinds = (LowRank, Factors, _Bottleneck, *[LayerNorm] * (keys.adapter in HOULSBY))
    layers = [layer for layer in trunk.modules() if isinstance(layer, kinds)]
    return [weight for layer in (*layers, *_unfrozen(trunk, keys)) for weight in layer.parameters()]


def has_place_in(layers: nn.Module, keys: AdapterKeys) -> bool:
    """Tell whether an adapter that stays as layers could have any among these."""
    has_convolutions = keys.adapter == "houlsby_se" and bool(_convolutions(layers))
    return keys.adapter in HOULSBY and (has_convolutions or bool(list(_branches(layers))))


def _adapt(layer: Kernel, change: nn.Module) -> None:
    register_parametrization(layer, "weight", change, unsafe=True)


def _last_kernel(layer: nn.Module) -> Kernel:
    return [own for own in layer.modules() if isinstance(own, Kernel)][-1]


def _branches(trunk: nn.Module) -> Iterator[Residual]:
    """Yield the residual branches that end in dropout, and a transformer's in any case."""
    for branch in (layer for layer in trunk.modules() if isinstance(layer, Residual)):
        is_normed = isinstance(branch[0], LayerNorm)
        in_transformer = is_normed and isinstance(branch[1], Attention | Dense)
        if in_transformer or isinstance(branch[-1], Dropout):
            yield branch


def _convolutions(trunk: nn.Module) -> list[tuple[Chain, Conv]]:
    """List those that are not part of a separable one, in order, each with its chain."""
    chains = {layer: own for own in trunk.modules() if isinstance(own, Chain) for layer in own}
    return [(chains[c], c) for c in trunk.modules() if isinstance(c, Conv) and c in chains]


def _selected_convolutions(trunk: nn.Module, keys: AdapterKeys) -> list[tuple[Chain, Conv]]:
    if keys.adapter not in ("lora_conv", "locon", "houlsby_se"):
        return []
    able = _convolutions(trunk)[keys.adapter == "houlsby_se" :]  # it leaves the first one alone
    count = keys.conv_select or len(able)
    if len(_required(able, keys, "convolution to adapt")) < count:
        raise InputError(
            f"conv_select is {count}, but {keys.adapter} has only {len(able)} convolutions to "
            "choose from in this trunk. Lower it."
        )
    return able[-count:]


def _unfrozen(trunk: nn.Module, keys: AdapterKeys) -> list[Conv]:
    """List the convolutions that train whole. The first is too small for `locon` to save any."""
    selected = [conv for _, conv in _selected_convolutions(trunk, keys)]
    if keys.adapter == "locon":
        _, first = _convolutions(trunk)[0]
        return [first] if first in selected else []
    return selected if keys.adapter == "lora_conv" else []


def _required(places: list[T], keys: AdapterKeys, what: str) -> list[T]:
    if not places:
        raise InputError(
            f"the adapter {keys.adapter} needs a {what}, and this trunk has none. Choose another, "
            "or set transfer.mode to linear or full."
        )
    return places
