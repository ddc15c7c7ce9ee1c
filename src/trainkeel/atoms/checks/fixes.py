"""The `data.units` settings that a finding suggests, which change only the frames at fault."""

import os
from collections.abc import Mapping
from typing import Any

import numpy as np

from trainkeel.atoms.checks.table import FrameTable
from trainkeel.atoms.config import FileUnits, Units
from trainkeel.atoms.structures import Structures
from trainkeel.atoms.units import Declaration, matches_file

#: New values for some fields of a `Declaration`, as a user would set them before validation.
Change = Mapping[str, Any]

_MAX_KEY = 20_000  # characters; a shell takes about six times as many in one word


def suggest_settings(table: FrameTable, frames: np.ndarray, change: Change) -> Mapping[str, object]:
    """Give the settings, by dotted key, that apply a change to these frames and no others.

    For all of the data they are plain keys. Otherwise they are entries in `data.units.files`,
    beside those that the user has. There are none if the frames are in memory and cannot be named,
    or are too scattered to list.
    """
    data, units = table.data, table.data.read_as["units"]
    files, first = np.unique(data.file_index[frames], return_index=True)
    declared = [table.declaration(i) for i in frames[first]]
    change = {k: v for k, v in change.items() if any(getattr(d, k) != v for d in declared)}
    if not change:
        return {}
    entries = {key: dict(entry) for key, entry in units.get("files", {}).items()}
    overridden = {key for entry in entries.values() for key in entry}
    # A plain key also makes the units that a model has recorded apply to every format.
    general = Declaration(**{k: v for k, v in units.items() if k in FileUnits.model_fields})
    is_general = "formats" not in units or all(d == general for d in declared)
    plain = change.keys() <= Units.model_fields.keys() - overridden and is_general
    if plain and len(frames) == len(data) and not (table.is_part or data.read_as["own_units"]):
        return {f"data.units.{key}": value for key, value in change.items()}
    for k in files:
        in_file, name = frames[data.file_index[frames] == k], data.files[k]
        if name is None or len(key := _path(name, data) + _selector(data, in_file)) > _MAX_KEY:
            return {}
        entries.setdefault(key, {}).update(change)
    return {"data.units.files": entries}


def _path(file: str, data: Structures) -> str:
    """Name a file as it was given, unless that is also the end of another file's path."""
    ambiguous = any(f and f.endswith(f"/{file}") and matches_file(file, f) for f in data.files)
    return os.path.abspath(file) if ambiguous else file  # noqa: PTH100


def _selector(data: Structures, frames: np.ndarray) -> str:
    """Select some frames of one file, as `@bulk,slab` by `config_type` or else as `@0:10,12`."""
    whole = np.flatnonzero(data.file_index == data.file_index[frames[0]])
    if len(frames) == len(whole):
        return ""
    kinds = {data.kinds[i] for i in frames.tolist()}
    are_names = all(kind and kind.isidentifier() for kind in kinds)
    if are_names and len(frames) == sum(data.kinds[i] in kinds for i in whole.tolist()):
        return "@" + ",".join(sorted(map(str, kinds)))
    indices = np.unique(data.index_in_file[frames])
    runs = np.split(indices, np.flatnonzero(np.diff(indices) > 1) + 1)
    return "@" + ",".join(f"{r[0]}:{r[-1] + 1}" if len(r) > 1 else str(r[0]) for r in runs)
