"""The targets of a property model: outliers, invalid classes, and extensive or intensive."""

from collections.abc import Iterator, Sequence

import numpy as np

from trainkeel.atoms.checks.codes import finding
from trainkeel.atoms.checks.table import subsample
from trainkeel.atoms.offsets.least_squares import robust_residuals
from trainkeel.atoms.structures import Structures
from trainkeel.base.findings import Finding

#: Times `robust_spread`. Clean dielectric constants reach 20, and a value in meV for eV 400.
_FAR = 100
#: Times the spread of a fit's residuals, beyond which a value takes no part in any statistic.
_OFF_THE_FIT = 10
_MIN_VALUES = 20  # values, to tell a target's kind
_BETTER_FIT = 0.6  # the ratio of two errors that decides between a sum and a mean
_MAX_FITTED = 5000
_ISOLATED = 10  # times as far out as any value of the tail
_SENTINELS = [sign * (10.0**digits - 1) for digits in range(3, 10) for sign in (1, -1)]


def check_targets(data: Structures, names: Sequence[str], classify: bool) -> Iterator[Finding]:
    """Find classes outside 0 to 1, or else the outliers of each target."""
    for name, values in zip(names, data.targets.T, strict=False):
        if classify:
            for i in np.flatnonzero((values < 0) | (values > 1)).tolist():
                message = f"{name} is {values[i]:g}, but a class is 0 or 1"
                advice = "give each class a column of its own, or turn model.classify off"
                yield finding("class-invalid", f"{message}; {advice}", data.origin(i))
        else:
            yield from _check_outliers(data, name, values)


def _check_outliers(data: Structures, name: str, values: np.ndarray) -> Iterator[Finding]:
    """Reject values that are far out or look like -999, if they also stand apart from the tail.

    Properties can have heavy tails, but a tail thins out by degrees. So an outlier must be 10 times
    as far from the median as the value before it. Other extreme values get a warning.
    """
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
        if distance[i] > _ISOLATED * reach > 0 and len(known) >= _MIN_VALUES:
            message += " and none is near it; correct its unit, or remove a placeholder"
            yield finding("target-outlier", message, data.origin(i))
            continue
        reach = max(reach, distance[i])
        if values[i] not in _SENTINELS:
            yield finding("target-tail", f"{message}; it is kept", data.origin(i))


def constant_targets(data: Structures, names: Sequence[str]) -> Iterator[Finding]:
    """Refuse a target that has one value throughout. This is not for test sets, which may."""
    for name, values in zip(names, data.targets.T, strict=False):
        known = values[~np.isnan(values)]
        if len(known) >= _MIN_VALUES and known.min() == known.max():
            message = f"every value of {name} is {known[0]:g}, so any model would score perfectly"
            yield finding("target-constant", f"{message}; name another key")


def mistaken_kinds(
    data: Structures, names: Sequence[str], extensive: bool, is_open: bool = False
) -> Iterator[Finding]:
    """Find regression targets that look like classes, or scale with size unlike the model.

    `is_open` says that the user has not set `extensive`. If every target then scales the other way,
    the finding holds the setting to apply.
    """
    grows: dict[str, bool | None] = {}
    for name, values in zip(names, data.targets.T, strict=False):
        usable = ~np.isnan(values) & ~far_out(values)
        grows[name] = None
        if np.count_nonzero(usable) < _MIN_VALUES:
            continue
        if set(values[usable].tolist()) == {0, 1}:
            message = f"{name} is always 0 or 1; for probabilities, set model.classify to true"
            yield finding("target-kind", message)
        else:
            grows[name] = _is_extensive(data.composition()[usable], values[usable])
    verb, action = ("does not grow", "averages") if extensive else ("grows", "sums")
    if is_open and set(grows.values()) == {not extensive}:
        message = f"{', '.join(names)} {verb} with the atoms, so the model {action} over them"
        yield finding("target-extensive", message, cure={"model.extensive": not extensive})
        return
    for name in grows:
        if grows[name] not in (None, extensive):
            value = "false" if extensive else "true"
            message = f"{name} {verb} with the number of atoms; set model.extensive to {value}"
            yield finding("target-kind", message)


def _is_extensive(counts: np.ndarray, values: np.ndarray) -> bool | None:
    """Tell whether a sum over the atoms fits better than a mean, or None if that is unclear."""
    some = subsample(np.arange(len(values)), _MAX_FITTED)
    counts, values = counts[some].astype(float), values[some]
    atoms = counts.sum(axis=1, keepdims=True)
    if len(values) < 4 * counts.shape[1]:  # too few to tell the elements apart
        counts = atoms
    kept = follows_composition(counts, np.ones(len(counts)), values)
    kept &= follows_composition(counts, atoms[:, 0], values)
    counts, atoms, values = counts[kept], atoms[kept], values[kept]
    by_sum, by_mean = (
        np.std(values - table @ np.linalg.lstsq(table, values)[0])
        for table in (counts, counts / atoms)
    )
    if min(by_sum, by_mean) + 1e-9 * np.abs(values).max() >= _BETTER_FIT * max(by_sum, by_mean):
        return None
    return bool(by_sum < by_mean)


def follows_composition(counts: np.ndarray, atoms: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Flag the values that are not far from a fit of `counts / atoms` to most of them."""
    # Where the fit is exact, rounding must not make outliers.
    resolution = robust_spread(values) / _FAR
    if len(values) < _MIN_VALUES or not resolution:
        return np.ones(len(values), dtype=bool)
    residuals = robust_residuals(counts, atoms, values, resolution)
    return residuals <= _OFF_THE_FIT * max(robust_spread(np.r_[residuals, -residuals]), resolution)


def robust_spread(values: np.ndarray) -> float:
    """Give the 90th percentile of the distance from the median.

    Values at the median are left out, because a target such as the band gap may be mostly zero.
    """
    known = values[~np.isnan(values)]
    distances = np.abs(known - np.median(known)) if len(known) else known
    distances = distances[distances > 0]
    return float(np.quantile(distances, 0.9, method="lower")) if len(distances) else 0.0


def far_out(values: np.ndarray) -> np.ndarray:
    """Flag the values that are over 100 times `robust_spread` from the median. NaN is not."""
    if not (usual := robust_spread(values)):
        return np.zeros(len(values), dtype=bool)
    return np.abs(values - np.nanmedian(values)) > _FAR * usual
