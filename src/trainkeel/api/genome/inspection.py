"""From a config to checked windows, and to a model that is ready for step 1."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from trainkeel.api.genome.finetune import fit_heads, hand_over, starting_model
from trainkeel.api.models import Loaded, build
from trainkeel.api.requests import Inspection, faulty_samples
from trainkeel.api.sections import GenomeConfig
from trainkeel.base.errors import InputError
from trainkeel.base.findings import Finding
from trainkeel.base.settings import parse
from trainkeel.genome import checks
from trainkeel.genome.config import AugmentConfig
from trainkeel.genome.losses import TrackLossConfig
from trainkeel.genome.readers import open_dataset
from trainkeel.genome.seqnn.config import SeqNNConfig
from trainkeel.genome.seqnn.model import SeqNN
from trainkeel.genome.task import GenomeTask
from trainkeel.genome.windows import Dataset, Geometry, Tracks, Windows

log = logging.getLogger("trainkeel")


@dataclass
class GenomeInspection(Inspection):
    config: GenomeConfig
    train: list[Windows]
    valid: list[Windows]
    tracks: list[Tracks]
    start: Loaded | None

    def task(self) -> GenomeTask:
        config = self.config
        if not isinstance(config.model, SeqNNConfig):
            raise InputError(
                "SeqNN needs its layers. Give a params.json or a config, or --init MODEL."
            )
        model = build(config.model, config.train.seed)
        if self.start:
            hand_over(self.start, model, new_heads=config.transfer.mode is not None)
        frozen = config.transfer.mode == "linear"
        return GenomeTask(
            model, self.train, self.valid, self.tracks, config.loss, config.augment, frozen
        )


def inspect(config: GenomeConfig, tables: Mapping[str, Any], resumed: Any) -> GenomeInspection:
    if tables:
        raise InputError(
            "SeqNN reads its data from files. Give Baskerville folders or targets tables."
        )
    start, model = starting_model(config, resumed)
    sources, counts = config.data.train, config.loss.takes_counts
    if (
        borrowed := model is not None and not isinstance(config.model, SeqNNConfig)
    ) or model is None:
        geometries = [geometry_of(outline(model), 0) if model else None] * len(sources)
    elif len(sources) > len(model.heads):
        raise InputError(
            f"there are {len(sources)} data sets, but the model's heads are "
            f"{', '.join(model.heads) or 'none'}. Give it one for each."
        )
    else:
        geometries = [geometry_of(outline(model), head) for head in range(len(sources))]
    datasets = [open_dataset(s, config.data, g) for s, g in zip(sources, geometries, strict=True)]
    if model and borrowed:
        model = fit_heads(model, datasets)

    findings: list[Finding] = []
    train, valid, summary, total, exhausted = [], [], [], 0, False
    for head, (source, dataset) in enumerate(zip(sources, datasets, strict=True)):
        roles = config.data.resolve(source).roles(dataset.splits)
        own, held = dataset.split(roles["train"]), dataset.split(roles["valid"])
        total += len(own) + len(held) + len(faulty_samples(dataset.findings))
        if config.check.enabled:
            found, text = checks.check_dataset(dataset, own, held, counts)
            summary.append(text)
        else:  # the guard never sees validation, and one NaN there would spoil every score
            found = (
                checks.check_dataset(dataset, held, None, counts)[0] if held else dataset.findings
            )
            found = [finding for finding in found if finding.severity == "error"]
        findings += found + (shape_findings(outline(model), head, dataset) if model else [])
        train.append(own.without(faulty_samples(found)))
        valid.append(held.without(faulty_samples(found)))
        exhausted |= not train[-1] or bool(held and not valid[-1])
        if config.augment.rc and dataset.tracks.strand_pair is None:
            log.info("%s has no strand_pair, so its tracks count as unstranded.", dataset.name)
    if model:
        if spare := list(model.heads)[len(sources) :]:
            log.info("No data is given for the head %s, which is not trained.", ", ".join(spare))
        config = config.with_model(model)
    tracks = [dataset.tracks for dataset in datasets]
    return GenomeInspection(
        config, findings, summary, total, exhausted, train, valid, tracks, start
    )


def outline(config: SeqNNConfig) -> SeqNN:
    """The model's shapes, with no memory for its weights."""
    with torch.device("meta"):
        return SeqNN(config)


def geometry_of(model: SeqNN, head: int) -> Geometry:
    return Geometry(model.config.seq_length, *model.bins_of(head))


def shape_findings(model: SeqNN, head: int, dataset: Dataset) -> list[Finding]:
    length, bins, width = geometry_of(model, head)
    return checks.check_shapes(
        dataset, length, bins, model.output_shape(head)[1], width if bins > 1 else None
    )


def task_from_bundle(model: SeqNN, bundle: Mapping[str, Any]) -> GenomeTask:
    tracks, config = [Tracks(**own) for own in bundle["tracks"]], bundle["config"]
    loss, frozen = (
        parse(TrackLossConfig, bundle["loss"], "bundle"),
        config["transfer"]["mode"] == "linear",
    )
    return GenomeTask(
        model, GenomeTask.unpack(bundle["batch"]), [], tracks, loss, AugmentConfig(), frozen
    )
