"""The version of each stored format, and the steps that bring an older one up to date.

To change a format, append a step to its list in `STEPS`. That raises its version. Then store
a sample of the new version with `tests/fixtures/write_run.py`.
"""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from trainkeel.base.errors import InputError

#: What a file holds. It is not validated until its reader has seen it.
Tree = dict[str, Any]


def _model_2(model: Tree) -> Tree:
    """What a model knew of its data moves into its record."""
    record: Tree = {key: model.pop(key) for key in ("data", "tracks") if key in model}
    if "tracks" in record:
        record["loss"] = model["loss"]
    return model | {"record": record}


def _checkpoint_2(checkpoint: Tree) -> Tree:
    """Its best models become version 2, and it gains what an extension needs."""
    checkpoint["finished_at"] = None
    checkpoint["identity"]["settings_version"] = 1
    best = checkpoint["best"]
    best["models"] = {head: _model_2(model) for head, model in best["models"].items()}
    best["marks"] = {head: model["score"] for head, model in best["models"].items()}
    return checkpoint


#: For each format, the steps from version 1 to 2, from 2 to 3, and so on.
STEPS: dict[str, list[Callable[[Tree], Tree]]] = {
    "bundle": [],
    "checkpoint": [_checkpoint_2],
    "findings": [],
    "given": [],
    "guard": [],
    "incident": [],
    "model": [_model_2],
    "review": [],
    "run": [],
    "settings": [],
    "split": [],
    "steps": [],
    "versions": [],
}


def stamp(kind: str) -> Tree:
    """Give the two keys that every stored format starts with."""
    return {"format": f"trainkeel.{kind}", "version": len(STEPS[kind]) + 1}


def version_of(kind: str, header: Mapping[str, Any], source: Path | str) -> int:
    """Read the version in a stamp. Another format, or a version from the future, is refused."""
    present = stamp(kind)
    if header.get("format") != present["format"]:
        found = header.get("format", "another kind of file")
        raise InputError(f"{source} is not a trainkeel {kind}: it is {found}.")
    version = header.get("version")
    if not isinstance(version, int) or version < 1:
        raise InputError(f"{source} is damaged: its version is {version!r:.40}.")
    if version > present["version"]:
        raise InputError(
            f"{source} has {kind} format {version}, and this trainkeel reads up to "
            f"{present['version']}. Upgrade trainkeel."
        )
    return version


def upgrade(kind: str, content: Tree, version: int) -> Tree:
    """Bring `content` from its version to the present one. It may be changed in place."""
    for step in STEPS[kind][version - 1 :]:
        content = step(content)
    return content
