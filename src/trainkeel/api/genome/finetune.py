"""Starting SeqNN from a trained model (`--init`)."""

import logging
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from torch import nn

from trainkeel.api.genome.shapes import trained_tracks
from trainkeel.api.models import Loaded, open_model
from trainkeel.api.sections import GenomeConfig
from trainkeel.base.errors import InputError
from trainkeel.base.settings import parse
from trainkeel.base.words import listing
from trainkeel.genome.losses import TrackLossConfig
from trainkeel.genome.seqnn.config import SeqNNConfig
from trainkeel.genome.seqnn.model import SeqNN
from trainkeel.genome.windows import Dataset
from trainkeel.interop.baskerville_model import load_for_transfer, load_with_params
from trainkeel.interop.keras_seqnn import is_keras_seqnn

log = logging.getLogger("trainkeel")

#: Parts of the keys that a block may change without spoiling what its weights have learnt.
_HARMLESS = ("dropout", "_scale", "initializer", "bn_momentum", "norm_", "cropping")


def starting_model(config: GenomeConfig, resumed: Any) -> tuple[GenomeConfig, Loaded | None]:
    """A resumed run needs none, which may be gone by now, and has its layers in `resumed`."""
    own, (mode, params) = config.model, (config.transfer.mode, config.transfer.params)
    if not config.train.init:
        if mode or params:
            given = f"transfer.mode is {mode}" if mode else f"--params is {params}"
            raise InputError(f"{given}, which needs --init MODEL.")
        return config, None
    if resumed:
        layers = own if isinstance(own, SeqNNConfig) else parse(SeqNNConfig, resumed, "model")
        return config.with_model(layers), None
    if not is_keras_seqnn(path := Path(config.train.init)):
        start = open_model(path, params)
    elif isinstance(own, SeqNNConfig) and not params:
        start = Loaded(load_for_transfer(path, own), {}, path)
    else:
        params_path = Path(params) if params else None
        start = Loaded(*load_with_params(path, params_path, None, first_fit=True), path)
    if not isinstance(start.model, SeqNN):
        raise InputError(f"{path} is a {start.model.config.name}, but this run trains a SeqNN.")
    return config, start


def fit_heads(start: Loaded, datasets: Sequence[Dataset], loss: TrackLossConfig) -> SeqNNConfig:
    """Its layers, with a head for each data set: the one for those tracks, or else a new one."""
    theirs: SeqNNConfig = start.model.config
    free = dict(zip(theirs.heads, trained_tracks(start), strict=False))
    activation = "sigmoid" if loss.kind == "bce" else "softplus" if loss.takes_counts else "linear"
    heads: dict[str, Any] = {}
    for dataset in datasets:
        if name := next((n for n, tracks in free.items() if tracks.may_be(dataset.tracks)), None):
            heads[name] = theirs.heads[name]
            del free[name]
        else:
            names = (f"new{n}" for n in range(len(datasets) + len(theirs.heads)))
            name = next(n for n in names if n not in heads and n not in theirs.heads)
            heads[name] = {"name": "final", "units": len(dataset.tracks), "activation": activation}
    return parse(SeqNNConfig, dict(theirs) | {"heads": heads}, "model")


def hand_over(start: Loaded, model: SeqNN, new_heads: bool) -> None:
    if faults := _misfits(start.model.trunk, model.trunk):
        lines = [f"the trunk of {start.path} is not this model's:", *faults[:8]]
        raise InputError("\n  ".join(lines) + "\nUse the trunk that it was trained with.")
    if changes := list(_changes(start.model.config, model.config)):
        log.warning("The weights of %s were trained with %s.", start.path, listing(changes))
    model.trunk.load_state_dict(start.model.trunk.state_dict())
    theirs = dict(zip(start.model.config.heads, start.model.heads, strict=True))
    for name, head in zip(model.config.heads, model.heads, strict=True):
        if not new_heads and name in theirs and not _misfits(theirs[name], head):
            head.load_state_dict(theirs[name].state_dict())
            log.info("The head %s starts from that of %s.", name, start.path)
        else:
            log.info("The head %s starts afresh.", name)


def _misfits(theirs: nn.Module, ours: nn.Module) -> list[str]:
    a, b = ({k: tuple(v.shape) for k, v in m.state_dict().items()} for m in (theirs, ours))
    return [
        f"{name} is {a.get(name, 'absent')} there, and {b.get(name, 'absent')} here"
        for name in a | b
        if a.get(name) != b.get(name)
    ]


def _changes(theirs: SeqNNConfig, ours: SeqNNConfig) -> Iterator[str]:
    """Settings that change what the trunk computes and no shape, such as an activation."""
    if theirs.activation != ours.activation:
        yield f"activation {theirs.activation} (here {ours.activation})"
    for number, (a, b) in enumerate(zip(theirs.trunk, ours.trunk, strict=False)):
        now = dict(ours.resolved(b))
        for key, was in theirs.resolved(a):
            if now.get(key, was) != was and not any(part in key for part in _HARMLESS):
                yield f"trunk.{number}.{key} {was} (here {now[key]})"
