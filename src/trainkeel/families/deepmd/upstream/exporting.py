"""Writing one of DeePMD-kit's networks as a checkpoint, a frozen model or a `.dp` file."""

import io
import json
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

import torch

from trainkeel.atoms import matching
from trainkeel.base.errors import InputError
from trainkeel.base.shield import shielded
from trainkeel.families.deepmd import package
from trainkeel.families.deepmd.model import DeePMD
from trainkeel.registry.model import Model
from trainkeel.registry.spec import Export


def export(model: Model, source: str, out: Path, allow: Sequence[str]) -> Export:
    """Make the file that the suffix of `out` asks for."""
    assert isinstance(model, DeePMD)
    formats = {
        ".pth": (frozen, "LAMMPS takes it as it is, with `pair_style deepmd`."),
        ".pt": (checkpoint, "`dp --pt train --init-model` and `dp --pt freeze` take it."),
        ".dp": (portable, "`dp convert-backend` turns it into any back end's model."),
    }
    if out.suffix not in formats:
        raise InputError(f"--out is {out}. End it in .pth for a frozen model, or in .pt or .dp.")
    write, advice = formats[out.suffix]
    warnings = matching.require_exportable(model, source, allow)
    return Export(write(native_network(model)), advice, warnings)


def native_network(model: DeePMD) -> Any:
    """Give a copy of a model's network that has the offsets inside it."""
    plain = model.with_plain_offsets()
    plain.net.atomic_model.out_bias += plain.offsets.view(1, -1, 1)
    return plain.net


def checkpoint(network: Any, step: int = 0) -> bytes:
    """Write a `.pt`. It has no optimizer's state, so it can start a run but not resume one."""
    section = json.loads(network.model_def_script)
    wrapper = package.imported("deepmd.pt.train.wrapper").ModelWrapper(
        network, model_params=section
    )
    wrapper.train_infos["step"] = step
    content = io.BytesIO()
    torch.save({"model": wrapper.state_dict(), "optimizer": None}, content)
    return content.getvalue()


def frozen(network: Any) -> bytes:
    """Write a `.pth`, which is TorchScript."""
    content = io.BytesIO()
    # Importing PyTorch Geometric replaces this function by one that TorchScript cannot compile.
    builtin = torch._C._VariableFunctions.index_select
    with shielded(), patch.object(torch, "index_select", builtin):
        torch.jit.save(torch.jit.script(network.eval()), content)
    return content.getvalue()


def portable(network: Any) -> bytes:
    """Write a `.dp`."""
    closest = network.get_min_nbor_dist()
    with shielded(), TemporaryDirectory() as folder:
        stored = {
            "backend": "PyTorch",
            "model": network.serialize(),
            "model_def_script": json.loads(network.model_def_script),
            "@variables": {"min_nbor_dist": network.min_nbor_dist.numpy()} if closest else {},
        }
        path = Path(folder, "model.dp")
        package.imported("deepmd.dpmodel.utils.serialization").save_dp_model(str(path), stored)
        return path.read_bytes()
