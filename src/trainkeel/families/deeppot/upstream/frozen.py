"""Reading the weights of a frozen TensorFlow graph of DeePMD-kit's, without TensorFlow."""

import json
import math
import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from tensorboard.compat.proto import types_pb2
from tensorboard.compat.proto.graph_pb2 import GraphDef
from tensorboard.compat.proto.tensor_pb2 import TensorProto
from torch import Tensor

from trainkeel.base.errors import InputError
from trainkeel.families.deeppot.config import DeepPotConfig
from trainkeel.families.deeppot.upstream.stored import NAMES, Stored, config_of

_EMBEDDING = re.compile(r"filter_type_(all|\d+)/(matrix|bias|idt)_(\d+)_(\d+)")
_FITTING = re.compile(r"(?:layer_(\d+)|final_layer)_type_(\d+)/(matrix|bias|idt)")
#: For each of TensorFlow's types, numpy's, and the field of a tensor that lists such values.
_FLOATS = {types_pb2.DT_FLOAT: ("<f4", "float_val"), types_pb2.DT_DOUBLE: ("<f8", "double_val")}
#: The limit for a constant that is stored as one value, whose shape could ask for any memory.
_MAX_NUMBERS = 2**23


def read_graph(path: Path) -> Stored:
    """Read a `.pb`: a TensorFlow graph, with the variables and the input as its constants."""
    nodes = _constants(path)
    section = json.loads(nodes["train_attr/training_script"].string_val[0])["model"]
    if section.get("compress"):
        raise InputError(f"{path} is compressed. Give the model from before `dp compress`.")
    config = config_of(section, path, "tensorflow")
    count = len(config.elements or ())

    def optional(name: str, default: float) -> Tensor:
        found = nodes.get(name)  # older releases have fewer of these
        return torch.full((count,), default).double() if found is None else _tensor(found)

    return Stored(
        config,
        dict(_layers(nodes, config)),
        _tensor(nodes["descrpt_attr/t_avg"]),
        _tensor(nodes["descrpt_attr/t_std"]),
        optional("fitting_attr/t_bias_atom_e", 0),
        optional("model_attr/t_out_bias", 0),
        optional("train_attr/min_nbor_dist", 0).flatten()[0],
        optional("model_attr/t_out_std", 1),
    )


def _constants(path: Path) -> dict[str, TensorProto]:
    graph = GraphDef.FromString(path.read_bytes())
    return {
        node.name.replace("model_attr/model_attr/", "model_attr/"): node.attr["value"].tensor
        for node in graph.node
        if node.op == "Const"
    }


def _tensor(tensor: TensorProto) -> Tensor:
    """Convert a constant. TensorBoard's `make_ndarray` fails on one that is all zeros."""
    dtype, listed = _FLOATS[tensor.dtype]
    shape = [dimension.size for dimension in tensor.tensor_shape.dim]
    if tensor.tensor_content:
        values = np.frombuffer(tensor.tensor_content, dtype)
    else:
        values = np.array(getattr(tensor, listed), dtype)
    if len(values) > 1:
        return torch.tensor(values.reshape(shape))
    if math.prod(shape) > _MAX_NUMBERS:
        raise ValueError(f"a constant has the shape {shape}")
    return torch.tensor(values).sum().expand(shape)  # one value for all, or none for 0


def _layers(nodes: dict[str, TensorProto], config: DeepPotConfig) -> Iterator[tuple[str, Tensor]]:
    """Yield the layers' tensors, by the names in `DeepPot.state_dict`."""
    count = len(config.elements or ())
    for name, node in nodes.items():
        if found := _EMBEDDING.fullmatch(name):
            centre, kind, depth, neighbour = found.groups()
            net = int(neighbour) if centre == "all" else int(centre) + count * int(neighbour)
            key = f"embedding.{net}.{int(depth) - 1}.{NAMES[kind]}"
        elif found := _FITTING.fullmatch(name):
            depth, element, kind = found.groups()
            key = f"fitting.{element}.{depth or len(config.fitting.layers)}.{NAMES[kind]}"
        else:
            continue
        yield key, (_tensor(node) if kind == "matrix" else _tensor(node).flatten())
