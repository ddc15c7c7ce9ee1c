"""The `deepmd-kit` package: importing it, and building a network from its own settings."""

import json
import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory
from types import ModuleType
from typing import Any

import torch

from trainkeel.base.errors import InputError
from trainkeel.base.extras import import_extra
from trainkeel.base.settings import Tree
from trainkeel.base.shield import shielded

#: The keys that name the file of a pair potential's table.
TABLE_KEYS = ("use_srtab", "tab_file")
#: The operators that frozen models call, with the types of their arguments.
_OPERATORS = {
    "border_op": 9 * ["Tensor"],
    "tabulate_fusion_se_a": [*4 * ["Tensor"], "int"],
    "tabulate_fusion_se_atten": [*5 * ["Tensor"], "int", "bool"],
    "tabulate_fusion_se_r": [*3 * ["Tensor"], "int"],
    "tabulate_fusion_se_t": [*4 * ["Tensor"], "int"],
    "tabulate_fusion_se_t_tebd": [*4 * ["Tensor"], "int"],
}


@cache
def imported(module: str) -> ModuleType:
    """Import a module of DeePMD-kit, and leave the process as it was."""
    with shielded():
        # From these it would set PyTorch's threads, of which one kind can be set only once.
        for name in [name for name in os.environ if name.endswith("_OP_PARALLELISM_THREADS")]:
            del os.environ[name]
        import_extra("deepmd", "deepmd", "a hosted DeePMD-kit model")
        try:
            import_module("deepmd.pt")
        except (ImportError, OSError, RuntimeError):
            _declare_operators()
        return import_extra(module, "deepmd", "a hosted DeePMD-kit model")


def _declare_operators() -> None:
    """Stand in for the compiled library, which loads only in the PyTorch that it was built for.

    Training calls none of its operators. Their signatures are enough to freeze and compress a
    model, which LAMMPS then runs with its own copy of the library.
    """
    for name, types in _OPERATORS.items():
        arguments = ", ".join(f"{kind} _{k}" for k, kind in enumerate(types))
        torch.library.define(f"deepmd::{name}", f"({arguments}) -> Tensor[]")
    library = sys.modules["deepmd.pt.cxx_op"] = ModuleType("deepmd.pt.cxx_op")
    vars(library)["ENABLE_CUSTOMIZED_OP"] = True


@contextmanager
def on_device(device: torch.device) -> Iterator[None]:
    """Make the package create its tensors on this device, and not on the one that it chose."""
    settings = vars(imported("deepmd.pt.utils.env"))
    before, settings["DEVICE"] = settings["DEVICE"], device
    try:
        yield
    finally:
        settings["DEVICE"] = before


def normalised(section: Tree) -> Tree:
    """Check the `model` section of an input as the package does, and fill in its defaults."""
    rules, errors = imported("deepmd.utils.argcheck").model_args(), imported("dargs.dargs")
    try:
        section = rules.normalize_value(section, trim_pattern="_*")
        rules.check_value(section, strict=True)
    except (errors.ArgumentError, TypeError, AttributeError) as error:
        raise ValueError(f"DeePMD-kit refuses it: {' '.join(str(error).split()):.400}") from None
    return section


def build_network(section: Tree, tables: Mapping[str, str]) -> Any:
    """Build the network of a `model` section on the CPU. `tables` has the files that it names."""
    get_model = imported("deepmd.pt.model.model").get_model
    with shielded(), on_device(torch.device("cpu")), TemporaryDirectory() as folder:
        paths = {name: Path(folder, str(k)) for k, name in enumerate(tables)}
        for name, path in paths.items():
            path.write_text(tables[name], encoding="utf-8")

        def with_paths(part: Tree) -> Tree:
            return {k: str(paths[v]) if k in TABLE_KEYS else v for k, v in part.items()}

        try:
            network = get_model(json.loads(json.dumps(section), object_hook=with_paths)).cpu()
        except (ValueError, TypeError, RuntimeError, AssertionError, KeyError) as error:
            cause = " ".join(str(error).split())
            raise InputError(
                f"DeePMD-kit's PyTorch back end cannot build this model: {cause:.300}"
            ) from None
    network.model_def_script = json.dumps(section)
    return network
