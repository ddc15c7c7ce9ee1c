"""Reading the labels that a config asks for, and fitting the loss weights to those that exist."""

import re
from collections.abc import Iterator, Sequence

import numpy as np

from trainkeel.atoms import checks
from trainkeel.atoms.checks.codes import finding
from trainkeel.atoms.config import LossConfig
from trainkeel.atoms.neighbours.limit import MAX_PAIRS, overfull
from trainkeel.atoms.readers import ReadResult, Table, read_cached
from trainkeel.atoms.readers.rows.conditions import unseen_input
from trainkeel.atoms.recipes import PotentialRecipe
from trainkeel.atoms.run_config import AtomsConfig
from trainkeel.atoms.structures import Structures
from trainkeel.atoms.training.losses import TERMS
from trainkeel.base.console import log
from trainkeel.base.errors import InputError
from trainkeel.base.findings import Finding
from trainkeel.registry import catalog


def read_labelled(sources: Sequence[str | Table], config: AtomsConfig) -> ReadResult:
    """Read structures for a model, and report any input or label that it would never see."""
    refuse_unused_state(config)
    result = read_cached(sources, config.data, config.model.elements)
    targets, fidelity = config.data.keys.targets, config.data.common_fidelity
    if fidelity is not None:
        [(columns, _)] = result.structures.pieces
        result.structures = Structures(columns.with_state(np.array([float(fidelity)])))
    _drop_overfull(result, config.model.reach)
    can_be_potential = "potential" in catalog.lookup(config.model.name).kinds
    if not (can_be_potential or targets):
        raise InputError(f"{config.model.name} needs a property to learn. {target_advice(result)}")
    result.findings += _unread_inputs(result, config)
    if can_be_potential and len(targets) == 1:
        result.findings += _unread_forces(result, targets[0])
    return result


def target_advice(result: ReadResult) -> str:
    """Tell the user how to name a target, and which keys could be one."""
    keys = ", ".join(list(result.numeric)[:30]) or "none"
    return f"Name it with --target KEY. The keys that hold a number: {keys}."


def refuse_unused_state(config: AtomsConfig) -> None:
    """Refuse a state that is given twice, or to a model that takes none."""
    named = _state_settings(config)
    if len(named) > 1:
        raise InputError(f"{named[0]} and {named[1]} are both set. Keep one.")
    takes = config.model.takes_fidelity if config.data.has_fidelities else config.model.takes_state
    if named and not takes:
        raise InputError(f"{named[0]} is set, but {config.model.name} has no state. Remove it.")
    if config.data.keys.atom_state and not config.model.takes_atom_state:
        raise InputError("data.keys.atom_state is set, but the model takes none. Remove it.")


def _state_settings(config: AtomsConfig) -> list[str]:
    given = {
        "data.keys.state": config.data.keys.state,
        "data.keys.fidelity": config.data.keys.fidelity,
        "data.fidelity": config.data.fidelity is not None,
    }
    return [key for key, value in given.items() if value]


def _unread_inputs(result: ReadResult, config: AtomsConfig) -> Iterator[Finding]:
    """Report what the labels depend on, and the model would never see."""
    can_see = config.model.takes_state and not _state_settings(config)
    for key, values in result.varying.items():
        if can_see and (key == "state" or key in result.numeric):
            message = f"'{key}' differs between samples ({values}), but is not read."
            message += " Name it in data.keys.state or data.keys.fidelity."
            yield finding("unread-input", message, cure={"data.keys.state": key})
        elif key != "state":
            yield unseen_input(key, values)


def _unread_forces(result: ReadResult, target: str) -> Iterator[Finding]:
    """Report forces beside a target. With `ccsd_forces`, `ccsd_energy` is a potential's energy."""
    forces = [key for key in result.present if "force" in key.lower()]
    message = f"{target} is taken as a property, so the forces are not read."
    paired = [k for k in forces if re.sub("forces?", "energy", k.lower()).endswith(target.lower())]
    if paired:
        fix = {"data.keys.targets": [], "data.keys.energy": target, "data.keys.forces": paired[0]}
        yield finding("energy-as-property", f"{message} They are in {paired[0]}.", cure=fix)
    elif forces:
        advice = f"For a potential, name {target} in data.keys.energy in place of --target."
        yield finding("unused-data", f"{message} {advice}")


def _drop_overfull(result: ReadResult, cutoff: float) -> None:
    frames = result.structures
    found = dict(frames.memoize(["overfull", cutoff], lambda: list(overfull(frames, cutoff))))
    for i, pairs in found.items():
        message = (
            f"The frame has about {float(f'{pairs:.2g}'):,.0f} pairs of atoms within {cutoff:.3g} "
            f"Å, and the limit is {MAX_PAIRS:,}. Cut it up, or check the cutoff and the units."
        )
        result.findings.append(finding("frame-too-large", message, frames.origin(i)))
    if found:
        result.structures = frames.subset(np.delete(np.arange(len(frames)), list(found)))


def resolve_loss(
    config: AtomsConfig, train: Structures, valid: Structures, result: ReadResult
) -> tuple[LossConfig, list[Finding]]:
    """Fill in the loss weights, and report the labels that they need and the data lacks.

    A weight that is only the model's default drops to zero where there is no label.
    """
    weights = {term: getattr(config.loss, term) for term in TERMS}
    if targets := config.model.target_names:
        if term := next((term for term, weight in weights.items() if any(weight or ())), None):
            raise InputError(f"loss.{term} is set, but the model predicts {', '.join(targets)}.")
        return config.loss, [
            finding("label-absent", f"no training sample has a value of {name}; leave it out")
            for name, values in zip(targets, train.targets.T, strict=True)
            if np.isnan(values).all()
        ]
    recipe = catalog.lookup(config.model.name).recipe("potential")
    assert isinstance(recipe, PotentialRecipe)
    defaults = recipe.weights_for(config.loss)
    if weights["virial"] is not None or weights["stress"] is not None:  # two forms of one label
        defaults = {term: weight for term, weight in defaults.items() if TERMS[term] != "virial"}
    for term in [term for term in TERMS if weights[term] is None]:
        labelled = train.has[TERMS[term]].any()
        weights[term] = defaults[term] if labelled and term in defaults else (0.0, 0.0)
        if term in defaults and not labelled:
            log.info("There are no %s labels, so loss.%s is 0.", term, term)
    weighted = {term: label for term, label in TERMS.items() if any(weights[term])}
    if not weighted and train.labelled.any():
        raise InputError("every weight in the loss is 0. Give one of them a value.")
    present = [key for keys in result.keys.values() for key in keys] or list(result.numeric)
    absent = checks.missing_labels(train, weighted or {"energy": "energy"}, present)
    if valid and weighted and not any(valid.has[label].any() for label in weighted.values()):
        message = (
            f"no validation frame has a label that the loss weights ({', '.join(weighted)}), so no "
            "model could be told from another; give other validation data"
        )
        absent.append(finding("label-absent", message))
    return config.loss.model_copy(update=weights), absent
