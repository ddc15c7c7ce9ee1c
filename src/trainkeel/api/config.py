"""The whole config, assembled from a file, flags and `--set`."""

import glob
import os
import re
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
    "training.numb_steps": "training.numb_epoch",
    "learning_rate.stop_lr": "learning_rate.stop_lr_ratio",
    "learning_rate.warmup_steps": "learning_rate.warmup_ratio",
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
        _override(tree, {key: settings.pop(key) for key in list(settings) if is_deepmd_key(key)})
        tree = translate(tree, name)
    elif isinstance(tree.get("model"), dict) and "trunk" in tree["model"]:
        raise InputError(f"{name} is a Baskerville params.json, which is not supported yet.")
    if isinstance(tree.get("model"), str):
        tree["model"] = {"name": tree["model"]}
    _locate_paths(tree, folder)

    if "schedule.name" in settings and settings["schedule.name"] != _schedule_name(tree):
        tree["schedule"] = {}  # the other schedule's keys would be refused
    _override(tree, settings)
    return parse(Config, tree, f"{name} with the options given" if settings else name)


def is_config(path: Path) -> bool:
    """Whether a path given to `check` is a config and not data, told by how it begins."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        head = file.read(2**14).decode(errors="ignore").replace("\0", "").lstrip("\ufeff")
    if re.search(r'"(cell|numbers|positions)"\s*:', head):  # ASE's JSON
        return False
    sections = "|".join((*Config.model_fields, "training", "learning_rate"))
    opens_json = head.lstrip().startswith(("{", "//", "/*"))
    has_section = re.search(rf"""^\s*["']?({sections})["']?\s*:""", head, re.MULTILINE)
    return opens_json or bool(has_section) or path.suffix.lower() in (".yaml", ".yml")


def _override(tree: dict[str, Any], settings: Mapping[str, Any]) -> None:
    for key, value in settings.items():
        if (rival := _RIVALS.get(key)) and rival not in settings:
            section, _, leaf = rival.partition(".")
            if isinstance(tree.get(section), dict):
                tree[section].pop(leaf, None)
        assign(tree, key, value)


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
    file, mark, group = _expand(path).partition("#")
    beside = _under(folder, file)
    # Shortening `a/../b` is wrong if `a` is a link.
    if (short := Path(os.path.normpath(beside))).resolve() == beside.resolve():
        beside = short
    found = next((p for p in (beside, Path(file)) if p.exists() or glob.glob(str(p))), beside)  # noqa: PTH207
    return f"{found}{mark}{group}"


def _expand(path: str | os.PathLike[str]) -> str:
    return os.path.expanduser(path)  # noqa: PTH111 (pathlib's raises for an unknown user)


def _under(folder: Path, name: str) -> Path:
    """If `name` is a pattern, the folder's own name must not become part of it."""
    is_pattern = glob.has_magic(name) and not (folder / name).exists()
    return Path(glob.escape(str(folder)) if is_pattern else folder, name)


def portable(config: Config) -> Config:
    """With absolute paths, so that the copy in the run folder works from anywhere."""
    data = {
        k: [str(_under(Path.cwd(), _expand(p))) for p in getattr(config.data, k)]
        for k in ("train", "valid")
    }
    init = config.train.init and str(Path(config.train.init).absolute())
    return config.model_copy(
        update={
            "data": config.data.model_copy(update=data),
            "train": config.train.model_copy(update={"init": init}),
        }
    )
