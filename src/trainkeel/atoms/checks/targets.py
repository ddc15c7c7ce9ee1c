"""The labels of a property model. Their tails can be heavy, so a large value is no fault."""

from collections.abc import Iterator, Sequence

import numpy as np

from trainkeel.atoms.checks.codes import finding
from trainkeel.atoms.checks.survey import end_to_end
from trainkeel.atoms.structures import Structures
from trainkeel.base.findings import Finding

#: Times the usual distance. Clean dielectric constants reach 20, and one in meV for eV 400.
_FAR = 100
_ENOUGH = 20  # values, to tell a target's kind
_CLEARLY = 0.6
_MOST_FITTED = 5000
_APART = 10  # times as far out as any value of the tail
_SENTINELS = [sign * (10.0**digits - 1) for digits in range(3, 10) for sign in (1, -1)]


def check_targets(data: Structures, names: Sequence[str], classify: bool) -> Iterator[Finding]:
    for name, values in zip(names, data.targets.T, strict=False):
        if classify:
            for i in np.flatnonzero((values < 0) | (values > 1)).tolist():
                message = f"{name} is {values[i]:g}, but a class is 0 or 1"
                cure = "give each class a column of its own, or turn model.classify off"
                yield finding("class-invalid", f"{message}; {cure}", data.origin(i))
        else:
            yield from _extremes(data, name, values)


def _extremes(data: Structures, name: str, values: np.ndarray) -> Iterator[Finding]:
    """A tail thins out by degrees. A value in another unit, or one like -999, stands apart."""
    suspect = np.isin(values, _SENTINELS)
    suspect |= far_out(np.where(suspect, np.nan, values))
    known = values[~np.isnan(values) & ~suspect]
    if not suspect.any() or not len(known):
        return
    low, high = np.quantile(known, [0.05, 0.95], method="nearest")
    distance = np.abs(values - np.median(known))
    reach = np.abs(known - np.median(known)).max()
    for i in sorted(np.flatnonzero(suspect).tolist(), key=distance.__getitem__):
        message = f"{name} is {values[i]:.4g}, where most lie between {low:.4g} and {high:.4g}"
        if distance[i] > _APART * reach > 0 and len(known) >= _ENOUGH:
            message += " and none is near it; correct its unit, or remove a placeholder"
            yield finding("target-outlier", message, data.origin(i))
            continue
        reach = max(reach, distance[i])
        if values[i] not in _SENTINELS:
            yield finding("target-tail", f"{message}; it is kept", data.origin(i))


def constant_targets(data: Structures, names: Sequence[str]) -> Iterator[Finding]:
    """Of a run's data. A test set may well have one value."""
    for name, values in zip(names, data.targets.T, strict=False):
        known = values[~np.isnan(values)]
        if len(known) >= _ENOUGH and known.min() == known.max():
            message = f"every value of {name} is {known[0]:g}, so any model would score perfectly"
            yield finding("target-constant", f"{message}; name another key")


def mistaken_kinds(
    data: Structures, names: Sequence[str], extensive: bool, is_open: bool = False
) -> Iterator[Finding]:
    """Targets of a regression that look like classes, or scale otherwise than the model does.

    If the user has left `extensive` open and every target scales the other way, the finding's cure
    is the setting to apply.
    """
    grows: dict[str, bool | None] = {}
    for name, values in zip(names, data.targets.T, strict=False):
        usable = ~np.isnan(values) & ~far_out(values)
        grows[name] = None
        if np.count_nonzero(usable) < _ENOUGH:
            continue
        if set(values[usable].tolist()) == {0, 1}:
            message = f"{name} is always 0 or 1; for probabilities, set model.classify to true"
            yield finding("target-kind", message)
        else:
            grows[name] = _grows(data.composition()[usable], values[usable])
    if is_open and set(grows.values()) == {not extensive}:
        verb, action = ("does not grow", "averages") if extensive else ("grows", "sums")
        message = f"{', '.join(names)} {verb} with the atoms, so the model {action} over them"
        yield finding("target-extensive", message, cure={"model.extensive": not extensive})
        return
    for name, does in grows.items():
        if does is not None and does != extensive:
            verb, value = ("grows", "true") if does else ("does not grow", "false")
            message = f"{name} {verb} with the number of atoms; set model.extensive to {value}"
            yield finding("target-kind", message)


def _grows(counts: np.ndarray, values: np.ndarray) -> bool | None:
    """Whether a sum over the atoms fits clearly better than a mean; None if neither does."""
    some = end_to_end(np.arange(len(values)), _MOST_FITTED)
    counts, values = counts[some].astype(float), values[some]
    atoms = counts.sum(axis=1, keepdims=True)
    if len(values) < 4 * counts.shape[1]:  # too few to tell the elements apart
        counts = atoms
    by_sum, by_mean = (
        np.std(values - table @ np.linalg.lstsq(table, values)[0])
        for table in (counts, counts / atoms)
    )
    if min(by_sum, by_mean) + 1e-9 * np.abs(values).max() >= _CLEARLY * max(by_sum, by_mean):
        return None
    return bool(by_sum < by_mean)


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
