"""Keeping some of a model's weights as they are (`train.freeze`)."""

from collections.abc import Sequence
from fnmatch import fnmatchcase

from torch import nn

from trainkeel.base.console import log
from trainkeel.base.errors import InputError
from trainkeel.base.words import listing


def is_within(name: str, part: str) -> bool:
    """Tell whether a weight's dotted name has this part, in which `*` stands for any text.

    Example:
        >>> [is_within("trunk.blocks.10.bias", part) for part in ("blocks", "blocks.1", "b*.1?")]
        [True, False, True]
    """
    return fnmatchcase(f".{name}.", f"*.{part}.*")


def freeze(model: nn.Module, parts: Sequence[str]) -> None:
    """Stop training the weights in these parts, and refuse a part that has none."""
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


def _main_parts(model: nn.Module) -> list[str]:
    """List the outermost modules that have weights, level by level."""
    names = [name for name, module in model.named_modules() if name and list(module.parameters())]
    return sorted(names, key=lambda name: name.count(".")) or list(dict(model.named_parameters()))
