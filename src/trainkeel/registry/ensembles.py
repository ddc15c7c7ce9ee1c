"""Several models that are used together: a list of them, or the runs in one folder."""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from trainkeel.base.console import log
from trainkeel.base.errors import InputError
from trainkeel.base.paths import expanded, split_head
from trainkeel.engine.run_folder import BEST
from trainkeel.registry.models import find_model

#: The runs of an ensemble are in folders `seed-N`, and those of a cross-validation in `fold-N`.
SEED, FOLD = "seed", "fold"
#: The spread of a result has its name, with this at the end.
STD = "_std"


def members_of(models: Any) -> list[Any]:
    """List one model or several, with each folder of runs replaced by those runs.

    A path becomes a `str`, and a model in memory stays as it is.
    """
    listed: list[Any] = []
    for model in models if isinstance(models, list | tuple) else [models]:
        listed += _members(os.fspath(model)) if isinstance(model, str | os.PathLike) else [model]
    if not listed:
        raise InputError("the list of models is empty. Give at least one.")
    _require_distinct([model for model in listed if isinstance(model, str)])
    return listed


def numbered(model: str, kind: str) -> dict[int, str]:
    """Give the runs `KIND-N` in a folder, by their number, each with any head that it names."""
    path, head = split_head(model)
    folder = expanded(path)
    if not folder.is_dir() or (folder / BEST).exists():
        return {}
    runs: dict[int, Path] = {}
    for entry in folder.iterdir():
        if found := re.fullmatch(rf"{kind}-(\d+)", entry.name):
            runs[int(found[1])] = entry
    return {n: f"{runs[n]}#{head}" if head else str(runs[n]) for n in sorted(runs)}


def mean_and_spread(each: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """Average the results that all members give, and add their standard deviations.

    Example:
        >>> {k: float(v) for k, v in mean_and_spread([{"gap": 1.0}, {"gap": 2.0}]).items()}
        {'gap': 1.5, 'gap_std': 0.5}
    """
    if len(each) == 1:
        return dict(each[0])
    shared = (name for name in each[0] if all(name in results for results in each))
    values = {name: np.array([results[name] for results in each]) for name in shared}
    means = {name: array.mean(axis=0) for name, array in values.items()}
    return means | {name + STD: array.std(axis=0) for name, array in values.items()}


def _members(model: str) -> list[str]:
    runs = [*numbered(model, SEED).values(), *numbered(model, FOLD).values()]
    if len(runs) == 1:
        log.warning("%s holds only one run, so there is no spread.", model)
    return runs or [model]


def _require_distinct(paths: Sequence[str]) -> None:
    if len(paths) < 2:
        return
    files = [(find_model(path)[0].resolve(), split_head(path)[1]) for path in paths]
    if twice := [file for file, head in files if files.count((file, head)) > 1]:
        raise InputError(f"{twice[0]} is named twice, which would understate the deviation.")
