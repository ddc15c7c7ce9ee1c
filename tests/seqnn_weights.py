"""SeqNN models whose every tensor matters, and the files of the programs that share them."""

import json

import torch

from trainkeel.families.seqnn import SPEC, SeqNN
from trainkeel.families.seqnn.upstream.borzoi_pytorch import network


def randomise(tensors):
    """A new model has norms and residuals that do nothing, and so hide a wrong mapping."""
    random = torch.Generator().manual_seed(0)
    for name, tensor in tensors.items():
        if tensor.ndim == 1 and name.endswith(("weight", "running_var")):
            tensor.uniform_(0.5, 1.5, generator=random)
        elif tensor.ndim:
            spread = 0.3 if tensor.ndim in (1, 4) else tensor[0].numel() ** -0.5
            tensor.uniform_(-2 * spread, 2 * spread, generator=random)
    return tensors


def random_model(section):
    with torch.device("meta"):
        model = SeqNN(section)
    for tensor in model.to_empty(device="cpu").buffers():
        tensor.zero_()
    randomise(model.state_dict())
    return model.eval()


def thin_borzoi(*heads, **changes):
    """The section of the smallest network that borzoi-pytorch can be set to."""
    sizes = {"dim": 8, "depth": 2, "heads": 2, "attn_dim_key": 3, "attn_dim_value": 4}
    tracks = {head: network.TRACKS[head] for head in heads}
    config = network.config_of(network.Settings(**sizes | changes), tracks, "")
    return config.model_dump(mode="json")


def write_export(model, format_name, file):
    exported = SPEC.upstream.exporter(format_name)(model, "the model", file, ())
    file.parent.mkdir(exist_ok=True)
    for name, content in {file.name: exported.content, **exported.beside}.items():
        file.with_name(name).write_bytes(content)
    return file


def write_json(path, tree):
    path.write_text(json.dumps(tree))
    return path
