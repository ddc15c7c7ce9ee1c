"""Fitting a config to the labels that the data has."""

import logging
from collections.abc import Sequence
from typing import Any

import numpy as np

from trainkeel.api.sections import WEIGHTS, Config
from trainkeel.atoms import checks
from trainkeel.atoms.config import LossConfig
from trainkeel.atoms.losses import TERMS
from trainkeel.atoms.readers import Reading, read
from trainkeel.atoms.structures import Structures
from trainkeel.base.errors import InputError
from trainkeel.base.findings import Finding

log = logging.getLogger("trainkeel")

_MOST_FIDELITIES = 1000


def read_labelled(sources: Sequence[Any], config: Config) -> Reading:
    refuse_unused_state(config)
    reading = read(sources, config.data, config.model.elements)
    if config.model.name == "megnet" and not config.data.keys.targets:
        raise InputError(f"MEGNet needs a property to learn. {target_advice(reading)}")
    if config.data.fidelity is not None:
        reading.structures.state = np.full(
            (len(reading.structures), 1), float(config.data.fidelity)
        )
    return reading


def target_advice(reading: Reading) -> str:
    keys = ", ".join(list(reading.numeric)[:30]) or "none"
    return f"Name it with --target KEY. The keys that hold a number: {keys}."


def refuse_unused_state(config: Config) -> None:
    data = config.data
    given = {"keys.state": data.keys.state, "keys.fidelity": data.keys.fidelity}
    named = [key for key, value in given.items() if value] + ["fidelity"] * (
        data.fidelity is not None
    )
    if named[1:]:
        raise InputError(f"data.{named[0]} and data.{named[1]} are both set. Keep one.")
    if named and config.model.name != "megnet":
        raise InputError(f"data.{named[0]} is set, but only MEGNet has a state. Remove it.")


def resolve_state(model: Any, config: Config, sets: Sequence[Structures]) -> Any:
    """A fresh MEGNet's state takes the shape of the data's. Any other has to have it already."""
    if model.name != "megnet":
        return model
    data, states = config.data, np.concatenate([s.state for s in sets if s])
    graded = bool(data.keys.fidelity) or data.fidelity is not None
    if graded and not config.train.init and model.fidelities is None:
        if states.max() >= _MOST_FIDELITIES:
            raise InputError(f"a fidelity is {states.max():g}. Number them 0, 1, 2 and so on.")
        model = model.model_copy(update={"fidelities": int(states.max()) + 1})
    if data.keys.state and not config.train.init:
        model = model.model_copy(update={"state_features": states.shape[1]})
    for frames in sets:
        for frame in frames:
            model.state_of(frame)
    return model


def resolve_loss(
    config: Config, train: Structures, valid: Structures | None, reading: Reading
) -> tuple[LossConfig, list[Finding]]:
    """A weight that is only our default drops to zero where there is no label."""
    weights = {term: getattr(config.loss, term) for term in TERMS}
    if targets := getattr(config.model, "targets", None):
        for term in (term for term, weight in weights.items() if weight and any(weight)):
            raise InputError(f"loss.{term} is set, but the model predicts {', '.join(targets)}.")
        return config.loss, _absent_targets(train, targets)
    defaults = dict(WEIGHTS[config.model.name])
    if weights["virial"] is not None or weights["stress"] is not None:  # two forms of one label
        defaults = {term: weight for term, weight in defaults.items() if TERMS[term] != "virial"}
    for term in [term for term in TERMS if weights[term] is None]:
        labelled = train.has[TERMS[term]].any()
        weights[term] = defaults[term] if labelled and term in defaults else (0.0, 0.0)
        if term in defaults and not labelled:
            log.info("There are no %s labels, so loss.%s is 0.", term, term)
    weighted = {term: label for term, label in TERMS.items() if any(weights[term])}
    if not weighted and any(has.any() for has in train.has.values()):
        raise InputError("every weight in the loss is 0. Give one of them a value.")
    present = [key for keys in reading.keys.values() for key in keys] or list(reading.numeric)
    absent = checks.missing_labels(train, weighted or {"energy": "energy"}, present)
    if valid and weighted and not any(valid.has[label].any() for label in weighted.values()):
        message = (
            f"no validation frame has a label that the loss weights ({', '.join(weighted)}), so no "
            "model could be told from another; give other validation data"
        )
        absent.append(Finding("label-absent", "error", message))
    return config.loss.model_copy(update=weights), absent


def _absent_targets(train: Structures, names: Sequence[str]) -> list[Finding]:
    return [
        Finding("label-absent", "error", f"no training sample has a value of {name}; leave it out")
        for name, values in zip(names, train.targets.T, strict=True)
        if np.isnan(values).all()
    ]
