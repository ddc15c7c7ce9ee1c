"""Telling DeePMD-kit's model files apart, and reading them without running any of their code."""

import json
import pickle
import re
import shlex
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any, Literal

import numpy as np
import torch
from google.protobuf.message import DecodeError
from torch import Tensor

from trainkeel.base.errors import InputError, suggest
from trainkeel.base.hdf5 import open_hdf5
from trainkeel.base.settings import Tree
from trainkeel.registry.weight_files import DAMAGE

Format = Literal["torch", "dp", "graph", "script", "tensorflow"]

_HEAD_BYTES = 2**20
_STORAGES = {"FloatStorage": "<f4", "DoubleStorage": "<f8"}


def file_format(path: Path) -> Format | None:
    """Identify a file by its content, whatever its suffix."""
    stem = re.sub(r"\.(index|meta|data-\d+-of-\d+)$", "", str(path))
    if Path(f"{stem}.index").is_file() and Path(f"{stem}.meta").is_file():
        return "tensorflow"  # several files, and users name any of them or their stem
    with path.open("rb") as file:
        head = file.read(_HEAD_BYTES)
    if head.startswith(b"\x89HDF"):
        try:
            with open_hdf5(path) as file:
                return "dp" if "json" in file.attrs else None
        except DAMAGE:
            return "dp"
    if head.startswith(b"PK"):
        try:
            with zipfile.ZipFile(path) as archive:
                if any("/code/__torch__/deepmd" in name for name in archive.namelist()):
                    return "script"
        except (zipfile.BadZipFile, *DAMAGE):
            return "torch"
        return "torch" if b"model_params" in head or b"atomic_model" in head else None
    # A graph is a protocol buffer, which has no signature: look for the names of its nodes.
    is_graph = head.startswith(b"\n") and re.search(b"(descrpt|model|train)_attr/", head)
    return "graph" if is_graph else None


@contextmanager
def refusing_damage(path: Path, kind: Format) -> Iterator[None]:
    """Turn a failure to read the file into advice on what to give."""
    try:
        yield
    except InputError:
        raise
    except (pickle.UnpicklingError, DecodeError, zipfile.BadZipFile, *DAMAGE) as error:
        cause = f"{type(error).__name__}: {str(error).partition('. ')[0]:.100}"
        if kind in ("graph", "script"):
            command = shlex.join(["dp", "convert-backend", str(path), str(path.with_suffix(".dp"))])
            raise InputError(
                f"{path} is cut short, or is frozen in a way that is not read directly ({cause}). "
                f"With DeePMD-kit 3, run `{command}`, and give the .dp file."
            ) from None
        if isinstance(error, pickle.UnpicklingError):
            raise InputError(
                f"{path} is damaged, or holds Python objects beside its weights, which are never "
                "loaded. Freeze it with `dp --pt freeze -o model.pth`, and give that."
            ) from None
        raise InputError(f"{path} is cut short or damaged ({cause}). Copy it again.") from None


def read_checkpoint(path: Path, head: str | None = None) -> tuple[Tree, Tree]:
    """Read a `.pt`: the `model` section of its input, and its tensors.

    `head` names a branch of a multi-task model, which is then read as a model of its own.
    """
    state = torch.load(path, map_location="cpu", weights_only=True)
    state = state.get("model", state)
    section = state["_extra_state"]["model_params"]
    if head is not None:
        if head not in (branches := section.get("model_dict", {})):
            advice = suggest(head, branches) if branches else f"Remove #{head}."
            raise InputError(f"{path} has no branch {head!r:.60}. {advice}")
        section = branches[head]
    prefix = f"model.{head or 'Default'}."
    return section, {k.removeprefix(prefix): v for k, v in state.items() if k.startswith(prefix)}


def read_script(path: Path) -> tuple[Tree, Tree]:
    """Read the same of a `.pth`: a TorchScript archive, whose `data.pkl` is the tree of modules."""
    with zipfile.ZipFile(path) as archive:
        name = min((name for name in archive.namelist() if name.endswith("/data.pkl")), key=len)
        with archive.open(name) as file:
            model = _SafeUnpickler(file, archive, name.removesuffix(".pkl")).load()
    return json.loads(model.state["model_def_script"]), dict(_attributes(model, "", set()))


def recorded_section(path: Path) -> Tree | None:
    """Give the `model` section that a `.pt`, `.pth` or `.dp` file records, if it can be read."""
    section = None
    # Whoever loads a damaged file says what is wrong with it.
    with suppress(pickle.UnpicklingError, zipfile.BadZipFile, *DAMAGE):
        match file_format(path):
            case "torch":
                section = read_checkpoint(path)[0]
            case "script":
                section = read_script(path)[0]
            case "dp":
                with open_hdf5(path) as file:
                    section = json.loads(file.attrs["json"])["model_def_script"]
    return section if isinstance(section, dict) else None


class _Object:
    """A placeholder for any class or function that the file names."""

    state: object = None

    def __init__(self, *_: object) -> None: ...

    def __setstate__(self, state: object) -> None:
        self.state = state


class _SafeUnpickler(pickle.Unpickler):
    """An unpickler that imports nothing, whereas `torch.jit.load` would run the file's code."""

    def __init__(self, file: IO[bytes], archive: zipfile.ZipFile, folder: str) -> None:
        super().__init__(file)
        self.archive, self.folder = archive, folder

    def find_class(self, module: str, name: str) -> Any:
        if name == "_rebuild_tensor_v2":
            return lambda flat, start, shape, strides, *_: (
                None if flat is None else flat.as_strided(shape, strides, start)
            )
        return _STORAGES.get(name) or type("Object", (_Object,), {})

    def persistent_load(self, reference: Any) -> Tensor | None:
        _, dtype, key, *_ = reference
        if dtype not in _STORAGES.values():
            return None
        return torch.tensor(np.frombuffer(self.archive.read(f"{self.folder}/{key}"), dtype))


def _attributes(node: object, name: str, seen: set[int]) -> Iterator[tuple[str, Tensor]]:
    """Yield every tensor in a tree of placeholders, with its dotted name."""
    if isinstance(node, Tensor):
        yield name.removeprefix("."), node
    elif isinstance(node, _Object) and isinstance(node.state, dict) and id(node) not in seen:
        seen.add(id(node))
        for key, value in node.state.items():
            yield from _attributes(value, f"{name}.{key}", seen)
