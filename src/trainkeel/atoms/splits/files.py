"""Split files: those that users give, and the one in which a run records its own parts."""

import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from trainkeel.atoms.checks.codes import finding
from trainkeel.atoms.readers import read_rows
from trainkeel.atoms.structures import Structures
from trainkeel.base import formats, inputs
from trainkeel.base.documents import read_document
from trainkeel.base.errors import InputError, suggest
from trainkeel.base.findings import Finding
from trainkeel.base.migrations import stamp

#: A split lists every sample, so it may be far larger than a config.
_MOST_BYTES = 2**30
#: Each part's indices into the data.
Parts = dict[str, np.ndarray]

_PARTS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("valid", "val", "validation", "dev"), "valid"),
    **dict.fromkeys(("test", "testing"), "test"),
}


def listed(data: Structures, path: Path) -> tuple[Parts, list[Finding]]:
    """The parts that a file gives, by the samples' ids or else by their rows."""
    inputs.note(path)
    part_of = _entries(path)
    found = _look_up(data, part_of)
    if (found == "").all():
        raise InputError(f"{path} names no sample of the data. {example(data)}")
    findings = []
    if absent := part_of.keys() - {*data.ids, *_rows(data)}:
        message = f"{len(absent):,} ids, such as {min(absent)!r}, are of no usable sample"
        findings.append(finding("split-unmatched", message, str(path)))
    if len(unlisted := np.flatnonzero(found == "")):
        first = data.origin(unlisted[0])
        message = f"{len(unlisted):,} samples, such as {first}, are in no part, and are not used"
        findings.append(finding("split-unmatched", message, str(path)))
    parts = {name: np.flatnonzero(found == name) for name in dict.fromkeys(part_of.values())}
    return parts, findings


def _look_up(data: Structures, part_of: Mapping[str, str]) -> np.ndarray:
    """(frames,): each frame's part, or an empty text."""
    # Ids that repeat, such as a trajectory's number, can look like some of the rows.
    names = max(data.ids, _rows(data), key=lambda names: len(part_of.keys() & set(names)))
    return np.array([part_of.get(name or "", "") for name in names], dtype=str)


def recorded(data: Structures, lists: Mapping[str, Sequence[str]]) -> Parts | None:
    """The parts that a run recorded, if this is its data, also under other file names."""
    part_of = {name: part for part, names in lists.items() for name in names}
    theirs = dict.fromkeys(name.rpartition("[")[0] for name in part_of)
    ours = dict.fromkeys(str(name).rpartition("[")[0] for name in _rows(data))
    gone, new = [f for f in theirs if f not in ours], [f for f in ours if f not in theirs]
    if len(data.files) > 1 and len(gone) == len(new) and "" not in gone:
        renamed = dict(zip(gone, new, strict=True))
        pieces = ((name.rpartition("["), part) for name, part in part_of.items())
        part_of = {f"{renamed.get(file, file)}[{row}": part for (file, _, row), part in pieces}
    found = _look_up(data, part_of)
    if np.count_nonzero(found != "") != len(part_of):
        return None
    return {part: np.flatnonzero(found == part) for part in lists}


def read(path: Path) -> dict[str, Any]:
    """A split file in JSON or YAML: a list of names for each part and, of a run's own, `used`."""
    return formats.read_split(read_document(path, _MOST_BYTES), path)


def part_named(name: str, where: object) -> str:
    if (part := _PARTS.get(name.strip().lower())) is None:
        hint = suggest(name, ("train", "valid", "test"))
        raise InputError(f"{where} names the part {name!r:.40}. {hint}")
    return part


def _entries(path: Path) -> dict[str, str]:
    """Each id's part, from lists by part or from rows of an id and a part."""
    if path.suffix.lower() in (".json", ".yaml", ".yml"):
        lists = {key: ids for key, ids in read(path).items() if key != "used"}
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


def example(data: Structures) -> str:
    return f"The first sample is called {_names(data)[0]!r}." if data else ""


def text_of(data: Structures, parts: Mapping[str, np.ndarray], used: Sequence[str]) -> str:
    """The text of a run's split file. `used` is as `Selection.letters` gives it."""
    names = _names(data) if parts else []
    lists = {name: [names[i] for i in part.tolist()] for name, part in parts.items()}
    return json.dumps(stamp("split") | lists | {"used": used}) + "\n"
