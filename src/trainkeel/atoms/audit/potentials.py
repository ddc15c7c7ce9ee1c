"""Examining energies, forces and virials."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import islice

import numpy as np
from torch import Tensor

from trainkeel.atoms.audit import causes
from trainkeel.atoms.audit.examiner import Examiner, Observed
from trainkeel.atoms.audit.marks import PotentialMarks, potential_marks
from trainkeel.atoms.audit.potential_scores import potential_scores
from trainkeel.atoms.config import LossConfig
from trainkeel.atoms.neighbours import NeighbourCache
from trainkeel.atoms.structures import LABELS, Frame, Structures
from trainkeel.atoms.training import losses
from trainkeel.base.settings import Tree
from trainkeel.base.tensorfile import to_device
from trainkeel.engine.audit import scatter_plot

#: The mean through training is of models that had much to learn, so it has to show more.
_HINDSIGHT = 2.0
#: A model is a full witness once its error is this share of the forces, in frames that have any.
#: Before that, it learns some kinds of frame later than others.
_LEARNT, _RESTING = 0.3, 0.05
_FRAMES_DRAWN = 6


class PotentialExaminer(Examiner):
    """Examines the labels that the loss has a term for. The model has learnt no others."""

    labels = LABELS

    def __init__(self, data: Structures, neighbours: NeighbourCache, loss: LossConfig) -> None:
        super().__init__(data, neighbours)
        learnt = [label for term, label in losses.TERMS.items() if any(getattr(loss, term) or ())]
        self._is_learnt = np.isin(LABELS, learnt)

    def marks(self, frames: Sequence[Frame], predicted: Mapping[str, Tensor]) -> Tensor:
        labels = to_device(losses.collate_labels(frames), predicted["energy"].device)
        return potential_marks(predicted, labels)

    def scores(self, observed: Observed) -> np.ndarray:
        now, past = (self._scores(rows, observed) for rows in (observed.marks, observed.mean))
        return np.maximum(now, past / _HINDSIGHT) * self._is_learnt

    def _scores(self, rows: np.ndarray, observed: Observed) -> np.ndarray:
        marks = PotentialMarks.of(rows)
        return potential_scores(marks, self.data, self.traits, observed.is_trained)

    def caution(self, observed: Observed) -> float:
        marks = PotentialMarks.of(observed.marks)
        if not (has_forces := marks.label > _RESTING).any():
            return 1.0
        unlearnt = np.median(marks.error[has_forces] / marks.label[has_forces])
        return max(1.0, float(unlearnt) / _LEARNT) ** 2

    def explain(
        self,
        observed: Observed,
        scores: np.ndarray,
        predictions: Mapping[int, Mapping[str, np.ndarray]],
    ) -> tuple[dict[int, list[str]], list[Tree]]:
        marks, is_suspect = PotentialMarks.of(observed.marks), scores >= 1
        errors = np.abs(marks.energy_error), marks.error, marks.virial_error
        usual = [float(np.median(e[e > 0])) if (e > 0).any() else 0.0 for e in errors]
        is_still_far = self._scores(observed.marks, observed) >= 0.5
        reasons: dict[int, list[str]] = {i: [] for i in predictions}
        for i, outputs in predictions.items():
            for k in np.flatnonzero(is_suspect[i]).tolist():
                reason = f"the {LABELS[k]} stayed far out in training, until learnt by heart"
                if is_still_far[i, k]:
                    reason = causes.OF_LABELS[k](self.data[i], outputs[LABELS[k]], usual[k])
                reasons[i].append(reason)
        drawn = {i: outputs["forces"] for i, outputs in predictions.items() if is_suspect[i, 1]}
        frames = islice(self._frame_plots(drawn, reasons), _FRAMES_DRAWN)
        return reasons, [*self._overviews(marks, is_suspect), *frames]

    def _overviews(self, marks: PotentialMarks, is_suspect: np.ndarray) -> Iterator[Tree]:
        if np.isfinite(marks.error).any():
            axes = "RMS of the model's forces, eV/Å", "RMS error, eV/Å"
            yield scatter_plot("Forces", axes, (marks.model, marks.error), is_suspect[:, 1])
        if np.isfinite(marks.energy_error).any():
            points = self.data.index_in_file, marks.energy_error
            axes = "index in its file", "label less prediction, eV/atom"
            yield scatter_plot("Energies", axes, points, is_suspect[:, 0])

    def _frame_plots(
        self, forces: Mapping[int, np.ndarray], reasons: Mapping[int, list[str]]
    ) -> Iterator[Tree]:
        for i, predicted in forces.items():
            frame, axes = self.data[i], ("the model's force, eV/Å", "label, eV/Å")
            assert frame.forces is not None
            points = predicted[frame.force_labels], frame.forces[frame.force_labels]
            every, caption = np.ones(len(points[0]), dtype=bool), "; ".join(reasons[i])
            yield scatter_plot(str(frame.origin), axes, points, every, caption, is_parity=True)
