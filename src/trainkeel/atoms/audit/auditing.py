"""One pass of prediction over some frames, and the suspects that follow from it."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field

import numpy as np
import torch

from trainkeel.atoms.audit.examiner import Examiner, Observed
from trainkeel.atoms.audit.peers import MIN_SAMPLES
from trainkeel.atoms.audit.potentials import PotentialExaminer
from trainkeel.atoms.audit.properties import PropertyExaminer
from trainkeel.atoms.config import LossConfig
from trainkeel.atoms.neighbours import NeighbourCache
from trainkeel.atoms.nn.config import ModelConfig
from trainkeel.atoms.nn.model import AtomicModel, note_largest_on_oom
from trainkeel.atoms.structures import Structures
from trainkeel.base.settings import Tree
from trainkeel.base.words import counted
from trainkeel.engine.audit import CERTAIN, Audit, Deadline, Suspect
from trainkeel.engine.sampler import packed
from trainkeel.guard.samples import SampleRecord
from trainkeel.guard.thresholds import SUSPECT

#: From this caution on, a model is a weak witness in an audit too.
_WEAK = 2.0


@dataclass
class Witnesses:
    """The models that speak for the frames, and what their training knew of each.

    Attributes:
        chosen: The number of the model that predicts each frame.
        is_trained: Whether that model was trained on it.
        rows: Each frame's index in `record`, or -1 if it has none.
    """

    models: Sequence[AtomicModel]
    chosen: np.ndarray
    is_trained: np.ndarray
    rows: np.ndarray
    record: SampleRecord = field(default_factory=SampleRecord)


def examiner_for(
    data: Structures, neighbours: NeighbourCache, model: ModelConfig, loss: LossConfig
) -> Examiner:
    """Choose the examiner for the labels that a model learns."""
    if model.target_names:
        return PropertyExaminer(data, neighbours, model)
    return PotentialExaminer(data, neighbours, loss)


def audit_frames(examiner: Examiner, witnesses: Witnesses, deadline: Deadline) -> Audit:
    """Predict each frame once, and name those whose labels are far out."""
    data = examiner.data
    if len(data) < MIN_SAMPLES:
        note = f"A label can stand out only among {MIN_SAMPLES} samples or more."
        return Audit("sample", len(data), [], notes=[note])
    with ExitStack() as stack:
        for model in witnesses.models:
            stack.enter_context(model.using(model.for_prediction(), model.shortcuts))
        observed = _observe(examiner, witnesses, deadline)
        weakness = max(examiner.caution(observed) / _WEAK, 1)
        scores = examiner.scores(observed) / weakness**0.5
        highest = scores.max(axis=1).clip(max=CERTAIN)
        ranked = np.argsort(-highest, kind="stable")[: np.count_nonzero(highest >= SUSPECT)]
        found: dict[int, Mapping[str, np.ndarray]] = {}
        for model, batch in _batches(data, witnesses, ranked):
            found |= zip(batch, model.predict([data[i] for i in batch]), strict=True)
    reasons, figures = examiner.explain(observed, scores, {i: found[i] for i in ranked.tolist()})
    suspects = []
    for i, own in reasons.items():
        frame, score, trained = data[i], float(highest[i]), bool(witnesses.is_trained[i])
        place = frame.origin.file, frame.origin.index
        suspects.append(Suspect(*place, score, "; ".join(own), id=frame.id, trained=trained))
    turned_down = list(_turned_down(examiner, witnesses))
    notes = []
    if weakness > 1 or examiner.is_near_a_constant(observed):
        notes.append("The model has learnt little, so it may miss much and accuse some.")
    if others := len(witnesses.record.turned_down) - len(turned_down):
        notes.append(
            f"Training also turned down {counted(others, 'sample')} that the model does not "
            "judge here, as they are replayed or set aside. Its log names them."
        )
    return Audit("sample", len(data), suspects, turned_down, notes, figures)


@torch.inference_mode(False)  # forces need autograd
@torch.no_grad()
def _observe(examiner: Examiner, witnesses: Witnesses, deadline: Deadline) -> Observed:
    data, marks = examiner.data, np.zeros(0)
    for model, batch in deadline.paced(list(_batches(data, witnesses, np.arange(len(data))))):
        frames = [data[i] for i in batch]
        with note_largest_on_oom(frames):
            rows = examiner.marks(frames, model.run(frames, examiner.neighbours))
        marks = marks if marks.size else np.zeros((len(data), rows.shape[1]))
        marks[batch] = rows.numpy(force=True)
    mean, has_row = np.full_like(marks, np.nan), witnesses.rows >= 0
    if witnesses.record.visits.any():
        mean[has_row] = witnesses.record.marks()[1][witnesses.rows[has_row]]
    return Observed(marks, mean, witnesses.is_trained)


def _batches(
    data: Structures, witnesses: Witnesses, indices: np.ndarray
) -> Iterator[tuple[AtomicModel, list[int]]]:
    for number, model in enumerate(witnesses.models):
        own = indices[witnesses.chosen[indices] == number]
        yield from ((model, batch) for batch in packed(own, data.sizes, model.batch_atoms))


def _turned_down(examiner: Examiner, witnesses: Witnesses) -> Iterator[Tree]:
    by_row = witnesses.record.turned_down
    for i in np.flatnonzero(np.isin(witnesses.rows, list(by_row))).tolist():
        pairs = zip(examiner.labels, by_row[witnesses.rows[i]], strict=True)
        yield vars(examiner.data.origin(i)) | {"weights": {k: w for k, w in pairs if w < 1}}
