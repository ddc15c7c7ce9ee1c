"""The settings of MEGNet."""

from collections.abc import Sequence
from typing import Literal, Self

import numpy as np
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt

from trainkeel.atoms.config import DataConfig
from trainkeel.atoms.nn.config import GraphNetConfig
from trainkeel.atoms.structures import Frame, Structures
from trainkeel.base.errors import InputError

_MAX_FIDELITIES = 1000


class MEGNetConfig(GraphNetConfig):
    """The `model` section of MEGNet."""

    free_settings = GraphNetConfig.free_settings | {"dropout"}

    name: Literal["megnet"] = "megnet"
    """The model."""
    cutoff: PositiveFloat = 4.0
    """Bonds count up to this length, in Å."""
    centres: PositiveInt = 100
    """The number of Gaussians in which a bond's length is expanded."""
    centres_span: tuple[NonNegativeFloat, PositiveFloat] | None = None
    """The first and last centre, in Å. By default 0, and 1 Å beyond the cutoff."""
    gaussian_width: PositiveFloat = 0.5
    """The width w of the Gaussians exp(-(length - centre)² / w²), in Å."""
    embedding: PositiveInt = 16
    """The number of features of an element."""
    widths: tuple[PositiveInt, PositiveInt, PositiveInt] = (64, 32, 16)
    """The widths of the hidden layers, of the features between blocks, and of the readout."""
    set2set_steps: PositiveInt = 3
    """The number of rounds of attention in the readout."""
    state_features: PositiveInt = 2
    """The size of the state. Its values come from `data.keys.state`, and are zero without it."""
    fidelities: PositiveInt | None = None
    """The state is one of this many classes. By default, counted from `data.keys.fidelity`."""
    fidelity_embedding: PositiveInt = 16
    """The number of features of a fidelity."""
    dropout: float = Field(0.0, ge=0, lt=1)
    """The dropout rate in training, on each block's updates and on the pooled vector."""

    @property
    def takes_state(self) -> bool:
        return True

    @property
    def has_fidelities(self) -> bool:
        return self.fidelities is not None

    def with_state(self, data: DataConfig, sets: Sequence[Structures], is_fresh: bool) -> Self:
        """Size a new model's state by the data, and refuse data that does not fit the state."""
        config, states = self, np.concatenate([frames.state for frames in sets if frames])
        if is_fresh and data.has_fidelities and self.fidelities is None:
            if states.max() >= _MAX_FIDELITIES:
                raise InputError(f"a fidelity is {states.max():g}. Number them 0, 1, 2 and so on.")
            config = config.model_copy(update={"fidelities": int(states.max()) + 1})
        if is_fresh and data.keys.state:
            config = config.model_copy(update={"state_features": states.shape[1]})
        for frames in filter(None, sets):
            fidelities = frames.state[:, 0] if config.fidelities and frames.state.size else [0]
            for i in np.sort(np.unique(fidelities, return_index=True)[1]):
                config.state_of(frames[i])  # refuses one that does not fit
        return config

    def state_of(self, frame: Frame) -> np.ndarray:
        """Return a frame's state: its fidelity as (1,), or else (state_features,) numbers."""
        state, count, width = frame.state, self.fidelities, self.state_features
        if count and (state is None or len(state) != 1 or state[0] not in range(count)):
            found = "no fidelity"
            fix = "Give --fidelity N for all, or name its key with --set data.keys.fidelity=KEY"
            if state is not None:
                found = f"the fidelity {state[0]:g}"
                fix = "Use one of those, or train a new model with a larger model.fidelities"
            need = f"the model needs one from 0 to {count - 1}"
            raise InputError(f"{frame.origin} has {found}, but {need}. {fix}.")
        if not count and state is not None and len(state) != width:
            raise InputError(
                f"{frame.origin} has a state of size {len(state)}, but the model takes {width} "
                "numbers. Correct data.keys.state."
            )
        return np.zeros(width) if state is None else state
