"""From a config to checked windows, and to a model that is ready for step 1."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from trainkeel.api.genome.finetune import fit_heads, hand_over, starting_model
from trainkeel.api.genome.shapes import check_activation, geometry_of, outline, shape_findings
from trainkeel.api.models import Loaded, build
from trainkeel.api.requests import Inspection
from trainkeel.api.sections import GenomeConfig
from trainkeel.base.errors import InputError
from trainkeel.base.findings import Finding, faulty_samples
from trainkeel.base.settings import parse
from trainkeel.genome import checks
from trainkeel.genome.config import AugmentConfig
from trainkeel.genome.data_config import PATH_KEYS, SourceConfig
from trainkeel.genome.losses import TrackLossConfig
from trainkeel.genome.readers import open_dataset
from trainkeel.genome.seqnn.config import SeqNNConfig
from trainkeel.genome.seqnn.model import SeqNN
from trainkeel.genome.task import GenomeTask
from trainkeel.genome.windows import Dataset, Tracks, Windows

log = logging.getLogger("trainkeel")


class _Part(NamedTuple):
    """One head's data, without its faulty windows."""

    source: SourceConfig
    tracks: Tracks
    train: Windows
    valid: Windows
    findings: list[Finding]
    summary: str
    total: int
    exhausted: bool


@dataclass
class GenomeInspection(Inspection):
    config: GenomeConfig
    parts: list[_Part]
    start: Loaded | None

    def task(self) -> GenomeTask:
        config, parts = self.config, self.parts
        if not isinstance(config.model, SeqNNConfig):
            raise InputError(
                "SeqNN needs its layers. Give a params.json or a config, or --init MODEL."
            )
        if config.train.patience and not any(part.valid for part in parts):
            raise InputError(
                "train.patience needs validation data, and there is none. Name it with "
                "data.valid_split, or for a FASTA with data.valid_chromosomes."
            )
        model = build(config.model, config.train.seed)
        if self.start:
            hand_over(self.start, model, new_heads=config.transfer.mode is not None)
        return GenomeTask(
            model,
            [part.train for part in parts],
            [part.valid for part in parts],
            [part.tracks for part in parts],
            config.loss,
            config.augment,
            frozen_trunk=config.transfer.mode == "linear",
            sources=[p.source.model_dump(exclude=set(PATH_KEYS), exclude_none=True) for p in parts],
        )


def inspect(
    config: GenomeConfig, tables: Mapping[str, Any], resumed: Any, folder: Path | None = None
) -> GenomeInspection:
    if tables:
        raise InputError(
            "SeqNN reads its data from files. Give Baskerville folders or targets tables."
        )
    config, start = starting_model(config, resumed)
    datasets = _open(config, start)
    if start and not isinstance(config.model, SeqNNConfig):
        config = config.with_model(fit_heads(start, datasets, config.loss))
    misfits = _misfits(config, datasets)
    sources = map(config.data.resolve, config.data.train)
    parts = [_examine(config, *pair) for pair in zip(sources, datasets, strict=True)]
    return GenomeInspection(
        config,
        findings=misfits + [finding for part in parts for finding in part.findings],
        summary=[part.summary for part in parts if config.check.enabled],
        total=sum(part.total for part in parts),
        exhausted=any(part.exhausted for part in parts),
        parts=parts,
        start=start,
    )


def _open(config: GenomeConfig, start: Loaded | None) -> list[Dataset]:
    """A FASTA is cut into the windows of its head, or else of the starting model."""
    sources, data = config.data.train, config.data
    if not isinstance(config.model, SeqNNConfig):
        return [open_dataset(s, data, start and geometry_of(start.model, 0)) for s in sources]
    if len(sources) > len(heads := config.model.heads):
        raise InputError(
            f"each of the {len(sources)} data sets needs a head, but the model has "
            f"{len(heads)} ({', '.join(heads) or 'only a trunk'}). Add the rest."
        )
    model = outline(config.model)
    return [open_dataset(s, data, geometry_of(model, head)) for head, s in enumerate(sources)]


def _misfits(config: GenomeConfig, datasets: list[Dataset]) -> list[Finding]:
    if not isinstance(config.model, SeqNNConfig):
        return []
    if (shift := config.augment.shift) >= (length := config.model.seq_length):
        raise InputError(f"augment.shift is {shift:,}, but a window has only {length:,} bases.")
    model, heads, findings = outline(config.model), list(config.model.heads), []
    for head, dataset in enumerate(datasets):
        check_activation(config.model, heads[head], config.loss)
        findings += shape_findings(model, head, dataset)
        if heads[1:]:
            log.info("Head %d (%s) has the data %s.", head, heads[head], dataset.name)
        if config.augment.rc and dataset.tracks.strand_pair is None:
            log.info("%s has no strand_pair, so its tracks count as unstranded.", dataset.name)
    for name in heads[len(datasets) :]:
        log.info("No data is given for the head %s, so it is not trained.", name)
    return findings


def _examine(config: GenomeConfig, source: SourceConfig, dataset: Dataset) -> _Part:
    roles, loss = source.roles(dataset.splits), config.loss
    train, valid = dataset.split(roles["train"]), dataset.split(roles["valid"])
    total = len(train) + len(valid) + len(faulty_samples(dataset.findings))
    if config.check.enabled:
        findings, summary = checks.check_dataset(
            dataset, train, valid, loss.takes_counts, binary=loss.kind == "bce"
        )
    else:
        findings, summary = _unusable(dataset, valid, loss), ""
    faulty = faulty_samples(findings)
    own, held = train.without(faulty), valid.without(faulty)
    exhausted = not own or bool(valid and not held)
    return _Part(source, dataset.tracks, own, held, findings, summary, total, exhausted)


def _unusable(dataset: Dataset, valid: Windows, loss: TrackLossConfig) -> list[Finding]:
    """The guard never sees validation, and one NaN there would spoil every score."""
    findings = dataset.findings
    if valid:
        findings, _ = checks.check_dataset(dataset, valid, None, loss.takes_counts)
    return [finding for finding in findings if finding.severity == "error"]


def task_from_bundle(model: SeqNN, bundle: Mapping[str, Any]) -> GenomeTask:
    windows, tracks = GenomeTask.unpack(bundle["batch"]), [Tracks(**t) for t in bundle["tracks"]]
    loss = parse(TrackLossConfig, bundle["loss"], "bundle")
    frozen = bundle["config"]["transfer"]["mode"] == "linear"
    return GenomeTask(model, windows, [], tracks, loss, AugmentConfig(), frozen)
