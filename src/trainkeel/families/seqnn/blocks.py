"""Building stages from the settings of blocks, and working out the shape on the way."""

import math
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeVar

from pydantic import BaseModel
from torch import nn

from trainkeel.base.errors import InputError
from trainkeel.families.seqnn import block_config as config
from trainkeel.families.seqnn.activations import Activate
from trainkeel.families.seqnn.attention import Attention
from trainkeel.families.seqnn.layers import (
    Chain,
    Conv,
    ConvWindow,
    Crop,
    Dense,
    Dropout,
    Flatten,
    KernelSpec,
    Residual,
    Scale,
    Separable,
    WheezeExcite,
)
from trainkeel.families.seqnn.norms import BatchNorm, LayerNorm
from trainkeel.families.seqnn.pooling import MaxPool, SoftmaxPool
from trainkeel.families.seqnn.stages import Location, Stage, Unet

B = TypeVar("B", bound=BaseModel)
#: A None stands for a layer that the settings turn off.
Layers = list[nn.Module | None]


@dataclass(frozen=True)
class Shape:
    """The shape of a tensor in the network, and where its positions lie on the sequence."""

    length: int
    channels: int
    #: The number of bases in a position.
    stride: int = 1


def _dropout(rate: float) -> Dropout | None:
    return Dropout(rate) if rate else None


def _spec(block: config.BlockConfig) -> KernelSpec:
    return KernelSpec(block.kernel_initializer, float(block.l2_scale))


def _inner(kind: type[B], outer: config.BlockConfig, *passed: str, **values: object) -> B:
    """Make the settings of a block inside `outer`, which passes on these keys and the inherited."""
    keys = (*config.BlockConfig.model_fields, *passed)
    return kind.model_construct(None, **{key: getattr(outer, key) for key in keys} | values)


class Builder:
    """Collects the stages of a trunk or a head. Each kind of block has a method of its name.

    Attributes:
        shape: The shape of the output so far.
        gelu: The activation that `gelu` stands for.
        epsilon: That of every norm.
        kept: The tensors that a later `unet_conv` may add, with their shapes.
    """

    def __init__(self, shape: Shape, gelu: str, epsilon: float) -> None:
        self.shape, self.gelu, self.epsilon = shape, gelu, epsilon
        self.stages: list[Stage] = []
        self.kept: list[tuple[Location, Shape]] = []

    def add(self, block: config.AnyBlock, where: str) -> None:
        """Add a block that has nothing left to inherit. `where` is its key, for messages."""
        try:
            getattr(self, f"_{block.name.lower()}")(block)
        except InputError as error:
            raise InputError(f"{where} ({block.name}): {error}") from None
        self._keep_output()

    def _conv_block(self, block: config.ConvBlock) -> None:
        self._add_stage(self._activation_conv_norm(block), block, block.padding)

    def _conv_nac(self, block: config.ConvNac) -> None:
        self._add_stage(self._norm_activation_conv(block), block, block.padding)

    def _norm_act(self, block: config.NormAct) -> None:
        # A stage needs a layer, so `linear` is one here.
        activation = self._activation(block.activation) or Activate("linear")
        pooling = _inner(config.ConvConfig, block, "pool_size")
        norm = self._norm(block, self.shape.channels)
        self._add_stage([norm, activation], pooling, block.padding)

    def _conv_dna(self, block: config.ConvDna) -> None:
        bias = not (block.norm_type or block.residual) if block.use_bias is None else block.use_bias
        layers: Layers = [self._conv(block, 1, bias)]
        if block.residual:
            inner = _inner(config.ConvNac, block, "conv_type", dropout=block.dropout_residual)
            layers.append(Residual(*self._norm_activation_conv(inner), Scale(self.shape.channels)))
        else:
            layers += [self._norm(block, self.shape.channels), self._activation(block.activation)]
        self._add_stage([*layers, _dropout(block.dropout)], block, block.padding)

    def _conv_tower(self, block: config.ConvTower) -> None:
        passed = [key for key in config.ConvBlock.model_fields if key != "filters"]
        for width in block.widths:
            self._conv_block(_inner(config.ConvBlock, block, *passed, filters=width))
            self._keep_output()

    def _res_tower(self, block: config.ResTower) -> None:
        passed = "stride", "dilation_rate", "conv_type", "residual"
        for width in block.widths:
            first = _inner(config.ConvNac, block, *passed, "kernel_size", filters=width)
            layers, start = self._norm_activation_conv(first), self.shape
            rest: Layers = []
            for _ in range(block.num_convs - 1):
                rest += self._norm_activation_conv(_inner(config.ConvNac, block, *passed))
            dropout = _dropout(block.dropout)
            layers.append(
                self._residual(start, [*rest, dropout, Scale(width)]) if rest else dropout
            )
            self.kept.append((Location(len(self.stages), pooled=False), self.shape))
            self._add_stage(layers, block)

    def _dilated_residual(self, block: config.DilatedResidual) -> None:
        dilation, channels = 1.0, self.shape.channels
        passed = "filters", "kernel_size", "conv_type"
        back = _inner(config.ConvBlock, block, "dropout", filters=channels, norm_gamma="zeros")
        for _ in range(block.repeat):
            wide = _inner(
                config.ConvBlock, block, *passed, dilation_rate=round(dilation), norm_gamma="ones"
            )
            layers = self._activation_conv_norm(wide) + self._activation_conv_norm(back)
            self._add_stage([Residual(*layers, None if block.norm_type else Scale(channels))])
            dilation *= block.rate_mult
            if block.round:
                dilation = round(dilation)

    def _transformer(self, block: config.AttentionConfig) -> None:
        channels, rate = self.shape.channels, block.dropout
        if channels % block.heads:
            raise InputError(
                f"{block.heads} heads cannot share {channels} channels. Use a divisor."
            )
        norm = partial(LayerNorm, channels, eps=self.epsilon)
        layers: Layers = [Residual(norm(), Attention(channels, block), _dropout(rate))]
        if hidden := int(block.dense_expansion * channels):
            activation = self._activation(block.dense_activation)
            up = Dense(channels, hidden, _spec(block)), _dropout(rate), activation
            down = Dense(hidden, channels, _spec(block)), _dropout(rate)
            layers.append(Residual(norm(), *up, *down))
        self._add_stage(layers)

    def _transformer_tower(self, block: config.TransformerTower) -> None:
        for _ in range(block.repeat):
            self._transformer(block)

    def _unet_conv(self, block: config.UnetConv) -> None:
        length, channels = 2 * self.shape.length, self.shape.channels
        fitting = [(source, shape) for source, shape in self.kept[:-1] if shape.length == length]
        if not fitting:
            raise InputError(
                f"no earlier tensor has length {length}, twice that of its input. Put it before "
                "any cropping, and let the pools divide seq_length."
            )
        source, skip = fitting[-1]
        dense = Dense(channels, channels, _spec(block)) if block.upsample_conv else None
        coarse = Chain(self._norm(block, channels), self._activation(block.activation), dense)
        dense = Dense(skip.channels, channels, _spec(block))
        fine = Chain(self._norm(block, skip.channels), self._activation(block.activation), dense)
        conv = Separable(channels, channels, ConvWindow(block.kernel_size), KernelSpec(), bias=True)
        body = Chain(conv, _dropout(block.dropout))
        self.stages.append(Unet(source, coarse, fine, body, block.kernel_size))
        self.shape = replace(self.shape, length=length, stride=skip.stride)

    def _dense_block(self, block: config.DenseBlock) -> None:
        start, units = self.shape, block.units or self.shape.channels
        dense = self._dense(block, units, bias=not block.norm_type)
        norm = self._norm(block, units, block.norm_gamma or ("zeros" if block.residual else "ones"))
        layers: Layers = [self._activation(block.activation), *dense, norm, _dropout(block.dropout)]
        if block.residual:
            layers = [self._residual(start, layers)]
        self._add_stage([*layers, self._activation(block.activation_end)])

    def _wheeze_excite(self, block: config.WheezeExcite) -> None:
        size, length, channels = block.pool_size, self.shape.length, self.shape.channels
        if size % 2 == 0 or size > 2 * length + 1:
            raise InputError(f"pool_size is {size}. Give an odd one, up to {2 * length + 1}.")
        if channels < 4:
            raise InputError(f"it keeps a quarter of the channels, but has {channels}. Give it 4.")
        self._add_stage([WheezeExcite(channels, size)])

    def _cropping1d(self, block: config.Cropping) -> None:
        crop, old = block.cropping, self.shape
        left, right = (crop, crop) if isinstance(crop, int) else crop
        if left + right >= old.length:
            raise InputError(f"cropping {crop} leaves none of {old.length} bins. Crop less.")
        self.shape = replace(old, length=old.length - left - right)
        last = self.stages[-1] if self.stages else None
        if isinstance(last, Unet) and last.pool is None and len(last.body) == 1:  # No dropout.
            last.pool = Crop(left, right)
            self.kept[-1] = Location(len(self.stages) - 1, pooled=False), old
        else:
            self._add_stage([Crop(left, right)])

    def _final(self, block: config.Final) -> None:
        name = "exact_gelu" if block.activation == "gelu" else block.activation
        self._add_stage([*self._dense(block, block.units, bias=True), self._activation(name)])

    def _dense(self, block: config.DenseBlock | config.Final, units: int, bias: bool) -> Layers:
        inputs = self.shape.channels
        if block.flatten:
            inputs *= self.shape.length
            self._shorten(self.shape.length)
        self.shape = replace(self.shape, channels=units)
        spec = _spec(block)._replace(l1=float(block.l1_scale))
        return [Flatten() if block.flatten else None, Dense(inputs, units, spec, bias)]

    def _norm(
        self, block: config.BlockConfig, channels: int, gamma: str = "ones"
    ) -> nn.Module | None:
        if block.norm_type is None:
            return None
        if block.norm_type == "layer":
            return LayerNorm(channels, gamma, self.epsilon)
        sync = block.norm_type == "batch-sync"
        return BatchNorm(channels, float(block.bn_momentum), gamma, sync, self.epsilon)

    def _activation(self, name: str | None) -> Activate | None:
        if name is None or name == "linear":
            return None
        return Activate(self.gelu if name == "gelu" else name)

    def _activation_conv_norm(self, block: config.ConvBlock) -> Layers:
        start = self.shape
        conv = self._conv(block, block.dilation_rate, not block.norm_type, block.conv_padding)
        norm = self._norm(block, self.shape.channels, block.norm_gamma or "glorot_uniform")
        layers: Layers = [self._activation(block.activation), conv, norm, _dropout(block.dropout)]
        if block.residual:
            layers = [self._residual(start, layers)]
        return [*layers, self._activation(block.activation_end)]

    def _norm_activation_conv(self, block: config.ConvNac) -> Layers:
        start = self.shape
        conv = self._conv(block, block.dilation_rate, block.use_bias, block.padding)
        norm = self._norm(block, start.channels)
        layers = [norm, self._activation(block.activation), conv, _dropout(block.dropout)]
        return [self._residual(start, layers)] if block.residual else layers

    def _conv(
        self,
        block: config.ConvBlock | config.ConvNac | config.ConvDna,
        dilation: int,
        bias: bool,
        padding: str = "same",
    ) -> nn.Module:
        inputs, window = self.shape.channels, ConvWindow(block.kernel_size, block.stride, dilation)
        self.shape = replace(self.shape, channels=block.filters or inputs)
        self._shorten(block.stride, window.reach if padding == "valid" else 1)
        if block.conv_type == "separable":  # Keras ignores the initializer and penalty of these.
            return Separable(inputs, self.shape.channels, window, KernelSpec(), bias, padding)
        return Conv(inputs, self.shape.channels, window, _spec(block), bias, padding=padding)

    def _residual(self, start: Shape, layers: Layers) -> Residual:
        if start != self.shape:
            old, new = ((shape.length, shape.channels) for shape in (start, self.shape))
            raise InputError(f"a residual cannot add {old} to {new}. Keep the filters and stride.")
        return Residual(*layers)

    def _add_stage(
        self, layers: Layers, pooling: config.ConvConfig | None = None, padding: str = "same"
    ) -> None:
        pool = None
        if pooling and (size := pooling.pool_size) > 1:
            length, is_softmax = self.shape.length, pooling.pool_type == "softmax"
            if is_softmax and length % size:
                raise InputError(f"a softmax pool_size must divide the length, {length}: {size}.")
            pool = SoftmaxPool(size, self.shape.channels) if is_softmax else MaxPool(size, padding)
            self._shorten(size, size if padding == "valid" else 1)
        self.stages.append(Stage(Chain(*layers), pool))

    def _shorten(self, factor: int, reach: int = 1) -> None:
        """Take every `factor`-th place at which `reach` positions fit. With padding, one does."""
        old = self.shape
        if reach > old.length:
            raise InputError(
                f"with valid padding it needs {reach} positions, but has {old.length}. "
                "Pool less before it, or pad."
            )
        length = math.ceil((old.length - reach + 1) / factor)
        self.shape = replace(old, length=length, stride=old.stride * factor)

    def _keep_output(self) -> None:
        self.kept.append((Location(len(self.stages) - 1), self.shape))
