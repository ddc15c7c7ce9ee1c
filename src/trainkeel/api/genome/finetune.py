"""Starting SeqNN from a trained model (`--init`)."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from trainkeel.api.models import Loaded, open_model
from trainkeel.api.sections import GenomeConfig
from trainkeel.base.errors import InputError
from trainkeel.base.settings import parse
from trainkeel.genome.seqnn.config import SeqNNConfig
from trainkeel.genome.seqnn.model import SeqNN
from trainkeel.genome.windows import Dataset
from trainkeel.interop.baskerville_model import load_for_transfer
from trainkeel.interop.keras_seqnn import is_keras_seqnn

log = logging.getLogger("trainkeel")


def starting_model(config: GenomeConfig, resumed: Any) -> tuple[Loaded | None, SeqNNConfig | None]:
    """The model to start from, and the run's `model` section: its own, or else that model's."""
    own, init = config.model if isinstance(config.model, SeqNNConfig) else None, config.train.init
    if not init:
        if config.transfer.mode:
            raise InputError(f"transfer.mode is {config.transfer.mode}, which needs --init MODEL.")
        return None, own
    if resumed:
        return None, own or parse(SeqNNConfig, resumed, "model")
    if own and not config.transfer.params and is_keras_seqnn(Path(init)):
        return Loaded(load_for_transfer(Path(init), own), {}, Path(init)), own
    start = open_model(init, config.transfer.params)
    if not isinstance(start.model, SeqNN):
        raise InputError(f"{init} is a {start.model.config.name}, but this run trains a SeqNN.")
    return start, own or start.model.config


def fit_heads(model: SeqNNConfig, datasets: Sequence[Dataset]) -> SeqNNConfig:
    """A borrowed section with one head for each data set: its own if it fits, or else a new one."""
    theirs, heads = list(model.model_dump(mode="json")["heads"].items()), {}
    for number, dataset in enumerate(datasets):
        tracks = len(dataset.tracks)
        fitting = (
            n for n, blocks in theirs if blocks[-1].get("units") == tracks and n not in heads
        )
        if name := next(fitting, None):
            heads[name] = dict(theirs)[name]
        else:
            activation = theirs[0][1][-1].get("activation", "softplus") if theirs else "softplus"
            heads[f"new{number}"] = {"name": "final", "units": tracks, "activation": activation}
    return parse(SeqNNConfig, model.model_dump(mode="json") | {"heads": heads}, "model")


def hand_over(start: Loaded, model: SeqNN, new_heads: bool) -> None:
    if faults := _misfits(start.model.trunk, model.trunk):
        lines = [f"the trunk of {start.path} is not this model's:", *faults[:8]]
        raise InputError("\n  ".join(lines) + "\nUse the trunk that it was trained with.")
    model.trunk.load_state_dict(start.model.trunk.state_dict())
    theirs = (
        {} if new_heads else dict(zip(start.model.config.heads, start.model.heads, strict=True))
    )
    for name, head in zip(model.config.heads, model.heads, strict=True):
        if name in theirs and not _misfits(theirs[name], head):
            head.load_state_dict(theirs[name].state_dict())
            log.info("The head %s starts from that of %s.", name, start.path)
        else:
            log.info("The head %s starts afresh.", name)


def _misfits(theirs: Any, ours: Any) -> list[str]:
    a, b = ({k: tuple(v.shape) for k, v in m.state_dict().items()} for m in (theirs, ours))
    return [
        f"{name} is {a.get(name, 'absent')} there, and {b.get(name, 'absent')} here"
        for name in a | b
        if a.get(name) != b.get(name)
    ]
