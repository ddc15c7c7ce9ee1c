"""A model's errors on labelled structures."""

import logging
from collections.abc import Sequence
from copy import deepcopy
from pathlib import Path
from typing import Any

import numpy as np
import torch

from trainkeel.api.atoms.labels import read_labelled, target_advice
from trainkeel.api.config import assemble
from trainkeel.api.models import Loaded
from trainkeel.api.requests import Request, faulty_samples
from trainkeel.api.sections import Config
from trainkeel.atoms import checks, splits
from trainkeel.atoms.models.property import PropertyModel
from trainkeel.atoms.neighbours import NeighbourCache
from trainkeel.atoms.potential_task import PotentialTask
from trainkeel.atoms.property_metrics import property_metrics
from trainkeel.atoms.property_task import PropertyTask, labels_of
from trainkeel.atoms.readers import Reading, read
from trainkeel.atoms.structures import Structures
from trainkeel.atoms.task import Split
from trainkeel.base.errors import InputError
from trainkeel.base.findings import Finding, render
from trainkeel.base.settings import flatten
from trainkeel.engine.objective import evaluate
from trainkeel.engine.process import choose_device
from trainkeel.engine.run_folder import PARTS
from trainkeel.engine.sampler import packed

log = logging.getLogger("trainkeel")

BATCH_ATOMS = 256
READING_KEYS = (
    *("data.keys", "data.units", "data.patterns", "data.fidelity", "data.trust_pickle"),
    "train.device",
)


def score(loaded: Loaded, paths: Sequence[str], request: Request) -> dict[str, float]:
    request.allow(loaded.model.config.name, ["split"], (*READING_KEYS, "data.split.file"))
    model, config = loaded.model, reading_config(loaded, request)
    targets, neighbours = getattr(model, "targets", []), NeighbourCache(model.config.reach)
    if targets and len(config.data.keys.targets) != len(targets):
        advice = target_advice(
            read(paths, config.data.model_copy(update={"keys": type(config.data.keys)()}))
        )
        raise InputError(
            f"the model predicts {', '.join(targets)}, and needs a label for each. {advice}"
        )
    reading = read_labelled(paths, config)
    frames, findings = reading.structures, list(reading.findings)
    _refuse([f for f in findings if f.severity == "error" and f.index is None])
    if request.split:
        frames = _part(
            frames, request.split, config.data.split.file or loaded.path.parent / PARTS, findings
        )
    _refuse(checks.unknown_elements(frames, model.elements))
    if frames and not targets and not any(has.any() for has in frames.has.values()):
        raise InputError(
            f"{', '.join(paths)} has no labels to test against. Name them with --target or "
            "--set data.keys.forces=KEY, or use `trainkeel predict`."
        )
    findings += checks.check_structures(frames, None, neighbours)
    if targets:
        findings += checks.check_targets(frames, config.data.keys.targets, model.config.classify)
    frames, left_out = _sound(frames, findings, reading)

    batches = packed(np.arange(len(frames)), frames.sizes, BATCH_ATOMS)
    if isinstance(model, PropertyModel):
        task = PropertyTask(model, Split.of(frames), loss=config.loss, neighbours=neighbours)
        metrics = _score_properties(task, batches, config.data.keys.targets)
    else:
        potential = PotentialTask(model, Split.of(frames), loss=config.loss, neighbours=neighbours)
        metrics = evaluate(potential, frames, batches).report(potential)
        metrics.pop("objective", None)
    return {**metrics, "frames": len(frames), "left_out": left_out}


def reading_config(loaded: Loaded, request: Request) -> Config:
    """Files are read as the model's run read them, unless the settings differ.

    The model is moved to its device.
    """
    stored, settings = deepcopy(loaded.settings), request.settings
    keys, units = (stored.get("data", {}).get(name, {}) for name in ("keys", "units"))
    needless = ["weight"] + ["id"] * (not request.split)
    needless += ["group"] * (not isinstance(units.get("stress_order"), dict))
    needless += ["fidelity"] * ("data.fidelity" in settings)
    for key in needless:
        keys.pop(key, None)
    told = {key: value for key, value in flatten(stored.get("data", {}), "data.") if value}
    if inherited := [
        f"{k}={v}" for k, v in told.items() if k not in {*settings, "data.keys.targets"}
    ]:
        log.info("Reading as the run did, with %s. --set changes that.", ", ".join(inherited))
    section = loaded.model.config.model_dump(mode="json")
    config = assemble(stored | {"model": section}, settings)
    if not (keys.get("targets") or "data.keys.targets" in settings):  # a peer's names are no keys
        unnamed = config.data.keys.model_copy(update={"targets": []})
        config = config.model_copy(
            update={"data": config.data.model_copy(update={"keys": unnamed})}
        )
    loaded.model.to(choose_device(config.train.device))
    return config


def _refuse(errors: list[Finding]) -> None:
    if errors:
        raise InputError(f"the data has errors.\n{render(errors)}")


def _part(frames: Structures, name: str, file: str | Path, findings: list[Finding]) -> Structures:
    if not Path(file).exists():
        raise InputError(
            f"--split needs {file}, which does not exist. Give --set data.split.file=FILE."
        )
    parts, doubts = splits.listed(frames, Path(file))
    findings += doubts
    if (part := splits.part_named(name, "--split")) not in parts:
        raise InputError(f"{file} has no part {part}. It has {', '.join(parts)}.")
    return frames.subset(parts[part])


def _sound(frames: Structures, findings: list[Finding], reading: Reading) -> tuple[Structures, int]:
    """The frames with no error, and how many others there are. Says so."""
    faulty = faulty_samples(findings)
    frames = frames.subset(i for i in range(len(frames)) if frames.origin(i) not in faulty)
    if not frames:
        raise InputError(f"no frame can be tested.\n{render(findings)}")
    log.info(checks.summarise("Test", frames, reading.keys))
    if findings:
        log.info(render(findings))
    if faulty:
        log.warning("%d of %d samples have errors, and are left out.", len(faulty), reading.total)
    return frames, len(faulty)


def _score_properties(
    task: PropertyTask, batches: list[list[int]], names: list[str]
) -> dict[str, Any]:
    """Ranks and correlations need all the predictions, where training needs only sums."""
    frames = task.train
    rows = [row for batch in batches for row in task.model.predict([frames[i] for i in batch])]
    outputs = {name: np.array([row[name] for row in rows]) for name in rows[0]}
    targets, weights = labels_of(list(frames))
    losses = task.losses(
        torch.tensor(outputs["value"]), torch.tensor(outputs["unit"]), targets, weights
    )
    metrics = property_metrics(
        outputs["prediction"], frames.targets, names, task.model.config.classify
    )
    return metrics | {"loss": float(losses.sum() / (~targets.isnan()).sum())}
