"""From a config to checked structures, and to a model that is ready for step 1."""

import logging
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import astuple, dataclass
from pathlib import Path
from typing import Any

import numpy as np

from trainkeel.api.atoms.finetune import Start, starting_model
from trainkeel.api.atoms.labels import read_labelled, resolve_loss, resolve_state
from trainkeel.api.atoms.tasks import FAMILIES, task_for
from trainkeel.api.models import build
from trainkeel.api.requests import Inspection
from trainkeel.api.sections import Config
from trainkeel.atoms import checks, splits
from trainkeel.atoms.neighbour_store import store_lists
from trainkeel.atoms.neighbours import NeighbourCache
from trainkeel.atoms.readers import Reading
from trainkeel.atoms.structures import Structures
from trainkeel.atoms.task import AtomsTask, Split
from trainkeel.base.errors import InputError
from trainkeel.base.findings import Finding, Origin, allowing, faulty_samples
from trainkeel.base.settings import parse
from trainkeel.engine.run_folder import PARTS

log = logging.getLogger("trainkeel")


@dataclass
class AtomsInspection(Inspection):
    train: Split
    valid: Split | None
    neighbours: NeighbourCache
    start: Start | None
    files: dict[str, str]
    #: What the leader sends to the other ranks.
    verdict: "Verdict"

    def task(self) -> AtomsTask:
        config, frames = self.config, self.train.frames
        model = build(config.model, config.train.seed)
        if self.start:
            self.start.hand_over(model, frames)
        else:
            FAMILIES[config.model.name].fit(model, frames, self.neighbours, config.train.seed)
        settings = {"loss": config.loss, "data": config.data}
        task = task_for(model, self.train, self.valid, self.neighbours, **settings)
        task.files = self.files
        return task


@dataclass(frozen=True)
class Verdict:
    """Lets another rank do without the check. It names no file, as their places may differ."""

    model: Any
    loss: Any
    #: For training and validation: which reading, and the rows of it that are used.
    rows: list[tuple[int, np.ndarray] | None]
    checksums: list[int]

    def follow(
        self, config: Config, tables: Mapping[str, Any], resumed: Any, folder: Path | None = None
    ) -> AtomsInspection:
        """It has no findings to tell, which only the leader does."""
        origin, config = starting_model(config, resumed)
        readings, neighbours = _read(config, tables)
        if _checksums(readings) != self.checksums:
            raise InputError(
                "the data differs from that of rank 0. Give every node the same files."
            )
        train, valid = (
            _rows_of(readings[part[0]], part[1]) if part else None for part in self.rows
        )
        assert train
        seed = config.train.seed
        start = Start(origin, self.model, train.frames, neighbours, seed) if origin else None
        return AtomsInspection(
            config.model_copy(update={"model": self.model, "loss": self.loss}),
            findings=[],
            summary=[],
            total=sum(reading.total for reading in readings),
            exhausted=False,
            train=train,
            valid=valid,
            neighbours=neighbours,
            start=start,
            files={},
            verdict=self,
        )


def inspect(
    config: Config, tables: Mapping[str, Any], resumed: Any, folder: Path | None = None
) -> AtomsInspection:
    origin, config = starting_model(config, resumed)
    model, (readings, neighbours) = config.model, _read(config, tables)
    findings = [finding for reading in readings for finding in reading.findings]
    train, valid, files = _split(readings, config, findings)
    summary = [
        checks.summarise(name, split.frames, reading.keys)
        for name, split, reading in (
            ("Training", train, readings[0]),
            ("Validation", valid, readings[-1]),
        )
        if split and split.frames
    ]
    findings += _check(train.frames, valid.frames if valid else None, config, neighbours)
    if not train.frames.labelled.any():  # one fault, which `resolve_loss` tells once
        findings = [f for f in findings if f.code != "frame-unlabelled"]

    findings = allowing(findings, config.check.allow)
    sound = _without(train, findings).frames
    # A property model is asked about every row, so it has a place for each element that was read.
    seen = [r.structures for r in readings] if getattr(model, "targets", None) else [sound]
    if elements := model.elements or sorted({str(e) for data in seen for e in data.elements}):
        for split in filter(None, (train, valid)):
            findings += checks.unknown_elements(_without(split, findings).frames, elements)
        model = parse(type(model), model.model_dump() | {"elements": elements}, "model")
    train, valid = _without(train, findings), valid and _without(valid, findings)
    start, loss = None, config.loss
    if train.frames:
        loss, absent = resolve_loss(
            config, train.frames, valid.frames if valid else None, readings[0]
        )
        model, doubts = FAMILIES[model.name].resolve(model, train.frames, neighbours)
        model = resolve_state(model, config, [r.structures for r in readings])
        findings += absent + doubts
        if origin:
            start = Start(origin, model, train.frames, neighbours, config.train.seed)
            findings += start.findings() if config.check.enabled else []
    rows = [(0, train.frames.pieces[0][1]), (-1, valid.frames.pieces[0][1]) if valid else None]
    return AtomsInspection(
        config.model_copy(update={"model": model, "loss": loss}),
        allowing(findings, config.check.allow),
        summary,
        sum(reading.total for reading in readings),
        not train.frames or bool(valid and not valid.frames),
        *(train, valid, neighbours, start, files),
        Verdict(model, loss, rows, _checksums(readings)),
    )


def _read(config: Config, tables: Mapping[str, Any]) -> tuple[list[Reading], NeighbourCache]:
    readings = [
        read_labelled([tables.get(name, name) for name in names], config)
        for names in (config.data.train, config.data.valid)
        if names
    ]
    neighbours = NeighbourCache(config.model.reach)
    for reading in readings:
        store_lists(reading.structures, neighbours)
    return readings, neighbours


def _checksums(readings: Sequence[Reading]) -> list[int]:
    sets = [reading.structures for reading in readings]
    return [zlib.crc32(array.tobytes()) for s in sets for array in (s.sizes, s.energy, s.targets)]


def _rows_of(reading: Reading, rows: np.ndarray) -> Split:
    return Split(Structures(reading.structures.pieces[0][0]).subset(rows), reading.files)


def _split(
    readings: Sequence[Reading], config: Config, findings: list[Finding]
) -> tuple[Split, Split | None, dict[str, str]]:
    """Also the file that records the parts, if there are several."""
    whole, *given = (Split(reading.structures, reading.files) for reading in readings)
    valid, data = given[0] if given else None, whole.frames
    if not data:
        return whole, valid, {}
    parts, doubts = splits.split(data, config.data, config.train.seed, hold_out=not given)
    findings += doubts
    if len(parts["train"]) == len(data):
        return whole, valid, {}
    if "test" in parts:
        log.info("%d samples are kept for `trainkeel test --split test`.", len(parts["test"]))
    if "valid" in parts:
        valid = Split(data.subset(parts["valid"]), whole.systems)
    train = Split(data.subset(parts["train"]), whole.systems)
    return train, valid, {PARTS: splits.record(data, parts)}


def _check(
    train: Structures, valid: Structures | None, config: Config, neighbours: NeighbourCache
) -> list[Finding]:
    both = train + valid if valid else train
    kinds = {key: getattr(config.model, key, None) for key in ("targets", "classify", "extensive")}
    found = both.remember(
        ["findings", len(train), config.check.enabled, neighbours.cutoff, kinds],
        lambda: list(map(astuple, _findings(train, valid, config, neighbours))),
    )
    return [Finding(*values) for values in found]


def _findings(
    train: Structures, valid: Structures | None, config: Config, neighbours: NeighbourCache
) -> list[Finding]:
    if not config.check.enabled:
        return _unfit_to_validate(valid, neighbours) if valid else []
    findings = checks.check_structures(train, valid, neighbours)
    if targets := getattr(config.model, "targets", None):
        both = train + valid if valid else train
        findings += checks.check_targets(both, targets, config.model.classify)
        findings += checks.constant_targets(both, targets)
        if not config.model.classify:
            findings += checks.mistaken_kinds(both, targets, config.model.extensive)
    return findings


def _without(split: Split, findings: Sequence[Finding]) -> Split:
    faulty, frames = faulty_samples(findings), split.frames
    if not faulty:
        return split
    sound = np.ones(len(frames), dtype=bool)
    suspects = np.isin(frames.index_in_file, [origin.index for origin in faulty])
    sound[suspects] = [frames.origin(i) not in faulty for i in np.flatnonzero(suspects).tolist()]
    return Split(frames.subset(np.flatnonzero(sound)), split.systems)


def _unfit_to_validate(frames: Structures, neighbours: NeighbourCache) -> list[Finding]:
    """The guard never sees these, and one NaN would make every validation score NaN."""
    suspects = {f.origin for f in frames if checks.diagnose(f, neighbours(f))}
    found = checks.check_structures(frames, None, neighbours) if suspects else []
    return [f for f in found if f.severity == "error" and Origin(f.file, f.index) in suspects]
