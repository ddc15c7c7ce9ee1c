"""What a model knows, for someone who has been given its file."""

from typing import Any

from trainkeel.api.models import ModelPath, open_model
from trainkeel.atoms.compositions import as_formula
from trainkeel.atoms.models.model import AtomicModel
from trainkeel.atoms.models.potential import Potential
from trainkeel.base.record import Record


def describe(path: ModelPath, params: ModelPath | None = None) -> dict[str, Any]:
    """The record as JSON. None stands for what the model does not know of itself."""
    loaded = open_model(path, params)
    model = loaded.model
    record: Record = model.record
    samples = {part: len(own) for part, own in (record.samples or {}).items()} or None
    return {
        "model": model.config.name,
        "parameters": sum(weight.numel() for weight in model.parameters()),
        "version": record.version,
        "parent": record.parent,
        **(_of_structures(model) if isinstance(model, AtomicModel) else _of_genomes(record)),
        "data": record.data,
        "samples": samples,
        "allowed": record.allowed,
        "validation": loaded.metrics,
    }


def _of_structures(model: AtomicModel) -> dict[str, Any]:
    record, config = model.record, model.config
    facts: dict[str, Any] = {
        "cutoff": config.cutoff,
        "elements": model.elements,
        "trained_elements": record.trained_elements,
        "type_map": record.type_map,
    }
    if isinstance(model, Potential):
        offsets = dict(zip(model.elements, model.offsets.tolist(), strict=True))
        facts["isolated_atoms"] = config.isolated_atoms or {}
        facts["reference_energies"] = offsets | facts["isolated_atoms"]
    else:
        facts |= {key: getattr(config, key) for key in ("targets", "extensive", "classify")}
    if getattr(config, "fidelities", None):
        facts["fidelities"] = record.trained_fidelities
    if isinstance(model, Potential) or config.extensive:
        facts["compositions"] = _determined(record, model.elements)
    return facts


def _determined(record: Record, elements: list[str]) -> str | list[str] | None:
    """The formulas whose sums have a total energy, or `any`."""
    if record.compositions is None:
        return None
    is_any = len(record.compositions) == len(record.trained_elements or elements)
    return "any" if is_any else list(map(as_formula, record.compositions))


def _of_genomes(record: Record) -> dict[str, Any]:
    return {"tracks": [head.get("identifiers") for head in record.tracks] or None}
