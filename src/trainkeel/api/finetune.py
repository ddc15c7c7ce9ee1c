"""Starting from a trained model (`--init`)."""

import logging
from copy import deepcopy
from typing import Any

import numpy as np

from trainkeel.api.config import Config
from trainkeel.api.models import load
from trainkeel.atoms.models.potential import Potential
from trainkeel.atoms.neighbours import NeighbourCache
from trainkeel.atoms.statistics import composition, fit_offsets, sound_frames
from trainkeel.atoms.structures import Structures
from trainkeel.base.errors import InputError
from trainkeel.base.settings import assign, flatten, parse
from trainkeel.engine.sampler import spread

log = logging.getLogger("trainkeel")

#: Settings of a model that do not change what its weights mean.
_FREE = ("trainable", "precision", "statistics_frames", "offset_rcond")
_OFFSET_FRAMES = 64


def starting_model(config: Config, resumed: Any) -> tuple[Potential | None, Any]:
    """The model to start from, if any, and the `model` section that goes with it."""
    if not config.train.init:
        return None, config.model
    start = None if resumed else load(config.train.init)
    merged = start.config.model_dump(mode="json") if start else deepcopy(resumed)
    theirs = dict(flatten(merged))
    for key, value in flatten(config.model.model_dump(mode="json", exclude_unset=True)):
        left_open = value is None or value == {} or str(value).startswith("auto")
        if key.endswith(_FREE):
            assign(merged, key, value)
        elif not left_open and value != theirs[key]:
            raise InputError(
                f"model.{key} is {value}, but {config.train.init} has {theirs[key]}. A model that "
                "is fine-tuned keeps its shape: change that setting, or leave it out."
            )
    return start, parse(type(config.model), merged, "model")


def refit_offsets(
    model: Potential, train: Structures, neighbours: NeighbourCache, seed: int
) -> None:
    """New labels may come from another code, with other reference energies."""
    labelled = train.subset(np.flatnonzero(train.has["energy"]))
    frames = spread(list(sound_frames(labelled, neighbours, _OFFSET_FRAMES, seed)), _OFFSET_FRAMES)
    if not frames:
        return
    sample = Structures(frames)
    predicted = np.array([model.predict([frame])[0]["energy"] for frame in frames])
    shift = fit_offsets(composition(sample, model.elements), sample.energy - predicted)
    model.offsets += model.offsets.new_tensor(shift)
    moves = ", ".join(
        f"{name} {move:+.3f}" for name, move in zip(model.elements, shift, strict=True)
    )
    log.info("The energy offsets are moved to fit the new labels: %s eV.", moves)
