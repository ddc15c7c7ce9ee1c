"""The whole config, assembled from a file, flags and `--set`."""

import glob
import os
from collections.abc import Mapping
from copy import deepcopy
from pathlib import Path
from typing import Any

from pydantic import Field

from trainkeel.atoms.config import DataConfig, LossConfig
from trainkeel.atoms.models.deeppot_config import DeepPotConfig
from trainkeel.base.documents import read_document
from trainkeel.base.errors import InputError
from trainkeel.base.settings import Section, assign, parse
from trainkeel.engine.config import EngineConfig
from trainkeel.interop.deepmd_input import is_deepmd_input, is_deepmd_key, translate

ConfigSource = str | os.PathLike[str] | Mapping[str, Any] | None

#: Setting one of a pair takes the place of the other.
_RIVALS = {
    "train.steps": "train.epochs",
    "schedule.final_lr": "schedule.final_ratio",
    "schedule.warmup_steps": "schedule.warmup_ratio",
}
_RIVALS |= {b: a for a, b in _RIVALS.items()}


class CheckConfig(Section):
    enabled: bool = True
    """Off (`--no-check`), only frames that cannot be used at all are left out."""
    strict: bool = False
    """Refuse the data if any sample has an error."""
    max_left_out: float = Field(0.05, ge=0, le=1)
    """Refuse the data if more than this share of it has errors."""


class Config(EngineConfig):
    model: DeepPotConfig = DeepPotConfig()
    data: DataConfig = DataConfig()
    loss: LossConfig = LossConfig()
    check: CheckConfig = CheckConfig()


def assemble(source: ConfigSource, settings: Mapping[str, Any]) -> Config:
    """`settings` has dotted keys, and wins over the source."""
    settings = dict(settings)
    if isinstance(source, str | os.PathLike):
        if Path(source).is_dir():
            raise InputError(f"{source} is a folder, not a config. Give data with --data.")
        name, folder, tree = str(source), Path(source).parent, read_document(Path(source))
    else:
        name, folder, tree = "config", Path(), deepcopy(dict(source or {}))

    if is_deepmd_input(tree):
        for key in [key for key in settings if is_deepmd_key(key)]:
            assign(tree, key, settings.pop(key))
        tree = translate(tree, name)
    elif isinstance(tree.get("model"), dict) and "trunk" in tree["model"]:
        raise InputError(f"{name} is a Baskerville params.json, which is not supported yet.")
    if isinstance(tree.get("model"), str):
        tree["model"] = {"name": tree["model"]}
    _locate_paths(tree, folder)

    if "schedule.name" in settings and settings["schedule.name"] != _schedule_name(tree):
        tree["schedule"] = {}  # the other schedule's keys would be refused
    for key, value in settings.items():
        if (rival := _RIVALS.get(key)) and rival not in settings:
            section, _, leaf = rival.partition(".")
            if isinstance(tree.get(section), dict):
                tree[section].pop(leaf, None)
        assign(tree, key, value)
    return parse(Config, tree, f"{name} with the options given" if settings else name)


def _schedule_name(tree: Mapping[str, Any]) -> Any:
    schedule = tree.get("schedule")
    return schedule.get("name", "exponential") if isinstance(schedule, dict) else None


def _locate_paths(tree: dict[str, Any], folder: Path) -> None:
    for section, key in (("data", "train"), ("data", "valid"), ("train", "init")):
        if isinstance(tree.get(section), dict) and (paths := tree[section].get(key)):
            many = isinstance(paths, list | tuple)
            tree[section][key] = (
                [_locate(p, folder) for p in paths] if many else _locate(paths, folder)
            )


def _locate(path: Any, folder: Path) -> Any:
    """Relative to the config, or failing that to the working directory."""
    if not isinstance(path, str | os.PathLike):
        return path  # refused later, with its key
    file, mark, group = os.fspath(Path(path).expanduser()).partition("#")
    beside = folder / file
    # Shortening `a/../b` is wrong if `a` is a link.
    if (short := Path(os.path.normpath(beside))).resolve() == beside.resolve():
        beside = short
    found = next((p for p in (beside, Path(file)) if p.exists() or glob.glob(str(p))), beside)  # noqa: PTH207
    return f"{found}{mark}{group}"


def portable(config: Config) -> Config:
    """With absolute paths, so that the copy in the run folder works from anywhere."""
    data = {
        k: [str(Path(p).absolute()) for p in getattr(config.data, k)] for k in ("train", "valid")
    }
    init = config.train.init and str(Path(config.train.init).resolve())
    return config.model_copy(
        update={
            "data": config.data.model_copy(update=data),
            "train": config.train.model_copy(update={"init": init}),
        }
    )
