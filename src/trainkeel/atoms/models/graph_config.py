"""The settings of M3GNet and MEGNet."""

from typing import Literal, Self

import numpy as np
from ase.data import chemical_symbols
from pydantic import (
    Field,
    NonNegativeFloat,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

from trainkeel.atoms.models.model import ModelConfig
from trainkeel.atoms.structures import Frame
from trainkeel.base.errors import InputError

#: Hydrogen to plutonium, as in the published models.
ALL_ELEMENTS = chemical_symbols[1:95]


class GraphNetConfig(ModelConfig):
    elements: list[str] | None = None
    """The elements, in the model's order, or `all` for H to Pu. By default, those of the data."""
    blocks: PositiveInt = 3
    """Rounds of message passing."""
    precision: Literal["float32", "float64"] = "float32"
    """Of the net. Geometry, offsets and losses are always float64."""
    targets: list[str] = Field([])
    """Names of the predicted properties. They come from `data.keys.targets`."""
    extensive: bool = False
    """The properties grow with the number of atoms, as a total energy does."""
    classify: bool = False
    """Each target is 0 or 1, and the prediction is the probability of 1."""
    scale_targets: bool = True
    """Fit the targets' mean and deviation before step 1, so that the net learns numbers near 1."""

    @property
    def reach(self) -> float:
        return self.cutoff + 1e-8  # both originals keep a bond that is exactly at the cutoff

    @field_validator("elements", mode="before")
    @classmethod
    def _expand(cls, value: object) -> object:
        return ALL_ELEMENTS if value == "all" else value

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.elements is not None and not 0 < len(set(self.elements)) == len(self.elements):
            raise ValueError(f"elements is {self.elements}; name each element once")
        if self.classify and self.extensive:
            raise ValueError("classify and extensive are both set, but a class has no size")
        return self


class M3GNetConfig(GraphNetConfig):
    name: Literal["m3gnet"] = "m3gnet"
    """The model. With no targets it is a potential."""
    cutoff: PositiveFloat = 5.0
    """Bonds count up to this length, in Å."""
    threebody_cutoff: PositiveFloat = 4.0
    """Angles count between bonds up to this length."""
    width: PositiveInt = 64
    """Features of each atom and bond."""
    max_n: int = Field(3, ge=1, le=32)
    """Radial functions."""
    max_l: int = Field(3, ge=1, le=8)
    """Angular functions."""
    readout: Literal["weighted", "mean"] = "weighted"
    """How an intensive property pools the atoms."""
    isolated_atoms: dict[str, float] | None = None
    """The energy of each free atom in eV, which a potential then gives. By default, the data's."""

    @model_validator(mode="after")
    def _nested(self) -> Self:
        if self.threebody_cutoff > self.cutoff:
            raise ValueError(
                f"threebody_cutoff ({self.threebody_cutoff}) exceeds the cutoff ({self.cutoff})"
            )
        return self


class MEGNetConfig(GraphNetConfig):
    name: Literal["megnet"] = "megnet"
    """The model."""
    cutoff: PositiveFloat = 4.0
    """Bonds count up to this length, in Å."""
    centres: PositiveInt = 100
    """Gaussians in which a bond's length is expanded."""
    centres_span: tuple[NonNegativeFloat, PositiveFloat] | None = None
    """The first and last centre, in Å. By default 0, and 1 Å beyond the cutoff."""
    gaussian_width: PositiveFloat = 0.5
    """w in exp(-(d - centre)² / w²)."""
    embedding: PositiveInt = 16
    """Features of an element."""
    widths: tuple[PositiveInt, PositiveInt, PositiveInt] = (64, 32, 16)
    """Of hidden layers, of the features between blocks, and of the readout."""
    set2set_steps: PositiveInt = 3
    """Rounds of attention in the readout."""
    state_features: PositiveInt = 2
    """Numbers in the state. They come from `data.keys.state`, and are zero without it."""
    fidelities: PositiveInt | None = None
    """The state is one of this many classes. By default, counted from `data.keys.fidelity`."""
    fidelity_embedding: PositiveInt = 16
    """Features of a fidelity."""
    dropout: float = Field(0.0, ge=0, lt=1)
    """On each block's updates and on the pooled vector, in training."""

    def state_of(self, frame: Frame) -> np.ndarray:
        state, count, width = frame.state, self.fidelities, self.state_features
        if count and (state is None or len(state) != 1 or state[0] not in range(count)):
            found = "no fidelity" if state is None else f"the fidelity {state[0]:g}"
            cure = "Give --fidelity N for all, or name its key with --set data.keys.fidelity=KEY"
            if state is not None:
                cure = "Use one of those, or train a new model with a larger model.fidelities"
            need = f"the model needs one from 0 to {count - 1}"
            raise InputError(f"{frame.origin} has {found}, but {need}. {cure}.")
        if not count and state is not None and len(state) != width:
            raise InputError(
                f"{frame.origin} has a state of size {len(state)}, but the model takes {width} "
                "numbers. Correct data.keys.state."
            )
        return np.zeros(width) if state is None else state
