"""Training a potential on energies, forces and virials."""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from trainkeel.atoms.audit.marks import potential_marks
from trainkeel.atoms.checks.outliers import impossible_totals
from trainkeel.atoms.graph import Graph, element_indices
from trainkeel.atoms.nn.potential import Potential
from trainkeel.atoms.structures import Frame
from trainkeel.atoms.training import losses
from trainkeel.atoms.training.task import AtomsTask
from trainkeel.engine.task import MARKS, Tally
from trainkeel.guard.batch import Diagnosis


class PotentialTask(AtomsTask):
    """Fits a potential to whichever of energies, forces and virials each frame has."""

    model: Potential
    differentiates_inputs = True

    def collate(self, samples: Sequence[Frame]) -> tuple[Graph, losses.Labels, bool]:
        has_virial = any(frame.virial is not None for frame in samples)
        with self._on_chosen_path():
            graph = self.model.graph(samples, self._neighbours)
        return graph, losses.collate_labels(samples), has_virial

    def loss(self, batch: tuple[Graph, losses.Labels, bool]) -> dict[str, Tensor | Tally]:
        graph, labels, has_virial = batch
        # Validation measures the virial even if the loss gives it no weight.
        is_training = torch.is_grad_enabled()
        is_needed = bool(self._ramps.keys() & {"virial", "stress"}) or not is_training
        with self._on_chosen_path(), self.model.without_core() if is_training else nullcontext():
            predicted = self.model(graph, has_virial and is_needed)
        marks = {MARKS: Tally(potential_marks(predicted, labels))} if is_training else {}
        return {**losses.term_sums(predicted, labels, self._loss), **marks}

    def turned_down(self, sample: Frame, weights: Sequence[float]) -> Frame:
        return replace(sample, weight=1.0, label_weights=sample.weights * weights)

    def counts(self, samples: Sequence[Frame]) -> dict[str, float]:
        return losses.counts(samples)

    def weights(self, rate: float) -> dict[str, float]:
        return {name: end + (start - end) * rate for name, (start, end) in self._ramps.items()}

    def metrics(self, means: Mapping[str, float]) -> dict[str, float]:
        return losses.metrics(means)

    def constant_loss(self, samples: Sequence[Frame]) -> dict[str, float]:
        each = [losses.constant_sums(f, self._offset_of(f), self._loss) for f in samples]
        return {name: sum(sums[name] for sums in each) for name in losses.TERMS}

    def diagnose(self, sample: Frame, quick: bool = False) -> Diagnosis | None:
        diagnosis = super().diagnose(sample, quick)
        if diagnosis or quick:
            return diagnosis
        # A label that is not trained on cannot make the frame faulty.
        labels = {losses.TERMS[name] for name in self._ramps}
        energy = sample.energy if "energy" in labels else None
        virial = sample.virial if "virial" in labels else None
        frame = replace(sample, energy=energy, virial=virial)
        fault = impossible_totals(frame, self._neighbours(sample), self._offset_of(sample))
        return Diagnosis(fault[1]) if fault else None

    def _offset_of(self, frame: Frame) -> float:
        offsets = self._offsets[self.model.config.fidelity_of(frame)]
        return offsets[element_indices([frame], self.model.elements)].sum()

    @cached_property
    def _ramps(self) -> dict[str, tuple[float, float]]:
        """The first and the last weight of each term that is trained on."""
        ranges = {name: getattr(self._loss, name) or (0, 0) for name in losses.TERMS}
        return {name: ends for name, ends in ranges.items() if any(ends)}

    @cached_property
    def _offsets(self) -> list[np.ndarray]:
        """Each level's offsets in eV, read at first use, once a resumed model has been loaded."""
        return [level.offsets.numpy(force=True).copy() for level in self.model.by_fidelity()]
