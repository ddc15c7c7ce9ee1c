"""How one layer of settings goes over another. A layer is a mapping of dotted keys."""

from collections.abc import Iterator, Mapping
from copy import deepcopy
from typing import Any

from pydantic import BaseModel

from trainkeel.api.sections import CONFIGS
from trainkeel.base.settings import assign, lookup
from trainkeel.interop.deepmd_keys import Input
from trainkeel.interop.deepmd_layout import spellings

Layer = dict[str, Any]

#: The keys of a group are ways to say one thing, so a higher layer's displaces a lower one's.
_RIVALS = (
    ("train.steps", "train.epochs"),
    ("schedule.final_lr", "schedule.final_ratio"),
    ("schedule.warmup_steps", "schedule.warmup_ratio"),
    ("schedule.half_period", "schedule.half_period_epochs"),
    ("data.split.file", "data.split.folds"),
    ("data.keys.state", "data.keys.fidelity", "data.fidelity"),
    (*spellings("training.numb_steps"), *spellings("training.numb_epoch")),
    ("learning_rate.stop_lr", "learning_rate.stop_lr_ratio"),
    ("learning_rate.warmup_steps", "learning_rate.warmup_ratio"),
)


def _sections(kind: type[BaseModel], prefix: str = "") -> Iterator[str]:
    for name, field in kind.model_fields.items():
        if isinstance(field.annotation, type) and issubclass(field.annotation, BaseModel):
            yield prefix + name
            yield from _sections(field.annotation, f"{prefix}{name}.")


_SECTIONS = {*_sections(Input), *(name for kind in CONFIGS.values() for name in _sections(kind))}


def as_layer(tree: Mapping[str, Any], prefix: str = "") -> Layer:
    """Spell out each section key by key. Any other mapping, such as `model.heads`, is one value."""
    layer: Layer = {}
    for name, value in tree.items():
        key = f"{prefix}{name}"
        if key in _SECTIONS and isinstance(value, Mapping) and value:
            layer |= as_layer(value, f"{key}.")
        else:
            layer[key] = value
    return layer


def rivals(key: str) -> list[str]:
    """List the keys that say the same thing as `key` in another way."""
    return [other for group in _RIVALS if key in group for other in group if other != key]


def is_set(value: Any) -> bool:
    """Tell a value from null and an empty list, which displace no rival."""
    return bool(value) if isinstance(value, list) else value is not None


def remove(tree: Mapping[str, Any], key: str) -> Any:
    """Take a dotted key out of the tree, and return its value or None."""
    path, _, leaf = key.rpartition(".")
    section = lookup(tree, path) if path else tree
    return section.pop(leaf, None) if isinstance(section, dict) else None


def put_over(tree: dict[str, Any], layer: Mapping[str, Any]) -> Layer:
    """Write a layer over the tree, and return the rival settings that it displaced."""
    displaced: Layer = {}
    for key, value in layer.items():
        for rival in rivals(key) if is_set(value) else ():
            if not is_set(layer.get(rival)) and (old := remove(tree, rival)):
                displaced[rival] = old
        assign(tree, key, value)
    return displaced


def put_under(tree: dict[str, Any], layer: Mapping[str, Any]) -> Layer:
    """Fill in the keys that the tree leaves open, and return those."""
    filled = {
        key: deepcopy(value)
        for key, value in layer.items()
        if key not in _SECTIONS  # an empty one
        and lookup(tree, key, ...) is ...
        and not any(is_set(lookup(tree, rival)) for rival in rivals(key))
    }
    for key, value in filled.items():
        assign(tree, key, value)
    return filled


def spelt_out(layer: Mapping[str, Any]) -> str:
    """List settings for a message."""
    return ", ".join(f"{key}={value}" for key, value in layer.items())
