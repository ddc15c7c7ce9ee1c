"""A model's predictions for structures, as columns or in a file."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from itertools import chain, count
from pathlib import Path

import numpy as np

from trainkeel.atoms import checks, matching
from trainkeel.atoms.calculator import Results, ase_results
from trainkeel.atoms.checks.codes import CODES, finding
from trainkeel.atoms.evaluate.new_data import READING_KEYS, Sources, reading_config, select_part
from trainkeel.atoms.evaluate.writers import Prediction, writer_for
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
from trainkeel.registry.model import Loaded

#: Takes the errors of some samples, which then get no prediction.
Reject = Callable[[list[Finding]], None]


def predict(loaded: Loaded[AtomicModel], sources: Sources, request: Request) -> Tree:
    """Predict for each structure, and return the results as columns. None is ever skipped."""
    predictions = _predictions(loaded, sources, request, lambda errors: refuse(errors, CODES))
    rows = [prediction.results | {"id": prediction.id} for prediction in predictions]
    names = ["prediction"] if loaded.model.config.target_names else ["energy", "forces", "stress"]
    columns = {name: [row.get(name) for row in rows] for name in ["id", *names]}
    return columns | {names[0]: np.array(columns[names[0]], dtype=float)}


def write_predictions(
    loaded: Loaded[AtomicModel], source: str, out: Path, request: Request, outputs: Outputs
) -> str:
    """Stream the predictions to `out`, and say in a few words what was written.

    Samples that cannot be predicted for are named in an error, once the others are written.
    """
    write, file = writer_for(out), outputs.claim(out)
    errors: list[Finding] = []
    predictions, counter = _predictions(loaded, [source], request, errors.extend), count()
    write(file, (p for p, _ in zip(predictions, counter, strict=False)), loaded.model.config)
    if not (written := next(counter)):
        refuse(errors, CODES)
    summary = f"{written:,} frames to {out}"
    if errors:
        lines = [f"wrote {summary}, and left out the rest for {counted(len(errors), 'error')}."]
        lines += [render(errors, most=None), advice(errors, CODES)]
        outputs.fail_afterwards(InputError("\n".join(filter(None, lines))))
    return summary


def _predictions(
    loaded: Loaded[AtomicModel], sources: Sources, request: Request, reject: Reject
) -> Iterator[Prediction]:
    request.allow(loaded.model.config.name, ["split"], READING_KEYS)
    model, config = loaded.model, reading_config(loaded, request)
    if config.data.units.length != "Angstrom":
        _check_lengths(sources, config)
    samples: Iterable[Sample] = _read(sources, config, reject)
    if request.split:
        whole = list(samples)
        part = select_part(Structures(s.frame for s in whole), loaded, config, request.split)
        samples = [whole[i] for i in part]
    undetermined: list[Finding] = []
    fast = model.for_prediction() if config.train.fast_path else None
    for batch in _batches(samples, model.batch_atoms):
        errors, partial = _unpredictable(model, Structures(s.frame for s in batch), config)
        reject(errors)
        undetermined += partial
        left_out, no_energy = ({Origin(f.file, f.index) for f in fs} for fs in (errors, partial))
        usable = [sample for sample in batch if sample.frame.origin not in left_out]
        with model.using(fast, model.shortcuts and config.train.fast_path):
            predicted = model.predict([sample.frame for sample in usable]) if usable else []
        for sample, outputs in zip(usable, predicted, strict=True):
            frame = sample.frame
            if all(np.isfinite(values).all() for values in outputs.values()):
                yield Prediction(sample, _results(frame, outputs, frame.origin not in no_energy))
            else:
                reject([_not_finite(model, frame)])
    if undetermined:
        log.warning(
            "%s\nThese frames get forces but no energy. For differences between frames of one "
            "composition, add: --allow %s",
            render(undetermined),
            matching.UNDETERMINED,
        )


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
    model: AtomicModel, frames: Structures, config: AtomsConfig
) -> tuple[list[Finding], list[Finding]]:
    """Report the frames that can have no prediction, and those that can have only forces."""
    too_dense = crowded(frames, config.model.reach)
    errors = [finding("frame-too-large", f"it {text}", frames.origin(i)) for i, text in too_dense]
    unlearnt, partial = matching.unlearnt(model, frames, config.check.allow)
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
