"""Reading, splitting and checking a run's structures, and completing its config from them."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path

from trainkeel.atoms import checks, matching
from trainkeel.atoms.checks.codes import CODES
from trainkeel.atoms.nn.config import ModelConfig
from trainkeel.atoms.prepare import levels, model_config, record, replaying, resuming
from trainkeel.atoms.prepare.checking import check_data
from trainkeel.atoms.prepare.data import PreparedStructures, read_all
from trainkeel.atoms.prepare.finetune import FineTune, open_start
from trainkeel.atoms.prepare.labels import resolve_loss
from trainkeel.atoms.prepare.levels import Level
from trainkeel.atoms.prepare.selection import Selection, find_leaks, split_data
from trainkeel.atoms.run_config import AtomsConfig
from trainkeel.atoms.structures import Structures
from trainkeel.atoms.training.replay import Replay
from trainkeel.base.console import log
from trainkeel.base.errors import InputError
from trainkeel.base.findings import Action, Finding, allowing
from trainkeel.base.record import Record
from trainkeel.registry.domain import Resumed, Tables


def prepare(config: AtomsConfig, tables: Tables, resumed: Resumed | None) -> PreparedStructures:
    """Read, split and check the data, and fill in what the config leaves to it."""
    return _Pipeline(config, tables, resumed).run(resumed.folder if resumed else None)


class _Pipeline:
    """The steps of `prepare`. Each sees only the samples and labels that earlier ones have left."""

    selection: Selection
    #: The frames of the selection, with the labels masked that the findings name.
    train: Structures
    valid: Structures

    def __init__(self, config: AtomsConfig, tables: Tables, resumed: Resumed | None) -> None:
        replaying.require_fine_tune(config)
        self.is_resumed = bool(resumed and resumed.model)
        self.start = None if self.is_resumed else open_start(config)
        #: Whether the data may decide if the target is a sum over the atoms.
        self.infers_extensive = not (self.is_resumed or self._is_extensive_given(config))
        if self.start:
            config = model_config.inherit_shape(config, self.start.model)
        elif resumed and config.train.init:
            config = model_config.resume_fine_tune(config, resumed.model)
        self.config = config
        self.results, self.neighbours = read_all(config, tables)
        self.type_names = config.data.type_map or config.model.elements
        self.findings: list[Finding] = []
        #: These mask labels in validation alone, though training may have the same file.
        self.valid_masks: list[Finding] = []
        self.fine_tunes: list[FineTune] = []
        self.replay = replaying.stored(config, resumed.folder) if resumed else Replay()
        self.old_total = 0
        self.record, self.inherited = Record(), record.inherited(config, self.start)

    def _is_extensive_given(self, config: AtomsConfig) -> bool:
        """Tell whether the user has set `extensive`, or a model of ours with these targets has."""
        if "extensive" in config.model.model_fields_set:
            return True
        if self.start is None or self.start.metrics is None:
            return False
        return self.start.model.config.target_names == config.model.target_names

    def run(self, resumed_folder: Path | None) -> PreparedStructures:
        """Run the steps in order."""
        self._split(resumed_folder)
        parts, had_valid = self.selection.parts(), bool(self.valid)
        if len(parts.get("train", ())) == len(self.results[0].structures):
            parts = {}
        sets = {"Training": (self.train, 0), "Validation": (self.valid, -1)}
        summary = [
            checks.summarise(title, frames, self.results[source].keys)
            for title, (frames, source) in sets.items()
            if frames
        ]
        self._check()
        self._choose_elements()
        is_exhausted = not self.train or (had_valid and not self.valid)
        if self.train:
            self._complete_model()
        if self.train and self.config.check.enabled:
            self._clean_validation()
        masks = [f for f in self.findings if CODES[f.code] is Action.MASK]
        masks = [f for f in masks if f.code not in (matching.UNDETERMINED, "split-leak")]
        return PreparedStructures(
            self.config,
            self.findings,
            summary,
            sum(result.total for result in self.results) + self.old_total,
            is_exhausted,
            self.selection,
            self.neighbours,
            masks=(masks, masks + self.valid_masks),
            record=self.record,
            inherited=self.inherited,
            fine_tunes=self.fine_tunes,
            replay=self.replay,
            parts=None if self.stored and self.stored.is_complete else parts,
        )

    def _split(self, folder: Path | None) -> None:
        self.stored = resuming.stored_selection(folder, self.results) if folder else None
        if self.stored:
            selection = self.stored.selection
        else:
            listed = None
            if self.start and self.inherited.samples is None:
                listed = resuming.stored_parts(self.start.path.parent, self.results[0].structures)
            selection, self.findings = split_data(self.results, self.config, self.inherited, listed)
            had_samples, selection = bool(selection.frames("train")), selection.weighted()
            if had_samples and not selection.frames("train"):
                key = self.config.data.keys.weight or "the data"
                raise InputError(f"{key} gives every training sample the weight 0.")
        self._select(selection)
        if tested := len(selection.frames("test")):
            log.info("%d samples are kept for `trainkeel test --split test`.", tested)

    def _check(self) -> None:
        config = self.config
        found = check_data(self.train, self.valid, config, self.neighbours, self.infers_extensive)
        if not self.train.labelled.any():  # one fault, which `resolve_loss` reports once
            found = [f for f in found if f.code != "frame-unlabelled"]
        from_readers = [self._with_fix(f) for result in self.results for f in result.findings]
        self._add(from_readers + found)
        applied = {
            key.removeprefix("model."): value
            for finding in self.findings
            if CODES[finding.code] is Action.APPLY and not self.is_resumed
            for key, value in finding.cure.items()
            if key.startswith("model.")
        }
        self.config = config.with_model(**applied)

    def _with_fix(self, finding: Finding) -> Finding:
        """If new data lacks an inherited key that the model can do without, offer to drop it."""
        inherited = self.start.model.record.data.get("keys", {}) if self.start else {}
        for name in inherited.keys() - {"targets", "state", "fidelity"}:
            if finding.code == "missing-key" and f"(data.keys.{name})" in finding.message:
                return replace(finding, cure={f"data.keys.{name}": None})
        return finding

    def _choose_elements(self) -> None:
        # The model is tested on its own held-out samples, so it needs rows for their elements.
        parts = ["train", "test", "valid"] if self.config.model.target_names else ["train", "test"]
        present = {str(name) for part in parts for name in self.selection.frames(part).elements}
        if not present:
            return
        type_maps = [names for result in self.results for names in result.type_maps]
        start = self.start.model if self.start else None
        model = model_config.with_elements(self.config.model, start, present, type_maps)
        self._use(model)
        for part in ("train", "valid"):
            frames = self.selection.frames(part)
            self._add(matching.unknown_elements(frames, model.elements or []).values())

    def _complete_model(self) -> None:
        train, valid = self.train, self.valid
        loss, absent = resolve_loss(self.config, train, valid, self.results[0])
        sets, is_fresh = [result.structures for result in self.results], not self.config.train.init
        model = self.config.model.with_state(self.config.data, sets, is_fresh)
        self.config = self.config.model_copy(update={"model": model, "loss": loss})
        self._draw_replay()
        start = self.start.model.config if self.start else None
        seen = train + self.replay.train
        if not any(found.bars_set for found in self.findings):  # which would be the cause
            model_config.require_neighbours(model, seen, self.neighbours)
        model, found = model.resolve(seen, self.neighbours, start)
        self._add(absent + found)
        self._use(model_config.with_core(model, seen, self.neighbours, start))
        learnt = self._complete_levels(train, valid)
        self.record = record.with_data(learnt, self.config, self.selection, self.type_names)

    def _draw_replay(self) -> None:
        if self.start and self.config.data.replay.files:
            new = self.train, self.valid + self.selection.frames("test")
            drawn = replaying.draw(self.config, self.start, *new, self.neighbours)
            self.replay, self.old_total = drawn.replay, drawn.total
            self.findings += drawn.findings

    def _complete_levels(self, train: Structures, valid: Structures) -> Record:
        """Complete each level of theory, and give what the model will know once it is trained."""
        model = levels.with_given_atoms(self.config)
        done = [self._complete_level(level, train, valid) for level in levels.levels_of(model)]
        completed, records = zip(*done, strict=True)
        self._use(levels.joined(model, completed))
        if completed[0].fidelity is None:
            return records[0]
        return record.of_levels(records, self._trained_fidelities())

    def _complete_level(
        self, level: Level, train: Structures, valid: Structures
    ) -> tuple[Level, Record]:
        """Fill in a level's isolated atoms, and give what it will know once it is trained."""
        free_atoms, inherited = self._try_start(level, train)
        if not self.is_resumed:
            frames = level.own(train + valid)
            model, found = model_config.with_isolated_atoms(level.model, frames, free_atoms)
            self._add(found)
            level = replace(level, model=model)
        config = self.config.model_copy(update={"model": level.model})
        return level, record.after_training(config, level.own(train), self.neighbours, inherited)

    def _try_start(self, level: Level, train: Structures) -> tuple[Mapping[str, float], Record]:
        """Run the starting model on the data. Give what holds of its free atoms and its record."""
        if not self.start:
            return {}, self.inherited
        config, start = self.config.model_copy(update={"model": level.model}), self.start
        own_start, is_new = level.start_from(start), not level.is_in(start.model)
        has_old_frames = bool(level.own(self.replay.train + self.replay.valid))
        is_kept = has_old_frames and replaying.BASELINE in config.check.allow
        is_moved = is_new if is_new or is_kept else None
        fine_tune = FineTune(own_start, config, level.own_labels(train), self.neighbours, is_moved)
        self.fine_tunes.append(fine_tune)
        # What the data shows by itself is surer, and two fixes for one fault could disagree.
        if config.check.enabled and not any(found.bars_set for found in self.findings):
            self._add(fine_tune.findings())
        inherited = record.inherited(config, own_start)
        if not (is_new or fine_tune.has_new_baseline):
            return own_start.model.config.isolated_energies, inherited
        if has_old_frames:
            self._add([replaying.needs_own_fidelity(len(levels.levels_of(self.config.model)))])
        return {}, record.after_new_baseline(inherited)

    def _trained_fidelities(self) -> list[int] | None:
        """List the usable levels. One with no labels in this run is spoilt, unless it is frozen."""
        if self.is_resumed:  # its checkpoint has the record
            return None
        frames, start = self.train + self.replay.train, self.start
        return [
            k
            for k, level in enumerate(levels.levels_of(self.config.model))
            if level.own(frames)
            or (start and self.config.train.freeze and level.is_in(start.model))
        ]

    def _clean_validation(self) -> None:
        """Keep out of validation what would flatter the model, and what it cannot know."""
        config, had_valid = self.config, bool(self.valid)
        found = [*find_leaks(self.selection, config, self.inherited), *self._unlearnt(self.valid)]
        found = allowing(found, config.check.allow)
        if not config.model.target_names:
            self.valid_masks = [f for f in found if f.label and not f.allowed]
        if self.stored:
            self.findings += self.valid_masks
            return
        self.findings += found
        masked = checks.masked(self.selection.frames("valid"), self.valid_masks)
        kept = set(masked.where(masked.labelled).relevant(self.valid_masks))
        dropped = [f for f in found if not f.allowed and f not in kept]
        self.selection = self.selection.without(dropped, ["valid"])
        if had_valid and not self.selection.frames("valid"):
            log.warning("No validation sample is left that can be scored, so best means last.")

    def _unlearnt(self, valid: Structures) -> list[Finding]:
        """Match validation to the model. An undetermined energy matters only if it is scored."""
        found = matching.match(self.config.model, self.record, valid) if valid else []
        if self.config.model.target_names:
            return found
        is_scored = valid.has["energy"] & any(self.config.loss.energy or ())
        scored = set(valid.where(is_scored).relevant(found))
        return [f for f in found if f.code != matching.UNDETERMINED or f in scored]

    def _add(self, found: Iterable[Finding]) -> None:
        """Add findings, leave out the samples that have an error, and mask the wrong labels."""
        if not (found := allowing(found, self.config.check.allow)):
            return
        if self.stored:
            selection, found = self.stored.reconcile(self.selection, found)
        else:
            selection = self.selection.without(f for f in found if f.bars_sample)
        self.findings += found
        self._select(selection)

    def _use(self, model: ModelConfig) -> None:
        self.config = self.config.model_copy(update={"model": model})

    def _select(self, selection: Selection) -> None:
        self.selection = selection
        self.train = checks.masked(selection.frames("train"), self.findings)
        self.valid = checks.masked(selection.frames("valid"), self.findings)
