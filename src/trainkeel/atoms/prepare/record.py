"""Making the record of what a model learns in a run."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from trainkeel.atoms.neighbours import NeighbourCache, profiles
from trainkeel.atoms.nn.model import AtomicModel
from trainkeel.atoms.offsets import compositions, isolated
from trainkeel.atoms.prepare.selection import Selection
from trainkeel.atoms.run_config import AtomsConfig
from trainkeel.atoms.structures import Structures
from trainkeel.atoms.structures.type_maps import shared_type_map
from trainkeel.atoms.training.replay import Replay
from trainkeel.atoms.units import recorded_units
from trainkeel.base.record import PARTS, PER_LEVEL, Record, fingerprints_of
from trainkeel.registry.model import Loaded

#: The record of a model with random weights.
UNTRAINED = Record(samples={}, trained_elements=[], compositions=[], trained_fidelities=[])


def inherited(config: AtomsConfig, start: Loaded[AtomicModel] | None) -> Record:
    """Give the part of the starting model's record that holds for the model of this run."""
    if not config.train.init:
        return UNTRAINED
    if start is None:  # the run is resumed, and its checkpoint has the record
        return Record()
    if start.model.config.target_names == config.model.target_names:
        return start.model.record
    # It has seen those structures, but never their labels of this kind.
    return replace(start.model.record, samples={}, groups={}, compositions=[])


def after_new_baseline(record: Record) -> Record:
    """Drop what no longer holds once the model's offsets are fitted anew."""
    return replace(record, compositions=[], trained_fidelities=[], profiles=None)


def after_training(
    config: AtomsConfig, train: Structures, neighbours: NeighbourCache, before: Record
) -> Record:
    """Give what a model that knew `before` knows once it is trained on these frames.

    What was unknown of the starting model stays unknown.
    """
    model, elements = config.model, config.model.elements or []
    train = train.where(train.weight > 0)
    record, bound = Record(), isolated.bound(train, model.reach)
    if not model.target_names:
        record = replace(record, profiles=profiles.for_record(bound, neighbours, before.profiles))
    if before.trained_elements is not None:  # a free atom teaches nothing of an element's bonds
        seen = {*before.trained_elements, *bound.elements.tolist()}
        record = replace(record, trained_elements=[name for name in elements if name in seen])
    if before.trained_fidelities is not None and model.has_fidelities:
        fidelities = {*before.trained_fidelities, *train.state[:, 0].astype(int).tolist()}
        record = replace(record, trained_fidelities=sorted(fidelities))
    if before.compositions is not None and (model.is_extensive or not model.target_names):
        if not model.target_names:
            train = train.where(train.has["energy"] & any(config.loss.energy or ()))
        free = [{name: 1} for name in model.isolated_energies]
        known = compositions.as_counts([*free, *before.compositions], elements)
        counts = train.composition(elements)
        rows = np.concatenate([known, counts[compositions.spanning_rows(counts)]])
        record = replace(record, compositions=compositions.spanning(rows, elements))
    return record


def of_levels(records: Sequence[Record], trained: list[int] | None) -> Record:
    """Join the records of a potential's levels of theory."""
    levels = [{key: getattr(record, key) for key in PER_LEVEL} for record in records]
    elements = [record.trained_elements for record in records]
    known = None if None in elements else list(dict.fromkeys(n for e in elements for n in e or ()))
    return Record(trained_elements=known, trained_fidelities=trained, levels=levels)


def with_data(
    record: Record, config: AtomsConfig, selection: Selection, type_names: list[str] | None
) -> Record:
    """Add how the data was read and split. `type_names` named the types of bare systems."""
    data, elements = config.data, config.model.elements or []
    formats = {name for result in selection.results for name in result.formats}
    units = recorded_units(data.units, formats)
    sections = {
        "keys": data.keys.model_dump(mode="json", exclude_defaults=True),
        "units": units.model_dump(mode="json", exclude_defaults=True),
        "split": data.split.model_dump(mode="json", exclude_defaults=True, exclude={"file"}),
        "elements": data.elements,
    }
    numbers = elements if "".join(elements).isdecimal() else None
    type_map = type_names or shared_type_map(selection.results[0].type_maps) or numbers
    return replace(record, data={k: v for k, v in sections.items() if v}, type_map=type_map)


def with_parts(record: Record, selection: Selection, replay: Replay, before: Record) -> Record:
    """Add the fingerprints of each part's samples and groups, to those that it had `before`."""
    frames = {part: selection.frames(part) for part in PARTS}
    frames |= {"train": frames["train"] + replay.train, "valid": frames["valid"] + replay.valid}
    samples = {part: frames[part].fingerprints(record.levels is None).values for part in PARTS}
    groups = {part: fingerprints_of(filter(None, set(frames[part].groups))) for part in PARTS}
    samples, groups = _union(samples, before.samples or {}), _union(groups, before.groups)
    return replace(record, samples=samples, groups=groups)


def _union(new: Mapping[str, np.ndarray], old: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Join fingerprints by part. What either run trained on is in `train` only."""
    both = {part: np.union1d(new[part], old.get(part, new[part])) for part in PARTS}
    return both | {part: np.setdiff1d(both[part], both["train"]) for part in ("valid", "test")}
