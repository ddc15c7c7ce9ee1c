"""What every model of a genome's tracks has: one trunk, and a head for each data set."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
from pydantic import PositiveInt
from torch import Tensor, nn

from trainkeel.base.errors import InputError
from trainkeel.base.settings import Layer
from trainkeel.genome.adapters import AdapterKeys
from trainkeel.genome.tracks import Tracks
from trainkeel.genome.windows import Geometry
from trainkeel.registry.model import Model
from trainkeel.registry.sections import ModelSection


class HeadPlan(NamedTuple):
    """A head that a fine-tune needs."""

    #: The starting model's head whose layers it should have, if any.
    template: str | None
    n_tracks: int
    #: The name of its last activation.
    activation: str


class TrackModelConfig(ModelSection):
    """The `model` section of a model of tracks. Subclass it, and add the model's own settings."""

    seq_length: PositiveInt
    """The number of bases in each sequence."""

    @property
    @abstractmethod
    def head_names(self) -> list[str]:
        """The names of the heads, in the order of their data sets."""

    @abstractmethod
    def select_heads(self, names: Sequence[str]) -> Self:
        """Return a copy that has only these heads, in this order."""

    @abstractmethod
    def last_activation(self, head: str) -> str | None:
        """Name the activation that ends a head, or return None if that is not known."""

    @abstractmethod
    def head_settings(self, head: str, **changes: int | str) -> Layer:
        """Give the settings that change a head's `units` or `activation`, if any can."""

    def adapter_in_trunk(self) -> AdapterKeys:
        """Give the settings of the model's adapter. Their `adapter` is None if it has none."""
        return AdapterKeys()

    def with_adapter(self, keys: AdapterKeys) -> Self:
        """Return a copy that has this adapter in place of its own."""
        if keys.adapter:
            raise InputError(f"{self.name} takes no adapter. Set transfer.mode to linear or full.")
        return self

    def completed_from(self, start: Self) -> Self:
        """Take from `start` the keys that belong to its weights, and are left open here."""
        return self

    @abstractmethod
    def trunk_changes(self, start: Self) -> dict[str, tuple[object, object]]:
        """Find the keys that make the trunk weights of `start` compute something else here.

        Returns:
            For each dotted key under `model`, its value in `start` and its value here.
        """


class TrackModel(Model, ABC):
    """A network that predicts binned tracks from DNA.

    Attributes:
        trunk: The layers that all heads share. A fine-tune copies them, and may freeze them.
        heads: One module for each of `config.head_names`.
        fast: Whether to compute the same function in less time and memory. It then has no second
            derivative.
        checkpointing: Whether to recompute activations in the backward pass, to save memory.
    """

    config: TrackModelConfig
    trunk: nn.Module
    heads: nn.ModuleList
    fast = False
    checkpointing = False

    @abstractmethod
    def forward(self, bases: Tensor, head: int = 0, *, logits: bool = False) -> Tensor:
        """Predict one head's tracks.

        Args:
            bases: (batch, seq_length) codes, with A 0, C 1, G 2, T 3 and N 4.
            head: The head's position.
            logits: Whether to leave out the last activation.

        Returns:
            (batch, bins, tracks), in float32 or float64.
        """

    @abstractmethod
    def output_shape(self, head: int = 0) -> tuple[int, int]:
        """Return a head's numbers of bins and of tracks. A head that is absent is refused."""

    @abstractmethod
    def geometry(self, head: int = 0) -> Geometry:
        """Return the layout of a head's bins, or of the trunk's if the model has no head."""

    @abstractmethod
    def ends_in_sigmoid(self, head: int = 0) -> bool:
        """Tell whether the last activation, which `logits` leaves out, is a sigmoid."""

    @abstractmethod
    def penalty(self, head: int = 0) -> Tensor:
        """Compute the regularisation term of the trunk and one head, as a scalar."""

    @abstractmethod
    def config_with_heads(self, plans: Mapping[str, HeadPlan]) -> TrackModelConfig:
        """Give the config of a model with this trunk, and with the heads that are planned."""

    @abstractmethod
    def load_head(
        self, head: int, start: Self, start_head: int, outputs: Sequence[int | None]
    ) -> bool:
        """Copy the weights of another model's head, and tell whether the layers allowed that.

        Args:
            head: The head that takes the weights.
            start: The model that has them.
            start_head: Its head.
            outputs: For each track, its output in `start_head`, or None if the track is new.
        """

    def start_tracks(self, head: int, means: np.ndarray) -> None:
        """Make each output of a head predict a constant, if its layers allow that."""

    def add_adapter(self, keys: AdapterKeys) -> None:
        """Give a model that has no adapter a new one. Its config must accept that."""
        raise NotImplementedError

    def adapter_weights(self) -> list[nn.Parameter]:
        """List the weights of the trunk that train with its adapter."""
        return []

    def merged(self) -> Self:
        """Give the same function with the adapter folded into the weights, if it can be."""
        return self

    def predictor(self, head: int, tracks: Sequence[int] | None) -> "Predictor":
        """Prepare to predict some outputs of a head, or with None all, while no weight changes."""
        return Predictor(self, head, tracks)

    def trained_tracks(self) -> list[Tracks]:
        """List the tracks of each head that was given data. With no record, that is every head."""
        if self.record.tracks:
            return [Tracks.from_dict(tracks) for tracks in self.record.tracks]
        return [Tracks.unnamed(self.output_shape(head)[1]) for head in range(len(self.heads))]


class Predictor:
    """Predicts some tracks of one head. A model may have a subclass that does less work."""

    def __init__(self, model: TrackModel, head: int, tracks: Sequence[int] | None) -> None:
        self._model, self._head = model, head
        self._tracks = None if tracks is None else list(tracks)

    def __call__(self, bases: Tensor) -> Tensor:
        """Map what the model takes to (batch, bins, tracks)."""
        outputs = self._model(bases, self._head)
        return outputs if self._tracks is None else outputs[..., self._tracks]

    def remember(self, bases: Tensor) -> tuple[Tensor, Any]:
        """Predict one window of codes, (1, seq_length), and also give a memo for `near`."""
        return self(bases), None

    def near(self, bases: Tensor, memo: Any) -> Tensor:
        """Predict a window that may differ from a remembered one in only a few places."""
        return self(bases)
