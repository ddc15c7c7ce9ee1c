"""Which model the data asks for, and whether `--target` is a potential's or a property."""

from collections.abc import Mapping
from typing import Any

from trainkeel.atoms.readers import is_energy_key
from trainkeel.base.errors import InputError
from trainkeel.base.settings import assign, lookup
from trainkeel.genome.readers import is_genome_data


def default_model(tree: Mapping[str, Any]) -> str:
    data = lookup(tree, "data.train")
    first = data[0] if isinstance(data, list | tuple) and data else data
    if isinstance(first, Mapping) or (isinstance(first, str) and is_genome_data(first)):
        return "seqnn"
    return "deeppot" if _only_energy(_targets(tree)) else "megnet"


def inherit_targets(tree: dict[str, Any], had: list[str]) -> None:
    """A fine-tune keeps its model's targets, each in its place, unless others are named."""
    named = _targets(tree) or tree["model"].get("targets") or []
    is_emptied = "targets" in tree["model"] or lookup(tree, "data.keys.targets", ...) is not ...
    wants_potential = is_emptied or lookup(tree, "data.keys.energy")
    if sorted(named) == sorted(had) or not (
        named or (wants_potential and tree["model"]["name"] != "megnet")
    ):
        tree["model"]["targets"] = had
        assign(tree, "data.keys.targets", had)


def settle_targets(tree: dict[str, Any]) -> None:
    """A potential's target is its energy. A property model's targets give it their names."""
    model, targets = tree["model"], _targets(tree)
    if _is_potential(model, targets):
        if len(targets) > 1:
            raise InputError(
                f"the targets are {', '.join(targets)}, but a potential has one, its energy. "
                "Name its other labels in data.keys, or use --model megnet."
            )
        if targets:
            assign(tree, "data.keys.energy", targets[0])
            assign(tree, "data.keys.targets", [])
    elif targets:
        model["targets"] = targets
    elif model.get("targets"):
        assign(tree, "data.keys.targets", model["targets"])


def _is_potential(model: Mapping[str, Any], targets: list[str]) -> bool:
    if model["name"] != "m3gnet":
        return model["name"] == "deeppot"
    if "targets" in model:
        return not model["targets"]
    return _only_energy(targets) and not (model.get("extensive") or model.get("classify"))


def _only_energy(targets: list[str]) -> bool:
    return not targets or (len(targets) == 1 and is_energy_key(targets[0]))


def _targets(tree: Mapping[str, Any]) -> list[str]:
    targets = lookup(tree, "data.keys.targets")
    if targets is None or isinstance(targets, str):
        return [targets] if targets else []
    if isinstance(targets, list | tuple) and all(isinstance(key, str) for key in targets):
        return list(targets)
    raise InputError(
        f"the target is {' '.join(str(targets).split()):.40}, but it has to be the name of a key. "
        "From Python, give data={'structure': structures, 'gap': values}, target='gap'."
    )
