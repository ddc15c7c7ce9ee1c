"""The labels of a property model. Their tails can be heavy, so an odd value is only a warning."""

from collections.abc import Iterator, Sequence

import numpy as np

from trainkeel.atoms.checks.codes import finding
from trainkeel.atoms.structures import Structures
from trainkeel.base.findings import Finding

#: Times the usual distance. Clean dielectric constants reach 20, and one in meV for eV 400.
_FAR = 100
_ENOUGH = 20  # values, to tell a target's kind
_CLEARLY = 0.6


def check_targets(data: Structures, names: Sequence[str], classify: bool) -> Iterator[Finding]:
    for name, values in zip(names, data.targets.T, strict=False):
        known = values[~np.isnan(values)]
        if len(known) > 1 and known.min() == known.max():
            message = f"every value of {name} is {known[0]:g}, so there is nothing to learn from it"
            yield finding("target-constant", message)
        if classify:
            for i in np.flatnonzero((values < 0) | (values > 1)).tolist():
                message = f"{name} is {values[i]:g}, but a class is 0 or 1"
                cure = "give each class a column of its own, or turn model.classify off"
                yield finding("class-invalid", f"{message}; {cure}", data.origin(i))
        elif len(odd := np.flatnonzero(far_out(values))):
            low, high = np.quantile(known, [0.05, 0.95], method="nearest")
            usual = f"where most lie between {low:.4g} and {high:.4g}; it is kept, but check it"
            for i in odd.tolist():
                message = f"{name} is {values[i]:.4g}, {usual}"
                yield finding("target-outlier", message, data.origin(i))


def mistaken_kinds(data: Structures, names: Sequence[str], extensive: bool) -> Iterator[Finding]:
    """Targets of a regression that look like classes, or scale otherwise than the model does."""
    for name, values in zip(names, data.targets.T, strict=False):
        usable = ~np.isnan(values) & ~far_out(values)
        totals, atoms = values[usable], data.sizes[usable]
        if len(totals) < _ENOUGH:
            continue
        if set(totals.tolist()) == {0, 1}:
            message = f"{name} is always 0 or 1; for probabilities, set model.classify to true"
            yield finding("target-kind", message)
            continue
        # What is left by the best constant, and by the best constant for each atom.
        flat = np.std(totals)
        growing = np.std(totals - atoms * (totals @ atoms) / (atoms @ atoms))
        if (flat if extensive else growing) < _CLEARLY * (growing if extensive else flat):
            does, cure = ("does not grow", "false") if extensive else ("grows", "true")
            message = f"{name} {does} with the number of atoms; set model.extensive to {cure}"
            yield finding("target-kind", message)


def usual_distance(values: np.ndarray) -> float:
    """From the median, for 9 in 10 of the values that differ from it: gaps are mostly zero."""
    known = values[~np.isnan(values)]
    distances = np.abs(known - np.median(known)) if len(known) else known
    distances = distances[distances > 0]
    return float(np.quantile(distances, 0.9, method="lower")) if len(distances) else 0.0


def far_out(values: np.ndarray) -> np.ndarray:
    """Of bool. NaN is not far out."""
    if not (usual := usual_distance(values)):
        return np.zeros(len(values), dtype=bool)
    return np.abs(values - np.nanmedian(values)) > _FAR * usual
