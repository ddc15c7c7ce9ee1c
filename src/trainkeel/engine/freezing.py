"""Keeping some of a model's weights as they are, and storing those only once in a run."""

import hashlib
from collections.abc import Callable, Collection, Sequence
from fnmatch import fnmatchcase

from torch import nn

from trainkeel.base import tensorfile
from trainkeel.base.console import log
from trainkeel.base.errors import InputError
from trainkeel.base.files import file_checksum
from trainkeel.base.settings import Tree
from trainkeel.base.words import listing
from trainkeel.engine.run_folder import FROZEN, RunFolder


def is_within(name: str, part: str) -> bool:
    """Tell whether a weight's dotted name has this part, in which `*` stands for any text.

    Example:
        >>> [is_within("trunk.blocks.10.bias", part) for part in ("blocks", "blocks.1", "b*.1?")]
        [True, False, True]
    """
    return fnmatchcase(f".{name}.", f"*.{part}.*")


def freeze(model: nn.Module, parts: Sequence[str]) -> set[str]:
    """Stop training the weights in these parts, and name them. A part that has none is refused."""
    weights = dict(model.named_parameters())
    for part in parts:
        if not (names := [name for name in weights if is_within(name, part)]):
            raise InputError(
                f"train.freeze has {part!r:.60}, which is no part of the model. "
                f"Its parts include {listing(_main_parts(model), 24)}."
            )
        for name in names:
            weights[name].requires_grad_(False)
    if parts:
        frozen = sum(weight.numel() for weight in weights.values() if not weight.requires_grad)
        total = sum(weight.numel() for weight in weights.values())
        log.info(f"{frozen:,} of {total:,} weights are frozen.")
    return {name for name in weights if any(is_within(name, part) for part in parts)}


def _main_parts(model: nn.Module) -> list[str]:
    """List the outermost modules that have weights, level by level."""
    names = [name for name, module in model.named_modules() if name and list(module.parameters())]
    return sorted(names, key=lambda name: name.count(".")) or list(dict(model.named_parameters()))


def store_frozen(model: nn.Module, names: Collection[str], folder: RunFolder) -> str | None:
    """Write the file of these weights, and give its checksum, or None if that failed."""
    weights = {name: weight for name, weight in model.state_dict().items() if name in names}
    content = tensorfile.dumps("frozen", weights)
    return hashlib.sha256(content).hexdigest() if folder.write(FROZEN, content) else None


def without_frozen(checkpoint: Tree, names: Collection[str], checksum: str) -> Tree:
    """Give a checkpoint that refers to the file of the frozen weights, in place of holding them."""
    lean = _with_weights(checkpoint, lambda own: {k: v for k, v in own.items() if k not in names})
    return lean | {"frozen": checksum}


def with_frozen(checkpoint: Tree, folder: RunFolder) -> Tree:
    """Undo `without_frozen`."""
    if not (checksum := checkpoint.get("frozen")):
        return checkpoint
    if not (path := folder.path / FROZEN).is_file() or file_checksum(path) != checksum:
        raise InputError(
            f"{path} is missing or damaged, and the checkpoints need it. Restore it, or start a "
            "new run in another folder; --init can take this run's best model."
        )
    frozen = tensorfile.load("frozen", path)
    return _with_weights(checkpoint, lambda own: frozen | own)


def _with_weights(checkpoint: Tree, change: Callable[[Tree], Tree]) -> Tree:
    best = checkpoint["best"]
    models = {name: m | {"weights": change(m["weights"])} for name, m in best["models"].items()}
    return checkpoint | {"model": change(checkpoint["model"]), "best": best | {"models": models}}
