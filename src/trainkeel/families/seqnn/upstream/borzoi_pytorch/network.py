"""borzoi-pytorch's network in our terms: its settings, its blocks and the names of its layers."""

from collections.abc import Mapping

from pydantic import BaseModel, Field, PositiveInt

from trainkeel.base.errors import InputError
from trainkeel.base.settings import Tree, parse
from trainkeel.families.seqnn.block_config import Rate, Repeats
from trainkeel.families.seqnn.config import SeqNNConfig

CONFIG = "config.json"
WEIGHTS = "model.safetensors"
#: The package fixes these. Its features of a distance are scaled to this length.
SEQ_LENGTH = 524_288
BINS = SEQ_LENGTH // 32
TRACKS = {"human": 7611, "mouse": 2608}
_DIM = 1536
#: What it crops at each end without `return_center_bins_only`.
_MARGIN = 16


class Settings(BaseModel):
    """The keys of config.json that shape the network, with the package's defaults."""

    dim: PositiveInt = _DIM
    depth: Repeats = 8
    heads: PositiveInt = 8
    attn_dim_key: PositiveInt = 64
    attn_dim_value: PositiveInt = 192
    dropout_rate: Rate = 0.2
    attn_dropout: Rate = 0.05
    pos_dropout: Rate = 0.01
    return_center_bins_only: bool = True
    #: -1 stands for all of them.
    bins_to_return: int = Field(6144, ge=-1, le=BINS)

    @property
    def crop(self) -> int:
        """The number of bins that are dropped at each end."""
        if not self.return_center_bins_only:
            return _MARGIN
        return 0 if self.bins_to_return == -1 else (BINS - self.bins_to_return + 1) // 2


def config_of(settings: Settings, tracks: Mapping[str, int], source: str) -> SeqNNConfig:
    """Describe the network as Borzoi's own params do. `tracks` has the width of each head."""
    if (width := settings.heads * settings.attn_dim_value) != settings.dim:
        raise InputError(
            f"{source}: heads × attn_dim_value is {width}, but dim is {settings.dim}. "
            "Only attention whose values keep the width is supported."
        )
    unet = {"name": "unet_conv", "kernel_size": 3, "upsample_conv": True}
    trunk = [
        {"name": "conv_dna", "filters": 512, "norm_type": None, "activation": "linear"}
        | {"pool_size": 2},
        *_towers(settings.dim),
        {
            "name": "transformer_tower",
            "repeat": settings.depth,
            "heads": settings.heads,
            "key_size": settings.attn_dim_key,
            "num_position_features": 32,
            "dropout": settings.dropout_rate,
            "attention_dropout": settings.attn_dropout,
            "position_dropout": settings.pos_dropout,
        },
        unet,
        unet,
        {"name": "Cropping1D", "cropping": settings.crop},
        {"name": "conv_nac", "filters": 1920, "dropout": 0.1},
    ]
    heads = {h: {"name": "final", "units": n, "activation": "softplus"} for h, n in tracks.items()}
    shared = {"activation": "gelu", "gelu_form": "tanh", "norm_type": "batch", "bn_momentum": 0.9}
    section = {"seq_length": SEQ_LENGTH, "trunk": trunk, "heads": heads} | shared
    return parse(SeqNNConfig, section, source)


def _towers(dim: int) -> list[Tree]:
    """`dim` is the width of the last stage alone, so any but Borzoi's needs its own tower."""
    tower: Tree = {"name": "res_tower", "kernel_size": 5, "num_convs": 1}
    widths = {"filters_init": 608, "divisible_by": 32}
    if dim == _DIM:
        return [tower | widths | {"filters_end": dim, "repeat": 6}]
    last = {"filters_init": dim, "filters_mult": 1}
    return [tower | widths | {"filters_end": 1280, "repeat": 5}, tower | last]


def layer_names(depth: int, heads: list[str]) -> list[str]:
    """List the package's modules that have parameters, in the order of ours."""
    names = ["conv_dna.conv_layer"]
    for block in *(f"res_tower.{n}" for n in range(0, 10, 2)), "unet1.1":
        names += _norm_and_conv(block)
    for block in (f"transformer.{n}" for n in range(depth)):
        attention = f"{block}.0.fn.1"
        projections = (f"{attention}.to_{name}" for name in ("q", "k", "v", "out", "rel_k"))
        names += [f"{block}.0.fn.0", attention, *projections]
        names += [f"{block}.1.fn.{n}" for n in (0, 1, 4)]
    for level in 1, 0:
        names += _norm_and_conv(f"upsampling_unet{level}.0")
        names += _norm_and_conv(f"horizontal_conv{level}")
        names += [f"separable{level}.conv_layer.{n}" for n in (0, 1)]
    return [*names, *_norm_and_conv("final_joined_convs.0"), *(f"{head}_head" for head in heads)]


def _norm_and_conv(block: str) -> list[str]:
    return [f"{block}.norm", f"{block}.conv_layer"]
