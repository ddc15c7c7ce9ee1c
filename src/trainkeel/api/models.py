"""The models that we ship, and loading one from any file."""

import glob
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

from trainkeel.api.paths import local
from trainkeel.api.sections import known_name
from trainkeel.atoms.models.deeppot import DeepPot
from trainkeel.atoms.models.graph_setup import build_m3gnet
from trainkeel.atoms.models.megnet import MEGNet
from trainkeel.base import formats, inputs
from trainkeel.base.errors import InputError
from trainkeel.base.record import Record
from trainkeel.engine.run_folder import BEST
from trainkeel.engine.sampler import WEIGHTS, torch_seed
from trainkeel.genome.seqnn.model import SeqNN
from trainkeel.interop.baskerville_model import load_with_params
from trainkeel.interop.deepmd_weights import is_deepmd_model, load_deepmd
from trainkeel.interop.keras_seqnn import is_keras_seqnn
from trainkeel.interop.m3gnet_weights import is_m3gnet_model, load_m3gnet
from trainkeel.interop.megnet_weights import is_megnet_model, load_megnet

ModelPath = str | os.PathLike[str]

_BUILDERS: dict[str, Callable[[Any], Any]] = {
    "deeppot": DeepPot,
    "m3gnet": build_m3gnet,
    "megnet": MEGNet,
    "seqnn": SeqNN,
}
#: How to know each peer's files, and how to read them. DeePMD-kit claims the most, so it is last.
_PEERS: dict[str, tuple[Callable[[Path], bool], Callable[[Path], Any]]] = {
    "m3gnet": (is_m3gnet_model, load_m3gnet),
    "megnet": (is_megnet_model, load_megnet),
    "deeppot": (is_deepmd_model, load_deepmd),
}


class Loaded(NamedTuple):
    model: Any
    #: From a file of ours, its run's `loss`. From Baskerville's, whether it has only `one_head`.
    settings: dict[str, Any]
    path: Path
    #: It was asked for as a run folder, which may have a better model for one head.
    from_run: bool = False
    #: On its run's validation data. None for a peer's model.
    metrics: Mapping[str, float] | None = None


def build(section: Any, seed: int = 0) -> Any:
    """With random weights. The caller's random numbers do not move."""
    name = section["name"] if isinstance(section, Mapping) else section.name
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(torch_seed(seed, WEIGHTS))
        return _BUILDERS[known_name(name)](section)


def load(model: ModelPath, *, params: ModelPath | None = None) -> nn.Module:
    """From a run folder (its best model), a model file of ours, or a peer's. It is on the CPU.

    `params` is the `params.json` of Baskerville's weights, if it is not beside them.
    """
    return open_model(model, params).model


def open_model(
    model: ModelPath, params: ModelPath | None = None, head: int | None = None
) -> Loaded:
    path, peer = find_model(model)
    # A peer's model may have more files under its name, such as `.index` or `.json`.
    inputs.note(path, *(path.parent.glob(f"{glob.escape(path.name)}.*") if peer else ()))
    if peer == "seqnn":
        return Loaded(*load_with_params(path, Path(local(params)) if params else None, head), path)
    if params:
        raise InputError(f"--params is for Baskerville's .h5 weights, which {path} is not.")
    if peer:
        with torch.random.fork_rng([]):
            return Loaded(_PEERS[peer][1](path).eval(), {}, path)
    stored = formats.read_model(path)
    settings = {"loss": stored.get("loss", {})}
    from_run = path.name != Path(model).name
    return Loaded(restore(stored, path).eval(), settings, path, from_run, stored.get("metrics", {}))


def name_of(model: ModelPath) -> str:
    return find_model(model)[1] or open_model(model).model.config.name


def find_model(model: ModelPath) -> tuple[Path, str | None]:
    """The file, and the name of the model if it is a peer's."""
    path = Path(local(model))
    if (path / BEST).exists():
        return path / BEST, None
    if is_keras_seqnn(path):
        return path, "seqnn"
    for name, (is_theirs, _) in _PEERS.items():
        if is_theirs(path):  # before asking whether it exists: a TensorFlow checkpoint is a stem
            return path, name
    if not path.exists():
        raise InputError(f"the model {path} does not exist. Give a run folder or a model file.")
    if path.is_dir():
        raise InputError(f"{path} has no {BEST}. Give a run that has saved one, or a file.")
    with path.open("rb") as file:
        if file.read(9)[8:] != b"{":  # how safetensors files begin
            raise InputError(
                f"{path} is not a model. Give a run folder, a .safetensors file from one, "
                "or a peer's weights: .pt, .pth, .pb, .dp, .hdf5, .h5, or M3GNet's folder."
            )
    return path, None


def restore(stored: Mapping[str, Any], path: Path) -> Any:
    """The model in a model file or a bundle."""
    if "model" not in stored:
        raise InputError(
            f"{path} is of a model that trainkeel does not ship, so it cannot be built here. "
            "Read its weights with safetensors: their names start with 'weights/'."
        )
    model = build(stored["model"])
    model.load_state_dict(stored["weights"])
    model.record = Record(**stored.get("record", {}))
    return model
