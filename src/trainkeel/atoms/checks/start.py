"""New labels against the predictions of the model that a fine-tune starts from."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from trainkeel.atoms.checks.codes import finding
from trainkeel.atoms.checks.conventions import ENERGY, STRESS
from trainkeel.atoms.structures import Structures
from trainkeel.base.findings import Finding

#: Another functional, or a model that is too soft, is off by less than this factor.
TOLERATED = 3.0
_RELATED = 0.7  # a correlation
_LEAST_VALUES = 8
_FLIPS = {"force": "flip_forces", "stress": "flip_stress"}


def against_start(
    data: Structures, predicted: Sequence[Mapping[str, np.ndarray]], targets: Sequence[str]
) -> Iterator[Finding]:
    """`predicted` has the model's outputs for each frame. A potential has no `targets`."""
    for k, name in enumerate(targets):
        known = ~np.isnan(data.targets[:, k])
        ours = np.array([p["prediction"][k] for p in predicted])[known]
        pair = _unexplained(np.ones((known.sum(), 1)), data.targets[known, k], ours)
        yield from _doubts("target", f"values of {name}", pair, noise=0)
    if targets:
        return
    has = data.has["energy"]
    shares, ours = data.composition() / data.sizes[:, None], [p["energy"] for p in predicted]
    pair = _unexplained(shares[has], (data.energy / data.sizes)[has], (ours / data.sizes)[has])
    yield from _doubts("energy", "energies", pair, noise=0.03)
    has = np.repeat(data.has["forces"], data.sizes)
    forces = np.concatenate([p["forces"] for p in predicted])
    yield from _doubts("force", "forces", [data.forces[has], forces[has]], noise=0.05)
    has = data.has["virial"]
    virials = np.array([data.virial, [p["virial"] for p in predicted]]) / data.sizes[:, None, None]
    # Functionals differ most in the pressure, which a constant takes up.
    pair = _unexplained(np.ones((has.sum(), 1)), *virials[:, has].reshape(2, -1, 9))
    yield from _doubts("stress", "stresses", pair, noise=0.02)


def _unexplained(features: np.ndarray, *values: np.ndarray) -> list[np.ndarray]:
    """What a linear fit leaves, or nothing if it has too few values to leave anything."""
    if len(features) < features.shape[1] + _LEAST_VALUES:
        return [value[:0] for value in values]
    return [value - features @ np.linalg.lstsq(features, value)[0] for value in values]


def _doubts(kind: str, noun: str, pair: list[np.ndarray], noise: float) -> Iterator[Finding]:
    """`noise` is the size of prediction below which the model's own error would decide."""
    labels, ours = pair
    if labels.size < _LEAST_VALUES or not (labels.any() and ours.std() > noise):
        return
    correlation = np.corrcoef(labels.ravel(), ours.ravel())[0, 1]
    if not abs(correlation) > _RELATED:
        return
    if correlation < 0:
        cure = f"set data.units.{_FLIPS[kind]} to true" if kind in _FLIPS else "negate them"
        yield finding(
            f"{kind}-sign",
            f"the {noun} run against the starting model's (r = {correlation:.2f}); if their sign "
            f"is flipped, {cure}",
        )
    if not 1 / TOLERATED < (factor := labels.std() / ours.std()) < TOLERATED:
        key, units = ("stress", STRESS) if kind == "stress" else ("energy", ENERGY)
        # The model is too rough a measure to tell Hartree from Ry.
        near = [unit for unit, value in units.items() if 0.4 < factor / value < 2.5]
        cure = f"if they are in {' or '.join(near)}, set data.units.{key}"
        yield finding(
            f"{kind}-units",
            f"the {noun} vary {factor:.3g} times as much as the starting model's; "
            + (cure if near and kind != "target" else "check their unit"),
        )
