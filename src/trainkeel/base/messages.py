"""What ranks send each other: tensors and JSON, never a pickle.

A message holds dicts, lists, tuples, tensors, arrays, scalars and paths, and trainkeel's own
records (dataclasses, named tuples and config sections). Reading one builds no other class.
"""

import json
import re
from collections import OrderedDict
from collections.abc import Mapping
from dataclasses import fields, is_dataclass
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
import torch
from pydantic import BaseModel
from safetensors.torch import load, save
from torch import Tensor

from trainkeel.base import tensorfile

#: The keys that mark what JSON has no type for.
_RECORD, _PATH = "trainkeel.record", "trainkeel.path"
_OWN_MODULE = re.compile(r"trainkeel(\.[a-z]\w*)+")
_LENGTH = 8  # bytes that give the length of the JSON


def dumps(value: object) -> bytes:
    """Serialise a value.

    Raises:
        TypeError: It holds an object of another class.
    """
    outline, tensors = tensorfile.split(_spelt_out(value))
    text = json.dumps(outline).encode()
    return len(text).to_bytes(_LENGTH, "little") + text + (save(tensors) if tensors else b"")


def loads(message: bytes) -> Any:
    """Give the value that `dumps` serialised, with its tensors on the CPU."""
    end = _LENGTH + int.from_bytes(message[:_LENGTH], "little")
    tensors = load(message[end:]) if len(message) > end else {}
    return _rebuilt(tensorfile.join(json.loads(message[_LENGTH:end]), tensors.__getitem__))


def is_sendable(tree: Any, *, exactly: bool = False) -> bool:
    """Tell whether a user's data can be sent.

    A user's own kind of mapping or tuple arrives as a plain one, and a sparse tensor as a dense
    one. With `exactly`, that does not count.
    """
    if isinstance(tree, Tensor):
        is_dense = type(tree) is Tensor and tree.layout == torch.strided
        return not tree.is_nested and (is_dense or not exactly)
    if isinstance(tree, np.ndarray):
        return tree.dtype.kind in "biuf" and tree.dtype.isnative
    if isinstance(tree, Mapping | list | tuple):
        items = [*tree, *tree.values()] if isinstance(tree, Mapping) else tree
        is_plain = type(tree) in (dict, OrderedDict, list, tuple)
        return (is_plain or not exactly) and all(is_sendable(x, exactly=exactly) for x in items)
    if isinstance(tree, np.integer | np.floating | np.bool_):
        return not exactly
    return tree is None or type(tree) in (bool, int, float, str)


def _is_record(kind: object) -> bool:
    if not isinstance(kind, type) or not _OWN_MODULE.fullmatch(kind.__module__):
        return False
    return is_dataclass(kind) or issubclass(kind, BaseModel) or hasattr(kind, "_fields")


def _spelt_out(node: Any) -> Any:
    """Replace each record by a dict of its class's name and its fields."""
    if _is_record(kind := type(node)):
        given = None
        if isinstance(node, BaseModel):
            values, given = dict(node), sorted(node.model_fields_set)
        elif isinstance(node, tuple):
            values = dict(zip(kind._fields, node, strict=True))
        else:
            values = {field.name: getattr(node, field.name) for field in fields(node)}
        return {_RECORD: [kind.__module__, kind.__name__, _spelt_out(values), given]}
    if isinstance(node, Path):
        return {_PATH: str(node)}
    if isinstance(node, Mapping):
        return {key: _spelt_out(value) for key, value in node.items()}
    if isinstance(node, list | tuple):
        items = [_spelt_out(item) for item in node]
        return items if isinstance(node, list) else tuple(items)
    return node


def _rebuilt(node: Any) -> Any:
    if isinstance(node, list | tuple):
        return type(node)(map(_rebuilt, node))
    if not isinstance(node, dict):
        return node
    if _PATH in node:
        return Path(node[_PATH])
    if _RECORD not in node:
        return {key: _rebuilt(value) for key, value in node.items()}
    module, name, values, given = node[_RECORD]
    kind = vars(import_module(module)).get(name) if _OWN_MODULE.fullmatch(module) else None
    if kind is None or not _is_record(kind):
        raise ValueError(f"a message names {module}.{name}, which is none of trainkeel's records")
    if issubclass(kind, BaseModel):
        return kind.model_construct(set(given), **_rebuilt(values))
    return kind(**_rebuilt(values))
