"""DeePMD-kit's trained `se_e2_a` models, from PyTorch checkpoints, frozen and `.dp` files."""

import json
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from trainkeel.atoms.deepmd.model_files import (
    file_format,
    read_checkpoint,
    read_script,
    refusing_damage,
)
from trainkeel.base.errors import InputError
from trainkeel.base.hdf5 import open_hdf5
from trainkeel.base.settings import Tree
from trainkeel.families.deeppot.model import DeepPot
from trainkeel.families.deeppot.upstream.frozen import read_graph
from trainkeel.families.deeppot.upstream.keys import Descriptor, Fitting, Model
from trainkeel.families.deeppot.upstream.stored import NAMES, Stored, build, config_of, from_state


def is_deepmd_model(path: Path) -> bool:
    """Tell whether `path` is a model of DeePMD-kit, even one that is damaged or unsupported."""
    try:
        return file_format(path) is not None
    except OSError:
        return False


def load_deepmd(path: Path) -> DeepPot:
    """Load a model from any of these formats, or refuse it with advice on what to give."""
    try:
        kind = file_format(path)
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}. Check the path.") from None
    if kind is None:
        raise InputError(
            f"{path} is neither a PyTorch checkpoint of DeePMD-kit nor a .dp, .pb or .pth file."
        )
    if kind == "tensorflow":
        raise InputError(
            f"{path} is a TensorFlow checkpoint. In its folder, run `dp freeze -o graph.pb`, "
            "and give that."
        )
    with refusing_damage(path, kind):
        if kind in ("dp", "graph"):
            return build(_read_dp(path) if kind == "dp" else read_graph(path), path)
        stored = read_checkpoint(path) if kind == "torch" else read_script(path)
        return build(from_state(*stored, path), path)


def _read_dp(path: Path) -> Stored:
    with open_hdf5(path) as file:

        def variables(node: Tree) -> dict[str, Tensor]:
            named = node.get("@variables", {}).items()
            return {key: torch.from_numpy(np.array(file[at])) for key, at in named if at}

        tree = json.loads(file.attrs["json"])
        model, tensorflow = tree["model"], tree.get("backend") == "TensorFlow"
        config = config_of(_as_input(model, path), path, "tensorflow" if tensorflow else "pytorch")
        descriptor, fitting = model["descriptor"], model["fitting"]
        collections = {"embedding": descriptor["embeddings"], "fitting": fitting["nets"]}
        layers = {
            f"{name}.{n}.{i}.{NAMES[key]}": value
            for name, nets in collections.items()
            for n, net in enumerate(nets["networks"])
            for i, layer in enumerate(net["layers"])
            for key, value in variables(layer).items()
        }
        found = variables(tree) | variables(model) | variables(descriptor) | variables(fitting)
    # PyTorch keeps a residual of its fit in out_std and ignores it; TensorFlow multiplies by it.
    scale = found["out_std"] if tensorflow else None
    arrays = found["davg"], found["dstd"], found["bias_atom_e"], found["out_bias"]
    return Stored(config, layers, *arrays, found.get("min_nbor_dist"), scale)


def _as_input(model: Tree, path: Path) -> Tree:
    """Extract an input's `model` section from a `.dp` file's tree, and refuse unsupported ones."""
    section = {key: model[key] for key in Model.known_keys() if key in model}
    for name, part, node in (
        ("descriptor", Descriptor, model.get("descriptor", {})),
        ("fitting_net", Fitting, model.get("fitting", {})),
    ):
        section[name] = {key: node[key] for key in part.known_keys() if key in node}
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
