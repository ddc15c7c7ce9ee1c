"""Starting from a trained model (`--init`): which of its heads to keep, and their weights."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import count
from typing import cast

import numpy as np
from torch import nn

from trainkeel.base.console import log
from trainkeel.base.errors import InputError
from trainkeel.base.findings import Finding
from trainkeel.base.settings import parse
from trainkeel.base.words import listing
from trainkeel.genome.codes import finding
from trainkeel.genome.config import GenomeConfig
from trainkeel.genome.losses import TrackLossConfig
from trainkeel.genome.matching import Match, match_tracks
from trainkeel.genome.model import HeadPlan, TrackModel, TrackModelConfig
from trainkeel.genome.readers import read_tracks
from trainkeel.genome.windows import Dataset
from trainkeel.registry.model import Loaded
from trainkeel.registry.models import build, drawing_weights, open_model

#: For each data set, the head of the starting model that learnt its tracks, or some of them.
Matches = Sequence[Match | None]


def open_starting_model(config: GenomeConfig) -> Loaded[TrackModel] | None:
    """Open the model of `train.init`, if there is one."""
    mode, params = config.transfer.mode, config.transfer.params
    if not config.train.init:
        if mode or params:
            given = f"transfer.mode is {mode}" if mode else f"--params is {params}"
            raise InputError(f"{given}, which needs --init MODEL.")
        return None
    start = open_model(config.train.init, params, finetune=config.model)
    if (name := start.model.config.name) != config.model.name:
        raise InputError(
            f"{config.train.init} is a {name}, but this run trains a {config.model.name}."
        )
    return replace(cast(Loaded[TrackModel], start), model=cast(TrackModel, start.model).merged())


def with_adapter(config: GenomeConfig, start: Loaded[TrackModel]) -> GenomeConfig:
    """Give the model the adapter that its start cannot do without, or else that of `transfer`."""
    assert config.architecture is not None
    own, wanted = start.model.config.adapter_in_trunk(), config.transfer
    if own.adapter and wanted.adapter not in (None, own.adapter):
        raise InputError(
            f"{start.path} has the adapter {own.adapter}, so it cannot take {wanted.adapter} too. "
            f"Set transfer.adapter to {own.adapter}, or start from the model before that one."
        )
    if own.adapter and wanted.adapter:
        log.info("The adapter of %s goes on training, with its own sizes.", start.path)
    if keys := next((keys for keys in (own, wanted) if keys.adapter), None):
        return config.with_model(config.architecture.with_adapter(keys))
    return config


def match_heads(start: TrackModel, config: GenomeConfig) -> Matches:
    """Find each data set's head by the names of its tracks.

    Where names are unknown, a head serves one data set of as many tracks, unless their strand pairs
    differ or the config gives that data set a head of another name.
    """
    old_names, learnt = start.config.head_names, start.trained_tracks()
    new_names = dict(enumerate(config.architecture.head_names)) if config.architecture else {}
    renamed = "track-unknown" in config.check.allow
    matches: list[Match | None] = []
    for number, source in enumerate(config.data.sources):
        taken = {match.head for match in matches if match}
        preference = {}
        candidates = match_tracks(learnt, *read_tracks(source, config.data), renamed)
        for match in candidates:
            is_free = match.head not in taken
            has_same_name = old_names[match.head] == new_names.get(number)
            is_available = is_free and (has_same_name or number not in new_names)
            fits_by_position = is_available and not match.check_strand_pairs("")
            if match.found and (match.by_name or fits_by_position):
                preference[match] = match.rank, has_same_name, is_free
        matches.append(max(preference, key=preference.__getitem__, default=None))
    return matches


def order_heads(config: TrackModelConfig, start: TrackModel, matches: Matches) -> TrackModelConfig:
    """Put the config's heads in the order of the data sets whose tracks they learnt."""
    placed: dict[int, str] = {}
    rest = config.head_names
    for number, match in enumerate(matches):
        if match and (name := start.config.head_names[match.head]) in rest:
            placed[number] = name
            rest.remove(name)
    return config.select_heads(
        [placed.get(n) or rest.pop(0) for n in range(len(config.head_names))]
    )


def inherited_loss(config: GenomeConfig, start: TrackModel, matches: Matches) -> TrackLossConfig:
    """Choose the loss. A head that is kept goes on with its old one, unless the user names one."""
    keeps_head = any(matches) and config.transfer.mode is None
    if config.loss.model_fields_set or not (keeps_head and start.record.loss):
        return config.loss
    loss = parse(TrackLossConfig, start.record.loss, "the starting model's loss")
    log.info("The loss is %s, as it was for the starting model.", loss.kind)
    return loss


def plan_heads(
    start: TrackModelConfig, datasets: Sequence[Dataset], matches: Matches, loss: TrackLossConfig
) -> dict[str, HeadPlan]:
    """Name and plan a head for each data set: like the one that learnt its tracks, or a new one."""
    plans: dict[str, HeadPlan] = {}
    spare_names = (f"new{n}" for n in count() if f"new{n}" not in start.head_names)
    for dataset, match in zip(datasets, matches, strict=True):
        name = template = start.head_names[match.head] if match else None
        activation = None if template is None else start.last_activation(template)
        if activation is None or not loss.accepts(activation):
            activation = loss.usual_activation
        if name is None or name in plans:
            name = next(spare_names)
        plans[name] = HeadPlan(template, len(dataset.tracks), activation)
    return plans


def check_trunk(start: Loaded[TrackModel], config: TrackModelConfig) -> list[Finding]:
    """Report the settings that make the trunk's weights compute something else than they learnt."""
    if not (changes := config.trunk_changes(start.model.config)):
        return []
    shown = listing(f"{key} {old} (here {new})" for key, (old, new) in changes.items())
    message = f"its weights were trained with {shown}, and would give other features here."
    fix = {f"model.{key}": old for key, (old, _) in changes.items()}
    return [finding("trunk-differs", message, str(start.path), fix)]


def check_track_changes(config: GenomeConfig, matches: Matches) -> list[Finding]:
    """Report where a table describes a track differently from the starting model's record."""
    findings = []
    for source, match in zip(config.data.sources, matches, strict=True):
        if match and (changed := match.changed_transforms()):
            message = f"{changed}. The model learns them as the table has them, and remembers that."
            findings.append(finding("transform-changed", message, source.path))
        if match and config.augment.rc:
            findings += match.check_strand_pairs(source.path)
    return findings


def build_from(
    start: Loaded[TrackModel],
    config: TrackModelConfig,
    matches: Matches,
    means: Sequence[np.ndarray],
    seed: int,
) -> TrackModel:
    """Build the model with the weights of its start, and then give it any adapter that is new.

    Args:
        means: For each data set, the mean of each track. A new track starts by predicting it,
            since the large errors of random weights would spoil the trunk in the first steps.
    """
    own, wanted = start.model.config.adapter_in_trunk(), config.adapter_in_trunk()
    model = cast(TrackModel, build(config.with_adapter(own), seed))
    for head, own_means in enumerate(means):
        model.start_tracks(head, own_means)
    _copy_weights(start, model, matches)
    if wanted.adapter and not own.adapter:
        with drawing_weights(seed, 1):
            model.add_adapter(wanted)
        own_count = sum(weight.numel() for weight in model.adapter_weights())
        total = sum(weight.numel() for weight in model.trunk.parameters())
        log.info(f"The adapter has {own_count:,} of the trunk's {total:,} weights to train.")
    return model


def _copy_weights(start: Loaded[TrackModel], model: TrackModel, matches: Matches) -> None:
    """Copy the trunk, and for each data set with a match, the weights of its known tracks."""
    if mismatches := _shape_mismatches(start.model.trunk, model.trunk):
        lines = [f"the trunk of {start.path} is not this model's:", *mismatches[:8]]
        raise InputError("\n  ".join(lines) + "\nUse the trunk that it was trained with.")
    model.trunk.load_state_dict(start.model.trunk.state_dict())
    old_heads = dict(zip(start.model.config.head_names, start.model.heads, strict=True))
    for number, (name, head) in enumerate(zip(model.config.head_names, model.heads, strict=True)):
        if number >= len(matches):  # The head has no data.
            if name in old_heads and not _shape_mismatches(old_heads[name], head):
                head.load_state_dict(old_heads[name].state_dict())
            continue
        match = matches[number]
        if match and model.load_head(number, start.model, match.head, match.outputs):
            new = [track for i, track in enumerate(match.given.identifiers) if i not in match.found]
            note = f", and learns {listing(new)} afresh" if new else ""
            log.info("The head %s starts from that of %s%s.", name, start.path, note)
        else:
            log.info("The head %s starts afresh.", name)


def _shape_mismatches(start: nn.Module, module: nn.Module) -> list[str]:
    old = {name: tuple(tensor.shape) for name, tensor in start.state_dict().items()}
    new = {name: tuple(tensor.shape) for name, tensor in module.state_dict().items()}
    return [
        f"{name} is {old.get(name, 'absent')} there, and {new.get(name, 'absent')} here"
        for name in old | new
        if old.get(name) != new.get(name)
    ]
