"""Starting from a trained model (`--init`)."""

import logging
from copy import deepcopy
from functools import cached_property, partial
from typing import Any

import numpy as np
from scipy.linalg import qr
from torch import Tensor

from trainkeel.api.atoms.labels import require_its_state
from trainkeel.api.models import open_model
from trainkeel.api.sections import Config
from trainkeel.atoms import checks
from trainkeel.atoms.checks.start import TOLERATED
from trainkeel.atoms.models.graph_setup import fit_outputs
from trainkeel.atoms.models.layers import Stack, linear
from trainkeel.atoms.models.model import AtomicModel
from trainkeel.atoms.models.property import PropertyModel
from trainkeel.atoms.neighbours import NeighbourCache
from trainkeel.atoms.statistics import composition, fit_offsets, fit_targets, sound_frames
from trainkeel.atoms.structures import Structures
from trainkeel.base.errors import InputError
from trainkeel.base.findings import Finding
from trainkeel.base.settings import assign, flatten, parse
from trainkeel.engine.sampler import spread

log = logging.getLogger("trainkeel")

#: Settings that decide what a model's outputs mean. With others, it gets a new readout.
_OUTPUTS = ("extensive", "classify", "readout")
#: Settings of a model that do not change what its other weights mean.
_FREE: tuple[str, ...] = ("trainable", "precision", "statistics_frames", "offset_rcond", "balanced")
_FREE += ("dropout", "targets")
_SAMPLE_FRAMES, _FRAMES_AN_ELEMENT = 64, 8


def starting_model(config: Config, resumed: Any) -> tuple[AtomicModel | None, Config]:
    """The model to start from, if any, and the config with that model's settings."""
    if not config.train.init:
        return None, config
    start = None if resumed else open_model(config.train.init).model
    merged = start.config.model_dump(mode="json") if start else deepcopy(resumed)
    theirs = dict(flatten(merged))
    ours = config.model.model_dump(mode="json", exclude_unset=True)
    if merged.get("targets") and not ours.get("targets"):  # from a property to a potential
        ours = {"targets": [], "extensive": False, "classify": False} | ours
    for key, value in flatten({"name": config.model.name} | ours):
        left_open = value is None or value == {} or str(value).startswith("auto")
        if key.endswith(_FREE + _OUTPUTS):
            assign(merged, key, value)
        elif not left_open and value != theirs[key]:
            raise InputError(
                f"model.{key} is {value}, but {config.train.init} has {theirs[key]}. A model that "
                "is fine-tuned keeps its shape: change that setting, or leave it out."
            )
    model = parse(type(config.model), merged, "model")
    if start:
        require_its_state(start, config)
    return start, config.model_copy(update={"model": model})


def _sample(train: Structures, neighbours: NeighbourCache, seed: int) -> Structures:
    """Random frames, and enough others to tell every element's offset that the data can tell."""
    count = max(_SAMPLE_FRAMES, _FRAMES_AN_ELEMENT * len(train.elements))
    data = train.subset(np.flatnonzero(train.has["energy"])) or train
    frames = spread(list(sound_frames(data, neighbours, count, seed)), count)
    shares = data.composition() / data.sizes[:, None]
    triangle, pivots = qr(shares.T, mode="r", pivoting=True)
    rank = int((np.abs(triangle.diagonal()) > 1e-8).sum())
    spanning = sound_frames(data.subset(pivots[:rank]), neighbours, rank, seed)
    return Structures({frame.origin: frame for frame in (*frames, *spanning)}.values())


class Start:
    """A trained model, with what it predicts for a sample of the new data."""

    def __init__(
        self,
        model: AtomicModel,
        wanted: Any,
        train: Structures,
        neighbours: NeighbourCache,
        seed: int,
    ) -> None:
        self.model, self.targets = model, getattr(wanted, "targets", [])
        had = model.config
        self.same_outputs = len(getattr(had, "targets", [])) == len(self.targets) and all(
            getattr(had, key, None) == getattr(wanted, key, None) for key in _OUTPUTS
        )
        self.sample = _sample(train, neighbours, seed)

    @cached_property
    def predicted(self) -> list[dict[str, np.ndarray]]:
        return [self.model.predict([frame])[0] for frame in self.sample]

    def findings(self) -> list[Finding]:
        if not (self.same_outputs and self.sample):
            return []
        return list(checks.against_start(self.sample, self.predicted, self.targets))

    def hand_over(self, model: AtomicModel, train: Structures) -> None:
        """New labels may have other reference values, or be of another kind altogether."""
        weights = self.model.state_dict()
        if self.same_outputs and not isinstance(model, PropertyModel):
            model.load_state_dict(weights)
            self._move_energies(model)
        elif self.same_outputs and (fitted := self._refit_targets()):
            model.load_state_dict(weights | fitted)
            log.info("The offsets are moved to fit the new labels.")
        else:
            why = "is no better than their mean" if self.same_outputs else "has other outputs"
            log.warning("On these labels the starting model %s, so its readout starts afresh.", why)
            fresh = ("readout.", "offsets", "scale")
            kept = {name: value for name, value in weights.items() if not name.startswith(fresh)}
            model.load_state_dict(model.state_dict() | kept)
            fit_outputs(model, train)
            # Trained features are large, and random weights on them would start far from the mean.
            for stack in model.get_submodule("readout").modules():
                if isinstance(stack, Stack) and stack.last is linear:
                    stack[-1].get_parameter("weight").data *= 0.01

    def _move_energies(self, model: AtomicModel) -> None:
        if not self.sample.has["energy"].any():
            return
        errors = self.sample.energy - np.array([p["energy"] for p in self.predicted])
        shift = fit_offsets(composition(self.sample, model.elements), errors)
        model.offsets += model.offsets.new_tensor(shift)
        moves = dict(zip(model.elements, shift, strict=True))
        listed = ", ".join(f"{name} {moves[name]:+.3f}" for name in self.sample.elements)
        log.info("The energy offsets are moved to fit the new labels: %s eV.", listed)

    def _refit_targets(self) -> dict[str, Tensor] | None:
        """The offsets and scale for these labels; None if even then the predictions are useless."""
        model, sample = self.model, self.sample
        offsets, scale = model.offsets, model.get_buffer("scale")
        if model.config.classify or not sample:
            return {"offsets": offsets}
        fit = partial(fit_targets, sample, model.elements, model.config)
        labels, ours = sample.targets, np.array([p["prediction"] for p in self.predicted])
        spreads = fit(labels)[1]
        # Labels in another unit are out of the reach of a fine-tune's small steps.
        ratio = spreads / fit(ours)[1]
        helps = fit(labels - ratio * ours)[1] < fit(labels - ours)[1]
        factor = np.where(helps & (np.abs(np.log(ratio)) > np.log(TOLERATED)), ratio, 1)
        shift, left = fit(labels - factor * ours)
        if (left > spreads).all() and len(sample) >= _FRAMES_AN_ELEMENT:
            return None
        for name, times in zip(self.targets, factor, strict=True):
            if times != 1:
                log.info("The output for %s is scaled by %.3g to fit the new labels.", name, times)
        times = scale.new_tensor(factor)
        return {"offsets": times * offsets + scale.new_tensor(shift), "scale": times * scale}
