"""Drawing, labelling and checking the older frames that a fine-tune replays."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from trainkeel.atoms import checks, matching, splits
from trainkeel.atoms.checks.codes import finding
from trainkeel.atoms.config import DataConfig, LabelKeys, Units
from trainkeel.atoms.neighbours import NeighbourCache
from trainkeel.atoms.nn.model import AtomicModel
from trainkeel.atoms.offsets import isolated
from trainkeel.atoms.prepare.finetune import FineTune
from trainkeel.atoms.prepare.labels import read_labelled
from trainkeel.atoms.prepare.levels import levels_of
from trainkeel.atoms.readers import ReadResult
from trainkeel.atoms.run_config import AtomsConfig
from trainkeel.atoms.structures import Frame, Structures
from trainkeel.atoms.training.replay import Replay
from trainkeel.base import formats
from trainkeel.base.console import log
from trainkeel.base.errors import InputError
from trainkeel.base.findings import Finding, allowing, faulty_samples
from trainkeel.engine.run_folder import REPLAY
from trainkeel.engine.sampler import OTHERS, packed, spread, stream
from trainkeel.registry.model import Loaded

BASELINE = "replay-baseline"
#: What is forgotten is measured on at most this many frames, at every validation.
_MAX_VALID = 200
_LABEL_KEYS = ("energy", "forces", "stress", "virial")


class Drawn(NamedTuple):
    """The frames to replay, with what the check found in the older data."""

    replay: Replay
    findings: list[Finding]
    #: The number of frames that were read, the faulty ones included.
    total: int


def require_fine_tune(config: AtomsConfig) -> None:
    """Refuse older data for any run but the fine-tune of a potential."""
    if config.data.replay.files and (config.model.target_names or not config.train.init):
        raise InputError("--replay is for fine-tuning a potential with --init. Leave it out.")


def stored(config: AtomsConfig, folder: Path) -> Replay:
    """Read the frames that the run in `folder` drew when it began."""
    if not config.data.replay.files:
        return Replay()
    try:
        return Replay.of(formats.read_json("replay", folder / REPLAY))
    except InputError:
        raise
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise InputError(f"the run's replayed frames cannot be read: {error!s:.200}.") from None


def needs_own_fidelity(free: int) -> Finding:
    """Report new labels on another baseline than the old. `free` is an unused fidelity."""
    message = (
        "the new energies are on another baseline than the starting model's, which the replayed "
        "frames keep; give the new data a fidelity of its own"
    )
    return finding(BASELINE, message, cure={"data.fidelity": free})


def draw(
    config: AtomsConfig,
    start: Loaded[AtomicModel],
    train: Structures,
    held_out: Structures,
    neighbours: NeighbourCache,
) -> Drawn:
    """Choose the older frames. `train` and `held_out` are the new ones."""
    settings, model = config.data.replay, start.model
    result = _read(config, model)
    frames = isolated.bound(result.structures.where(result.structures.weight > 0), model.cutoff)
    chosen = stream(config.data.split.seed or 0, OTHERS).permutation(len(frames))[: settings.frames]
    frames = frames.subset(np.sort(chosen))
    frames = _without_copies(frames, train + held_out, config.model.has_fidelities)

    found = allowing(
        result.findings + matching.match(model.config, model.record, frames), config.check.allow
    )
    frames = frames.where(~frames.is_among(faulty_samples(found)))
    needs_labels = ~frames.labelled | settings.relabel
    if config.check.enabled and (given := frames.where(~needs_labels)):
        faults = checks.check_structures(given, None, neighbours, is_part=True)
        if not any(fault.bars_set for fault in faults):
            faults += _other_baseline(config, start, given, neighbours)
        found += allowing(faults, config.check.allow)
    frames = _labelled(model, frames, needs_labels, neighbours)
    frames = checks.masked(frames, found).where(~frames.is_among(faulty_samples(found)))
    if not (frames or any(each.bars_set for each in found)):
        raise InputError(f"no frame of {', '.join(result.files):.200} can be replayed.")
    replay = _split(frames, config, model, is_validated=bool(held_out))
    log.info(
        f"Replay: {len(replay.train):,} frames, and {len(replay.valid):,} more to measure what is "
        f"forgotten. The starting model labelled {np.count_nonzero(needs_labels):,}."
    )
    return Drawn(replay, [each for each in found if each.code != "unread-label"], result.total)


def _without_copies(old: Structures, new: Structures, has_fidelities: bool) -> Structures:
    """Leave out what is new data too. It would be scored twice, or after it was trained on."""
    prints = old.fingerprints()
    if has_fidelities and not old.state.size:  # a plain model's data is of the first fidelity
        prints = prints.with_state(np.zeros((len(old), 1)))
    if (is_copy := prints.among(np.sort(new.fingerprints().values))).any():
        log.info(
            f"{np.count_nonzero(is_copy):,} old frames are new data too, and are not replayed."
        )
    return old.where(~is_copy)


def _read(config: AtomsConfig, start: AtomicModel) -> ReadResult:
    """Read the older data as the starting model's was read."""
    data, remembered = config.data, start.record.data
    keys = {
        k: v for k, v in remembered.get("keys", {}).items() if k not in ("weight", "id", "group")
    }
    fidelity = data.replay.fidelity if start.config.has_fidelities else None
    if start.config.has_fidelities and fidelity is None and "fidelity" not in keys:
        raise InputError("the starting model has fidelities. Give one in data.replay.fidelity.")
    if fidelity is not None:
        keys.pop("fidelity", None)
    reading = DataConfig(
        keys=LabelKeys(**keys),
        units=Units(**remembered.get("units", {}) | {"files": data.units.files}),
        fidelity=fidelity,
        type_map=matching.type_names(start) or data.type_map,
        **data.model_dump(include={"cache", "trust_pickle"}),
    )
    older = config.with_sections(start.config, data=reading)
    result = read_labelled(data.replay.files, older)
    if absent := [name for name in _LABEL_KEYS if keys.get(name) not in (None, *result.present)]:
        result = read_labelled(data.replay.files, older.with_keys(**dict.fromkeys(absent)))
    return result


def _other_baseline(
    config: AtomsConfig, start: Loaded[AtomicModel], frames: Structures, neighbours: NeighbourCache
) -> Iterator[Finding]:
    """Report older labels that the starting model cannot have been trained on."""
    for level in levels_of(start.model.config):
        if own := level.own(frames):
            plain = config.with_sections(level.model)
            trial = FineTune(level.start_from(start), plain, own, neighbours)
            if trial.has_new_baseline or any(found.bars_set for found in trial.findings()):
                message = "the replayed labels lack the starting model's baseline or units"
                yield finding(BASELINE, message, cure={"data.replay.relabel": True})


def _labelled(
    model: AtomicModel, frames: Structures, wanted: np.ndarray, neighbours: NeighbourCache
) -> Structures:
    """Label the `wanted` frames with the model's predictions, and drop any that are absurd."""
    kept = dict(enumerate(frames))
    for batch in packed(np.flatnonzero(wanted), frames.sizes, model.batch_atoms):
        for i, outputs in zip(batch, model.predict([kept[i] for i in batch]), strict=True):
            kept[i] = frame = replace(
                kept[i],
                energy=float(outputs["energy"]),
                forces=outputs["forces"],
                virial=outputs["virial"] if kept[i].pbc.all() else None,
                masked_forces=None,
                label_weights=None,
            )
            if fault := checks.diagnose(frame, neighbours(frame)):
                log.warning("%s is not replayed: %s.", kept.pop(i).origin, fault[1])
    return Structures(kept.values())


def _split(
    frames: Structures, config: AtomsConfig, start: AtomicModel, is_validated: bool
) -> Replay:
    """Hold out the frames that the starting model was not trained on, or else a share of all."""
    valid = np.arange(0)
    if is_validated and len(frames) > 1:  # alone, they would make the starting model the best
        known = matching.parts_in(start.record, frames)
        valid = np.sort(np.concatenate([valid, *(known[p] for p in known if p != "train")]))
        if not 0 < len(valid) <= len(frames) / 2:
            parts = splits.cut(frames, DataConfig(), {}, hold_out=True, needs_totals=False)
            valid = parts.get("valid", valid[:0])
    is_replayed = config.data.replay.share > 0
    train = frames.subset(np.delete(np.arange(len(frames)), valid) if is_replayed else [])

    def for_run(frame: Frame) -> Frame:
        """With no share it has no weight either, and so no say in which model is best."""
        needs_fidelity = config.model.has_fidelities and frame.state is None
        state = np.zeros(1) if needs_fidelity else frame.state
        return replace(frame, state=state, weight=frame.weight * is_replayed)

    scored = frames.subset(spread(valid, _MAX_VALID)) if len(valid) else ()
    return Replay(Structures(map(for_run, train)), Structures(map(for_run, scored)))
