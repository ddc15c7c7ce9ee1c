"""The paths in a config: finding them, and making them work from anywhere."""

import glob
import os
from collections.abc import Callable, Container, Sequence
from pathlib import Path

from trainkeel.base.paths import split_group, split_head
from trainkeel.base.remote import is_url
from trainkeel.base.settings import Tree, assign, lookup
from trainkeel.base.storage import fetch
from trainkeel.registry.catalog import specs
from trainkeel.registry.sections import Config

#: The keys that hold a path in a source of genome data. All but the first may stand in `data` too.
PATH_KEYS = ("path", "fasta", "intervals", "blacklist", "unmappable", "cache")
_KEYS = (
    "data.train",
    "data.valid",
    "data.split.file",
    "data.replay.files",
    "train.init",
    "transfer.params",
    *(f"data.{key}" for key in PATH_KEYS[1:]),
)
#: What only the start of a run reads.
_START_KEYS = ("train.init", "data.replay.files")
#: What is read from beside a model file in a run folder.
_RUN_SIDECARS = {"*.safetensors": ("split-used.json", "best-*.safetensors")}


def locate_paths(tree: Tree, folder: Path | str) -> None:
    """Make a config's paths relative to its `folder`, which is text only if it is a URL."""
    _map_paths(tree, lambda path: _locate(path, folder))


def local(path: str | os.PathLike[str]) -> str:
    """Download a URL into the cache, and give the path of that copy. A local path stays."""
    if not (isinstance(path, str) and is_url(path)):
        return os.fspath(path)
    return str(fetch(path, [_RUN_SIDECARS, *(spec.upstream.sidecars for spec in specs())]))


def fetched(config: Config, with_start: bool = True) -> Config:
    """Replace each URL by its local copy. A resumed run does not need its starting model."""
    tree = config.model_dump(exclude_unset=True)
    _map_paths(tree, local, [key for key in _KEYS if with_start or key not in _START_KEYS])
    return type(config).model_validate(tree)


def portable(config: Config, given: Config, in_memory: Container[str] = ()) -> Config:
    """Put back the paths as `given`, but absolute, so that the run's copy works from anywhere."""
    tree, paths = config.model_dump(), given.model_dump()
    for key in (key for key in _KEYS if lookup(paths, key)):
        assign(tree, key, lookup(paths, key))
    _map_paths(
        tree, lambda p: p if p in in_memory or is_url(p) else str(_under(Path.cwd(), _expand(p)))
    )
    return type(config).model_validate(tree)


def _map_paths(tree: Tree, function: Callable[[str], str], keys: Sequence[str] = _KEYS) -> None:
    def mapped(node: object) -> object:
        if isinstance(node, list | tuple):
            return list(map(mapped, node))
        if isinstance(node, dict):  # a genome's source
            return {key: mapped(v) if key in PATH_KEYS else v for key, v in node.items()}
        # Anything else is refused later, with its key.
        return function(os.fspath(node)) if isinstance(node, str | os.PathLike) else node

    for key in keys:
        paths = lookup(tree, key)
        if key == "train.init" and isinstance(paths, str) and (parts := split_head(paths))[1]:
            assign(tree, key, f"{function(parts[0])}#{parts[1]}")
        elif paths:
            assign(tree, key, mapped(paths))


def _locate(path: str, folder: Path | str) -> str:
    """Find a path relative to the config's folder, or failing that to the working directory."""
    if is_url(path):
        return path
    if isinstance(folder, str):
        protocol, _, base = folder.partition("://")
        remote = f"{protocol}://{os.path.normpath(Path(base, path))}"
        return _expand(path) if Path(_expand(path)).is_absolute() else remote
    file, group = split_group(_expand(path), (folder, Path()))
    beside = _under(folder, file)
    # Shortening `a/../b` is wrong if `a` is a link.
    if (short := Path(os.path.normpath(beside))).resolve() == beside.resolve():
        beside = short
    found = next((p for p in (beside, Path(file)) if p.exists() or glob.glob(str(p))), beside)  # noqa: PTH207
    return f"{found}#{group}" if group else str(found)


def _expand(path: str) -> str:
    return os.path.expanduser(path)  # noqa: PTH111 (pathlib's raises for an unknown user)


def _under(folder: Path, name: str) -> Path:
    """If `name` is a pattern, the folder's own name must not become part of it."""
    is_pattern = glob.has_magic(name) and not (folder / name).exists()
    return Path(glob.escape(str(folder)) if is_pattern else folder, name)
