"""Reading a run's data and checking it: what `check` reports and `train` acts on."""

import logging
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from trainkeel.api.config import Config, ConfigSource, assemble
from trainkeel.api.finetune import starting_model
from trainkeel.api.models import family
from trainkeel.atoms import checks
from trainkeel.atoms.config import LossConfig
from trainkeel.atoms.models.potential import Potential
from trainkeel.atoms.neighbours import NeighbourCache
from trainkeel.atoms.readers import Reading, read
from trainkeel.atoms.structures import LABELS, Structures
from trainkeel.atoms.task import Split
from trainkeel.base.errors import InputError
from trainkeel.base.findings import Finding, Origin
from trainkeel.base.settings import parse
from trainkeel.engine.sampler import SPLIT, stream

log = logging.getLogger("trainkeel")

Paths = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]
DEFAULT_WEIGHTS = {"energy": (0.02, 1.0), "forces": (1000.0, 1.0), "virial": (0.02, 1.0)}


@dataclass
class Inspection:
    """The data without its faulty samples, and the config with nothing left to the data."""

    config: Config
    train: Split
    valid: Split | None
    neighbours: NeighbourCache
    start: Potential | None
    #: Frames met, the faulty ones included.
    total: int
    findings: list[Finding]
    summary: list[str] = field(default_factory=list)


def check(
    config: ConfigSource = None,
    *,
    data: Paths | None = None,
    valid: Paths | None = None,
    settings: Mapping[str, Any] | None = None,
) -> list[Finding]:
    """Every finding about a config's data, or about `data`. `settings` has dotted keys."""
    return survey(config, data, valid, settings or {}).findings


def survey(
    source: ConfigSource, data: Paths | None, valid: Paths | None, settings: Mapping[str, Any]
) -> Inspection:
    # With no config there is no run, and so no split to speak of.
    base = {"check.enabled": True} | ({} if source else {"data.valid_fraction": 0})
    return inspect(assemble(source, {**settings, **base, **path_settings(data, valid)}))


def path_settings(data: Paths | None, valid: Paths | None) -> dict[str, list[str]]:
    return {
        key: [os.fspath(p) for p in ([paths] if isinstance(paths, str | os.PathLike) else paths)]
        for key, paths in (("data.train", data), ("data.valid", valid))
        if paths
    }


def inspect(config: Config, resumed_model: Any = None) -> Inspection:
    """A resumed fine-tune gives its own `model` section, as the file it began from may be gone."""
    if not config.data.train:
        raise InputError("there is no training data. Give a config, or --data PATH.")
    start, model = starting_model(config, resumed_model)
    readings = [
        read(paths, config.data, model.elements)
        for paths in (config.data.train, config.data.valid)
        if paths
    ]
    findings = [finding for reading in readings for finding in reading.findings]
    train, valid = _splits(readings, config)
    summary = [
        checks.summarise(name, split.frames, reading.keys)
        for name, split, reading in (
            ("Training", train, readings[0]),
            ("Validation", valid, readings[-1]),
        )
        if split and split.frames
    ]
    neighbours = NeighbourCache(model.cutoff)
    if config.check.enabled:
        findings += checks.check_structures(
            train.frames, valid.frames if valid else None, neighbours
        )
    elif valid:
        findings += _unfit_to_validate(valid.frames, neighbours)

    elements = model.elements or _without(train, findings).frames.elements.tolist()
    loss, absent = _resolve_loss(config.loss, _without(train, findings).frames, readings[0])
    if elements:
        for split in filter(None, (train, valid)):
            findings += checks.unknown_elements(_without(split, findings).frames, elements)
        model = parse(type(model), model.model_dump() | {"elements": elements}, "model")
    train, valid = _without(train, findings), valid and _without(valid, findings)
    if train.frames:
        model, doubts = family(model.name).resolve(model, train.frames, neighbours)
        findings += absent + doubts + _nothing_to_validate(valid, loss)
    config = config.model_copy(update={"model": model, "loss": loss})
    total = sum(reading.total for reading in readings)
    return Inspection(config, train, valid, neighbours, start, total, findings, summary)


def faulty_samples(findings: Sequence[Finding]) -> set[Origin]:
    errors = (f for f in findings if f.severity == "error" and f.index is not None)
    return {Origin(finding.file, finding.index) for finding in errors}


def _splits(readings: Sequence[Reading], config: Config) -> tuple[Split, Split | None]:
    train, *valid = (Split(reading.structures, reading.files) for reading in readings)
    count = len(train.frames)
    held_out = min(round(config.data.valid_fraction * count), count - 1)
    if valid or held_out < 1:
        return train, valid[0] if valid else None
    order = stream(config.train.seed, SPLIT).permutation(count)
    rest, held = (
        train.frames.subset(sorted(part)) for part in (order[held_out:], order[:held_out])
    )
    return Split(rest, train.systems), Split(held, train.systems)


def _without(split: Split, findings: Sequence[Finding]) -> Split:
    faulty, frames = faulty_samples(findings), split.frames
    if not faulty:
        return split
    sound = (i for i in range(len(frames)) if frames.origin(i) not in faulty)
    return Split(frames.subset(sound), split.systems)


def _unfit_to_validate(frames: Structures, neighbours: NeighbourCache) -> list[Finding]:
    """The guard never sees these, and one NaN would make every validation score NaN."""
    suspects = {f.origin for f in frames if checks.diagnose(f, neighbours(f))}
    found = checks.check_structures(frames, None, neighbours) if suspects else []
    return [f for f in found if f.severity == "error" and Origin(f.file, f.index) in suspects]


def _nothing_to_validate(valid: Split | None, loss: LossConfig) -> list[Finding]:
    weighted = [label for label in LABELS if any(getattr(loss, label))]
    if not (valid and valid.frames and weighted) or any(
        valid.frames.has[w].any() for w in weighted
    ):
        return []
    message = (
        f"no validation frame has a label that the loss weights ({', '.join(weighted)}), so no "
        "model could be told from another; give other validation data"
    )
    return [Finding("label-absent", "error", message)]


def _resolve_loss(
    config: LossConfig, train: Structures, reading: Reading
) -> tuple[LossConfig, list[Finding]]:
    """A weight that is only our default drops to zero where there is no label."""
    weights = {label: getattr(config, label) for label in LABELS}
    for label in [label for label in LABELS if weights[label] is None]:
        weights[label] = DEFAULT_WEIGHTS[label] if train.has[label].any() else (0.0, 0.0)
        if train and not train.has[label].any():
            log.info("There are no %s labels, so loss.%s is 0.", label, label)
    weighted = [label for label in LABELS if any(weights[label])]
    if not weighted and any(train.has[label].any() for label in LABELS):
        raise InputError("every weight in the loss is 0. Give one of them a value.")
    present = [key for keys in reading.keys.values() for key in keys]
    absent = checks.missing_labels(train, weighted or ["energy"], present)
    return config.model_copy(update=weights), absent
