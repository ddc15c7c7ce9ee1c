"""Baskerville's Keras weight files, each a trunk with one head or none.

A file names its layers by kind and a counter, as in `conv1d_3`. The counters run through the whole
process that wrote it, so only their order within a kind means anything.
"""

import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import h5py
import numpy as np
import torch
from torch import Tensor

from trainkeel.base.errors import InputError
from trainkeel.base.hdf5 import open_hdf5
from trainkeel.families.seqnn.config import GeluForm, SeqNNConfig
from trainkeel.families.seqnn.model import SeqNN
from trainkeel.families.seqnn.norms import EPSILON
from trainkeel.families.seqnn.upstream.keras_layers import (
    counted_name,
    from_keras_layout,
    keras_layers,
    require_adapter_in_trunk,
)
from trainkeel.genome.adapters import AdapterKeys
from trainkeel.registry.weight_files import DAMAGE, misfit

#: Basenji had a layer of its own for GELU until April 2022, and then took TensorFlow's.
_GELU_FORMS: dict[str, GeluForm] = {"gelu": "sigmoid", "tf.nn.gelu": "tanh"}
_UNMERGED = re.compile(r"/(lora_a|locon_down|ia3)\b")


@dataclass
class KerasModel:
    """What a weight file holds."""

    #: It is in evaluation mode, and has the file's head alone, as its head 0, or no head.
    model: SeqNN
    #: That head's number in the config that was given.
    head: int | None
    #: Only a model that was trained with `augment_rc` stores its pairs.
    strand_pair: list[int] | None
    #: For each of our tensors, its name in the file.
    names: dict[str, str]


class _Key(NamedTuple):
    kind: str
    #: The layer's position among those of its kind.
    rank: int
    weight: str


class _Stored(NamedTuple):
    name: str
    #: They are in PyTorch's layout.
    values: Tensor


class _Contents(NamedTuple):
    tensors: dict[_Key, _Stored]
    strand_pair: list[int] | None
    gelu_form: GeluForm | None


def is_keras_seqnn(path: Path) -> bool:
    """Tell whether a path is a Keras weight file with 1-D convolutions."""
    try:
        with open_hdf5(path) as file:
            return any(_kind_and_counter(name)[0].endswith("conv1d") for name in _layer_names(file))
    except DAMAGE:
        return False


def load_keras(
    path: Path, config: SeqNNConfig, head: int | None = None, *, first_fit: bool = False
) -> KerasModel:
    """Load a file's trunk, and whichever head of `config` has the shapes of the file's.

    If several have, that is refused unless `head` chooses one, or `first_fit` takes the first.
    """
    heads = list(config.heads)
    if head is not None and not 0 <= head < len(heads):
        raise InputError(f"there is no head {head}: the params have {len(heads)}, counted from 0.")
    stored, strand_pair, gelu_form = _read(path)
    own = {"gelu_form": gelu_form or config.gelu_form, "norm_epsilon": EPSILON}
    config = config.model_copy(update=own).with_adapter(_adapter_in(stored))
    candidates = range(len(heads)) if head is None else [head]
    numbers = [*candidates, None]  # None stands for a file with only a trunk.
    models = {n: _build_on_meta(config, [] if n is None else [heads[n]]) for n in numbers}
    mismatches = {n: list(_mismatches(model, stored)) for n, model in models.items()}
    fitting = [n for n in numbers if not mismatches[n]]
    for number in fitting[:1] or candidates:
        require_adapter_in_trunk(models[number], str(path))
    if not fitting:
        # On a tie, a head of the wrong width says more than a head that is left over.
        other = "" if head is None else f", or a --head other than {head}"
        cure = f"Give the params that it was trained with{other}."
        raise misfit(path, cure, min(mismatches.values(), key=len))
    if len(fitting) > 1 and fitting[-1] is not None and not first_fit:
        choices = " or ".join(f"{n} ({heads[n]})" for n in fitting if n is not None)
        raise InputError(f"{path} could hold head {choices}. Say which with --head.")
    model = models[fitting[0]]
    found = {name: stored[key] for key, name in _keys(model)}
    counters = {name: torch.tensor(0) for name in model.state_dict() if name not in found}
    model.load_state_dict(counters | {n: s.values for n, s in found.items()}, assign=True)
    return KerasModel(model.eval(), fitting[0], strand_pair, {n: s.name for n, s in found.items()})


def last_width(path: Path) -> int:
    """Count the outputs of the last Dense layer. In a file with a head, those are its tracks."""
    stored = _read(path).tensors
    biases = [s.values for key, s in stored.items() if (key.kind, key.weight) == ("dense", "bias")]
    return len(biases[-1]) if biases else 1


def _adapter_in(stored: dict[_Key, _Stored]) -> AdapterKeys:
    """Tell the adapter by the weights, as Baskerville fails to write the params after `houlsby`."""

    def widths(kind: str, weight: str) -> list[int]:
        return [len(s.values) for k, s in stored.items() if (k.kind, k.weight) == (kind, weight)]

    houlsby = widths("adapter_houlsby", "adapter_down/kernel")
    excitations = widths("squeeze_excite", "dense/kernel")
    if not houlsby:
        return AdapterKeys()
    if not excitations:
        return AdapterKeys(adapter="houlsby", adapter_latent=houlsby[0])
    sizes = {"conv_select": len(excitations), "conv_latent": excitations[0]}
    return AdapterKeys(adapter="houlsby_se", adapter_latent=houlsby[0], **sizes)


def _build_on_meta(config: SeqNNConfig, heads: list[str]) -> SeqNN:
    with torch.device("meta"):
        return SeqNN(config.select_heads(heads))


def _keys(model: SeqNN) -> Iterator[tuple[_Key, str]]:
    """Yield the key and the name of each of the model's tensors."""
    for layer in keras_layers(model):
        for weight, name in layer.weights.items():
            yield _Key(layer.kind, layer.rank, weight), name


def _mismatches(model: SeqNN, stored: dict[_Key, _Stored]) -> Iterator[str]:
    keys, tensors = dict(_keys(model)), model.state_dict()
    for key, name in keys.items():
        if key not in stored:
            yield f"{name} is missing: the {key.weight} of {key.kind} layer {key.rank}, from 0"
        elif (found := stored[key].values.shape) != (wanted := tensors[name].shape):
            yield f"{stored[key].name} gives {tuple(found)}, but {name} is {tuple(wanted)}"
    yield from (f"{tensor.name} is left over" for key, tensor in stored.items() if key not in keys)


def _read(path: Path) -> _Contents:
    try:
        with open_hdf5(path) as file:
            contents = _Contents(dict(_tensors(file)), _strand_pair(file), _gelu_form(file))
    except DAMAGE as error:
        raise InputError(
            f"{path} is cut short, damaged or not a Keras 2 weight file "
            f"({type(error).__name__}: {error!s:.100}). Copy it again."
        ) from None
    for name, values in contents.tensors.values():
        if _UNMERGED.search(name):
            raise InputError(
                f"{path} has an adapter that is not merged ({name:.80}). Give the "
                "model_best.mergeW.h5 that hound_transfer writes beside it."
            )
        if not values.isfinite().all():
            raise InputError(f"{path}: {name} holds NaN or Inf. Use an earlier model of that run.")
    return contents


def _tensors(file: h5py.File) -> Iterator[tuple[_Key, _Stored]]:
    ranks: Counter[str] = Counter()
    for layer in sorted(_layer_names(file), key=_kind_and_counter):
        kind, group = _kind_and_counter(layer)[0], file.get("model_weights", file)[layer]
        names = _texts(group.attrs["weight_names"])
        for name, weight in zip(names, _within_layer(names), strict=True):
            values = from_keras_layout(name, torch.from_numpy(np.array(group[name], np.float32)))
            yield _Key(kind, ranks[kind], weight), _Stored(name, values)
        ranks[kind] += bool(names)


def _within_layer(names: list[str]) -> Iterator[str]:
    """Strip the layer's name from its weights', and count any Dense within it from 0."""
    inner: dict[str, str] = {}
    for name in names:
        # A tensor that LoRA has made anew ends in `:0:0`.
        first, slash, rest = re.sub(r"^[^/]*/|(:0)+$", "", name).partition("/")
        if _kind_and_counter(first)[0] == "dense":
            first = inner.setdefault(first, counted_name("dense", len(inner)))
        yield f"{first}{slash}{rest}"


def _strand_pair(file: h5py.File) -> list[int] | None:
    if "model_config" in file.attrs:
        for layer in json.loads(file.attrs["model_config"])["config"]["layers"]:
            if layer["class_name"] == "SwitchReverse" and layer["config"].get("strand_pair"):
                return [int(track) for track in layer["config"]["strand_pair"]]
    return None


def _gelu_form(file: h5py.File) -> GeluForm | None:
    kinds = (_kind_and_counter(name)[0] for name in _layer_names(file))
    return next((_GELU_FORMS[kind] for kind in kinds if kind in _GELU_FORMS), None)


def _layer_names(file: h5py.File) -> list[str]:
    return _texts(file.get("model_weights", file).attrs["layer_names"])


def _texts(values: Iterable[object]) -> list[str]:
    return [value.decode() if isinstance(value, bytes) else str(value) for value in values]


def _kind_and_counter(name: str) -> tuple[str, int]:
    """Split a layer's name, such as `conv1d_3`."""
    kind, _, number = name.removeprefix("sync_").rpartition("_")
    return (kind, int(number)) if number.isdecimal() else (name.removeprefix("sync_"), 0)
