"""Reading structures for a trained model, as its record says."""

import json
from collections.abc import Container, Sequence
from functools import lru_cache
from pathlib import Path

import numpy as np

from trainkeel.atoms import matching, splits
from trainkeel.atoms.checks.codes import CODES
from trainkeel.atoms.nn.model import AtomicModel
from trainkeel.atoms.readers import Table
from trainkeel.atoms.run_config import AtomsConfig
from trainkeel.atoms.structures import Structures
from trainkeel.base.console import log
from trainkeel.base.devices import choose_device
from trainkeel.base.errors import InputError
from trainkeel.base.findings import render, require_allowable
from trainkeel.base.settings import Layer
from trainkeel.engine import run_folder
from trainkeel.registry.domain import Request
from trainkeel.registry.layers import as_layer, spelt_out
from trainkeel.registry.merge import merge
from trainkeel.registry.model import Committee, Loaded
from trainkeel.registry.sections import Config

#: Paths, or data in memory.
Sources = Sequence[str | Table]
#: The settings that `test` and `predict` take.
READING_KEYS = (
    *("data.keys", "data.units", "data.elements", "data.patterns", "data.type_map"),
    *("data.fidelity", "data.trust_pickle", "data.split.file", "data.cache"),
    *("train.device", "train.fast_path", "check.allow"),
)


def reading_config(
    loaded: Loaded[AtomicModel], request: Request, sections: Sequence[str] = ("keys", "units")
) -> AtomsConfig:
    """Make the config that reads files as the model's run did, unless the request differs.

    The config's model has no elements, so that they cannot name the types of a bare system. The
    model itself is moved to its device.

    Args:
        sections: The keys of `data` that are taken from the run.
    """
    model, settings = loaded.model, as_layer(request.settings)
    remembered = _remembered(loaded, request, sections)
    if shown := _without(remembered, [*settings, "data.keys.targets", "data.units.formats"]):
        log.info("Reading as the run did, with %s. --set changes that.", spelt_out(shown))
    source = {"model": model.config.model_dump(mode="json")}
    defaults = remembered | {"loss": loaded.loss}
    if settings:
        config = merge(source, settings, defaults=defaults).config
    else:
        config = _usual_config(json.dumps([source, defaults]))
    assert isinstance(config, AtomsConfig)
    require_allowable(config.check.allow, CODES)
    if "data.keys.targets" not in remembered | settings:  # an upstream model's names are no keys
        config = config.with_keys(targets=[])
    model.require_state(config.data)
    if model.offsets.device != (device := choose_device(config.train.device)):
        model.to(device)
    return config.with_model(elements=None).with_data(
        keys=matching.in_learnt_order(config.data.keys, model.record),
        type_map=config.data.type_map or matching.type_names(model),
    )


def common_config(members: Committee[AtomicModel], request: Request) -> AtomsConfig:
    """Make the one config that reads files for several models, which must agree on how to."""
    configs = [reading_config(loaded, request) for loaded in members]
    first, *others = map(_conventions, configs)
    for number, other in enumerate(others, start=2):
        if differing := [key for key in first if first[key] != other[key]]:
            key = differing[0]
            raise InputError(
                f"model 1 has the {key} {first[key]}, and model {number} has {other[key]}. Give "
                "models that agree."
            )
    # Without a common order of the types, a system has to name its own.
    has_one_order = all(config.data.type_map == configs[0].data.type_map for config in configs)
    return configs[0] if has_one_order else configs[0].with_data(type_map=None)


def _conventions(config: AtomsConfig) -> dict[str, object]:
    model, keys = config.model, config.data.keys
    return {
        "targets": sorted(model.target_names) or "energy and forces",
        "output": "probabilities" if model.is_classifier else "values",
        "unit of length": config.data.units.length,
        "inputs": [*keys.state, *filter(None, [keys.atom_state, keys.fidelity])] or "none",
        "fidelities": keys.fidelity_names or "none by name",
    }


@lru_cache(maxsize=8)
def _usual_config(layers: str) -> Config:
    """Merge a model's own settings, given as JSON. That takes as long as a small prediction."""
    source, defaults = json.loads(layers)
    return merge(source, {}, defaults=defaults).config


def _remembered(loaded: Loaded[AtomicModel], request: Request, sections: Sequence[str]) -> Layer:
    """Give the run's settings, less those that only served its training or its split."""
    record = loaded.model.record
    layer = as_layer({"data": {name: record.data.get(name, {}) for name in sections}})
    needless = ["data.keys.weight"]
    if not (request.split and _split_file(loaded, request.settings.get("data.split.file"))):
        needless.append("data.keys.id")
    if not isinstance(layer.get("data.units.stress_order"), dict):
        needless.append("data.keys.group")
    return {key: value for key, value in _without(layer, needless).items() if value}


def _without(layer: Layer, keys: Container[str]) -> Layer:
    return {key: value for key, value in layer.items() if key not in keys}


def select_part(
    frames: Structures, loaded: Loaded[AtomicModel], config: AtomsConfig, name: str
) -> np.ndarray:
    """Give the indices of the frames in one part of the model's split, or of `data.split.file`."""
    wanted = splits.part_named(name, "--split")
    if (file := _split_file(loaded, config.data.split.file)) is None:
        source, parts = "the model's split", matching.parts_in(loaded.model.record, frames)
    elif file.exists():
        source, (parts, findings) = str(file), splits.read_parts(frames, file)
        if findings:
            log.warning(render(findings))
    else:
        raise InputError(
            f"--split needs {file}, which does not exist. Give --set data.split.file=FILE."
        )
    if not len(parts.get(wanted, ())):
        filled = ", ".join(part for part, indices in parts.items() if len(indices))
        rest = f"only in {filled}" if filled else "nor in any other part. Leave out --split"
        raise InputError(f"{source} puts none of this data in {wanted}, {rest}.")
    return parts[wanted]


def _split_file(loaded: Loaded[AtomicModel], given: str | None) -> Path | None:
    """Give the user's split file, or else the run's if the record has no fingerprints."""
    if given:
        return Path(given)
    return None if loaded.model.record.samples else loaded.path.parent / run_folder.PARTS
