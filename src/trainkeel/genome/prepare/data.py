"""From a config to checked windows, and to a model that is ready for step 1."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import cast

import torch

from trainkeel.base.errors import InputError
from trainkeel.base.findings import Finding
from trainkeel.base.record import Record
from trainkeel.base.settings import Tree, parse
from trainkeel.genome.checks.targets import track_means
from trainkeel.genome.codes import apply_allowed
from trainkeel.genome.config import AugmentConfig, GenomeConfig
from trainkeel.genome.data_config import folds_of
from trainkeel.genome.footprints import merge_records
from trainkeel.genome.losses import TrackLossConfig
from trainkeel.genome.model import TrackModel, TrackModelConfig
from trainkeel.genome.prepare import finetune, resuming
from trainkeel.genome.prepare.compatibility import check_heads, check_reverse_complement
from trainkeel.genome.prepare.finetune import Matches
from trainkeel.genome.prepare.head_data import HeadData, check_and_split, find_leaks
from trainkeel.genome.prepare.inheritance import OpenedSource, open_source
from trainkeel.genome.task import GenomeTask
from trainkeel.genome.tracks import Tracks
from trainkeel.genome.windows import Geometry
from trainkeel.registry.domain import PreparedData, Resumed, Tables
from trainkeel.registry.model import Loaded
from trainkeel.registry.models import build


@dataclass
class PreparedWindows(PreparedData):
    """Each head's windows, and the model that the run starts from."""

    config: GenomeConfig
    head_data: list[HeadData]
    start: Loaded[TrackModel] | None
    matches: Matches
    #: The record of the starting model, or of the run itself if it is a resumed fine-tune.
    start_record: Record

    def task(self) -> GenomeTask:
        config, head_data = self.config, self.head_data
        if not config.architecture:
            raise InputError(
                f"{config.model.name} needs its layers. Give a params.json or a config, "
                "or --init MODEL."
            )
        if config.train.patience and not any(data.valid for data in head_data):
            raise InputError(
                "train.patience needs validation data, and there is none. Name it with "
                "data.valid_split, or for a FASTA with data.valid_chromosomes."
            )
        if self.start:
            matches = [None] * len(head_data) if config.transfer.mode else self.matches
            means = [track_means(data.train, config.loss.takes_counts) for data in head_data]
            model = finetune.build_from(
                self.start, config.architecture, matches, means, config.train.seed
            )
        else:
            model = cast(TrackModel, build(config.model, config.train.seed))
        model.record = self._record()
        return GenomeTask(
            model,
            [data.train for data in head_data],
            [data.valid.without(data.leaked) for data in head_data],
            [data.opened.dataset.tracks for data in head_data],
            config.loss,
            config.augment,
            transfer=config.transfer.mode,
            sources=[source.path for source in config.data.sources],
        )

    def require_folds(self, count: int) -> None:
        for dataset in (data.opened.dataset for data in self.head_data):
            if (own := len(folds_of(dataset.splits))) < count:
                raise InputError(f"--folds is {count}, but {dataset.name} has {own}. Give fewer.")

    def _record(self) -> Record:
        return replace(
            merge_records([self.start_record, *(data.record for data in self.head_data)]),
            data=[data.opened.keys_to_record() for data in self.head_data],
            tracks=[data.opened.dataset.tracks.to_dict() for data in self.head_data],
            loss=self.config.loss.model_dump(mode="json"),
        )


def prepare(config: GenomeConfig, tables: Tables, resumed: Resumed | None) -> PreparedWindows:
    """Read, check and split each head's data, and complete the config from any starting model."""
    if tables:
        raise InputError(
            f"{config.model.name} reads its data from files. Give Baskerville folders or "
            "targets tables."
        )
    if config.architecture:
        _require_heads(config, config.architecture)
    saved = resuming.saved_record(resumed.folder, config) if resumed else None
    allowed = resuming.allowed_codes(config, saved) if saved else set(config.check.allow)

    start, start_record = None, Record()
    matches: Matches = [None] * len(config.data.train)
    if resumed and saved and config.train.init:  # The starting model may be gone by now.
        config, start_record = resuming.restore_architecture(config, resumed.model), saved
        matches = resuming.match_saved_heads(config, saved)
    elif start := finetune.open_starting_model(config):
        start_record, matches = start.model.record, finetune.match_heads(start.model, config)
    given = config.architecture
    if start and given:
        given = given.completed_from(start.model.config)
        config = config.with_model(finetune.order_heads(given, start.model, matches))

    geometries = _geometries(config, start, matches)
    opened = [
        open_source(source, config.data, geometry, start_record, match, allowed)
        for source, geometry, match in zip(config.data.sources, geometries, matches, strict=True)
    ]
    config = _with_inherited_keys(config, opened)
    if start and not given:
        loss = finetune.inherited_loss(config, start.model, matches)
        plans = finetune.plan_heads(start.model.config, [o.dataset for o in opened], matches, loss)
        config = config.model_copy(update={"loss": loss})
        config = config.with_model(start.model.config_with_heads(plans))
    if start:
        config = finetune.with_adapter(config, start)
    head_data = [check_and_split(config, source, allowed) for source in opened]
    find_leaks(head_data, start_record if config.train.init else None, matches, allowed)
    if saved and saved.samples is None:
        resuming.warn_of_corrected_coverage(head_data)

    findings = _check_settings(config, head_data)
    if "rc-skipped" not in allowed and any(found.code == "rc-skipped" for found in findings):
        config = config.with_values("augment", rc=False)
    if start:
        findings += finetune.check_track_changes(config, matches)
    if start and given:
        findings += finetune.check_trunk(start, given)
    if not given:  # A setting for one layer cannot mend a config that lists no layers.
        findings = [replace(f, cure={}) if f.code == "head-activation" else f for f in findings]
    findings = apply_allowed(findings, allowed)
    findings += [found for data in head_data for found in data.findings]
    return PreparedWindows(
        resuming.with_allowed(config, findings) if saved else config,
        findings=findings,
        summary=[data.checked.summary for data in head_data if data.checked],
        total=sum(data.total for data in head_data),
        exhausted=any(data.exhausted for data in head_data),
        head_data=head_data,
        start=start,
        matches=matches,
        start_record=start_record,
    )


def task_from_bundle(model: TrackModel, bundle: Tree) -> GenomeTask:
    """Build a task whose training data is the batch in an incident's bundle."""
    windows = GenomeTask.unpack(bundle["batch"])
    tracks = [Tracks.from_dict(stored) for stored in bundle["tracks"]]
    loss = parse(TrackLossConfig, bundle["loss"], "bundle")
    transfer = bundle["config"]["transfer"]["mode"]
    return GenomeTask(model, windows, [], tracks, loss, AugmentConfig(), transfer)


def _require_heads(config: GenomeConfig, model: TrackModelConfig) -> None:
    if len(config.data.train) > len(names := model.head_names):
        raise InputError(
            f"each of the {len(config.data.train)} data sets needs a head, but the model has "
            f"{len(names)} ({', '.join(names) or 'only a trunk'}). Add the rest."
        )
    if (shift := config.augment.shift) >= (length := model.seq_length):
        raise InputError(f"augment.shift is {shift:,}, but a window has only {length:,} bases.")


def _build_on_meta(config: TrackModelConfig) -> TrackModel:
    """Build the model for its shapes alone, with no memory for its weights."""
    with torch.device("meta"):
        return cast(TrackModel, build(config))


def _geometries(
    config: GenomeConfig, start: Loaded[TrackModel] | None, matches: Matches
) -> Sequence[Geometry | None]:
    """Give the windows that each FASTA is cut into: its head's, or else the starting model's."""
    if config.architecture:
        model = _build_on_meta(config.architecture)
        return [model.geometry(head) for head in range(len(matches))]
    if start:
        return [start.model.geometry(match.head if match else 0) for match in matches]
    return [None] * len(matches)


def _with_inherited_keys(config: GenomeConfig, opened: Sequence[OpenedSource]) -> GenomeConfig:
    """Show in the run's config the keys that every source has inherited."""
    shared = {
        key: value
        for key, value in opened[0].inherited.items()
        if all(source.inherited.get(key) == value for source in opened)
    }
    return config.with_values("data", **shared)


def _check_settings(config: GenomeConfig, head_data: Sequence[HeadData]) -> list[Finding]:
    """Compare each data set with the augmentation, its head and the loss."""
    findings = []
    if config.augment.rc:
        findings += [found for data in head_data for found in check_reverse_complement(data)]
    if config.architecture:
        _require_heads(config, config.architecture)
        findings += check_heads(_build_on_meta(config.architecture), config.loss, head_data)
    return findings
