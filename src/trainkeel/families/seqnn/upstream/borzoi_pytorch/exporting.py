"""A model of Borzoi's architecture, as the folder that `Borzoi.from_pretrained` loads."""

import json
from collections.abc import Iterator
from itertools import zip_longest
from pathlib import Path

import torch
from safetensors.torch import save
from torch import Tensor, nn

from trainkeel.base.errors import InputError
from trainkeel.base.settings import parse
from trainkeel.families.seqnn.activations import Activate
from trainkeel.families.seqnn.attention import Attention
from trainkeel.families.seqnn.layers import Conv, Crop, Dense, Dropout, Residual
from trainkeel.families.seqnn.model import SeqNN
from trainkeel.families.seqnn.norms import BatchNorm, LayerNorm
from trainkeel.families.seqnn.pooling import MaxPool
from trainkeel.families.seqnn.stages import Stage, Stages, Unet
from trainkeel.families.seqnn.upstream.borzoi_pytorch import network
from trainkeel.families.seqnn.upstream.state_dicts import foreign_names
from trainkeel.registry.spec import Export

_CURE = "borzoi-pytorch has only Borzoi's architecture. --format keras holds many others."


def export(model: SeqNN, source: str, out: Path) -> Export:
    """Write the folder `out`, or if that ends in .safetensors, the file and its config.json."""
    if (length := model.config.seq_length) != network.SEQ_LENGTH:
        raise InputError(f"{source} takes {length:,} bases, not {network.SEQ_LENGTH:,}. {_CURE}")
    heads, settings = _head_names(model, source), _settings(model, source)
    tracks = {head: network.TRACKS[head] for head in heads}
    with torch.device("meta"):
        borzoi = SeqNN(network.config_of(settings, tracks, source))
    for ours, theirs in zip_longest(_outline(model), _outline(borzoi), fillvalue=("", "nothing")):
        if ours[1] != theirs[1]:
            where = f" at {ours[0]}" if ours[0] else ""
            raise InputError(f"{source} has {ours[1]}{where}, and Borzoi has {theirs[1]}. {_CURE}")

    names = foreign_names(model, network.layer_names(settings.depth, heads))
    tensors = {names[key]: _as_stored(names[key], v) for key, v in model.state_dict().items()}
    config = {"model_type": "borzoi", "architectures": ["Borzoi"], **settings.model_dump()}
    config |= {f"enable_{head}_head": head in heads for head in network.TRACKS}
    beside = {network.CONFIG: f"{json.dumps(config, indent=2)}\n".encode()}
    is_file = out.suffix == ".safetensors"
    advice = f"Load it with Borzoi.from_pretrained({str(out.parent if is_file else out)!r})"
    if is_file and out.name != network.WEIGHTS:
        advice += f", once you have renamed it to {network.WEIGHTS}"
    content, name = save(tensors, {"format": "pt"}), None if is_file else network.WEIGHTS
    return Export(content, f"{advice}.", beside=beside, name=name)


def _head_names(model: SeqNN, source: str) -> list[str]:
    """Tell by its width which of the package's heads each of ours is."""
    by_width = {width: head for head, width in network.TRACKS.items()}
    widths = [model.output_shape(head)[1] for head in range(len(model.heads))]
    if len(by_width.keys() & widths) < len(widths):
        raise InputError(
            f"{source} has heads of {widths} tracks, but borzoi-pytorch has room only for one of "
            f"{' and one of '.join(map(str, by_width))}. Use --format keras."
        )
    return [by_width[width] for width in widths]


def _settings(model: SeqNN, source: str) -> network.Settings:
    """Give the package's settings the model's values. Whether the rest fits is seen afterwards."""
    layers = [module for module in model.modules() if isinstance(module, Attention)]
    if not layers:
        raise InputError(f"{source} has no transformer. {_CURE}")
    block, dim = layers[0].config, len(layers[0].embedding_layer.weight)
    settings = {
        "dim": dim,
        "depth": len(layers),
        "heads": block.heads,
        "attn_dim_key": block.key_size,
        "attn_dim_value": dim // block.heads,
        "dropout_rate": block.dropout,
        "attn_dropout": block.attention_dropout,
        "pos_dropout": block.position_dropout,
        "bins_to_return": min(model.output_shape()[0], network.BINS),
    }
    return parse(network.Settings, settings, source)


def _outline(model: SeqNN) -> Iterator[tuple[str, str]]:
    """Yield the place and a description of all that decides a prediction, beside the weights."""
    for name, module in model.named_modules():
        if module is not model and (description := _described(module)):
            yield name, description


def _described(module: nn.Module) -> str | None:
    match module:
        case Conv(window=(width, stride, dilation)):
            kind = "convolution" if module.groups == 1 else "depthwise convolution"
            steps = f", stride {stride} and dilation {dilation}" if stride * dilation > 1 else ""
            padding = "" if module.padding == "same" else " unpadded"
            return f"a {kind} of width {width}{steps}{padding} {_channels(module)}"
        case Dense():
            return f"a dense layer {_channels(module)}"
        case BatchNorm() | LayerNorm():
            return f"a {type(module).__name__} with epsilon {module.eps:g}"
        case Attention(config=block):
            length = block.seqlen_train or network.BINS // 4
            query = "" if block.content_position_bias else ", without content_position_bias"
            features = f"{module.features} position features for length {length}"
            return f"attention with {block.heads} heads and {features}{query}"
        case Activate():
            return f"the activation {module.name}"
        case MaxPool():
            return f"a max pool of {module.size}"
        case Crop(left=left, right=right):
            return f"a cropping of {left} and {right}" if left or right else None
        case Residual():
            return f"a residual of {sum(not isinstance(m, Dropout) for m in module)} layers"
        case Unet(source=source):
            return f"a unet_conv that adds stage {source and source.stage}"
        case Stages():
            return f"the last activation {module.last_activation}"
        case Stage() | nn.ModuleList() | Dropout():
            return None
    return f"a {type(module).__name__}"


def _channels(layer: Conv | Dense) -> str:
    return f"to {len(layer.weight)} channels{' without bias' if layer.bias is None else ''}"


def _as_stored(name: str, tensor: Tensor) -> Tensor:
    """Outside the transformer, the package's dense layers are convolutions of width 1."""
    if tensor.ndim == 2 and not name.startswith("transformer."):
        tensor = tensor[..., None]
    return (tensor.float() if tensor.is_floating_point() else tensor).cpu().contiguous()
