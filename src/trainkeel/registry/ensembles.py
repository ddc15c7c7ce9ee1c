"""Several models that are used together, such as the runs `seed-N` in an ensemble's folder."""

import re
from collections.abc import Sequence

from trainkeel.base.errors import InputError
from trainkeel.base.paths import expanded, split_head
from trainkeel.engine.run_folder import BEST
from trainkeel.registry.models import find_model


def members(model: str) -> list[str]:
    """List the runs in an ensemble's folder, by seed. Any other model stands for itself."""
    return list(by_seed(model).values()) or [model]


def by_seed(model: str) -> dict[int, str]:
    """Give the members of an ensemble, each with any head that `model` names."""
    path, head = split_head(model)
    folder = expanded(path)
    if not folder.is_dir() or (folder / BEST).exists():
        return {}
    runs = {int(p.name[5:]): p for p in folder.iterdir() if re.fullmatch(r"seed-\d+", p.name)}
    return {seed: f"{runs[seed]}#{head}" if head else str(runs[seed]) for seed in sorted(runs)}


def require_distinct(models: Sequence[object]) -> None:
    """Refuse a path that names the same model as another one does."""
    paths = [model for model in models if isinstance(model, str) and len(models) > 1]
    files = [(find_model(path)[0].resolve(), split_head(path)[1]) for path in paths]
    if twice := [file for file, head in files if files.count((file, head)) > 1]:
        raise InputError(f"{twice[0]} is named twice, which would understate the deviation.")
