"""How our layers and their tensors are named and ordered in Baskerville's Keras files."""

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from torch import Tensor, nn

from trainkeel.base.errors import InputError
from trainkeel.families.seqnn.adapters import Excitation, Houlsby, has_place_in
from trainkeel.families.seqnn.attention import Attention
from trainkeel.families.seqnn.layers import Conv, Dense, Scale, Separable, WheezeExcite
from trainkeel.families.seqnn.model import SeqNN
from trainkeel.families.seqnn.norms import BatchNorm, LayerNorm
from trainkeel.families.seqnn.pooling import SoftmaxPool


class Kind(NamedTuple):
    """A kind of Keras layer."""

    name: str
    #: For each tensor that our layer may have, Keras's name. Keras loads them in this order.
    weights: Mapping[str, str]


def _inner(ours: str, theirs: str, weights: Mapping[str, str]) -> dict[str, str]:
    """Name the tensors of a layer within a layer."""
    return {f"{ours}.{name}": f"{theirs}/{weight}" for name, weight in weights.items()}


_KERNEL = {"weight": "kernel", "bias": "bias"}
_SEPARABLE = {
    "depthwise.weight": "depthwise_kernel",
    "pointwise.weight": "pointwise_kernel",
    "pointwise.bias": "bias",
}
_NORM = {"weight": "gamma", "bias": "beta"}
_MOVING = {"running_mean": "moving_mean", "running_var": "moving_variance"}
_ATTENTION = {"r_w_bias": "r_w_bias", "r_r_bias": "r_r_bias"} | {
    name: weight
    for layer in ("q_layer", "k_layer", "v_layer", "embedding_layer", "r_k_layer")
    for name, weight in _inner(layer, layer, _KERNEL | _SEPARABLE).items()
}
_EXCITE = _inner("down", "dense", _KERNEL) | _inner("up", "dense_1", _KERNEL)
_HOULSBY = _inner("down", "adapter_down", _KERNEL) | _inner("up", "adapter_up", _KERNEL)

#: An entry here is all that the reader and the export need for a new kind of layer.
KINDS: dict[type[nn.Module], Kind] = {
    Conv: Kind("conv1d", _KERNEL),
    Dense: Kind("dense", _KERNEL),
    Separable: Kind("separable_conv1d", _SEPARABLE),
    BatchNorm: Kind("batch_normalization", _NORM | _MOVING),
    LayerNorm: Kind("layer_normalization", _NORM),
    Attention: Kind("multihead_attention", _ATTENTION),
    Scale: Kind("scale", {"weight": "scale"}),
    SoftmaxPool: Kind("softmax_pool1d", {"weight": "dense/kernel"}),
    WheezeExcite: Kind("wheeze_excite", _EXCITE),
    Houlsby: Kind("adapter_houlsby", _HOULSBY),
    Excitation: Kind("squeeze_excite", _EXCITE),
}


class KerasLayer(NamedTuple):
    """One of our modules, as Keras counts it."""

    module: nn.Module
    kind: str
    #: Its position among the layers of its kind, in the order in which Keras makes them.
    rank: int
    #: For each of its tensors, Keras's name and the key in the model's `state_dict`.
    weights: dict[str, str]


def keras_layers(model: nn.Module) -> Iterator[KerasLayer]:
    """Yield the layers that have weights, in the order of the model's modules."""
    ranks: Counter[str] = Counter()
    for path, module in _modules(model):
        kind, present = KINDS[type(module)], module.state_dict()
        weights = {new: f"{path}.{old}" for old, new in kind.weights.items() if old in present}
        yield KerasLayer(module, kind.name, ranks[kind.name], weights)
        ranks[kind.name] += 1


def require_adapter_in_trunk(model: SeqNN, source: str) -> None:
    """Refuse a model whose adapter Baskerville would put into a head too."""
    if has_place_in(model.heads, model.config):
        raise InputError(
            f"{source} has the adapter {model.config.adapter}, and a head with a convolution or a "
            "residual block. Baskerville adapts those too, and trainkeel only the trunk, so they "
            "cannot share this model. Move those blocks to the trunk."
        )


def counted_name(kind: str, rank: int) -> str:
    """Name a layer as Keras does, such as `conv1d` and then `conv1d_1`."""
    return f"{kind}_{rank}" if rank else kind


def from_keras_layout(name: str, values: Tensor) -> Tensor:
    """Permute the Keras weight of this name into PyTorch's layout."""
    if "depthwise_kernel" in name and values.ndim == 3:
        return values.permute(1, 2, 0).contiguous()
    return _reversed(values)


def to_keras_layout(name: str, values: Tensor) -> Tensor:
    """Undo `from_keras_layout`."""
    if "depthwise_kernel" in name:
        return values.permute(2, 0, 1).contiguous()
    return _reversed(values)


def _reversed(values: Tensor) -> Tensor:
    if values.ndim in (2, 3):
        return values.permute(*reversed(range(values.ndim))).contiguous()
    return values


def _modules(module: nn.Module, path: str = "") -> Iterator[tuple[str, nn.Module]]:
    for name, child in module.named_children():
        if type(child) in KINDS:
            yield f"{path}{name}", child
        else:
            yield from _modules(child, f"{path}{name}.")
