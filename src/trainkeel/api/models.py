"""The models that we ship, and loading one from any file."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from trainkeel.atoms.models import deeppot_setup
from trainkeel.atoms.models.deeppot import DeepPot
from trainkeel.atoms.models.deeppot_tuner import SplineTuner
from trainkeel.atoms.models.potential import Potential
from trainkeel.atoms.task import Tuner
from trainkeel.base import tensorfile
from trainkeel.base.errors import InputError, suggest
from trainkeel.engine.run_folder import BEST
from trainkeel.interop.deepmd_weights import is_deepmd_model, load_deepmd


@dataclass(frozen=True)
class Family:
    #: (config) -> model, with random weights
    build: Callable[[Any], Potential]
    #: (config, training data, neighbours) -> the config with nothing left to count, and findings
    resolve: Callable[..., tuple[Any, list]]
    #: (model, training data, neighbours, seed): fits what is fixed before step 1
    fit: Callable[..., None]
    #: (model, training data, neighbours) -> the owner of the fast path
    tuner: Callable[..., Tuner]


FAMILIES = {"deeppot": Family(DeepPot, deeppot_setup.resolve, deeppot_setup.fit, SplineTuner)}


def family(name: str) -> Family:
    if name not in FAMILIES:
        raise InputError(f"there is no model {name!r}. {suggest(name, FAMILIES)}")
    return FAMILIES[name]


def load(model: str | os.PathLike[str]) -> Potential:
    """From a run folder (its best model), a model file of ours, or a peer's. It is on the CPU."""
    return load_with_settings(model)[0]


def load_with_settings(model: str | os.PathLike[str]) -> tuple[Potential, dict[str, Any]]:
    """Also, from a file of ours, its run's `loss` and the keys and units that `data` declared."""
    path = Path(model)
    if not path.exists() and not is_deepmd_model(path):  # a TensorFlow checkpoint is only a stem
        raise InputError(f"the model {path} does not exist. Give a run folder or a model file.")
    if path.is_dir():
        if not (path / BEST).exists():
            raise InputError(f"{path} has no {BEST}. Give a run that has saved one, or a file.")
        path /= BEST
    if is_deepmd_model(path):
        with torch.random.fork_rng([]):
            return load_deepmd(path).eval(), {}
    with path.open("rb") as file:
        if file.read(9)[8:] != b"{":  # how safetensors files begin
            raise InputError(
                f"{path} is not a model. Give a run folder, a .safetensors file from one, or "
                "DeePMD-kit's .pt or .dp file."
            )
    stored = tensorfile.load("model", path)
    return restore(stored, path).eval(), {key: stored[key] for key in ("loss", "data")}


def restore(stored: Mapping[str, Any], path: Path) -> Potential:
    """The model in a model file or a bundle."""
    if "model" not in stored:
        raise InputError(
            f"{path} is of a model that trainkeel does not ship, so it cannot be built here. "
            "Read its weights with safetensors: their names start with 'weights/'."
        )
    with torch.random.fork_rng([]):  # loading must not move the caller's random numbers
        model = family(stored["model"]["name"]).build(stored["model"])
    model.load_state_dict(stored["weights"])
    return model
