"""The settings of a genome run, beside those of its data, model and loss."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, Self

from pydantic import NonNegativeInt, PositiveInt, model_validator

from trainkeel.base.settings import Section
from trainkeel.engine.config import TrainConfig
from trainkeel.genome.adapters import AdapterKeys
from trainkeel.genome.data_config import GenomeDataConfig
from trainkeel.genome.losses import TrackLossConfig
from trainkeel.genome.model import TrackModelConfig
from trainkeel.registry.schema import config_class
from trainkeel.registry.sections import Config, ModelSection
from trainkeel.registry.spec import Recipe


class GenomeTrainConfig(TrainConfig):
    """The `train` section of a run on genomes."""

    batch_size: PositiveInt = 4
    """The number of windows in one update."""
    workers: NonNegativeInt = 2
    """The number of threads that read windows ahead of the step. It changes no result."""
    checkpointing: bool = False
    """Compute activations again in the backward pass, to save memory. The result is the same."""


class AugmentConfig(Section):
    """The `augment` section."""

    rc: bool = False
    """Train on the reverse complement in half of the steps."""
    shift: NonNegativeInt = 0
    """Shift the bases by up to this many, either way."""


class TransferConfig(AdapterKeys):
    """The `transfer` section, which says how a fine-tune treats its starting model."""

    mode: Literal["linear", "adapter", "full"] | None = None
    """With `train.init`, `linear` trains new heads on a frozen trunk, `adapter` an adapter too, and
    `full` the whole trunk. It is `adapter` if one is named. With no mode, everything is trained,
    and a head that fits its data is kept."""
    params: str | None = None
    """The `params.json` of a Keras `train.init`. By default the run's, or the one beside it."""

    @model_validator(mode="before")
    @classmethod
    def _imply_mode(cls, values: object) -> object:
        if isinstance(values, Mapping) and values.get("adapter") and not values.get("mode"):
            return {**values, "mode": "adapter"}
        return values

    @model_validator(mode="after")
    def _check_adapter(self) -> Self:
        if self.mode == "adapter" and not self.adapter:
            raise ValueError("the mode is adapter, but none is named. Add one, as adapter: lora")
        if self.adapter and self.mode != "adapter":
            raise ValueError(f"the mode {self.mode} has no use for an adapter. Set that to null")
        return self


class GenomeConfig(Config):
    """The whole config of a run on genomes."""

    train: GenomeTrainConfig = GenomeTrainConfig()
    data: GenomeDataConfig = GenomeDataConfig()
    loss: TrackLossConfig = TrackLossConfig()
    augment: AugmentConfig = AugmentConfig()
    transfer: TransferConfig = TransferConfig()

    @property
    def architecture(self) -> TrackModelConfig | None:
        """The `model` section, or None if it holds only the model's name."""
        return self.model if isinstance(self.model, TrackModelConfig) else None

    def with_model(self, model: ModelSection) -> "GenomeConfig":
        """Give the config a `model` section, where it may have had only a name."""
        config = config_class(model.name)(**dict(self) | {"model": model})
        assert isinstance(config, GenomeConfig)
        return config


@dataclass(frozen=True, kw_only=True)
class TracksRecipe(Recipe):
    """The defaults of a model that predicts a genome's tracks."""

    kind = "tracks"
