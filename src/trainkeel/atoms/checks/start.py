"""New labels against the predictions of the model that a fine-tune starts from.

A model that has learnt little, or that meets structures unlike its own, says little about labels.
So it bears witness only if it was accurate on its own validation data, and if the labels follow
its predictions closely but for a sign or a known unit.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, get_args

import numpy as np

from trainkeel.atoms.checks.codes import finding
from trainkeel.atoms.config import ForceUnit, Units
from trainkeel.atoms.structures import Structures
from trainkeel.atoms.units import ENERGIES, STRESSES, Declaration
from trainkeel.base.findings import Finding

#: Another functional, or a model that is too soft, is off by less than this factor.
TOLERATED = 3.0
#: No two units of energy that could be mistaken for each other are closer than this factor.
_OTHER_UNIT = 8.0
#: Right labels are between so many times a sound model's predictions, which tend to be too soft.
_LEAST_FACTOR, _MOST_FACTOR = 0.67, 2.0
_CLOSE_CORRELATION = 0.8
#: A witness's validation error is at most this share of the spread of its predictions.
_ACCURATE = 0.5
_LEAST_VALUES = 8
_UNITS = {"energy": list(ENERGIES), "forces": get_args(ForceUnit), "stress": list(STRESSES)}


@dataclass(frozen=True)
class Witness:
    #: The model's outputs for each frame.
    predicted: Sequence[Mapping[str, np.ndarray]]
    #: Its validation metrics. None for a published model, which is taken to be accurate.
    metrics: Mapping[str, float] | None

    def outputs(self, name: str) -> np.ndarray:
        return np.array([own[name] for own in self.predicted])

    def is_accurate(self, metric: str, spread: float) -> bool:
        return self.metrics is None or self.metrics.get(metric, np.inf) < _ACCURATE * spread


class _Relation(NamedTuple):
    correlation: float
    #: The spread of the labels over that of the predictions.
    factor: float


def against_start(
    data: Structures, witness: Witness, targets: Sequence[str], units: Units
) -> Iterator[Finding]:
    """Find labels of another sign or unit. A potential has no `targets`."""
    if targets:
        yield from _check_targets(data, witness, targets)
        return
    declared = Declaration(**units.model_dump(include={*_UNITS, "length"}))
    energies, forces = _energies(data, witness), _forces(data, witness)
    if energies and _is_per_atom(energies, forces, data):
        message = "the energies are the starting model's, divided by the number of atoms"
        yield finding("energy-per-atom", message, cure={"data.units.energies": "per_atom"})
    elif energies:
        yield from _check("energy", "energy", energies, declared, "energy")
    if forces:
        unit = "forces" if energies and not _is_other_unit(energies) else "energy"
        flip = {"data.units.flip_forces": not units.flip_forces}
        yield from _check("force", "forces", forces, declared, unit, flip)
    if stresses := _stresses(data, witness):
        key = "stress" if data.read_as["stresses"] else None  # a virial has the energy's unit
        flip = {"data.units.flip_stress": not units.flip_stress}
        yield from _check("stress", "stress", stresses, declared, key, flip)


def _energies(data: Structures, witness: Witness) -> _Relation | None:
    has, shares = data.has["energy"], data.composition() / data.sizes[:, None]
    per_atom = np.array([data.energy, witness.outputs("energy")]) / data.sizes
    return _relate(_unexplained(shares[has], *per_atom[:, has]), witness, "energy_rmse", 0.03)


def _forces(data: Structures, witness: Witness) -> _Relation | None:
    has = np.repeat(data.has["forces"], data.sizes)
    ours = np.concatenate([own["forces"] for own in witness.predicted])
    return _relate([data.forces[has], ours[has]], witness, "force_rmse", 0.05)


def _stresses(data: Structures, witness: Witness) -> _Relation | None:
    has = data.has["virial"]
    virials = np.array([data.virial, witness.outputs("virial")]) / data.sizes[:, None, None]
    # Functionals differ most in the pressure, which a constant takes up.
    pair = _unexplained(np.ones((has.sum(), 1)), *virials[:, has].reshape(2, -1, 9))
    return _relate(pair, witness, "virial_rmse", 0.02)


def _check_targets(data: Structures, witness: Witness, names: Sequence[str]) -> Iterator[Finding]:
    for name, labels, ours in zip(
        names, data.targets.T, witness.outputs("prediction").T, strict=True
    ):
        known = ~np.isnan(labels)
        pair = _unexplained(np.ones((known.sum(), 1)), labels[known], ours[known])
        if not (found := _relate(pair, witness, f"mae/{name}" if names[1:] else "mae", noise=0)):
            continue
        if found.correlation < 0:
            message = f"{name} runs against the starting model's (r = {found.correlation:.2f})"
            yield finding("target-sign", message)
        if not 1 / TOLERATED < found.factor < TOLERATED:
            message = f"{name} varies {found.factor:.3g} times as much as the starting model's"
            yield finding("target-units", message)


def _unexplained(features: np.ndarray, *values: np.ndarray) -> list[np.ndarray]:
    """What a linear fit leaves, or nothing if it has too few values to leave anything."""
    if len(features) < features.shape[1] + _LEAST_VALUES:
        return [value[:0] for value in values]
    return [value - features @ np.linalg.lstsq(features, value)[0] for value in values]


def _relate(
    pair: Sequence[np.ndarray], witness: Witness, metric: str, noise: float
) -> _Relation | None:
    """How the labels follow the predictions, if they do. Predictions under `noise` say nothing."""
    labels, ours = pair
    if labels.size < _LEAST_VALUES or not (labels.std() > 0 and ours.std() > noise):
        return None
    found = _Relation(np.corrcoef(labels.ravel(), ours.ravel())[0, 1], labels.std() / ours.std())
    # A model that never had validation data shows its worth by getting the sizes right.
    is_proven = witness.is_accurate(metric, ours.std()) or (
        not witness.metrics and _is_about_one(found.factor)
    )
    return found if is_proven and abs(found.correlation) > _CLOSE_CORRELATION else None


def _is_about_one(factor: float) -> bool:
    return _LEAST_FACTOR < factor < _MOST_FACTOR


def _is_per_atom(energies: _Relation, forces: _Relation | None, data: Structures) -> bool:
    """The forces are right, so no unit is at fault."""
    are_right = forces is not None and _is_about_one(forces.factor)
    is_small = energies.correlation > 0 and energies.factor < 1 / TOLERATED
    return are_right and is_small and _is_about_one(energies.factor * data.sizes.mean())


def _is_other_unit(found: _Relation) -> bool:
    return not 1 / _OTHER_UNIT < found.factor < _OTHER_UNIT


def _check(
    kind: str,
    label: str,
    found: _Relation,
    declared: Declaration,
    key: str | None,
    flip: Mapping[str, Any] | None = None,
) -> Iterator[Finding]:
    """`key` is the field of `data.units` that could hold the label's unit."""
    units = _fitting_units(label, found, declared, key) if key and _is_other_unit(found) else []
    if units:
        message = (
            f"the {kind} labels vary {found.factor:.3g} times as much as the starting model's, "
            f"as they would in {' or '.join(units)}; set data.units.{key}"
        )
        # A model is too rough a measure to tell Hartree from Ry, and a wrong cure would pass.
        cure = {f"data.units.{key}": units[0]} if len(units) == 1 else None
        yield finding(f"{kind}-units", message, cure=cure)
    if found.correlation < 0 and (units or _is_about_one(found.factor)):
        message = (
            f"the {kind} labels run against the starting model's (r = {found.correlation:.2f}), "
            "as they would with the other sign"
        )
        yield finding(f"{kind}-sign", message, cure=flip)


def _fitting_units(label: str, found: _Relation, declared: Declaration, key: str) -> list[str]:
    """The values of `key` under which the labels would be about as large as the predictions."""
    as_written = found.factor / declared.factors()[label]
    changes: dict[str, Any] = {unit: {key: unit} for unit in _UNITS[key]}
    return [
        unit
        for unit, change in changes.items()
        if _is_about_one(as_written * replace(declared, **change).factors()[label])
    ]
