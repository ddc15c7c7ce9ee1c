"""A model as the weight files and the `params.json` that Baskerville loads."""

import io
import json
from collections.abc import Iterator
from pathlib import Path

import h5py
from torch import nn

from trainkeel.base.errors import InputError
from trainkeel.base.settings import Tree
from trainkeel.base.words import listing, natural
from trainkeel.families.seqnn.adapters import Excitation, Houlsby
from trainkeel.families.seqnn.block_config import AnyBlock, BlockConfig, ConvDna, UnetConv
from trainkeel.families.seqnn.config import SeqNNConfig
from trainkeel.families.seqnn.layers import Dropout, Residual
from trainkeel.families.seqnn.model import SeqNN
from trainkeel.families.seqnn.stages import Unet
from trainkeel.families.seqnn.upstream.keras_layers import (
    KerasLayer,
    counted_name,
    keras_layers,
    require_adapter_in_trunk,
    to_keras_layout,
)
from trainkeel.genome.adapters import AdapterKeys
from trainkeel.genome.losses import LOSS_OPTIONS
from trainkeel.registry.spec import Export

_PARAMS = "params.json"
#: Without a version, Keras takes a file for one of Keras 1, and converts its weights.
_KERAS = {"backend": "tensorflow", "keras_version": "2.15.0"}
#: The keys of `model` that reach params.json. Any other must have its default.
_WRITTEN = {"seq_length", "l1_scale", *BlockConfig.model_fields, *AdapterKeys.model_fields}
#: The keys of a block that Baskerville lacks, and the values that it lacks under any key.
_OUR_KEYS = "use_bias", "conv_padding", "dense_activation"
_OUR_VALUES = "norm_act", "silu", "elu"


def export(model: SeqNN, source: str, out: Path) -> Export:
    """Write the trunk and the first head for `out`, and a file beside it for each other head."""
    if out.suffix != ".h5":
        raise InputError(f"--out is {out}, but Keras tells the format by its suffix. Use .h5.")
    require_adapter_in_trunk(model, source)
    config, layers = model.config, _in_loading_order(model)
    if lacking := [*_unknown_settings(config), *_unknown_tensors(model, layers)]:
        raise InputError(
            f"{source} has {listing(lacking)}, which a Keras export cannot hold. "
            "Use it through trainkeel, or train a model without that."
        )
    first, *others = (_weight_file(model, layers, head) for head in range(len(config.heads)))
    beside = {f"{out.stem}-head{n}.h5": content for n, content in enumerate(others, start=1)}
    advice = f"Give it to Baskerville with the {_PARAMS} beside it."
    if beside:
        advice += f" It holds head 0. The others are in {listing(beside)}."
    if any(keys.get("old_transform") for keys in model.record.data):
        advice += (
            " The files do not say that its tracks have Borzoi's older transform, so give hound_snp"
            " -u, and trainkeel --set data.old_transform=true."
        )
    section = _model_section(config) | _adapter(model) | _strands(model)
    params = {"train": _train_section(model), "model": section}
    beside[_PARAMS] = f"{json.dumps(params, indent=4)}\n".encode()
    return Export(first, advice, beside=beside)


def _unknown_settings(config: SeqNNConfig) -> Iterator[str]:
    for key, value in config.model_dump(exclude_defaults=True, exclude={"trunk", "heads"}).items():
        if key not in _WRITTEN or value in _OUR_VALUES:
            yield f"model.{key} {value}"
    parts = {"trunk": config.trunk} | {f"heads.{name}": b for name, b in config.heads.items()}
    for where, blocks in parts.items():
        for number, block in enumerate(blocks):
            for key, value in block.model_dump(exclude_defaults=True).items():
                is_ours = key in _OUR_KEYS and not isinstance(block, ConvDna)
                if is_ours or value in _OUR_VALUES:
                    yield f"model.{where}.{number}.{key} {value}"


def _unknown_tensors(model: SeqNN, layers: list[KerasLayer]) -> list[str]:
    placed = {name for layer in layers for name in layer.weights.values()}
    return [f"the tensor {name}" for name, _ in model.named_parameters() if name not in placed]


def _in_loading_order(model: SeqNN) -> list[KerasLayer]:
    """Order the layers as Keras does, which loads them by position and ignores their names.

    That is by falling distance from the output. Only the two branches of a U-net stage lie side by
    side, and of two layers at one distance, that of the coarse branch comes first.
    """
    places: dict[nn.Module, int] = {module: n for n, module in enumerate(model.modules())}
    for stage in (module for module in model.modules() if isinstance(module, Unet)):
        # The upsampling is one more layer at the end of the coarse branch.
        distances = {layer: len(stage.coarse) - n + 1 for n, layer in enumerate(stage.coarse)}
        distances |= {layer: len(stage.fine) - n for n, layer in enumerate(stage.fine)}
        in_order = sorted(distances, key=distances.__getitem__, reverse=True)
        places |= dict(zip(in_order, [places[layer] for layer in distances], strict=True))
    return sorted(keras_layers(model), key=lambda layer: places[layer.module])


def _weight_file(model: SeqNN, layers: list[KerasLayer], head: int) -> bytes:
    """Lay the trunk and one head out as Keras's `save_weights` does."""
    wanted = {*model.trunk.modules(), *model.heads[head].modules()}
    named = {counted_name(one.kind, one.rank): one for one in layers if one.module in wanted}
    tensors, content = model.state_dict(), io.BytesIO()
    with h5py.File(content, "w") as file:
        file.attrs.update(_KERAS, layer_names=list(named))
        for name, layer in named.items():
            group = file.create_group(name)
            paths = {f"{name}/{weight}:0": key for weight, key in layer.weights.items()}
            group.attrs["weight_names"] = list(paths)
            for path, key in paths.items():
                group[path] = to_keras_layout(path, tensors[key]).float().numpy(force=True)
    return content.getvalue()


def _train_section(model: SeqNN) -> Tree:
    """Give what Baskerville's commands read when they score a model."""
    loss = model.record.loss
    options = {key: loss[key] for key in LOSS_OPTIONS if loss.get(key, 1) != 1}
    return {"batch_size": 1, "loss": loss.get("kind", "poisson")} | options


def _model_section(config: SeqNNConfig) -> Tree:
    keys = [f"head_{name}" for name in config.heads]
    if keys != sorted(keys, key=natural):  # Baskerville numbers its heads in that order.
        keys = [f"head_{number}_{name}" for number, name in enumerate(config.heads)]
    parts = zip(["trunk", *keys], [config.trunk, *config.heads.values()], strict=True)
    section: Tree = {"seq_length": config.seq_length, "activation": config.activation}
    return section | {key: [_block(config, block) for block in blocks] for key, blocks in parts}


def _adapter(model: SeqNN) -> Tree:
    """Give the keys of a Houlsby adapter. Baskerville inserts one only with `augment_rc`."""
    if not (config := model.config).adapter:
        return {}
    branches = [
        m for m in model.modules() if isinstance(m, Residual) and isinstance(m[-1], Houlsby)
    ]
    if not all(isinstance(branch[-2], Dropout) for branch in branches):
        raise InputError(
            "Baskerville has no place for an adapter in a transformer with no dropout."
        )
    keys = {"adapter": config.adapter, "adapter_latent": config.adapter_latent, "augment_rc": True}
    if count := sum(isinstance(layer, Excitation) for layer in model.modules()):
        keys |= {"conv_select": count, "se_rank": config.conv_latent}
    return keys


def _strands(model: SeqNN) -> Tree:
    """Give the strand pairs, unless Baskerville would apply those of head 0 to another head."""
    heads = model.trained_tracks()
    if model.config.adapter or (len(heads) == 1 and heads[0].strand_pair):  # An adapter needs them.
        return {"strand_pair": [list(own.strand_pair or range(len(own))) for own in heads]}
    return {}


def _block(config: SeqNNConfig, block: AnyBlock) -> Tree:
    """Spell out what a block inherits, as Baskerville hands some keys to blocks that lack them."""
    unknown = {"padding"} if isinstance(block, UnetConv) else set()
    return config.resolved(block).model_dump(mode="json", exclude_defaults=True, exclude=unknown)
