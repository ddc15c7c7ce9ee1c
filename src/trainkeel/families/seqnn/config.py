"""The settings of SeqNN."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Literal, Self, TypeVar

from pydantic import Field, NonNegativeFloat, PositiveFloat, model_validator

from trainkeel.base.settings import ONE_OR_MORE, Layer, Section, Tree
from trainkeel.families.seqnn.block_config import (
    Activation,
    Block,
    Final,
    Initializer,
    NormAct,
    NormType,
    Rate,
    SpellChecked,
    UnetConv,
)
from trainkeel.families.seqnn.norms import EPSILON
from trainkeel.genome.adapters import AdapterKeys
from trainkeel.genome.model import TrackModelConfig

B = TypeVar("B", bound=Section)

#: A block may change keys with these parts without changing what its trained weights compute.
_HARMLESS = ("dropout", "_scale", "initializer", "bn_momentum", "norm_", "cropping")
#: These keys belong to a model's weights, so a fine-tune keeps them unless it says otherwise.
_OF_THE_WEIGHTS = "gelu_form", "norm_epsilon"

GeluForm = Literal["tanh", "sigmoid", "exact"]
Head = Annotated[list[Block], Field(min_length=1), ONE_OR_MORE]


class SeqNNConfig(AdapterKeys, TrackModelConfig, SpellChecked):
    """The `model` section of SeqNN. Its keys have Baskerville's names."""

    name: Literal["seqnn"] = "seqnn"
    """The model."""
    activation: Activation | None
    """The activation that ends the trunk. Blocks inherit this key and the next five."""
    norm_type: NormType | None = None
    """The kind of norm in each block, or null for none."""
    bn_momentum: Rate = 0.99
    """The share of the old value in a moving statistic."""
    l2_scale: NonNegativeFloat = 0.0
    """The penalty on the squares of kernels."""
    l1_scale: NonNegativeFloat = 0.0
    """The penalty on the absolute values of the kernels of `final` and `dense_block`."""
    kernel_initializer: Initializer = "he_normal"
    """The distribution that the kernels are drawn from."""
    padding: Literal["same"] = "same"
    """Each block is padded unless it says `padding: valid` for itself."""
    gelu_form: GeluForm = "tanh"
    """How `gelu` is computed. `sigmoid` is x sigmoid(1.702 x), as in Basenji until April 2022.
    With Houlsby's adapters `tanh` stands for `exact`, as in Baskerville. A weight file or a
    starting model brings its own."""
    norm_epsilon: PositiveFloat = EPSILON
    """What each norm adds to the variance. A weight file or a starting model brings its own."""
    trunk: list[Block] = Field(min_length=1)
    """The blocks that all heads share."""
    heads: dict[str, Head] = Field({})
    """The heads by name, in the order of the data sets. Each is a block or a list of blocks."""

    @model_validator(mode="before")
    @classmethod
    def _check_dialect(cls, values: object) -> object:
        if not isinstance(values, Mapping):
            return values
        if "batch_norm" in values:
            raise ValueError("'batch_norm' is for a params.json. Here, write norm_type: batch")
        return values

    @model_validator(mode="after")
    def _check_heads(self) -> Self:
        for name, blocks in self.heads.items():
            if any(isinstance(block, UnetConv) for block in blocks):
                raise ValueError(f"heads.{name} has a unet_conv. Move it to the trunk")
            if isinstance(blocks[-1], NormAct):
                raise ValueError(f"heads.{name} ends in a norm_act. Add a final after it")
        return self

    def resolved(self, block: B) -> B:
        """Return the block with the model's values in place of `inherit`."""
        values = {key: getattr(self, key) for key, value in block if value == "inherit"}
        if "activation" in values and self.activation is None and not isinstance(block, Final):
            values["activation"] = "relu"
        return block.model_copy(update=values)

    @property
    def head_names(self) -> list[str]:
        return list(self.heads)

    def select_heads(self, names: Sequence[str]) -> Self:
        return self.model_copy(update={"heads": {name: self.heads[name] for name in names}})

    def last_activation(self, head: str) -> str | None:
        last = self.resolved(self.heads[head][-1])
        if not isinstance(last, Final):
            return None
        return last.activation or "linear"

    def edit_final(self, head: str, **changes: int | str) -> list[Tree]:
        """Give a head's blocks as plain data, with these keys changed in the last block."""
        *blocks, last = (b.model_dump(mode="json", exclude_defaults=True) for b in self.heads[head])
        return [*blocks, last | changes]

    def head_settings(self, head: str, **changes: int | str) -> Layer:
        if not isinstance(self.heads[head][-1], Final):
            return {}
        return {f"model.heads.{head}": self.edit_final(head, **changes)}

    def adapter_in_trunk(self) -> AdapterKeys:
        return AdapterKeys(**self.adapter_keys)

    def with_adapter(self, keys: AdapterKeys) -> Self:
        return self.model_copy(update=keys.adapter_keys)

    def completed_from(self, start: Self) -> Self:
        keys = (key for key in _OF_THE_WEIGHTS if key not in self.model_fields_set)
        return self.model_copy(update={key: getattr(start, key) for key in keys})

    def trunk_changes(self, start: Self) -> dict[str, tuple[object, object]]:
        changes: dict[str, tuple[object, object]] = {}
        for key in *_OF_THE_WEIGHTS, "activation":
            if getattr(start, key) != getattr(self, key):
                changes[key] = getattr(start, key), getattr(self, key)
        # A changed activation is reported once, and not again for each block that inherits it.
        config = self.model_copy(update={"activation": start.activation})
        for number, (old_block, block) in enumerate(zip(start.trunk, self.trunk, strict=False)):
            new = dict(config.resolved(block))
            for key, old in start.resolved(old_block):
                if new.get(key, old) != old and not any(part in key for part in _HARMLESS):
                    changes[f"trunk.{number}.{key}"] = old, new[key]
        return changes
