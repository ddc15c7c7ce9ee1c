"""One data set into its training, validation and test parts."""

import json
import logging
import os
from collections.abc import Hashable, Mapping, Sequence
from pathlib import Path

import numpy as np

from trainkeel.atoms.checks.codes import finding
from trainkeel.atoms.config import DataConfig
from trainkeel.atoms.readers import read_rows
from trainkeel.atoms.structures import Structures
from trainkeel.base import formats
from trainkeel.base.documents import read_document
from trainkeel.base.errors import InputError, suggest
from trainkeel.base.findings import Finding
from trainkeel.base.migrations import stamp
from trainkeel.engine.sampler import SPLIT, stream

log = logging.getLogger("trainkeel")

#: Each part's indices into the data.
Parts = dict[str, np.ndarray]

_PARTS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("valid", "val", "validation", "dev"), "valid"),
    **dict.fromkeys(("test", "testing"), "test"),
}


def split(
    data: Structures, config: DataConfig, seed: int, hold_out: bool
) -> tuple[Parts, list[Finding]]:
    """With `hold_out`, validation comes out of training unless a file lists it."""
    rules, parts = config.split, {"train": np.arange(len(data))}
    findings: list[Finding] = []
    groups = _groups(data, rules.by_file)
    if rules.file:
        parts, findings = listed(data, Path(rules.file))
        if not len(parts.get("train", ())):
            raise InputError(f"{rules.file} puts no sample of the data in train. {_example(data)}")
        if "valid" in parts and not hold_out:
            raise InputError(f"{rules.file} lists validation samples, and so does data.valid.")
        findings += _torn_groups(data, parts, groups)
    elif rules.folds:
        tested = _folds(groups, rules.folds, rules.seed or 0) == rules.fold
        parts = {"train": np.flatnonzero(~tested), "test": np.flatnonzero(tested)}
    if hold_out and "valid" not in parts:
        train, seed = parts["train"], seed if rules.seed is None else rules.seed
        held = _held_out(
            (data.composition() > 0)[train], groups[train], config.valid_fraction, seed
        )
        parts |= {"train": train[~held], "valid": train[held]}
        if round(config.valid_fraction * len(train)) and not held.any():
            log.warning(
                "Nothing is held out for validation, as training needs every group or sample for "
                "its elements. Give --valid, or finer groups."
            )
    return {name: part for name, part in parts.items() if len(part) or name == "train"}, findings


def _groups(data: Structures, by_file: bool) -> np.ndarray:
    """(frames,) numbers from 0, in order of appearance. A frame with no group is its own."""
    if by_file:
        return data.file_index
    if (keys := data.groups).count(None) == len(data):
        return np.arange(len(data))
    numbers: dict[Hashable, int] = {}
    named = (("frame", i) if key is None else key for i, key in enumerate(keys))
    return np.array([numbers.setdefault(key, len(numbers)) for key in named], dtype=np.int64)


def _folds(groups: np.ndarray, count: int, seed: int) -> np.ndarray:
    """Each frame's fold. The largest groups go first, each to the fold that is emptiest."""
    sizes = np.bincount(groups)
    if len(sizes) < count:
        raise InputError(
            f"data.split.folds is {count}, but there are {len(sizes)} groups or samples."
        )
    order = stream(seed, SPLIT, count).permutation(len(sizes))
    filled, fold = np.zeros(count, dtype=np.int64), np.zeros_like(sizes)
    for group in order[np.argsort(-sizes[order], kind="stable")]:
        fold[group] = filled.argmin()
        filled[fold[group]] += sizes[group]
    return fold[groups]


def _held_out(present: np.ndarray, groups: np.ndarray, share: float, seed: int) -> np.ndarray:
    """Whole groups, up to about `share` of the frames. Training keeps every element."""
    wanted = round(share * len(groups))
    _, groups, sizes = np.unique(groups, return_inverse=True, return_counts=True)
    present = present[:, present.any(axis=0)]
    carried = np.zeros((len(sizes), present.shape[1]), dtype=bool)
    frames, elements = np.nonzero(present)
    carried[groups[frames], elements] = True
    carriers, held, count = carried.sum(axis=0), np.zeros(len(sizes), dtype=bool), 0
    order = stream(seed, SPLIT).permutation(len(sizes))
    # A group that would more than double the share is the last resort.
    for group in order[np.argsort(np.where(sizes > 2 * wanted, sizes, 0)[order], kind="stable")]:
        if count >= wanted:
            break
        fits = not count or count + sizes[group] <= 2 * wanted
        if fits and (carriers > carried[group]).all():
            carriers -= carried[group]
            held[group], count = True, count + sizes[group]
    return held[groups]


def _torn_groups(data: Structures, parts: Parts, groups: np.ndarray) -> list[Finding]:
    trained = set(groups[parts["train"]].tolist())
    return [
        finding("split-leak", f"this {name} frame's group is also in training", data.origin(i))
        for name, part in parts.items()
        for i in part.tolist()
        if name != "train" and groups[i] in trained
    ]


def listed(data: Structures, path: Path) -> tuple[Parts, list[Finding]]:
    """The parts that a file gives, by the samples' ids or else by their rows."""
    part_of = _entries(path)
    # Ids that repeat, such as a trajectory's number, can look like some of the rows.
    names = max(data.ids, _rows(data), key=lambda names: len(part_of.keys() & set(names)))
    if part_of.keys().isdisjoint(names):
        raise InputError(f"{path} names no sample of the data. {_example(data)}")
    found = np.array([part_of.get(name or "", "") for name in names])
    findings = []
    if absent := part_of.keys() - set(names):
        message = f"{len(absent):,} ids, such as {min(absent)!r}, are of no usable sample"
        findings.append(finding("split-unmatched", message, str(path)))
    if len(unlisted := np.flatnonzero(found == "")):
        first = data.origin(unlisted[0])
        message = f"{len(unlisted):,} samples, such as {first}, are in no part, and are not used"
        findings.append(finding("split-unmatched", message, str(path)))
    parts = {name: np.flatnonzero(found == name) for name in dict.fromkeys(part_of.values())}
    return parts, findings


def part_named(name: str, where: object) -> str:
    if (part := _PARTS.get(name.strip().lower())) is None:
        hint = suggest(name, ("train", "valid", "test"))
        raise InputError(f"{where} names the part {name!r:.40}. {hint}")
    return part


def _entries(path: Path) -> dict[str, str]:
    """Each id's part, from lists by part or from rows of an id and a part."""
    if path.suffix.lower() in (".json", ".yaml", ".yml"):
        lists = formats.read_split(read_document(path), path)
        for key, ids in lists.items():
            if not isinstance(ids, list):
                raise InputError(f"{path}: {key} is {ids!r:.40}. Give a list of ids for each part.")
        pairs = [
            (str(name), part_named(str(key), path)) for key, ids in lists.items() for name in ids
        ]
    else:
        pairs = _table_entries(read_rows(path), path)
    part_of: dict[str, str] = {}
    for name, part in pairs:
        if part_of.setdefault(name.strip(), part) != part:
            raise InputError(f"{path} has {name!r:.40} in {part_of[name.strip()]} and in {part}.")
    return part_of


def _table_entries(rows: Sequence[Sequence[str]], path: Path) -> list[tuple[str, str]]:
    def has_part(row: Sequence[str]) -> bool:
        return any(cell.strip().lower() in _PARTS for cell in row)

    rows = rows[next((n for n, row in enumerate(rows) if has_part(row)), 0) :]  # past any header
    if not rows or any(len(row) != 2 for row in rows):
        odd = next((row for row in rows if len(row) != 2), "")
        raise InputError(
            f"{path} has the row {odd!r:.60}. Each row is an id and train, valid or test."
        )
    part = int(has_part(rows[0][1:]))
    return [(row[1 - part], part_named(row[part], path)) for row in rows]


def _rows(data: Structures) -> list[str | None]:
    """A frame's index. With several files, FILE[INDEX], by the path from their common folder."""
    rows = data.index_in_file.tolist()
    if len(data.files) < 2:
        return list(map(str, rows))
    paths = [Path(file or "").absolute() for file in data.files]
    common = os.path.commonpath([path.parent for path in paths])
    names = [str(path.relative_to(common)) for path in paths]
    return [f"{names[k]}[{row}]" for k, row in zip(data.file_index.tolist(), rows, strict=True)]


def _names(data: Structures) -> list[str | None]:
    unique = None not in data.ids and len(set(data.ids)) == len(data)
    return data.ids if unique else _rows(data)


def _example(data: Structures) -> str:
    return f"The first sample is called {_names(data)[0]!r}." if data else ""


def record(data: Structures, parts: Mapping[str, np.ndarray]) -> str:
    """The text of a split file."""
    names = _names(data)
    lists = {name: [names[i] for i in part.tolist()] for name, part in parts.items()}
    return json.dumps(stamp("split") | lists) + "\n"
