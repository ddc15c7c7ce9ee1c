"""What a model takes and gives, and whether its data and its loss suit that."""

import logging

import torch

from trainkeel.api.models import Loaded
from trainkeel.base.errors import InputError
from trainkeel.base.findings import Finding
from trainkeel.genome import checks
from trainkeel.genome.losses import TrackLossConfig
from trainkeel.genome.seqnn.block_config import Final
from trainkeel.genome.seqnn.config import SeqNNConfig
from trainkeel.genome.seqnn.model import SeqNN
from trainkeel.genome.windows import Dataset, Geometry, Tracks

log = logging.getLogger("trainkeel")


def outline(config: SeqNNConfig) -> SeqNN:
    """The model's shapes, with no memory for its weights."""
    with torch.device("meta"):
        return SeqNN(config)


def geometry_of(model: SeqNN, head: int) -> Geometry:
    return Geometry(model.config.seq_length, *model.bins_of(head))


def shape_findings(model: SeqNN, head: int, dataset: Dataset) -> list[Finding]:
    length, bins, width = geometry_of(model, head)
    tracks = model.output_shape(head)[1]
    return checks.check_shapes(dataset, length, bins, tracks, width if bins > 1 else None)


def trained_tracks(loaded: Loaded) -> list[Tracks]:
    """For each head that was given data."""
    model = loaded.model
    stored = [Tracks(**tracks) for tracks in loaded.settings.get("tracks", [])]
    return stored or [Tracks.unnamed(model.output_shape(n)[1]) for n in range(len(model.heads))]


def check_activation(model: SeqNNConfig, head: str, loss: TrackLossConfig) -> None:
    """A `final` with no activation of its own inherits the model's, which is seldom meant."""
    if not isinstance(last := model.resolved(model.heads[head][-1]), Final):
        return
    name = last.activation or "linear"
    if loss.kind == "bce" and name not in ("sigmoid", "softmax"):
        log.warning("The head %s ends in %s, but the loss bce is meant for sigmoid.", head, name)
    elif loss.takes_counts and name in ("linear", "gelu", "tanh"):
        raise InputError(
            f"the head {head} ends in {name}, which can be negative, but the loss {loss.kind} "
            "takes the logarithm of it. Give the head the activation softplus, or use the loss mse."
        )
