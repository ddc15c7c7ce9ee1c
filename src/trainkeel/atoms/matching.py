"""Matching structures to what a model has learnt: by name, and never by position."""

from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np

from trainkeel.atoms.checks.codes import CODES, finding
from trainkeel.atoms.config import LabelKeys, fidelity_number
from trainkeel.atoms.neighbours import find_pairs
from trainkeel.atoms.nn.config import ModelConfig, PotentialConfig
from trainkeel.atoms.nn.model import AtomicModel
from trainkeel.atoms.offsets.compositions import Composition, as_counts, undetermined
from trainkeel.atoms.structures import Frame, Structures
from trainkeel.atoms.structures.frame import as_formula
from trainkeel.base.errors import InputError
from trainkeel.base.findings import Finding, Origin, allowing, refuse
from trainkeel.base.record import PARTS, Record, fingerprints_of
from trainkeel.base.words import listing

UNDETERMINED = "energy-undetermined"


def match(config: ModelConfig, record: Record, data: Structures) -> list[Finding]:
    """Report each frame that asks a model for something that it never learnt.

    `test`, `predict`, validation, the calculator, `deviation` and the exports all ask here. What
    the record does not know is taken to be fine.
    """
    elements = config.elements or []
    found: dict[int, Finding] = {}
    # A frame gets one finding. The later kinds win, as they are the cause of the earlier ones.
    if record.levels is not None and data.state.size:
        assert isinstance(config, PotentialConfig)
        for k in range(len(record.levels)):
            rows = np.flatnonzero(data.state[:, 0] == k)
            own = _beyond_training(config.at_fidelity(k), record.at_fidelity(k), data.subset(rows))
            found |= {int(rows[i]): each for i, each in own.items()}
    else:
        found |= _beyond_training(config, record, data)
    if record.trained_fidelities is not None and config.has_fidelities and data.state.size:
        found |= _untrained_fidelities(data, record.trained_fidelities)
    return list((found | unknown_elements(data, elements)).values())


def _beyond_training(config: ModelConfig, record: Record, data: Structures) -> dict[int, Finding]:
    """Report, by index, the frames with a composition or an element that was never learnt."""
    found = _undetermined(data, config.elements or [], record.compositions) if data else {}
    if data and record.trained_elements is not None:
        found |= _untrained_elements(data, record.trained_elements, config)
    return found


def unlearnt(
    model: AtomicModel, data: Structures, allow: Collection[str]
) -> tuple[list[Finding], list[Finding]]:
    """Report the frames that the model cannot predict, and those that lose only their energy."""
    found = [f for f in allowing(match(model.config, model.record, data), allow) if not f.allowed]
    if model.config.target_names:  # a potential still has forces to give, and this has nothing
        return [replace(f, severity="error") for f in found], []
    partial = [f for f in found if f.code == UNDETERMINED]
    return [f for f in found if f.code != UNDETERMINED], partial


def require_learnt(model: AtomicModel, data: Structures, allow: Collection[str]) -> list[Finding]:
    """Refuse what the model cannot predict, and report the frames that lose only their energy."""
    errors, partial = unlearnt(model, data, allow)
    refuse(errors, CODES)
    return partial


def require_exportable(model: AtomicModel, source: str, allow: Collection[str]) -> list[str]:
    """Refuse an element that was never learnt, as another program may ask about any of them.

    Returns:
        A warning if the model's total energies hold only for some compositions.
    """
    geometry = 2 * np.eye(2, 3), np.zeros((3, 3)), np.zeros(3, dtype=bool)
    symbols = enumerate(np.array([name, name]) for name in model.elements)
    dimers = Structures(Frame(Origin(source, i), pair, *geometry) for i, pair in symbols)
    undetermined = require_learnt(model, dimers, allow)
    if not (model.config.takes_state or model.config.takes_atom_state):
        _require_finite(model, dimers[0], source)
    if not undetermined:
        return []
    formulas = listing(map(as_formula, model.record.compositions or ())) or "no composition"
    return [f"Its total energies hold only for {formulas}. Its forces hold for any."]


def _require_finite(model: AtomicModel, frame: Frame, source: str) -> None:
    if not all(np.isfinite(values).all() for values in model.predict([frame])[0].values()):
        raise InputError(f"{source} predicts NaN for {frame.formula}. See how its run ended.")


def parts_in(record: Record, data: Structures, by_group: bool = False) -> dict[str, np.ndarray]:
    """Give the indices of the frames that a model has seen, by part. Training comes first.

    With `by_group`, a new frame of a group that it has seen counts too.
    """
    if not record.samples:
        return {}
    prints = data.fingerprints(with_state=record.levels is None)
    claims = [(part, prints.among(record.samples[part])) for part in PARTS]
    if by_group and record.groups and any(data.groups):
        names = fingerprints_of(group or "" for group in data.groups)
        claims += [(part, np.isin(names, record.groups[part])) for part in PARTS]
    found = np.select([mask for _, mask in claims], [part for part, _ in claims], "")
    return {part: np.flatnonzero(found == part) for part in PARTS}


def type_names(model: AtomicModel) -> list[str] | None:
    """Give the names of the types in a system that has no `type_map.raw`, if the model knows them.

    An order that we chose, for data that had none, says nothing of the user's.
    """
    is_ours = model.record.version is not None and len(model.elements) > 1
    return model.record.type_map or (None if is_ours else model.elements)


def in_learnt_order(keys: LabelKeys, record: Record) -> LabelKeys:
    """Put the keys of the state into the order in which the model learnt them.

    Raises:
        InputError: A key or a fidelity would take the place of another that the model knows.
    """
    names, given = record.data.get("keys", {}).get("fidelity_names", []), keys.fidelity_names
    if given and any(fidelity_number(name, given) != k for k, name in enumerate(names)):
        whole = [*names, *(name for name in given if fidelity_number(name, names) is None)]
        raise InputError(
            f"data.keys.fidelity_names is {given}, but the model's fidelities are {names}. "
            f"Keep those first, as in [{','.join(whole)}]."
        )
    learnt = record.data.get("keys", {}).get("state", [])
    if sorted(keys.state) == sorted(learnt):
        return keys.model_copy(update={"state": learnt})
    # A key that the model never knew is the user's own name for the one in its place.
    if moved := [a for a, b in zip(keys.state, learnt, strict=False) if a != b and a in learnt]:
        raise InputError(
            f"data.keys.state is {keys.state}, but the model's state is {learnt}, with "
            f"{moved[0]} in another place. Give a key for each, in that order."
        )
    return keys


def unknown_elements(data: Structures, known: Sequence[str]) -> dict[int, Finding]:
    """Report, by index, each frame that holds an element for which the model has no weights."""
    found, knows = {}, f"the model knows only {listing(known, 12)}"
    for i, others in _other_elements(data, known).items():
        if all(name.isdecimal() for name in others):
            message = (
                f"has no type_map.raw to name its types {listing(others)}, and {knows}; "
                "add that file, or give the names in data.type_map"
            )
        else:
            message = (
                f"holds the element {listing(others)}, but {knows}; remove the frame, or use "
                "a model that has its elements"
            )
        found[i] = finding("element-unknown", message, data.origin(i))
    return found


def _untrained_elements(
    data: Structures, trained: Sequence[str], config: ModelConfig
) -> dict[int, Finding]:
    cause = (
        "which was bound in no training sample, so the model has only random weights for it; "
        "train on some frames that have it"
    )
    return {
        i: finding("element-untrained", f"holds {listing(others)}, {cause}", data.origin(i))
        for i, others in _other_elements(data, trained).items()
        if not _is_known_free_atom(data[i], config)
    }


def _is_known_free_atom(frame: Frame, config: ModelConfig) -> bool:
    is_known = len(frame) == 1 and frame.symbols[0] in config.isolated_energies
    return is_known and not len(find_pairs(frame, config.cutoff).centre)


def _other_elements(data: Structures, known: Sequence[str]) -> dict[int, list[str]]:
    """Give, by index, the elements beside the `known` ones in each frame that has any."""
    if not len(others := np.setdiff1d(data.elements, np.array(known, dtype=str))):
        return {}
    present = data.composition(others.tolist()) > 0
    return {i: others[present[i]].tolist() for i in np.flatnonzero(present.any(axis=1)).tolist()}


def _untrained_fidelities(data: Structures, trained: Sequence[int]) -> dict[int, Finding]:
    found = {}
    for i in np.flatnonzero(~np.isin(data.state[:, 0], trained)).tolist():
        message = (
            f"has the fidelity {data.state[i, 0]:g}, but the model was trained only on "
            f"{listing(trained)}; use one of those, or train on samples that have it"
        )
        found[i] = finding("fidelity-untrained", message, data.origin(i))
    return found


def _undetermined(
    data: Structures, elements: Sequence[str], known: Sequence[Composition] | None
) -> dict[int, Finding]:
    if known is None or len(known) == len(elements):
        return {}
    cause = "the model was trained on no energy; train on energies too"
    if formulas := listing(map(as_formula, known)):
        cause = (
            f"the training data fixes it only for compositions made up of {formulas}; "
            "train with isolated atoms or other compositions too"
        )
    found, is_open = {}, undetermined(data.composition(elements), as_counts(known, elements))
    for i in np.flatnonzero(is_open).tolist():
        message = f"the total energy of {data[i].formula} is not determined, as {cause}"
        found[i] = replace(finding(UNDETERMINED, message, data.origin(i)), label="energy")
    return found
