"""The successor's `model` section as ours, with its name for each of our layers."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from pydantic import Field, PositiveInt

from trainkeel.base.errors import InputError, suggest
from trainkeel.base.settings import Section, Tree, parse
from trainkeel.base.words import natural
from trainkeel.families.seqnn.upstream.params import is_baskerville_params
from trainkeel.families.seqnn.upstream.successor import block_config as config

#: PyTorch's GELU and momentum, and the successor's epsilon. No activation ends its trunk.
_CONVENTIONS = {"activation": None, "gelu_form": "exact", "bn_momentum": 0.9, "norm_epsilon": 1e-4}
_ACTIVATIONS = "relu", "gelu", "silu", "elu", "softplus"
_INHERITED = "act_func", "norm_type"
_INSTEAD = {
    "heads_gene": "heads that sum the bins of each gene are not supported. Remove them",
    "pretrained_model": "a file cannot name its starting model. Remove it, and give --init",
}


class Network(NamedTuple):
    """A translated `model` section."""

    section: Tree
    #: The successor's name for each module that has parameters, in our order.
    layers: list[str]
    #: Whether the tracks were pooled and clipped as in the Borzoi paper.
    old_transform: bool


class _Model(Section):
    seq_length: PositiveInt
    trunk: list[Any] = Field(min_length=1)
    heads_cov: list[Any] | None = None
    act_func: str | None = None
    norm_type: str | None = None
    num_species: PositiveInt = 2
    untransform: str | None = None
    verbose: bool = True
    pretrained_model_strict: bool = True
    pretrained_model_trunk_only: bool = True


def is_successor(tree: Tree) -> bool:
    """Tell its params from those of the original, by `act_func` or by a block's name."""
    if not is_baskerville_params(tree):
        return False
    model = tree["model"]
    trunk = model["trunk"] if isinstance(model["trunk"], list) else []
    names = {str(block.get("name")) for block in trunk if isinstance(block, Mapping)}
    return "act_func" in model or not names.isdisjoint([*config.BLOCKS, *config.UNSUPPORTED])


def translate(model: Tree, source: str) -> Network:
    """Translate a `model` section. `source` names its file in messages."""
    for key, advice in _INSTEAD.items():
        if model.get(key):
            raise InputError(f"{source}, model.{key}: {advice}.")
    keys = [key for key in model if str(key).startswith("head") and not key.startswith("heads_")]
    rest = {key: value for key, value in model.items() if key not in (*keys, *_INSTEAD)}
    given = parse(_Model, rest, f"{source}, in model")
    if given.heads_cov is None:
        heads = {key: model[key] for key in sorted(keys, key=natural)}
    elif keys:
        raise InputError(f"{source} has both model.heads_cov and model.{keys[0]}. Keep one kind.")
    else:
        heads = {f"heads_cov.{number}": head for number, head in enumerate(given.heads_cov)}

    shared = {key: model[key] for key in _INHERITED if key in model}
    trunk = _Translator(shared, given.seq_length, channels=4)
    for number, block in enumerate(given.trunk):
        trunk.add(block, f"trunk.{number}", f"{source}, model.trunk.{number}")
    layers, native = trunk.layers, {}
    for place, (key, blocks) in enumerate(heads.items()):
        head = _Translator(shared, trunk.length, trunk.channels)
        for number, block in enumerate(blocks if isinstance(blocks, list) else [blocks]):
            head.add(block, f"heads_cov.{place}.{number}", f"{source}, model.{key}")
        native[key.replace("heads_cov.", "head").removeprefix("head_")] = head.blocks
        layers += head.layers
    section: Tree = {"name": "seqnn", "seq_length": given.seq_length, **_CONVENTIONS}
    section |= {"trunk": trunk.blocks, "heads": native}
    return Network(section, layers, given.untransform in ("borzoi", "flashzoi"))


class _Skip(NamedTuple):
    """The tensor before a pool of a `ConvTower`, which a U-net block may add."""

    length: int
    channels: int
    pool_size: int


class _Translator:
    """Collects our blocks for a trunk or a head. Each of theirs has a method of its name.

    Each method takes the block's settings, and the start of its tensors' names.
    """

    def __init__(self, shared: Tree, length: int, channels: int) -> None:
        self.shared, self.length, self.channels = shared, length, channels
        self.blocks: list[Tree] = []
        self.layers: list[str] = []
        self._skips: list[_Skip] = []

    def add(self, block: object, at: str, where: str) -> None:
        """Add a block whose tensors' names start with `at`. `where` is for messages."""
        if not isinstance(block, Mapping) or "name" not in block:
            raise InputError(f"{where} is {block!r:.60}, but a block is a section with a name.")
        where = f"{where} ({block['name']!s:.60})"
        if reason := config.unsupported(block):
            raise InputError(
                f"{where}: {reason}, which trainkeel cannot compute. Run this model in Baskerville."
            )
        if (kind := config.BLOCKS.get(name := str(block["name"]))) is None:
            raise InputError(
                f"{where}: that block is not supported. {suggest(name, config.BLOCKS)}"
            )
        inherited = self.shared if issubclass(kind, config.Activated) else {}
        settings = parse(kind, inherited | dict(block), where)
        try:
            stated = getattr(settings, "in_channels", getattr(settings, "channels", self.channels))
            if stated != self.channels:
                raise InputError(
                    f"it takes {stated} channels, but gets {self.channels}. Match them."
                )
            getattr(self, f"_{name.lower()}")(settings, at)
        except InputError as error:
            raise InputError(f"{where}: {error}") from None

    def _convdna(self, block: config.ConvDNA, at: str) -> None:
        conv = {"filters": block.out_channels, "kernel_size": block.kernel_size}
        self.blocks.append({"name": "conv_dna", "activation": "linear", **conv})
        self.layers.append(f"{at}.conv")
        self.channels = block.out_channels
        if block.residual:
            keys = self._norm_and_activation(block, f"{at}.norm")
            self.blocks.append(
                {"name": "conv_nac", "residual": True, "dropout": block.dropout} | keys
            )
            self.layers.append(f"{at}.conv2")
        self._pool(block.pool_size)

    def _convblock(self, block: config.ConvBlock, at: str) -> None:
        self._convolutions(block, at, block.out_channels)
        self._pool(block.pool_size)

    def _convtower(self, block: config.ConvTower, at: str) -> None:
        # The successor's later U-net blocks would then skip some of its tensors, and ours do not.
        if any(earlier["name"] == "unet_conv" for earlier in self.blocks):
            raise InputError(
                "it follows a U-net block, which trainkeel cannot compute. Run this model in "
                "Baskerville."
            )
        ratio = math.exp(math.log(block.out_channels / block.in_channels) / block.repeat)
        width: float = block.in_channels
        for number in range(block.repeat):
            width *= ratio
            rounded = round(width / block.divisible_by) * block.divisible_by
            self._convolutions(block, f"{at}.layers.{2 * number}", rounded)
            self._skips.append(_Skip(self.length, self.channels, block.pool_size))
            self._keep_before_pool(block)
            self._pool(block.pool_size)

    def _transformertower(self, block: config.TransformerTower, at: str) -> None:
        if block.norm_type != "layer":
            raise InputError(f"norm_type is {block.norm_type!r:.40}, but only layer is supported.")
        tower = {
            "name": "transformer_tower",
            "repeat": block.repeat,
            "heads": block.heads,
            "key_size": block.key_len,
            "num_position_features": block.pos_features,
            "dense_expansion": block.expansion,
            "dense_activation": _activation(block.act_func),
            "dropout": block.ff_dropout,
            "attention_dropout": block.attn_dropout,
            "position_dropout": block.pos_dropout,
        }
        if not int(block.expansion * self.channels):
            raise InputError(
                f"expansion is {block.expansion:g}, which leaves no channel. Raise it."
            )
        self.blocks.append(tower)
        projections = [
            f"mha.{name}" for name in ("q_proj", "k_proj", "v_proj", "out_proj", "to_pos_k")
        ]
        dense = "ffn.dense1.norm.layer", "ffn.dense1.linear", "ffn.dense2.linear"
        layers = "norm.layer", "mha", *projections, *dense
        self.layers += [f"{at}.blocks.{n}.{layer}" for n in range(block.repeat) for layer in layers]

    def _unetborzoiblock(self, block: config.UnetBorzoiBlock, at: str) -> None:
        self._unet(block, at, block.unet_channels, block.skip_match)

    def _unettower(self, block: config.UnetTower, at: str) -> None:
        if len(block.unet_channels) < block.repeat:
            raise InputError(f"unet_channels is {block.unet_channels}. Give one for each repeat.")
        for number, channels in enumerate(block.unet_channels[: block.repeat]):
            self._unet(block, f"{at}.layers.{number}", channels, block.skip_match and number == 0)

    def _crop(self, block: config.Crop, at: str) -> None:
        self.blocks.append({"name": "Cropping1D", "cropping": block.crop_size})
        self.length -= 2 * block.crop_size

    def _final(self, block: config.Final, at: str) -> None:
        self.blocks.append({"name": "norm_act"} | self._norm_and_activation(block, f"{at}.norm"))
        self._tracks(block.num_targets, block.output_act, at)

    def _finalborzoi(self, block: config.FinalBorzoi, at: str) -> None:
        keys = self._norm_and_activation(block, f"{at}.norm")
        conv = {"name": "conv_nac", "filters": block.hidden_channels, "dropout": block.dropout}
        self.blocks += [conv | keys, {"name": "norm_act", "activation": keys["activation"]}]
        self.layers.append(f"{at}.conv_nac")
        self._tracks(block.num_targets, "softplus", at)

    def _tracks(self, count: int, activation: str, at: str) -> None:
        self.blocks.append({"name": "final", "units": count, "activation": activation})
        self.layers.append(f"{at}.conv")
        self.channels = count

    def _convolutions(self, block: config.ConvBlock, at: str, channels: int) -> None:
        conv = {"filters": channels, "kernel_size": block.kernel_size, "use_bias": block.conv_bias}
        self.blocks.append(
            {"name": "conv_nac", **conv} | self._norm_and_activation(block, f"{at}.norm")
        )
        self.layers.append(f"{at}.conv")
        self.channels = channels
        if block.residual:
            second = block.model_copy(update={"norm_type": block.residual_norm_type})
            keys = self._norm_and_activation(second, f"{at}.norm2")
            keys |= {"kernel_size": block.residual_kernel_size, "dropout": block.dropout}
            self.blocks.append({"name": "conv_nac", "residual": True} | keys)
            self.layers.append(f"{at}.conv2")

    def _keep_before_pool(self, block: config.ConvTower) -> None:
        """End the block before its pool, as `unet_conv` can add only what a block puts out."""
        if block.pool_size > 1:
            self.blocks.append({"name": "norm_act", "activation": "linear"})

    def _unet(self, block: config.Upsampling, at: str, channels: int, skip_match: bool) -> None:
        skip = self._skips.pop() if self._skips else None
        if skip != _Skip(2 * self.length, channels, pool_size=2):
            raise InputError(
                f"no ConvTower before it has {channels} channels at length {2 * self.length}, "
                "and then pools by 2. Correct unet_channels, or the pooling."
            )
        if skip_match and channels == self.channels:
            raise InputError(
                "with skip_match it adds the earlier tensor without a dense layer, which "
                "trainkeel cannot compute. Run this model in Baskerville."
            )
        keys = self._norm_and_activation(block, f"{at}.normx")
        self.layers += [f"{at}.convx"] if block.upsample_conv else []
        self._norm_and_activation(block, f"{at}.normu")
        self.layers += [f"{at}.convu", f"{at}.conv_depth", f"{at}.conv_point"]
        keys |= block.model_dump(include={"kernel_size", "dropout", "upsample_conv"})
        self.blocks.append({"name": "unet_conv"} | keys)
        self.length *= 2

    def _norm_and_activation(self, block: config.Activated, norm: str) -> Tree:
        """Give our keys for the two, and list the norm under this name if there is one."""
        if block.norm_type and block.norm_type != "batch":
            raise InputError(
                f"norm_type is {block.norm_type!r:.40}, but here trainkeel computes only batch "
                "norm, with one set of statistics for all species. Run this model in Baskerville."
            )
        self.layers += [f"{norm}.layer"] if block.norm_type else []
        return {"norm_type": block.norm_type or None, "activation": _activation(block.act_func)}

    def _pool(self, size: int) -> None:
        """End the last block with a max pool."""
        if -self.length % size > 1:  # Keras would put some of the padding on the left.
            raise InputError(
                f"pool_size {size} does not divide the length, {self.length}, and a pool that is "
                "padded on the right alone is not supported. Choose a seq_length that it divides."
            )
        if size > 1:
            self.blocks[-1]["pool_size"] = size
            self.length = math.ceil(self.length / size)


def _activation(name: str | None) -> str:
    if name is not None and name not in _ACTIVATIONS:
        raise InputError(f"act_func is {name!r:.40}. {suggest(name, _ACTIVATIONS)}")
    return name or "linear"
