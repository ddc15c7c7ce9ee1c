"""The successor's blocks that we can compute, with its keys and its defaults."""

from collections.abc import Mapping
from typing import Any, Literal

from pydantic import NonNegativeFloat, PositiveInt

from trainkeel.base.settings import Section
from trainkeel.families.seqnn.block_config import Rate, Repeats


class Block(Section):
    """The keys that change no result, given the norms that we accept."""

    name: str
    species: Any = None
    num_species: PositiveInt = 2
    grad_checkpoint: bool = False


class Crop(Block):
    crop_size: PositiveInt


class Activated(Block):
    """A block that takes these two keys from the model, unless it gives them."""

    act_func: str | None = "gelu"
    norm_type: str | None = "batch"


class ConvDNA(Activated):
    in_channels: Literal[4] = 4
    out_channels: PositiveInt
    kernel_size: PositiveInt
    pool_size: PositiveInt = 1
    residual: bool = False
    dropout: Rate = 0.0


class ConvBlock(Activated):
    in_channels: PositiveInt
    out_channels: PositiveInt
    kernel_size: PositiveInt = 1
    pool_size: PositiveInt = 1
    conv_bias: bool = False
    residual: bool = False
    residual_norm_type: str | None = "batch"
    residual_kernel_size: PositiveInt = 1
    dropout: Rate = 0.0
    #: `unsupported` refuses either of these if it is on.
    residual_pad: bool = False
    return_initial: bool = False


class ConvTower(ConvBlock):
    divisible_by: PositiveInt = 1
    repeat: Repeats = 1


class TransformerTower(Activated):
    type: str = ""
    repeat: Repeats
    channels: PositiveInt
    heads: PositiveInt
    key_len: PositiveInt = 32
    pos_features: PositiveInt = 32
    expansion: NonNegativeFloat = 2
    pos_dropout: Rate = 0.0
    attn_dropout: Rate = 0.0
    ff_dropout: Rate = 0.0
    act_func: str | None = "relu"
    norm_type: str | None = "layer"
    #: These are two ways to one result.
    shift_method: Literal["original", "hingerl"] = "original"
    seq_len: PositiveInt | None = None
    pos_embed: str | None = None
    extra_norm: bool = False
    gated: str | None = None


class Upsampling(Activated):
    channels: PositiveInt
    kernel_size: PositiveInt = 3
    dropout: Rate = 0.0
    upsample_conv: bool = False
    skip_match: bool = False


class UnetBorzoiBlock(Upsampling):
    unet_channels: PositiveInt


class UnetTower(Upsampling):
    type: str = ""
    repeat: Repeats = 1
    unet_channels: list[PositiveInt]
    skip_match: bool = True


class Final(Activated):
    in_channels: PositiveInt
    num_targets: PositiveInt
    output_act: Literal["softplus", "softmax", "sigmoid", "linear"] = "softplus"


class FinalBorzoi(Activated):
    in_channels: PositiveInt
    num_targets: PositiveInt
    hidden_channels: PositiveInt = 1920
    dropout: Rate = 0.1


_CONVOLUTIONS = ConvDNA, ConvBlock, ConvTower
_OTHERS = TransformerTower, UnetBorzoiBlock, UnetTower, Crop, Final, FinalBorzoi
BLOCKS: dict[str, type[Block]] = {kind.__name__: kind for kind in (*_CONVOLUTIONS, *_OTHERS)}

_ROTARY = "has attention with biases and with rotary, ALiBi or no positions"
_SECOND_UNET = "is the second form of the U-net, which scales its input and ends in a residual"
#: Its other blocks, each with what it has that we lack.
UNSUPPORTED = {
    **dict.fromkeys(("HydraBlock", "HydraTower"), "is a state-space layer (Hydra, or Mamba)"),
    **dict.fromkeys(("UnetBlock", "UnetV2Block", "UnetV2Tower"), _SECOND_UNET),
    **dict.fromkeys(("BorzoiTrunk", "BorzoiHead"), "wraps a model of borzoi-pytorch"),
    "TransformerBlock": _ROTARY,
    "MBConvBlock": "is an inverted residual around a depthwise convolution",
    "LinearBlock": "is a dense layer along the length",
    "SpeciesEmbedding": "makes the trunk depend on the species",
    "FinalGene": "sums the bins of each gene",
}
#: The values of `type` that we can compute, and what the block is with any other.
_TYPES = {
    "TransformerTower": (("enformer",), _ROTARY),
    "UnetTower": (("borzoi", "v1"), _SECOND_UNET),
}
#: The switches that add something which we lack.
_SWITCHES = {
    "residual_pad": "adds its input, padded with channels of zeros",
    "return_initial": "hands the U-net the input of its residual",
    "extra_norm": "has a norm after attention and after the dense layers",
    "gated": "has a gate on attention's output",
}


def unsupported(block: Mapping[str, object]) -> str | None:
    """Say what a block has that we cannot compute, or return None if there is nothing."""
    name, kind = str(block["name"]), str(block.get("type", ""))
    if name in _TYPES and kind not in _TYPES[name][0]:
        return f"without type {_TYPES[name][0][0]!r} it {_TYPES[name][1]}"
    if switch := next((key for key in _SWITCHES if block.get(key)), None):
        return f"with {switch} it {_SWITCHES[switch]}"
    return f"it {UNSUPPORTED[name]}" if name in UNSUPPORTED else None
