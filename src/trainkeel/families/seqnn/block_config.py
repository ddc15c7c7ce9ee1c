"""The settings of SeqNN's blocks, under Baskerville's names."""

import math
import re
from collections.abc import Iterator, Mapping
from typing import Annotated, Literal, Self, get_args, get_origin

from pydantic import (
    BeforeValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from trainkeel.base.errors import suggest
from trainkeel.base.settings import Section

Activation = Literal["relu", "gelu", "silu", "elu", "sigmoid", "tanh", "softplus", "linear"]
LastActivation = Literal[Activation, "exponential", "softmax"]
NormType = Literal["batch", "batch-sync", "layer"]
Initializer = Literal["he_normal", "lecun_normal", "glorot_uniform"]
Padding = Literal["same", "valid"]
Inherit = Literal["inherit"]
Rate = Annotated[float, Field(ge=0, lt=1)]
Repeats = Annotated[int, Field(ge=1, le=256)]


def _words(annotation: object) -> Iterator[str]:
    """Yield the values of every `Literal` in a type."""
    for part in get_args(annotation):
        yield from [part] if get_origin(annotation) is Literal else _words(part)


def _hint(word: object, known: list[str]) -> str:
    text = suggest(str(word), known).rstrip(".")
    return f"({text[0].lower()}{text[1:]})"


class SpellChecked(Section):
    """A section that suggests the nearest valid value for a misspelt one."""

    @model_validator(mode="before")
    @classmethod
    def _check_words(cls, values: object) -> object:
        if not isinstance(values, Mapping):
            return values
        for key, value in values.items():
            if key in cls.model_fields and isinstance(value, str):
                annotation = cls.model_fields[key].annotation
                words = [word for word in _words(annotation) if isinstance(word, str)]
                if words and value not in words and "float" not in str(annotation):
                    raise ValueError(f"{key} cannot be {value!r:.60} {_hint(value, words)}")
        return values


class BlockConfig(SpellChecked):
    """The keys that a block takes from the model unless it gives them. A null counts as given."""

    name: str
    """The kind of block."""
    activation: Activation | Inherit | None = "inherit"
    """`gelu` has the model's `gelu_form`. Null is `linear`. With none to inherit, it is `relu`."""
    norm_type: NormType | Inherit | None = "inherit"
    """The kind of norm, or null for none."""
    bn_momentum: Rate | Inherit = "inherit"
    """The share of the old value in a moving statistic."""
    l2_scale: NonNegativeFloat | Inherit = "inherit"
    """The penalty on the squares of the block's kernels."""
    kernel_initializer: Initializer | Inherit = "inherit"
    """The distribution that the kernels are drawn from."""
    padding: Padding = "same"
    """`valid` leaves a max pool unpadded, except in `res_tower`. As in Baskerville, it reaches the
    convolution only in `conv_nac` and `res_tower`."""


class ConvConfig(BlockConfig):
    """The keys of every convolutional block."""

    kernel_size: PositiveInt = 1
    """The convolution's width."""
    stride: PositiveInt = 1
    """The convolution's step."""
    conv_type: Literal["standard", "separable"] = "standard"
    """`separable` is a convolution within each channel, and then one across channels."""
    dropout: Rate = 0.0
    """The share of values dropped in training."""
    residual: bool = False
    """Add the block's input."""
    pool_size: PositiveInt = 1
    """The number of positions that are pooled into one at the end."""
    pool_type: Literal["max", "softmax"] = "max"
    """`softmax` is a mean with learned weights."""


class DilatedConvConfig(ConvConfig):
    """The keys of a block whose convolution may be dilated."""

    dilation_rate: PositiveInt = 1
    """The distance between the kernel's taps."""


class PreActivationConfig(DilatedConvConfig):
    """The keys of a block that starts with its activation."""

    norm_gamma: Literal["ones", "zeros"] | None = None
    """The first value of the norm's weight. With null, it is uniform on ±sqrt(3 / channels)."""
    activation_end: Activation | None = None
    """A second activation, before the pool."""
    conv_padding: Padding = "same"
    """`valid` leaves the convolution unpadded, as `padding` did in Basenji until November 2020."""


class FiltersConfig(Section):
    """The width of a single block."""

    filters: PositiveInt | None = None
    """The number of output channels. By default, it is that of the input."""


class TowerConfig(Section):
    """The widths of a block that is repeated."""

    filters_init: PositiveFloat
    """The number of channels in the first repeat."""
    filters_end: PositiveFloat | None = None
    """The number of channels in the last repeat, which is reached in equal ratios."""
    filters_mult: PositiveFloat | None = Field(None, le=8)
    """The ratio of each repeat's channels to the last one's. It overrides `filters_end`."""
    divisible_by: PositiveInt = 1
    """Each width is rounded to a multiple of this."""
    repeat: Repeats = 1
    """The number of repeats."""

    @model_validator(mode="after")
    def _check_widths(self) -> Self:
        if self.filters_mult is None and self.filters_end is None:
            raise ValueError("a tower needs filters_end or filters_mult")
        if 0 in self.widths:
            raise ValueError(f"the widths round to {self.widths}; lower divisible_by")
        return self

    @property
    def widths(self) -> list[int]:
        """The number of channels in each repeat."""
        span = math.log((self.filters_end or self.filters_init) / self.filters_init)
        ratio = self.filters_mult or math.exp(span / max(self.repeat - 1, 1))
        width, widths = self.filters_init, []
        for _ in range(self.repeat):
            widths.append(round(width / self.divisible_by) * self.divisible_by)
            width *= ratio
        return widths


class ConvBlock(PreActivationConfig, FiltersConfig):
    """An activation, a convolution and a norm, in that order."""

    name: Literal["conv_block"]


class ConvNac(DilatedConvConfig, FiltersConfig):
    """A norm, an activation and a convolution, in that order."""

    name: Literal["conv_nac"]
    use_bias: bool = True
    """Whether the convolution has a bias."""


class NormAct(BlockConfig):
    """A norm and an activation, with no kernel."""

    name: Literal["norm_act"]
    pool_size: PositiveInt = 1
    """The number of positions that a max pool joins at the end."""


class ConvDna(ConvConfig, FiltersConfig):
    """A convolution, a norm and an activation, in that order."""

    name: Literal["conv_dna"]
    kernel_size: PositiveInt = 15
    """The convolution's width."""
    residual: bool = False
    """Add a scaled `conv_nac` of width 1, in place of the norm and the activation."""
    dropout_residual: Rate = 0.0
    """The dropout of that `conv_nac`."""
    use_bias: bool | None = None
    """By default there is a bias unless there is a norm or a residual."""


class ConvTower(PreActivationConfig, TowerConfig):
    """A `conv_block` for each width."""

    name: Literal["conv_tower"]


class ResTower(DilatedConvConfig, TowerConfig):
    """For each width a `conv_nac`, a scaled residual of more of them, and a pool."""

    name: Literal["res_tower"]
    pool_size: PositiveInt = 2
    """The number of positions that are pooled into one after each repeat."""
    num_convs: Repeats = 2
    """The convolutions in each repeat. All but the first have width 1, and form the residual."""


class DilatedResidual(BlockConfig):
    """Residuals of two `conv_block`s each. The first one's dilation grows with each residual."""

    name: Literal["dilated_residual"]
    filters: PositiveInt
    """The number of channels between the two."""
    kernel_size: PositiveInt = 3
    """The dilated convolution's width."""
    conv_type: Literal["standard", "separable"] = "standard"
    """The kind of the dilated convolution."""
    rate_mult: float = Field(2.0, ge=1, le=8)
    """The ratio of each dilation to the one before."""
    round: bool = False
    """Round each dilation before multiplying it again."""
    dropout: Rate = 0.0
    """The share of each residual dropped in training."""
    repeat: Repeats = 1
    """The number of residuals."""


class AttentionConfig(BlockConfig):
    """The keys of a transformer block."""

    key_size: PositiveInt
    """The number of channels of a query or a key, in each head."""
    heads: PositiveInt = 1
    """The number of attention heads. They share the channels equally."""
    num_position_features: NonNegativeInt | None = Field(None, multiple_of=2)
    """The number of features of a distance, or 0 for none. By default, a head's channels."""
    seqlen_train: PositiveInt | None = None
    """The length, at this block, that those features are scaled to. By default the actual one."""
    content_position_bias: bool = True
    """Whether the position term depends on the query."""
    qkv_width: PositiveInt = 1
    """Above 1, queries, keys and values are separable convolutions of this width."""
    dense_expansion: NonNegativeFloat = 2.0
    """The hidden width of the dense half, over the channels. 0 leaves that half out."""
    dense_activation: Activation = "relu"
    """The activation of the dense half."""
    dropout: Rate = 0.25
    """The dropout after attention and after each dense layer."""
    attention_dropout: Rate = 0.05
    """The dropout on the attention weights."""
    position_dropout: Rate = 0.01
    """The dropout on the features of the distance."""
    mha_initializer: Initializer = "he_normal"
    """The distribution that attention's kernels and its two biases are drawn from."""
    mha_l2_scale: NonNegativeFloat = 0.0
    """The penalty on attention's kernels."""


class Transformer(AttentionConfig):
    """Attention and a dense half, always with layer norm. It does not read `activation`."""

    name: Literal["transformer"]


class TransformerTower(AttentionConfig):
    """Several `transformer` blocks in turn."""

    name: Literal["transformer_tower"]
    block_type: Literal["transformer"] = "transformer"
    """The kind of each block."""
    repeat: Repeats = 2
    """The number of blocks."""


class UnetConv(BlockConfig):
    """Doubles the length, and adds the latest earlier tensor of that length."""

    name: Literal["unet_conv"]
    kernel_size: PositiveInt = 1
    """The width of the last separable convolution."""
    stride: Literal[2] = 2
    """The factor on the length."""
    upsample_conv: bool = False
    """Whether a dense layer comes before the doubling."""
    dropout: Rate = 0.0
    """The share of values dropped in training."""


class DenseBlock(BlockConfig):
    """An activation, a dense layer and a norm, in that order."""

    name: Literal["dense_block"]
    units: PositiveInt | None = None
    """The number of output channels. By default, it is that of the input."""
    flatten: bool = False
    """Join all positions into one before the dense layer."""
    l1_scale: NonNegativeFloat | Inherit = "inherit"
    """The penalty on the kernel's absolute values."""
    norm_gamma: Literal["ones", "zeros"] | None = None
    """The first value of the norm's weight. With null, it is 0 in a residual and otherwise 1."""
    dropout: Rate = 0.0
    """The share of values dropped in training."""
    residual: bool = False
    """Add the block's input."""
    activation_end: Activation | None = None
    """A second activation, at the end."""


class WheezeExcite(BlockConfig):
    """Scales each channel by a gate that sees the mean of the positions nearby."""

    name: Literal["wheeze_excite"]
    pool_size: PositiveInt
    """The number of positions in that mean. It is odd."""


class Cropping(Section):
    """Drops positions at the ends."""

    name: Literal["Cropping1D"]
    cropping: NonNegativeInt | tuple[NonNegativeInt, NonNegativeInt] = 1
    """The number of positions to drop at each end, or a pair for the left and the right."""


class Final(BlockConfig):
    """A dense layer to the tracks."""

    name: Literal["final"]
    units: PositiveInt
    """The number of tracks."""
    activation: LastActivation | Inherit | None = "inherit"  # type: ignore[assignment]
    """Here `gelu` is the exact form. With none to inherit, it is `linear`."""
    l1_scale: NonNegativeFloat | Inherit = "inherit"
    """The penalty on the kernel's absolute values."""
    flatten: bool = False
    """Join all positions into one first."""


AnyBlock = (
    ConvBlock
    | ConvNac
    | NormAct
    | ConvDna
    | ConvTower
    | ResTower
    | DilatedResidual
    | Transformer
    | TransformerTower
    | UnetConv
    | DenseBlock
    | WheezeExcite
    | Cropping
    | Final
)
NAMES = [next(_words(kind.model_fields["name"].annotation)) for kind in get_args(AnyBlock)]
#: Baskerville's blocks for contact maps, which are Akita's.
_TWO_DIMENSIONAL = re.compile(r"one_to_two|upper_tri|\w+(_2d|2D)")


def _check_name(block: object) -> object:
    if isinstance(block, Section):
        return block
    if not isinstance(block, Mapping) or "name" not in block:
        raise ValueError(f"found {block!r:.60}, but a block is a section with a name")
    if _TWO_DIMENSIONAL.fullmatch(str(name := block["name"])):
        raise ValueError(
            f"the block {name!r:.60} is for contact maps, and only tracks are supported"
        )
    if name not in NAMES:
        raise ValueError(f"the block {name!r:.60} is not supported {_hint(name, NAMES)}")
    return block


Block = Annotated[AnyBlock, Field(discriminator="name"), BeforeValidator(_check_name)]
