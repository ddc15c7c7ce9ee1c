"""The settings of a genome run, beside those of its data, model and loss."""

from typing import Literal

from pydantic import NonNegativeInt, PositiveInt

from trainkeel.base.settings import Section
from trainkeel.engine.config import TrainConfig


class GenomeTrainConfig(TrainConfig):
    batch_size: PositiveInt = 4
    """Windows in one update."""
    workers: NonNegativeInt = 2
    """Threads that read windows ahead of the step. They change no result."""
    checkpointing: bool = False
    """Compute activations again in the backward pass, to save memory. The result is the same."""


class AugmentConfig(Section):
    rc: bool = False
    """Train on the reverse complement in half of the steps."""
    shift: NonNegativeInt = 0
    """Shift the bases by up to this many, either way."""


class TransferConfig(Section):
    mode: Literal["linear", "full"] | None = None
    """With `train.init`: new heads on a frozen trunk, or on a free one. By default a head that
    fits its data is kept."""
    params: str | None = None
    """The `params.json` of a Keras `train.init`. By default the run's, or the one beside it."""
