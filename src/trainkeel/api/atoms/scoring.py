"""A model's errors on labelled structures."""

import logging
from collections.abc import Sequence
from copy import deepcopy
from pathlib import Path
from typing import Any

import numpy as np
import torch

from trainkeel.api.atoms.labels import read_labelled, require_its_state, target_advice, with_targets
from trainkeel.api.config import assemble
from trainkeel.api.models import Loaded
from trainkeel.api.requests import Request
from trainkeel.api.sections import Config
from trainkeel.atoms import checks, splits
from trainkeel.atoms.checks.codes import CODES
from trainkeel.atoms.models.property import PropertyModel
from trainkeel.atoms.neighbours import NeighbourCache
from trainkeel.atoms.potential_task import PotentialTask
from trainkeel.atoms.property_metrics import property_metrics
from trainkeel.atoms.property_task import PropertyTask, labels_of
from trainkeel.atoms.readers import Reading, read
from trainkeel.atoms.structures import Structures
from trainkeel.atoms.task import Split
from trainkeel.base.errors import InputError
from trainkeel.base.findings import Finding, faulty_samples, refuse, render
from trainkeel.base.settings import flatten
from trainkeel.engine.objective import evaluate
from trainkeel.engine.process import choose_device
from trainkeel.engine.run_folder import PARTS
from trainkeel.engine.sampler import packed

log = logging.getLogger("trainkeel")

BATCH_ATOMS = 256
READING_KEYS = (
    *("data.keys", "data.units", "data.patterns", "data.fidelity", "data.trust_pickle"),
    *("data.split.file", "data.cache", "train.device", "check.allow"),
)


def score(loaded: Loaded, paths: Sequence[str], request: Request) -> dict[str, float]:
    request.allow(loaded.model.config.name, ["split"], READING_KEYS)
    model, config = loaded.model, reading_config(loaded, request)
    targets, neighbours = getattr(model, "targets", []), NeighbourCache(model.config.reach)
    columns = _columns(targets, paths, config) if targets else []
    reading = read_labelled(paths, config)
    frames, findings = reading.structures, list(reading.findings)
    refuse([f for f in findings if f.bars_set], CODES)
    if request.split:
        frames = frames.subset(part_of(frames, loaded, config, request.split, findings))
    refuse(checks.unknown_elements(frames, model.elements), CODES)
    if frames and not frames.labelled.any():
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
        metrics = _score_properties(model, frames, batches, columns, config)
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
    config = assemble({"model": section}, settings, defaults=stored)
    if not (keys.get("targets") or "data.keys.targets" in settings):  # a peer's names are no keys
        config = with_targets(config, [])
    require_its_state(loaded.model, config)
    loaded.model.to(choose_device(config.train.device))
    return config


def _columns(outputs: list[str], paths: Sequence[str], config: Config) -> list[int]:
    """The output for each key: the one of its name, or else the one in its place."""
    keys = config.data.keys.targets
    if keys and set(keys) <= set(outputs):
        return [outputs.index(key) for key in keys]
    if len(keys) == len(outputs) and all(
        key == output or key not in outputs for key, output in zip(keys, outputs, strict=True)
    ):
        return list(range(len(keys)))
    advice = target_advice(read(paths, with_targets(config, []).data, config.model.elements))
    each = " for each, in that order" if outputs[1:] else ""
    raise InputError(f"the model predicts {', '.join(outputs)}, and needs a label{each}. {advice}")


def part_of(
    frames: Structures, loaded: Loaded, config: Config, name: str, findings: list[Finding]
) -> np.ndarray:
    """The indices of the frames in one part of the model's run, or of `data.split.file`."""
    file = Path(config.data.split.file or loaded.path.parent / PARTS)
    if not file.exists():
        raise InputError(
            f"--split needs {file}, which does not exist. Give --set data.split.file=FILE."
        )
    parts, doubts = splits.listed(frames, file)
    findings += doubts
    if not len(parts.get(part := splits.part_named(name, "--split"), ())):
        filled = ", ".join(key for key, indices in parts.items() if len(indices))
        raise InputError(f"{file} puts none of this data in {part}, only in {filled}.")
    return parts[part]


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
    model: PropertyModel,
    frames: Structures,
    batches: list[list[int]],
    columns: list[int],
    config: Config,
) -> dict[str, Any]:
    """Ranks and correlations need all the predictions, where training needs only sums."""
    rows = [row for batch in batches for row in model.predict([frames[i] for i in batch])]
    prediction, value, unit = (
        np.array([row[name][columns] for row in rows]) for name in ("prediction", "value", "unit")
    )
    targets, weights = labels_of(list(frames))
    task = PropertyTask(model, Split.of(frames), loss=config.loss)
    losses = task.losses(torch.tensor(value), torch.tensor(unit), targets, weights)
    names, classify = config.data.keys.targets, model.config.classify
    metrics = property_metrics(prediction, frames.targets, names, classify)
    return metrics | {"loss": float(losses.sum() / (~targets.isnan()).sum())}
