"""The predictions of one model or several for structures, as columns or in a file."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain, count
from pathlib import Path

import numpy as np

from trainkeel.atoms import checks, matching
from trainkeel.atoms.calculator import Results, ase_results
from trainkeel.atoms.checks.codes import CODES, finding
from trainkeel.atoms.evaluate.new_data import READING_KEYS, Sources, common_config, select_part
from trainkeel.atoms.evaluate.writers import Layout, Prediction, writer_for
from trainkeel.atoms.neighbours import NeighbourCache, find_pairs
from trainkeel.atoms.neighbours.limit import crowded
from trainkeel.atoms.nn.model import AtomicModel
from trainkeel.atoms.prepare.labels import refuse_unused_state
from trainkeel.atoms.readers import Sample, read, read_samples
from trainkeel.atoms.run_config import AtomsConfig
from trainkeel.atoms.structures import Frame, Structures
from trainkeel.base.console import log
from trainkeel.base.errors import InputError
from trainkeel.base.findings import Action, Finding, Origin, advice, allowing, refuse, render
from trainkeel.base.settings import Tree
from trainkeel.base.words import counted
from trainkeel.engine.outputs import Outputs
from trainkeel.registry.domain import Request
from trainkeel.registry.ensembles import STD, mean_and_spread
from trainkeel.registry.model import Committee

#: Takes the errors of some samples, which then get no prediction.
Reject = Callable[[list[Finding]], None]


def predict(members: Committee[AtomicModel], sources: Sources, request: Request) -> Tree:
    """Predict for each structure, and return the results as columns. None is ever skipped."""
    predictions = _predictions(members, sources, request, lambda errors: refuse(errors, CODES))
    rows = [prediction.results | {"id": prediction.id} for prediction in predictions]
    is_property = bool(members[0].model.config.target_names)
    names = ["prediction"] if is_property else ["energy", "forces", "stress"]
    arrays = [names[0], names[0] + STD]
    if len(members) > 1:
        names += [name + STD for name in names]
    columns = {name: [row.get(name) for row in rows] for name in ["id", *names]}
    return columns | {name: np.array(columns[name], float) for name in arrays if name in columns}


def write_predictions(
    members: Committee[AtomicModel], source: str, out: Path, request: Request, outputs: Outputs
) -> str:
    """Stream the predictions to `out`, and say in a few words what was written.

    Samples that cannot be predicted for are named in an error, once the others are written.
    """
    write, file = writer_for(out), outputs.claim(out)
    errors: list[Finding] = []
    predictions, counter = _predictions(members, [source], request, errors.extend), count()
    layout = Layout(members[0].model.config.target_names, has_spread=len(members) > 1)
    write(file, (p for p, _ in zip(predictions, counter, strict=False)), layout)
    if not (written := next(counter)):
        refuse(errors, CODES)
    summary = f"{written:,} frames to {out}"
    if len(members) > 1:
        summary += f", with the mean and the spread of {len(members)} models"
    if errors:
        lines = [f"wrote {summary}, and left out the rest for {counted(len(errors), 'error')}."]
        lines += [render(errors, most=None), advice(errors, CODES)]
        outputs.fail_afterwards(InputError("\n".join(filter(None, lines))))
    return summary


def _predictions(
    members: Committee[AtomicModel], sources: Sources, request: Request, reject: Reject
) -> Iterator[Prediction]:
    models = [loaded.model for loaded in members]
    request.allow(models[0].config.name, ["split"], READING_KEYS)
    config = common_config(members, request)
    if config.data.units.length != "Angstrom":
        _check_lengths(sources, config)
    samples: Iterable[Sample] = _read(sources, config, reject)
    if request.split:
        samples = _of_part(list(samples), members, config, request.split)
    predictors = [_Predictor(model, config, models[0].config.target_names) for model in models]
    undetermined: list[Finding] = []
    for batch in _batches(samples, min(model.batch_atoms for model in models)):
        errors, partial = _unpredictable(models, Structures(s.frame for s in batch), config)
        reject(errors)
        undetermined += partial
        left_out, no_energy = ({Origin(f.file, f.index) for f in fs} for fs in (errors, partial))
        usable = [sample for sample in batch if sample.frame.origin not in left_out]
        by_model = [predictor([sample.frame for sample in usable]) for predictor in predictors]
        for sample, *by_member in zip(usable, *by_model, strict=True):
            frame, has_energy = sample.frame, sample.frame.origin not in no_energy
            if all(np.isfinite(array).all() for own in by_member for array in own.values()):
                each = [_results(frame, outputs, has_energy) for outputs in by_member]
                yield Prediction(sample, mean_and_spread(each))
            else:
                reject([_not_finite(models[0], frame)])
    if undetermined:
        log.warning(
            "%s\nThese frames get forces but no energy. For differences between frames of one "
            "composition, add: --allow %s",
            render(undetermined),
            matching.UNDETERMINED,
        )


class _Predictor:
    """Runs one model on batches, and gives its targets in the order of `targets`."""

    def __init__(self, model: AtomicModel, config: AtomsConfig, targets: Sequence[str]) -> None:
        self._model, self._is_fast = model, config.train.fast_path
        self._fast = model.for_prediction() if self._is_fast else None
        self._columns = [model.config.target_names.index(name) for name in targets]

    def __call__(self, frames: Sequence[Frame]) -> list[dict[str, np.ndarray]]:
        model = self._model
        with model.using(self._fast, model.shortcuts and self._is_fast):
            predicted = model.predict(frames) if frames else []
        if not self._columns:
            return predicted
        return [{"prediction": outputs["prediction"][self._columns]} for outputs in predicted]


def _of_part(
    samples: list[Sample], members: Committee[AtomicModel], config: AtomsConfig, name: str
) -> list[Sample]:
    frames = Structures(sample.frame for sample in samples)
    part, *others = (select_part(frames, loaded, config, name) for loaded in members)
    if not all(np.array_equal(part, other) for other in others):
        raise InputError(f"the models differ in their part {name!r:.40}. Leave out --split.")
    return [samples[i] for i in part]


def _check_lengths(sources: Sources, config: AtomsConfig) -> None:
    """Refuse an ordinary file in Å, if the model's run read its lengths in another unit."""
    frames = read(sources, config.data, labels=False).structures
    found = checks.check_lengths(frames, NeighbourCache(config.model.reach))
    refuse([f for f in allowing(found, config.check.allow) if not f.allowed], CODES)


def _read(sources: Sources, config: AtomsConfig, reject: Reject) -> Iterator[Sample]:
    refuse_unused_state(config)
    fidelity, rejected = config.data.common_fidelity, None
    for item in chain.from_iterable(read_samples(source, config.data) for source in sources):
        if isinstance(item, Sample):
            if fidelity is not None:
                item = item._replace(frame=replace(item.frame, state=np.array([float(fidelity)])))
            if item.frame.origin != rejected:
                yield item
        elif item.severity == "warning":
            log.warning(render([item]))
        elif item.code in config.check.allow:
            continue
        elif CODES[item.code] is Action.REFUSE:  # it holds for the samples that are written too
            refuse([item], CODES)
        else:
            reject([item])
            rejected = Origin(item.file, item.index)


def _batches(samples: Iterable[Sample], max_atoms: int) -> Iterator[list[Sample]]:
    batch: list[Sample] = []
    atoms = 0
    for sample in samples:
        if batch and atoms + len(sample.frame) > max_atoms:
            yield batch
            batch, atoms = [], 0
        batch.append(sample)
        atoms += len(sample.frame)
    if batch:
        yield batch


def _unpredictable(
    models: Sequence[AtomicModel], frames: Structures, config: AtomsConfig
) -> tuple[list[Finding], list[Finding]]:
    """Report the frames that can have no prediction, and those that can have only forces."""
    too_dense = crowded(frames, max(model.config.reach for model in models))
    errors = [finding("frame-too-large", f"it {text}", frames.origin(i)) for i, text in too_dense]
    found = [matching.unlearnt(model, frames, config.check.allow) for model in models]
    # Members that were trained on the same data would each report the same.
    unlearnt, partial = (list(dict.fromkeys(chain(*each))) for each in zip(*found, strict=True))
    return errors + unlearnt, partial


def _not_finite(model: AtomicModel, frame: Frame) -> Finding:
    if not (fault := checks.diagnose(frame, find_pairs(frame, model.cutoff))):
        cause = "the model's weights may hold NaN"
        raise InputError(f"the prediction for {frame.origin} is not finite: {cause}.")
    return finding("bad-coordinates", f"the prediction is not finite: {fault[1]}", frame.origin)


def _results(frame: Frame, outputs: dict[str, np.ndarray], with_energy: bool) -> Results:
    if (values := outputs.get("prediction")) is None:
        return ase_results(frame, outputs, with_energy)
    return {"prediction": values if len(values) > 1 else float(values[0])}
