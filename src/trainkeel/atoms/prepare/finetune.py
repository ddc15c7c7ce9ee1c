"""Starting from a trained model (`--init`)."""

from functools import cached_property, partial
from typing import cast

import numpy as np
from ase.data import atomic_numbers, covalent_radii
from torch import Tensor

from trainkeel.atoms.checks.pretrained import TOLERATED, Predictions
from trainkeel.atoms.neighbours import NeighbourCache, profiles
from trainkeel.atoms.nn.config import ModelConfig, shape_error
from trainkeel.atoms.nn.layers import Stack, linear
from trainkeel.atoms.nn.model import AtomicModel
from trainkeel.atoms.nn.potential import Potential
from trainkeel.atoms.offsets import isolated
from trainkeel.atoms.offsets.baseline import OffsetShift, fit_offset_shift
from trainkeel.atoms.offsets.compositions import as_counts
from trainkeel.atoms.offsets.fitting import fit_targets, sample_for_offsets
from trainkeel.atoms.prepare.tasks import add_isolated_atoms, build_model
from trainkeel.atoms.run_config import AtomsConfig
from trainkeel.atoms.structures import Structures
from trainkeel.base.console import log
from trainkeel.base.findings import Finding
from trainkeel.base.words import listing
from trainkeel.registry.model import Loaded
from trainkeel.registry.models import open_model

#: Fewer labels than this cannot show that a model is useless for them.
_ENOUGH_LABELS = 8
#: The beginnings of the names of the tensors that are particular to a model's outputs.
_READOUT = ("readout.", "offsets", "scale")


def open_start(config: AtomsConfig) -> Loaded[AtomicModel] | None:
    """Open the model of `train.init`, if there is one. It has to be of the config's family."""
    if not config.train.init:
        return None
    start = open_model(config.train.init, trust_pickle=config.data.trust_pickle)
    if start.model.config.name != config.model.name:
        raise shape_error("name", config.model.name, start.model.config.name, config.train.init)
    return cast(Loaded[AtomicModel], start)


class FineTune:
    """A trained model in the shape of a new run, with its predictions for a sample of the data.

    The new run's model may have more elements than the starting model, or other outputs. The
    predictions show whether a potential's labels are on a new baseline, unless the caller knows.
    """

    def __init__(
        self,
        start: Loaded[AtomicModel],
        config: AtomsConfig,
        train: Structures,
        neighbours: NeighbourCache,
        is_new_baseline: bool | None = None,
    ) -> None:
        self._is_new_baseline = is_new_baseline
        self._start, self._metrics, self._record = start.model, start.metrics, start.model.record
        self._seed, self._units, self._neighbours = config.train.seed, config.data.units, neighbours
        self._trained_elements = self._record.trained_elements or start.model.elements
        old, new = start.model.config, config.model
        self._targets = targets = new.target_names
        # A single target may go by another name. Several are never matched by their position.
        same_targets = targets == old.target_names or len(targets) == len(old.target_names) == 1
        same_kind = all(getattr(old, key) == getattr(new, key) for key in old.output_settings)
        self._same_outputs = same_targets and same_kind
        self._sample = sample_for_offsets(isolated.bound(train, new.reach), neighbours, self._seed)
        self._model = build_model(new, self._seed, isolated_atoms=False).eval()
        self._copy_weights()

    def findings(self) -> list[Finding]:
        """Compare the labels with the starting model's predictions, to find other units."""
        is_new = ~np.isin(self._sample.elements, self._trained_elements)
        familiar = np.flatnonzero(~self._sample.composition()[:, is_new].any(axis=1))
        if not (self._same_outputs and len(familiar)):
            return []
        predictions = Predictions([self._predicted[i] for i in familiar], self._metrics)
        sample = self._sample.subset(familiar)
        return list(predictions.check_labels(sample, self._targets, self._units))

    @property
    def has_new_baseline(self) -> bool:
        """Whether the old model's totals, and its outputs for other fidelities, no longer hold."""
        if not self._same_outputs:
            return True
        return self._refitted != {} if self._targets else self._shift.is_new_baseline

    def initial_model(self, config: ModelConfig, train: Structures) -> AtomicModel:
        """Build the model for step 1, with its offsets or its readout fitted to the new labels."""
        model = build_model(config, self._seed, isolated_atoms=False)
        weights = self._model.state_dict()
        if self._same_outputs and not self._targets:
            model.load_state_dict(weights)
            self._shift_offsets(model)
        elif self._same_outputs and self._refitted is not None:
            model.load_state_dict(weights | self._refitted)
        else:
            why = "is no better than their mean" if self._same_outputs else "has other outputs"
            log.warning("On these labels the starting model %s, so its readout starts afresh.", why)
            model.load_state_dict(model.state_dict() | _without_readout(weights))
            model.fit_outputs(train)
            # Trained features are large, and random weights on them would start far from the mean.
            for stack in model.get_submodule("readout").modules():
                if isinstance(stack, Stack) and stack.last is linear:
                    stack[-1].get_parameter("weight").data *= 0.01
        fixed = [] if self.has_new_baseline else self._record.compositions
        return add_isolated_atoms(model, config, self._sample, fixed)

    def _copy_weights(self) -> None:
        """Copy by the elements' names. A new one starts as a copy of the most similar old one."""
        start, model = self._start, self._model
        if isinstance(start, Potential):
            start = start.with_plain_offsets()
        new = [name for name in model.elements if name not in start.elements]
        if new:
            log.info("The model gains %s.", listing(new))
        similar = {name: _most_similar(name, self._trained_elements) for name in new}
        state = start.state_for([start.elements.index(similar.get(n, n)) for n in model.elements])
        if not self._same_outputs:
            state = _without_readout(state)
        model.load_state_dict(model.state_dict() | state)
        model.adapt(start, self._sample, self._neighbours)

    @cached_property
    def _predicted(self) -> list[dict[str, np.ndarray]]:
        return [self._model.predict([frame])[0] for frame in self._sample]

    @cached_property
    def _shift(self) -> OffsetShift:
        sample, elements, record = self._sample, self._model.elements, self._record
        known, prints = record.compositions, sample.fingerprints(self._model.config.takes_state)
        if known is None:
            known = [{name: 1} for name in self._start.elements]
        return fit_offset_shift(
            sample,
            self._predicted,
            sample.composition(elements),
            as_counts(known, elements),
            prints.among((record.samples or {}).get("train", np.arange(0))),
            profiles.are_familiar(sample, self._neighbours, record.profiles),
            self._is_new_baseline,
        )

    def _shift_offsets(self, model: AtomicModel) -> None:
        shifts, is_new_baseline = self._shift
        model.offsets += model.offsets.new_tensor(shifts)
        named = zip(model.elements, shifts, strict=True)
        moved = listing((f"{name} {shift:+.3f}" for name, shift in named if abs(shift) > 1e-6), 12)
        if is_new_baseline:
            log.info("The labels are on another baseline, so the offsets move by: %s eV.", moved)
        elif (np.abs(shifts) > 1e-6).any():
            log.info("To fit the new compositions, the offsets move by: %s eV.", moved)

    @cached_property
    def _refitted(self) -> dict[str, Tensor] | None:
        """A property model's offsets and scale for the new labels.

        It is empty if the old ones hold, and None if no others would make the predictions useful.
        """
        model, rows, state = self._model, np.arange(len(self._sample)), self._sample.state
        if self._record.trained_fidelities is not None and state.size:
            # For any other fidelity the starting model's outputs are random.
            rows = np.flatnonzero(np.isin(state[:, 0], self._record.trained_fidelities))
        sample = self._sample.subset(rows)
        if model.config.is_classifier or not sample:
            return {}
        fit = partial(fit_targets, sample, model.elements, model.config)
        labels, outputs = sample.targets, np.array([self._predicted[i]["prediction"] for i in rows])
        spread = fit(labels)[1]
        # Labels in another unit are out of the reach of a fine-tune's small steps.
        ratio = spread / fit(outputs)[1]
        helps = fit(labels - ratio * outputs)[1] < fit(labels - outputs)[1]
        factor = np.where(helps & (np.abs(np.log(ratio)) > np.log(TOLERATED)), ratio, 1)
        shift, scatter = fit(labels - factor * outputs)
        if self._is_unchanged(sample, outputs, scatter):
            return {}
        if (scatter > spread).all() and len(sample) >= _ENOUGH_LABELS:
            return None
        for name, value in zip(self._targets, factor, strict=True):
            if value != 1:
                log.info("The output for %s is scaled by %.3g to fit the new labels.", name, value)
        log.info("The offsets are moved to fit the new labels.")
        scale = model.get_buffer("scale")
        times = scale.new_tensor(factor)
        return {"offsets": times * model.offsets + scale.new_tensor(shift), "scale": times * scale}

    def _is_unchanged(self, sample: Structures, outputs: np.ndarray, scatter: np.ndarray) -> bool:
        """Tell whether the old model had these targets, and its bias is within their scatter."""
        start, is_extensive = self._start, self._model.config.is_extensive
        if start.config.target_names != self._targets or self._record.version is None:
            return False
        if is_extensive and start.elements != self._model.elements:
            return False
        atoms = sample.sizes[:, None] if is_extensive else 1
        errors = np.ma.masked_invalid((sample.targets - outputs) / atoms)
        return bool((np.abs(np.ma.median(errors, axis=0)) <= scatter).all())


def _without_readout(state: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name: value for name, value in state.items() if not name.startswith(_READOUT)}


def _most_similar(name: str, known: list[str]) -> str:
    """Choose by covalent radius, which most decides how an atom sits among its neighbours."""
    radii = covalent_radii[[atomic_numbers.get(element, 0) for element in (name, *known)]]
    return known[np.abs(radii[1:] - radii[0]).argmin()]
