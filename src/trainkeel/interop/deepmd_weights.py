"""DeePMD-kit's trained `se_e2_a` models, from PyTorch checkpoints and `.dp` files."""

import json
import math
import pickle
import re
import shlex
import zipfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import h5py
import numpy as np
import torch
from torch import Tensor

from trainkeel.atoms.models.deeppot import DeepPot
from trainkeel.atoms.models.deeppot_config import DeepPotConfig
from trainkeel.base.errors import InputError
from trainkeel.base.settings import parse
from trainkeel.interop.deepmd_input import translate_model
from trainkeel.interop.deepmd_keys import Descriptor, Fitting, Model
from trainkeel.interop.deepmd_layout import known_keys, read_input

_Format = Literal["checkpoint", "dp", "frozen", "tensorflow checkpoint"]

_HEAD = 2**20
_PREFIX = "model.Default.atomic_model."
_LAYER = re.compile(
    r"(descriptor\.sea|fitting_net)\.filter_layers\._?networks\.(\d+)\.layers\.(\d+)\.(\w+)"
)
_NETS = {"descriptor.sea": "embedding", "fitting_net": "fitting"}
_NAMES = {"matrix": "weight", "w": "weight", "bias": "bias", "b": "bias", "idt": "timestep"}
# What torch, h5py and json raise on a file that is cut short or is not what it seems.
_DAMAGE = (OSError, EOFError, RuntimeError, LookupError, TypeError, ValueError, AttributeError)


@dataclass
class _Stored:
    """What the two formats have in common. Matrices are (in, out)."""

    config: DeepPotConfig
    layers: dict[str, Tensor]  # under our names
    mean: Tensor  # (types, slots, 4)
    deviation: Tensor
    fitting_bias: Tensor  # (types, 1)
    out_bias: Tensor  # (1, types, 1)
    closest: Tensor | None  # absent or negative if unknown
    out_scale: Tensor | None = None


def is_deepmd_model(path: Path) -> bool:
    """Whether `load_deepmd` is the one to load this file, or to say why it cannot."""
    try:
        return _format(path) is not None
    except OSError:
        return False


def load_deepmd(path: Path) -> DeepPot:
    try:
        kind = _format(path)
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}. Check the path.") from None
    if kind not in ("checkpoint", "dp"):
        raise InputError(_advice(path, kind))
    try:
        return _build(_read_checkpoint(path) if kind == "checkpoint" else _read_dp(path), path)
    except InputError:
        raise
    except pickle.UnpicklingError:
        raise InputError(
            f"{path} is damaged, or holds Python objects beside its weights, which are never "
            "loaded. Freeze it with `dp --pt freeze`, and convert that with `dp convert-backend`."
        ) from None
    except _DAMAGE as error:
        cause = f"{type(error).__name__}: {str(error).partition('. ')[0]:.100}"
        raise InputError(f"{path} is cut short or damaged ({cause}). Copy it again.") from None


def _format(path: Path) -> _Format | None:
    stem = re.sub(r"\.(index|meta|data-\d+-of-\d+)$", "", str(path))
    if Path(f"{stem}.index").is_file() and Path(f"{stem}.meta").is_file():
        return "tensorflow checkpoint"  # several files, and users name any of them or their stem
    with path.open("rb") as file:
        head = file.read(_HEAD)
    if head.startswith(b"\x89HDF"):
        try:
            with h5py.File(path) as file:
                return "dp" if "json" in file.attrs else None
        except _DAMAGE:
            return "dp"
    if head.startswith(b"PK"):
        try:
            with zipfile.ZipFile(path) as archive:
                if any("/code/__torch__/deepmd" in name for name in archive.namelist()):
                    return "frozen"
        except (zipfile.BadZipFile, *_DAMAGE):
            return "checkpoint"
        return "checkpoint" if b"model_params" in head or b"atomic_model" in head else None
    # A graph is a protocol buffer, which has no signature: look for the names of its nodes.
    return (
        "frozen"
        if head.startswith(b"\n") and re.search(b"(descrpt|model|train)_attr/", head)
        else None
    )


def _advice(path: Path, kind: _Format | None) -> str:
    if kind == "frozen":
        command = shlex.join(["dp", "convert-backend", str(path), str(path.with_suffix(".dp"))])
        return f"{path} is a frozen DeePMD-kit model. Run `{command}`, and give the .dp file."
    if kind == "tensorflow checkpoint":
        return (
            f"{path} is a TensorFlow checkpoint. In its folder, run `dp freeze -o graph.pb` and "
            "`dp convert-backend graph.pb graph.dp`, and give the .dp file."
        )
    return f"{path} is neither a PyTorch checkpoint (.pt) of DeePMD-kit nor a .dp file."


def _config(section: Mapping[str, Any], path: Path, variant: str = "pytorch") -> DeepPotConfig:
    model = read_input({"model": section}, str(path)).model
    if not model.type_map or isinstance(model.descriptor.sel, str):
        raise InputError(f"{path} does not record its type_map and sel, so it cannot be used.")
    return parse(DeepPotConfig, translate_model(model) | {"variant": variant}, str(path))


def _read_checkpoint(path: Path) -> _Stored:
    state = torch.load(path, map_location="cpu", weights_only=True)
    state = state.get("model", state)
    config = _config(state["_extra_state"]["model_params"], path)
    state = {key.removeprefix(_PREFIX): value for key, value in state.items()}
    layers = {
        f"{_NETS[found[1]]}.{found[2]}.{found[3]}.{_NAMES[found[4]]}": value
        for key, value in state.items()
        if (found := _LAYER.fullmatch(key))
    }
    mean, deviation = state["descriptor.sea.mean"], state["descriptor.sea.stddev"]
    biases = state["fitting_net.bias_atom_e"], state["out_bias"]
    closest = state.get("model.Default.min_nbor_dist")
    return _Stored(config, layers, mean, deviation, *biases, closest)


def _read_dp(path: Path) -> _Stored:
    with h5py.File(path) as file:

        def variables(node: Mapping[str, Any]) -> dict[str, Tensor]:
            named = node.get("@variables", {}).items()
            return {key: torch.from_numpy(np.array(file[at])) for key, at in named if at}

        tree = json.loads(file.attrs["json"])
        model, tensorflow = tree["model"], tree.get("backend") == "TensorFlow"
        config = _config(_as_input(model, path), path, "tensorflow" if tensorflow else "pytorch")
        descriptor, fitting = model["descriptor"], model["fitting"]
        layers = {
            f"{name}.{n}.{i}.{_NAMES[key]}": value
            for name, nets in (
                ("embedding", descriptor["embeddings"]),
                ("fitting", fitting["nets"]),
            )
            for n, net in enumerate(nets["networks"])
            for i, layer in enumerate(net["layers"])
            for key, value in variables(layer).items()
        }
        found = variables(tree) | variables(model) | variables(descriptor) | variables(fitting)
    # PyTorch keeps a residual of its fit in out_std and ignores it; TensorFlow multiplies by it.
    scale = found["out_std"] if tensorflow else None
    arrays = found["davg"], found["dstd"], found["bias_atom_e"], found["out_bias"]
    return _Stored(config, layers, *arrays, found.get("min_nbor_dist"), scale)


def _as_input(model: Mapping[str, Any], path: Path) -> dict[str, Any]:
    """The `model` section that describes a `.dp` file's tree, whose other keys follow from it."""
    section = {key: model[key] for key in known_keys(Model) if key in model}
    for name, part, node in (
        ("descriptor", Descriptor, model.get("descriptor", {})),
        ("fitting_net", Fitting, model.get("fitting", {})),
    ):
        section[name] = {key: node[key] for key in known_keys(part) if key in node}
    if section.get("type") == "standard" and section["descriptor"].get("type") == "se_e2_a":
        descriptor, fitting = model["descriptor"], model["fitting"]
        features = {
            "spin": descriptor.get("spin"),
            "use_exp_switch": descriptor["env_mat"].get("use_exp_switch"),
            **{key: fitting.get(key) for key in ("mixed_types", "tot_ener_zero", "exclude_types")},
        }
        if used := [name for name, value in features.items() if value]:
            raise InputError(f"{path} uses {' and '.join(used)}, which is not supported.")
    return section


def _build(stored: _Stored, path: Path) -> DeepPot:
    state = {
        key: value.T if key.endswith("weight") else value for key, value in stored.layers.items()
    }
    for name, table in (("mean", stored.mean), ("deviation", stored.deviation)):
        table = table.reshape(len(stored.fitting_bias), -1, 4)
        if not torch.allclose(table, table[:, :1], rtol=0, atol=0, equal_nan=True):
            raise InputError(
                f"{path} has a {name} for each neighbour slot, which is not supported."
            )
        state[name] = table[:, 0]
    offsets = stored.fitting_bias.double().flatten()
    if stored.out_scale is not None:
        output = len(stored.config.fitting.layers)
        for kind, scale in enumerate(stored.out_scale.flatten()):
            for key in (f"fitting.{kind}.{output}.weight", f"fitting.{kind}.{output}.bias"):
                state[key] = state[key] * scale
        offsets = offsets * stored.out_scale.flatten()
    state["offsets"] = offsets + stored.out_bias.double().flatten()
    closest = 0.0 if stored.closest is None else float(stored.closest)
    state["closest"] = offsets.new_tensor(closest if 0 < closest < math.inf else 0)
    with torch.random.fork_rng(devices=[]):  # loading leaves the caller's random numbers alone
        model = DeepPot(stored.config)
    wanted = model.state_dict()
    if stored.config.variant == "tensorflow":
        # The converter invents a timestep wherever PyTorch would have a skip. The graph has none.
        spare = {key for key in state if re.fullmatch(r"fitting\..*\.timestep", key)} - set(wanted)
        state = {key: value for key, value in state.items() if key not in spare}
    _check(state, wanted, path)
    model.load_state_dict(state)
    return model


def _check(state: Mapping[str, Tensor], wanted: Mapping[str, Tensor], path: Path) -> None:
    for key in sorted({*state, *wanted}):
        found, needed = (tuple(s[key].shape) if key in s else "absent" for s in (state, wanted))
        if found != needed:
            raise InputError(
                f"{path} does not fit its own settings: {key} is {found}, not {needed}."
            )
        if not state[key].isfinite().all():
            raise InputError(f"{path} has NaN or Inf in {key}. Use an earlier checkpoint.")
