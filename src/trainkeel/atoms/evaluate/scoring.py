"""A model's errors on labelled structures: on those it has not seen, and apart on the others."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from trainkeel.atoms import checks, matching, splits
from trainkeel.atoms.checks.codes import CODES
from trainkeel.atoms.evaluate.errors import Errors, compute_errors
from trainkeel.atoms.evaluate.new_data import READING_KEYS, Sources, reading_config, select_part
from trainkeel.atoms.evaluate.writers import with_extras
from trainkeel.atoms.neighbours import NeighbourCache
from trainkeel.atoms.nn.model import AtomicModel
from trainkeel.atoms.prepare.labels import read_labelled, target_advice
from trainkeel.atoms.readers import ReadResult, Sample, read, read_samples
from trainkeel.atoms.run_config import AtomsConfig
from trainkeel.atoms.structures import Frame, Structures
from trainkeel.atoms.structures.groups import named_groups
from trainkeel.base.console import log
from trainkeel.base.errors import InputError
from trainkeel.base.files import write_table
from trainkeel.base.findings import Origin, allowing, faulty_samples, refuse, render
from trainkeel.base.settings import Tree
from trainkeel.registry.domain import Request
from trainkeel.registry.model import Loaded


def score(
    loaded: Loaded[AtomicModel], sources: Sources, request: Request, table: Path | None
) -> Tree:
    """Compute what `trainkeel test --json` prints, and write a row for each sample to `table`."""
    request.allow(loaded.model.config.name, ["split", "out"], READING_KEYS)
    model, config = loaded.model, reading_config(loaded, request, ("keys", "units", "elements"))
    columns = _output_columns(model.config.target_names, sources, config)
    frames, left_out = _testable(_read(sources, config, model), loaded, config, request.split)

    fast = model.for_prediction() if config.train.fast_path else None
    with model.using(fast, model.shortcuts and config.train.fast_path):
        errors = compute_errors(model, frames, config.loss, columns, config.data.keys.targets)
    everything = np.arange(len(frames))
    was_trained = np.isin(everything, matching.parts_in(model.record, frames).get("train", ()))
    if table:
        write_table(table, _rows(frames, errors, was_trained, _extras(sources, config)))
    if request.split and splits.part_named(request.split, "--split") == "train":
        was_trained[:] = False  # they are what was asked for
    elif count := np.count_nonzero(was_trained):
        log.info("%d of %d samples were trained on, and are scored apart.", count, len(frames))
    groups = {name: _scores(errors, i, was_trained) for name, i in named_groups(frames).items()}
    return _scores(errors, everything, was_trained) | {"left_out": left_out, "groups": groups}


def _scores(errors: Errors, members: np.ndarray, was_trained: np.ndarray) -> Tree:
    """Give the metrics of the unseen members, and under `trained` those of the others."""
    unseen, trained = members[~was_trained[members]], members[was_trained[members]]
    scores: Tree = (errors.metrics(unseen) if len(unseen) else {}) | {"frames": len(unseen)}
    if len(trained):
        scores["trained"] = errors.metrics(trained) | {"frames": len(trained)}
    return scores


def _output_columns(outputs: list[str], sources: Sources, config: AtomsConfig) -> list[int]:
    """Find the output for each target key: the one of its name, or else the one in its place."""
    keys = config.data.keys.targets
    if not outputs:
        return []
    if keys and set(keys) <= set(outputs):
        return [outputs.index(key) for key in keys]
    is_moved = any(a != b and a in outputs for a, b in zip(keys, outputs, strict=False))
    if len(keys) == len(outputs) and not is_moved:
        return list(range(len(keys)))
    advice = target_advice(read(sources, config.with_keys(targets=[]).data))
    each = " for each, in that order" if len(outputs) > 1 else ""
    raise InputError(f"the model predicts {', '.join(outputs)}, and needs a label{each}. {advice}")


def _read(sources: Sources, config: AtomsConfig, model: AtomicModel) -> ReadResult:
    """Read the data, with the run's key of groups if every sample has that key."""
    result = read_labelled(sources, config)
    group = model.record.data.get("keys", {}).get("group")
    if config.data.keys.group or group not in result.present:
        return result
    grouped = read_labelled(sources, config.with_keys(group=group))
    return grouped if grouped.findings == result.findings else result


def _testable(
    result: ReadResult, loaded: Loaded[AtomicModel], config: AtomsConfig, split: str | None
) -> tuple[Structures, int]:
    """Give the frames to score, with any wrong labels masked, and the number that is left out."""
    model, allow = loaded.model, config.check.allow
    frames = result.structures.where(result.structures.weight > 0)
    findings = allowing(result.findings, allow)
    refuse([found for found in findings if found.bars_set], CODES)
    if frames and not frames.labelled.any():
        raise InputError(
            f"{', '.join(result.files)} has no labels to test against. Name them with --target "
            "or --set data.keys.forces=KEY, or use `trainkeel predict`."
        )
    asked = chosen = frames.subset(select_part(frames, loaded, config, split)) if split else frames
    if model.config.target_names:
        # Its own test part is scored whole: a fold would flatter it without the elements it lacks.
        tested = matching.parts_in(model.record, chosen).get("test", ())
        asked = chosen.subset(np.setdiff1d(np.arange(len(chosen)), tested))
    findings += matching.require_learnt(model, asked, allow)
    # The whole of the data is checked, as it was for the run, and not only one part of it.
    found = checks.check_structures(frames, None, NeighbourCache(model.config.reach))
    if targets := config.data.keys.targets:
        found += checks.check_targets(frames, targets, model.config.is_classifier)
    findings += allowing(chosen.relevant(found) if split else found, allow)
    refuse([found for found in findings if found.bars_set], CODES)

    faulty, masked = faulty_samples(findings), checks.masked(chosen, findings)
    is_valid = ~masked.is_among(faulty)
    if not (usable := masked.where(is_valid & masked.labelled)):
        raise InputError(f"no frame can be tested.\n{render(findings)}")
    summary = checks.summarise("Test", usable, result.keys)
    log.info("\n".join(filter(None, [summary, render(findings)])))
    if left_out := len(faulty) + int(np.count_nonzero(is_valid & ~masked.labelled)):
        log.warning("%d of %d samples have errors, and are left out.", left_out, result.total)
    return usable, left_out


def _extras(sources: Sources, config: AtomsConfig) -> dict[Origin, dict[str, str]]:
    """Read the data again for the user's own columns, which a set of structures does not keep."""
    items = (item for source in sources for item in read_samples(source, config.data))
    return {item.frame.origin: item.extras for item in items if isinstance(item, Sample)}


def _rows(
    frames: Structures,
    errors: Errors,
    was_trained: np.ndarray,
    extras: dict[Origin, dict[str, str]],
) -> Iterator[list[object]]:
    def row(i: int, frame: Frame) -> list[object]:
        names = [frame.origin.file, frame.origin.index, frame.id, frame.group or frame.kind]
        return [*names, frame.formula, int(was_trained[i]), *errors.row(i).values()]

    header = ["file", "index", "id", "group", "formula", "trained", *errors.row(0)]
    return with_extras(
        header, ((row(i, f), extras.get(f.origin, {})) for i, f in enumerate(frames))
    )
