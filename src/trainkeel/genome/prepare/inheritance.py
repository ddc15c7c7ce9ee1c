"""Opening new data with the transforms and the split in a model's record, for every command."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import NamedTuple

from trainkeel.base.console import log
from trainkeel.base.record import Record
from trainkeel.base.settings import Tree
from trainkeel.genome.data_config import GenomeDataConfig, SourceConfig, folds_of, role_of
from trainkeel.genome.footprints import split_as_recorded
from trainkeel.genome.matching import Match
from trainkeel.genome.readers import open_dataset
from trainkeel.genome.readers.chromosomes import spelling
from trainkeel.genome.windows import Dataset, Geometry
from trainkeel.registry.paths import PATH_KEYS

_CHROMOSOME_KEYS = ("valid_chromosomes", "test_chromosomes")
_MASKS = ("blacklist", "unmappable")
SPLIT_KEYS = ("fold", "cross", "train_split", "valid_split", *_CHROMOSOME_KEYS)


class OpenedSource(NamedTuple):
    """A data set, and the settings that it was opened with."""

    dataset: Dataset
    #: Every key that applies to it.
    source: SourceConfig
    #: The keys among those that came from the model's record.
    inherited: Mapping[str, object]

    def keys_to_record(self) -> Tree:
        """Give what a model remembers of the settings. Of a mask, only that there was one."""
        keys = self.source.model_dump(exclude=set(PATH_KEYS), exclude_none=True)
        if self.dataset.chromosomes:  # A folder does not tell how its targets were made.
            keys["old_transform"] = bool(self.source.old_transform)
        return keys | {key: True for key in _MASKS if getattr(self.source, key)}


def recorded_keys(record: Record, match: Match | None) -> Tree:
    """Give the keys of `data` that the matching head was trained with.

    Tracks that no head learnt get those of the first head, as the trunk has seen its windows.
    """
    head = match.head if match else 0
    return dict(record.data[head]) if head < len(record.data) else {}


def open_source(
    source: SourceConfig,
    config: GenomeDataConfig,
    geometry: Geometry | None,
    record: Record,
    match: Match | None,
    allowed: Collection[str],
) -> OpenedSource:
    """Open a source with the model's transforms and split, wherever the user has given none."""
    completed = match.completed() if match else None
    dataset = open_dataset(source, config, geometry, completed, allowed)
    recorded = recorded_keys(record, match)
    if not (match and match.found):
        recorded.pop("old_transform", None)
    inherited = _applicable_keys(recorded, config.resolve(source), dataset)
    if inherited:
        settings = ", ".join(f"data.{key} is {value}" for key, value in inherited.items())
        log.info("%s is read as the model's data was: %s.", source.path, settings)
        source = source.model_copy(update=inherited)
        if dataset.chromosomes:
            dataset = open_dataset(source, config, geometry, completed, allowed)
    source = config.resolve(source)
    for key in _MASKS:
        if recorded.get(key) and dataset.chromosomes and not getattr(source, key):
            log.warning(
                "The model's data had a data.%s, and %s is read with none.", key, source.path
            )
    if dataset.splits == ("train",) and all(getattr(source, key) is None for key in SPLIT_KEYS):
        dataset = _hold_out_recorded_regions(dataset, record)
    return OpenedSource(dataset, source, inherited)


def _applicable_keys(recorded: Tree, given: SourceConfig, dataset: Dataset) -> Tree:
    """Choose the recorded keys that the user leaves open, and that mean something for this data."""
    keys = {k: v for k, v in recorded.items() if v is not None and getattr(given, k) is None}
    folds = folds_of(dataset.splits)
    chosen = {}
    if dataset.chromosomes:
        usable = ["old_transform"] if given.intervals else ["old_transform", "stride"]
        chosen = {key: keys[key] for key in usable if keys.get(key)}
        has_train = "train" in map(role_of, dataset.splits)
        has_labels = len(dataset.splits) > 1 and (has_train or len(folds) > 0)
        by_chromosome = given.valid_chromosomes or given.test_chromosomes or not has_labels
        if by_chromosome and (held_out := _held_out_chromosomes(keys, given, dataset.chromosomes)):
            return chosen | held_out
    if len(folds) >= 3 and (given.fold is not None or f"fold{keys.get('fold', 0)}" in folds):
        chosen |= {key: keys[key] for key in ("fold", "cross") if key in keys}
    if given.fold is None:
        taken = (given.train_split or []) + (given.valid_split or [])
        for key in ("train_split", "valid_split"):
            names = [name for name in keys.get(key, ()) if name not in taken]
            if names and set(names) <= set(dataset.splits):
                chosen[key] = names
    return chosen


def _held_out_chromosomes(
    keys: Tree, given: SourceConfig, sizes: Mapping[str, int]
) -> dict[str, list[str]]:
    """Spell the recorded chromosomes as this genome does, less those that the user has placed."""
    taken = (given.valid_chromosomes or []) + (given.test_chromosomes or [])
    chosen = {}
    for key in _CHROMOSOME_KEYS:
        names = [spelling(name, sizes) for name in keys.get(key, ())]
        if kept := [name for name in names if name and name not in taken]:
            chosen[key] = kept
    return chosen


def _hold_out_recorded_regions(dataset: Dataset, record: Record) -> Dataset:
    """Split data that has no split by the regions that the model's data held out."""
    if not record.footprints:
        return dataset
    parts = split_as_recorded(record, dataset.split("train"))
    if not (parts["valid"] or parts["test"]):
        return dataset
    log.info("%s has no split, so it holds out the regions that the model did.", dataset.name)
    splits = tuple(name for name, windows in parts.items() if windows or name == "train")
    return replace(dataset, splits=splits, reader=parts.__getitem__)
