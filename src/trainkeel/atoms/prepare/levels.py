"""A run's levels of theory. Each is prepared as a plain model is, which is a run's only level."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import cast

import numpy as np

from trainkeel.atoms.neighbours import NeighbourCache
from trainkeel.atoms.nn.config import ModelConfig, PotentialConfig
from trainkeel.atoms.nn.fidelities import MultiFidelity
from trainkeel.atoms.nn.model import AtomicModel
from trainkeel.atoms.nn.potential import Potential
from trainkeel.atoms.prepare.finetune import FineTune
from trainkeel.atoms.prepare.tasks import fresh_model
from trainkeel.atoms.run_config import AtomsConfig
from trainkeel.atoms.structures import LABELS, Structures
from trainkeel.base.errors import InputError
from trainkeel.registry.model import Loaded


@dataclass(frozen=True)
class Level:
    """One level of theory."""

    #: None in a model that has no others.
    fidelity: int | None
    #: The section of its plain model.
    model: ModelConfig

    def own(self, frames: Structures) -> Structures:
        """Select the frames of this level."""
        return frames if self.fidelity is None else frames.where(self._is_own(frames))

    def own_labels(self, frames: Structures) -> Structures:
        """Hide the other levels' labels. Their frames still serve the weights that it shares."""
        if self.fidelity is None:
            return frames
        return frames.without_labels(dict.fromkeys(LABELS, ~self._is_own(frames)), {})

    def _is_own(self, frames: Structures) -> np.ndarray:
        return frames.state[:, :1].ravel() == self.fidelity

    def is_in(self, start: AtomicModel) -> bool:
        """Tell whether a starting model has learnt this level. A plain one has learnt the first."""
        if isinstance(start, MultiFidelity):
            return self.fidelity in start.trained_fidelities()
        return not self.fidelity

    def start_from(self, start: Loaded[AtomicModel]) -> Loaded[AtomicModel]:
        """Give the starting model's plain model for this level, or else its first."""
        if not isinstance(model := start.model, MultiFidelity):
            return start
        fidelity = self.fidelity if self.is_in(model) else model.trained_fidelities()[0]
        return replace(start, model=model.select(str(fidelity)))


def levels_of(model: ModelConfig) -> list[Level]:
    """List the levels of a model's section."""
    if isinstance(model, PotentialConfig) and model.fidelities:
        return [Level(k, model.at_fidelity(k)) for k in range(model.fidelities)]
    return [Level(None, model)]


def with_given_atoms(config: AtomsConfig) -> ModelConfig:
    """Pass the user's `isolated_atoms` on to the levels that they are meant for."""
    model, fidelity = config.model, config.data.common_fidelity
    if (
        not (isinstance(model, PotentialConfig) and model.fidelities)
        or model.isolated_atoms is None
    ):
        return model
    if model.isolated_atoms and fidelity is None:
        raise InputError(
            "model.isolated_atoms is set, but each fidelity has its own. Give a list of them in "
            "model.fidelity_isolated_atoms."
        )
    each = [model.at_fidelity(k).isolated_atoms for k in range(model.fidelities)]
    for k in [fidelity] if model.isolated_atoms and fidelity is not None else range(len(each)):
        each[k] = each[k] or model.isolated_atoms
    return model.model_copy(update={"fidelity_isolated_atoms": each})


def joined(model: ModelConfig, levels: Sequence[Level]) -> ModelConfig:
    """Give the section of the whole model, once its levels have their isolated atoms."""
    if levels[0].fidelity is None:
        return levels[0].model
    each = [cast(PotentialConfig, level.model).isolated_atoms for level in levels]
    return model.model_copy(update={"fidelity_isolated_atoms": each})


def initial_model(
    config: AtomsConfig,
    train: Structures,
    neighbours: NeighbourCache,
    fine_tunes: Sequence[FineTune],
) -> AtomicModel:
    """Build the model for step 1. `fine_tunes` has one for each level, or none for a new model."""
    levels, models = levels_of(config.model), []
    for k, level in enumerate(levels):
        frames = level.own_labels(train)
        if fine_tunes:
            models.append(fine_tunes[k].initial_model(level.model, frames))
        else:
            models.append(fresh_model(level.model, frames, neighbours, config.train.seed))
    if levels[0].fidelity is None:
        return models[0]
    return MultiFidelity(cast(PotentialConfig, config.model), cast(list[Potential], models))
