"""The whole config, assembled from a file, flags and `--set`."""

import os
import re
from collections.abc import Mapping
from contextlib import suppress
from copy import deepcopy
from pathlib import Path
from typing import Any

from trainkeel.api.defaults import defaults_for
from trainkeel.api.models import name_of, open_model
from trainkeel.api.paths import local, locate_paths
from trainkeel.api.sections import Config, config_class, known_name
from trainkeel.api.targets import default_model, inherit_targets, settle_targets
from trainkeel.atoms.readers import is_table_json
from trainkeel.base.documents import read_document
from trainkeel.base.errors import InputError
from trainkeel.base.remote import is_url
from trainkeel.base.settings import assign, lookup, parse
from trainkeel.genome.losses import READS
from trainkeel.interop import baskerville_params as baskerville
from trainkeel.interop import deepmd_input as deepmd

ConfigSource = str | os.PathLike[str] | Mapping[str, Any] | None

_DIALECTS = (
    (deepmd.is_deepmd_input, deepmd.is_deepmd_key, deepmd.translate),
    (baskerville.is_baskerville_params, baskerville.is_baskerville_key, baskerville.translate),
)
#: Setting one of a pair takes the place of the other.
_RIVALS = {
    "train.steps": "train.epochs",
    "schedule.final_lr": "schedule.final_ratio",
    "schedule.warmup_steps": "schedule.warmup_ratio",
    "schedule.half_period": "schedule.half_period_epochs",
    "training.numb_steps": "training.numb_epoch",
    "learning_rate.stop_lr": "learning_rate.stop_lr_ratio",
    "learning_rate.warmup_steps": "learning_rate.warmup_ratio",
}
_RIVALS |= {b: a for a, b in _RIVALS.items()}


def assemble(source: ConfigSource, settings: Mapping[str, Any], resumed: Any = None) -> Config:
    """`settings` has dotted keys, and wins over the source.

    A resumed run gives its `model` section, as the model that it began from may be gone.
    """
    settings = dict(settings)
    folder: Path | str
    if isinstance(source, str | os.PathLike):
        if Path(source).is_dir():
            raise InputError(f"{source} is a folder, not a config. Give data with --data.")
        name, tree = str(source), read_document(Path(local(source)))
        folder = name.rpartition("/")[0] if is_url(name) else Path(source).parent
    else:
        name, folder, tree = "config", Path(), deepcopy(dict(source or {}))

    keeps_its_own = deepmd.is_deepmd_input(tree)
    for is_theirs, is_their_key, translate in _DIALECTS:
        if is_theirs(tree):
            _override(tree, {key: settings.pop(key) for key in list(settings) if is_their_key(key)})
            tree = translate(tree, name)
    if isinstance(tree.get("model"), str):
        tree["model"] = {"name": tree["model"]}
    locate_paths(tree, folder)

    _drop_replaced(tree, settings)
    _override(tree, settings)
    baskerville.widen_epsilon(tree, settings)
    if _name_model(tree, resumed) != "seqnn":
        if had := _start_targets(tree, resumed):
            inherit_targets(tree, had)
        settle_targets(tree)
    for key, value in () if keeps_its_own else defaults_for(tree).items():
        if all(lookup(tree, rival, ...) is ... for rival in (key, _RIVALS.get(key, key))):
            assign(tree, key, value)
    return parse(
        config_class(tree["model"]), tree, f"{name} with the options given" if settings else name
    )


def _drop_replaced(tree: dict[str, Any], settings: Mapping[str, Any]) -> None:
    """With another schedule, optimizer or loss, the keys of the old one would be refused."""

    def changes(key: str, default: str) -> bool:
        return settings.get(key, old := lookup(tree, key, default)) != old

    if changes("schedule.name", "exponential"):
        tree["schedule"] = {}
    stale = []
    if changes("optimizer.name", "adam"):
        adam = ["optimizer.beta1", "optimizer.beta2", "optimizer.epsilon"]
        stale += adam if settings["optimizer.name"] == "sgd" else ["optimizer.momentum"]
        stale += ["optimizer.convention"] * (settings["optimizer.name"] == "soap")
    if changes("loss.kind", ""):
        read = READS.get(str(settings["loss.kind"]), ())
        stale += [f"loss.{key}" for keys in READS.values() for key in keys if key not in read]
    for key in stale:
        _remove(tree, key)


def _remove(tree: dict[str, Any], key: str) -> None:
    section, _, leaf = key.partition(".")
    if isinstance(tree.get(section), dict):
        tree[section].pop(leaf, None)


def _name_model(tree: dict[str, Any], resumed: Any) -> str:
    name, init = lookup(tree, "model.name"), lookup(tree, "train.init")
    if name is None and lookup(tree, "model.trunk"):
        name = "seqnn"
    if name is None and isinstance(init, str):
        name = resumed["name"] if resumed else name_of(init)
    assign(tree, "model.name", name := known_name(name or default_model(tree)))
    return name


def _start_targets(tree: Mapping[str, Any], resumed: Any) -> list[str]:
    if isinstance(init := lookup(tree, "train.init"), str) and tree["model"]["name"] != "deeppot":
        with suppress(InputError):  # said later, unless there is a run to resume
            return list((resumed or dict(open_model(init).model.config)).get("targets", []))
    return []


def is_config(path: Path) -> bool:
    """Whether a path given to `check` is a config and not data, told by how it begins."""
    if not path.is_file() or is_table_json(path):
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
            _remove(tree, rival)
        assign(tree, key, value)
