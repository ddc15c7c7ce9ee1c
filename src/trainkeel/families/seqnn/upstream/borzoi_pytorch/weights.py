"""Reading a model of borzoi-pytorch: a folder from `save_pretrained`, or its weight file."""

from collections.abc import Mapping
from pathlib import Path

from torch import Tensor

from trainkeel.base.console import log
from trainkeel.base.documents import read_document
from trainkeel.base.errors import InputError
from trainkeel.base.settings import Tree, parse
from trainkeel.families.seqnn.model import SeqNN
from trainkeel.families.seqnn.upstream.borzoi_pytorch import network
from trainkeel.families.seqnn.upstream.state_dicts import load_tensors, read_tensors
from trainkeel.registry.weight_files import head_contains

#: In a folder, the first of these that is there counts.
FILES = network.WEIGHTS, "pytorch_model.bin"
_FIRST = "conv_dna.conv_layer.weight"
#: The package's other networks, by a part of a tensor's name that only they have.
_OTHERS = {
    ".mha.": "Flashzoi, whose rotary attention is not supported",
    "unet2.": "Borzoi Prime, whose layers in borzoi-pytorch are not read",
}


def owns(path: Path) -> bool:
    """Tell whether a path is the package's weight file, or a folder of one of its models."""
    if path.is_dir():
        return any(owns(path / name) for name in FILES) or _has_config(path)
    return head_contains(path, _FIRST.encode())


def load(path: Path) -> SeqNN:
    """Load the trunk with every head that the file has: human, mouse or both."""
    file = _weight_file(path)
    # `set_track_subset` keeps the whole head as a spare, which the package does not predict with.
    tensors = {k: v for k, v in read_tensors(file, _FIRST).items() if "_head_bak." not in k}
    for mark, other in _OTHERS.items():
        if any(mark in name for name in tensors):
            raise InputError(f"{path} holds {other}. Give the weights of Borzoi itself.")
    if _has_config(file.parent):
        source = str(file.with_name(network.CONFIG))
        settings = parse(network.Settings, read_document(Path(source)), source)
    else:
        source = str(file)
        settings = parse(network.Settings, _sizes(tensors), source)
        text = "%s has no %s of Borzoi beside it, so it predicts the package's default, %d bins."
        log.info(text, file, network.CONFIG, settings.bins_to_return)
    biases = {head: tensors.get(f"{head}_head.bias") for head in network.TRACKS}
    tracks = {head: bias.numel() for head, bias in biases.items() if bias is not None}
    config = network.config_of(settings, tracks, source)
    layers = network.layer_names(settings.depth, list(tracks))
    cure = f"Give the weights of the package's own layers alone, with their {network.CONFIG}."
    return load_tensors(config, layers, tensors, file, cure)


def _has_config(folder: Path) -> bool:
    return head_contains(folder / network.CONFIG, b'"borzoi"', b'"attn_dim_key"')


def _weight_file(path: Path) -> Path:
    if not path.is_dir():
        return path
    if file := next((path / name for name in FILES if (path / name).is_file()), None):
        return file
    raise InputError(f"{path} has no {' or '.join(FILES)}. Download the weights into it.")


def _sizes(tensors: Mapping[str, Tensor]) -> Tree:
    """Work out the settings that the tensors' shapes give away."""
    biases = [tensor for name, tensor in tensors.items() if name.endswith("rel_content_bias")]
    last = tensors.get("unet1.1.conv_layer.bias")
    if last is None or not biases or biases[0].ndim != 4 or not biases[0].numel():
        return {}  # The defaults then show what the file lacks.
    (_, heads, _, key_size), dim = biases[0].shape, last.numel()
    sizes = {"dim": dim, "depth": len(biases), "heads": heads}
    return sizes | {"attn_dim_key": key_size, "attn_dim_value": dim // heads}
