"""Loading a trained model from a checkpoint, a frozen model or a `.dp` file."""

from collections import defaultdict
from pathlib import Path
from typing import Any

import torch

from trainkeel.atoms.deepmd import model_files
from trainkeel.base.errors import InputError
from trainkeel.base.record import Record
from trainkeel.base.settings import Tree, parse
from trainkeel.base.shield import shielded
from trainkeel.base.words import listing
from trainkeel.families.deepmd import package
from trainkeel.families.deepmd.config import DeePMDConfig
from trainkeel.families.deepmd.model import DeePMD
from trainkeel.families.deepmd.upstream.keys import input_keys, translate_model


def load(path: Path, head: str | None) -> DeePMD:
    """Load a model, or one branch of a multi-task checkpoint.

    A compressed model still holds the nets that its tables stand for, and those are read.
    """
    section, tensors = _read(path, head)
    if branches := section.get("model_dict"):
        choices = listing((f"#{name}" for name in branches), 40)
        raise InputError(f"{path} is a multi-task model. Add one of these to its path: {choices}.")
    model = DeePMD(parse(DeePMDConfig, translate_model(section, str(path)), str(path)))
    _copy_tensors(tensors, model.net, path)
    bias = model.net.atomic_model.out_bias
    model.offsets[:] = bias.flatten()
    bias.zero_()
    model.record = Record(data={"keys": keys} if (keys := input_keys(section)) else {})
    return model


def _read(path: Path, head: str | None) -> tuple[Tree, Tree]:
    kind = model_files.file_format(path)
    if head and kind != "torch":
        raise InputError(f"{path} has no branches. Remove #{head}.")
    with model_files.refusing_damage(path, kind or "torch"):
        if kind == "dp":
            network, section = read_portable(path)
            return section, network.state_dict()
        return (
            model_files.read_script(path)
            if kind == "script"
            else model_files.read_checkpoint(path, head)
        )


def read_portable(path: Path) -> tuple[Any, Tree]:
    """Build the network of a `.dp` file, and give it with the `model` section of its input."""
    stored = package.imported("deepmd.dpmodel.utils.serialization").load_dp_model(str(path))
    with shielded(), package.on_device(torch.device("cpu")):
        network = package.imported("deepmd.pt.model.model").BaseModel.deserialize(stored["model"])
    if (closest := stored.get("@variables", {}).get("min_nbor_dist")) is not None:
        network.min_nbor_dist.fill_(float(closest))
    return network.cpu(), stored["model_def_script"]


@torch.no_grad()
def _copy_tensors(tensors: Tree, network: torch.nn.Module, path: Path) -> None:
    """Fill each of the network's tensors. It has some under two names, and a file may have one."""
    names = defaultdict(list)
    for name, tensor in network.state_dict(keep_vars=True).items():
        if tensor.is_floating_point() and tensor.numel():
            names[tensor].append(name)
    for tensor, aliases in names.items():
        found = next((tensors[name] for name in aliases if name in tensors), None)
        if found is None and aliases == ["min_nbor_dist"]:
            continue
        if found is None or found.shape != tensor.shape:
            shape = "absent" if found is None else tuple(found.shape)
            problem = f"{aliases[0]} is {shape}, not {tuple(tensor.shape)}"
            raise InputError(f"{path} does not fit its own settings: {problem}.")
        if not found.isfinite().all():
            raise InputError(f"{path} has NaN or Inf in {aliases[0]}. Use an earlier checkpoint.")
        tensor.copy_(found)
