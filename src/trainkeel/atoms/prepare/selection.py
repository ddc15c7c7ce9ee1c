"""Which samples a run trains on, validates on and keeps for a test, and which it leaves out."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import numpy as np

from trainkeel.atoms import matching, splits
from trainkeel.atoms.checks.codes import finding
from trainkeel.atoms.offsets.isolated import is_isolated
from trainkeel.atoms.readers import ReadResult
from trainkeel.atoms.run_config import AtomsConfig
from trainkeel.atoms.splits import Parts, files
from trainkeel.atoms.structures import Structures
from trainkeel.base.console import log
from trainkeel.base.errors import InputError
from trainkeel.base.findings import Finding, Origin
from trainkeel.base.record import Record

_LETTERS = {"train": "t", "valid": "v", "test": "x"}
_LEFT_OUT = "-"


@dataclass(frozen=True)
class Selection:
    """The part that each frame of a run's data is in."""

    #: Those of `data.train` and, if it is given, of `data.valid`.
    results: Sequence[ReadResult]
    #: For each result, a letter for each frame: its part, or that it is left out.
    marks: Sequence[np.ndarray]

    @classmethod
    def of(cls, results: Sequence[ReadResult], parts: Parts) -> Self:
        """Select these `parts` of the first result, and all of any second one for validation."""
        marks = [np.full(len(result.structures), _LETTERS["valid"]) for result in results]
        marks[0][:] = _LEFT_OUT
        for name, rows in parts.items():
            marks[0][rows] = _LETTERS[name]
        return cls(results, marks)

    @classmethod
    def from_letters(cls, results: Sequence[ReadResult], letters: Sequence[str]) -> Self | None:
        """Restore a selection from its `letters`, or return None if they are of other data."""
        if [len(result.structures) for result in results] != list(map(len, letters)):
            return None
        return cls(results, [np.array(list(text), dtype="U1") for text in letters])

    def letters(self) -> list[str]:
        """Write the marks of each result as one text."""
        return ["".join(marks.tolist()) for marks in self.marks]

    def parts(self) -> Parts:
        """Give the parts of the first result, less the empty ones."""
        masks = {name: self.marks[0] == letter for name, letter in _LETTERS.items()}
        return {name: np.flatnonzero(mask) for name, mask in masks.items() if mask.any()}

    def frames(self, part: str) -> Structures:
        """Give the frames of one part."""
        source = -1 if part == "valid" else 0
        return self.results[source].structures.where(self.marks[source] == _LETTERS[part])

    def weighted(self) -> Self:
        """Leave out the samples of weight 0, so that they change no offset and no statistic."""
        marks = [
            np.where(result.structures.weight > 0, old, _LEFT_OUT)
            for result, old in zip(self.results, self.marks, strict=True)
        ]
        return replace(self, marks=marks)

    def without(self, found: Iterable[Finding], parts: Sequence[str] = ("train", "valid")) -> Self:
        """Leave out the samples of these parts that the findings name."""
        origins = {Origin(f.file, f.index) for f in found}
        letters = [_LETTERS[part] for part in parts]
        marks = [
            np.where(result.structures.is_among(origins) & np.isin(old, letters), _LEFT_OUT, old)
            for result, old in zip(self.results, self.marks, strict=True)
        ]
        return replace(self, marks=marks)


def split_data(
    results: Sequence[ReadResult], config: AtomsConfig, inherited: Record, listed: Parts | None
) -> tuple[Selection, list[Finding]]:
    """Split the data for a new run.

    Args:
        inherited: The record of the model that the run starts from.
        listed: The parts in that model's split file, if its record holds no fingerprints.
    """
    data, file, hold_out = results[0].structures, config.data.split.file, len(results) == 1
    if not data:
        return Selection.of(results, {}), []
    given = _inherited_parts(inherited, data, config, listed)
    lone = np.flatnonzero(is_isolated(data, config.model.reach))
    given["train"] = np.union1d(given.get("train", lone), lone)
    totals = bool(data.has["energy"].any() or config.model.is_extensive)
    if not file:
        parts = splits.cut(data, config.data, given, hold_out=hold_out, needs_totals=totals)
        return Selection.of(results, parts), []

    parts, findings = splits.read_parts(data, Path(file))
    if not len(pool := parts.get("train", np.arange(0))):
        raise InputError(f"{file} puts no sample of the data in train. {files.naming_hint(data)}")
    if "valid" in parts and not hold_out:
        raise InputError(f"{file} lists validation samples, and so does data.valid.")
    if "valid" not in parts and hold_out:
        given = {"train": np.flatnonzero(np.isin(pool, given["train"]))}
        inner = splits.cut(
            data.subset(pool), config.data, given, hold_out=True, needs_totals=totals
        )
        parts |= {name: pool[rows] for name, rows in inner.items()}
    return Selection.of(results, parts), findings


def _inherited_parts(
    record: Record, data: Structures, config: AtomsConfig, listed: Parts | None
) -> Parts:
    """Give the part that each sample had for the starting model, where it had one."""
    has_fingerprints = record.samples is not None
    parts = matching.parts_in(record, data, by_group=True) if has_fingerprints else listed or {}
    now, before = config.data.split, record.data.get("split", {})
    is_same_fold = (now.folds, now.fold) == (before.get("folds"), before.get("fold", 0))
    if now.folds and not is_same_fold and has_fingerprints:
        return {}  # another fold is asked for, and `find_leaks` keeps its score honest
    if before.get("folds") and not now.folds:
        parts.pop("test", None)  # the user has given the test fold back
    held = len(parts.get("valid", ())) + len(parts.get("test", ()))
    if held > len(data) / 2 and not len(parts.get("train", ())):
        return {}  # this is its validation or test set, now given to be trained on
    if known := sum(map(len, parts.values())):
        log.info("%d samples keep the part that they had for the starting model.", known)
    return parts


def find_leaks(selection: Selection, config: AtomsConfig, inherited: Record) -> Iterator[Finding]:
    """Report the validation and test samples that this run or its starting model trains on."""
    has_file, has_valid = bool(config.data.split.file), len(selection.results) > 1
    trained = (inherited.samples or {}).get("train", np.arange(0))
    train = selection.frames("train")
    if not (train and (has_file or has_valid or len(trained))):
        return  # a split of ours has no leaks
    values = train.fingerprints().values
    order, groups = np.argsort(values, kind="stable"), set(train.groups) - {None}
    for part, noun in (("valid", "validation"), ("test", "test")):
        held = selection.frames(part)
        prints = held.fingerprints()
        copies, was_trained = (
            prints.find(values[order]),
            held.fingerprints(inherited.levels is None).among(trained),
        )
        # Only a split file can cut through the groups that were declared for the same data.
        can_cut = has_file and (part == "test" or not has_valid)
        is_cut = np.array([can_cut and group in groups for group in held.groups], dtype=bool)
        for i in np.flatnonzero((copies >= 0) | was_trained | is_cut).tolist():
            if copies[i] >= 0:
                cause = f"is also in training, as {train.origin(order[copies[i]])}"
            elif was_trained[i]:
                cause = "was trained on by the starting model"
            else:
                cause = f"is of the group {held.groups[i]!r:.40}, which is also in training"
            message = f"this {noun} frame {cause}, so it is left out of the score"
            yield finding("split-leak", message, held.origin(i))
