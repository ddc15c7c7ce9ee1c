"""What `trainkeel info` says of a model of structures."""

from typing import cast

from trainkeel.atoms.nn.model import AtomicModel
from trainkeel.atoms.structures.frame import as_formula
from trainkeel.base.settings import Tree


def describe(model: AtomicModel) -> Tree:
    """List the model's inputs and outputs, and what training has determined of them."""
    record, config = model.record, model.config
    facts: Tree = {
        "cutoff": config.cutoff,
        "elements": model.elements,
        "trained_elements": record.trained_elements,
        "type_map": record.type_map,
    }
    if config.target_names:
        facts |= config.model_dump(include={"targets", "extensive", "classify"})
    elif config.has_fidelities:
        levels = {str(k): model.select(str(k)) for k in record.trained_fidelities or ()}
        facts["by_fidelity"] = {k: _references(cast(AtomicModel, m)) for k, m in levels.items()}
    else:
        facts |= _references(model)
    if config.has_fidelities:
        facts["fidelities"] = record.trained_fidelities
    if config.is_extensive:
        facts["compositions"] = _determined(model)
    return facts


def _references(model: AtomicModel) -> Tree:
    """Describe the zero of a plain potential's energies."""
    offsets = dict(zip(model.elements, model.offsets.tolist(), strict=True))
    return {
        "isolated_atoms": model.config.isolated_energies,
        "reference_energies": offsets | model.config.isolated_energies,
        "compositions": _determined(model),
    }


def _determined(model: AtomicModel) -> str | list[str] | None:
    """Give the formulas whose sums have a total energy, or `any`, or None if that is unknown."""
    if (known := model.record.compositions) is None:
        return None
    is_any = len(known) == len(model.record.trained_elements or model.elements)
    return "any" if is_any else list(map(as_formula, known))
