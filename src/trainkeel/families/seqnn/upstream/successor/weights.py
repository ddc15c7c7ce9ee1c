"""The successor's weight files, such as `model_best.pth`. Each has the trunk and every head."""

import re
from pathlib import Path

from trainkeel.base.console import log
from trainkeel.base.documents import read_document
from trainkeel.base.errors import InputError
from trainkeel.base.record import Record
from trainkeel.base.settings import parse
from trainkeel.families.seqnn.config import SeqNNConfig
from trainkeel.families.seqnn.model import SeqNN
from trainkeel.families.seqnn.upstream.params import loss_section
from trainkeel.families.seqnn.upstream.state_dicts import load_tensors, read_tensors
from trainkeel.families.seqnn.upstream.successor import network
from trainkeel.registry.weight_files import head_contains

_FIRST = "trunk.0.conv.weight"


def owns(path: Path) -> bool:
    """Tell whether a file is a state dict whose trunk starts as the successor's do."""
    return head_contains(path, _FIRST.encode(), b"trunk.0.borzoi.")


def load(path: Path, params: Path | None) -> SeqNN:
    """Load the model, with its loss and the form of its tracks in its record."""
    params = params or _params_near(path)
    if not network.is_successor(tree := read_document(params)):
        raise InputError(
            f"{path} is from Baskerville's PyTorch version, but {params} has none of its blocks, "
            "such as ConvDNA. Name the params that it was trained with, with --params."
        )
    if tree["model"].get("heads_gene"):
        log.warning("%s also has heads for whole genes, which are left out.", path)
    trained = tree["model"] | {"heads_gene": None, "pretrained_model": None}
    section, layers, old_transform = network.translate(trained, str(params))
    config = parse(SeqNNConfig, section, f"{params}, as translated")
    # Its heads were called `heads` before it had any for genes.
    tensors = {
        re.sub(r"^heads\.", "heads_cov.", name): tensor
        for name, tensor in read_tensors(path, _FIRST).items()
        if not (tree["model"].get("heads_gene") and name.startswith("heads_gene."))
    }
    model = load_tensors(config, layers, tensors, path, "Give the params that it was trained with.")
    data = [{"old_transform": old_transform} for _ in config.heads]
    model.record = Record(data=data, loss=loss_section(tree, str(params)))
    return model


def _params_near(path: Path) -> Path:
    """Look beside the file, and one folder up, where the folds of a release share theirs."""
    for folder in path.absolute().parents[:2]:
        if (params := folder / "params.json").exists():
            return params
    raise InputError(
        f"{path} has no params.json beside it or one folder up. Name that file with --params."
    )
