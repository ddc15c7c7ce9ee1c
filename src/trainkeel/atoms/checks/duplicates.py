"""Duplicate structures whose labels disagree."""

from collections.abc import Iterator

import numpy as np

from trainkeel.atoms.checks.codes import finding
from trainkeel.atoms.checks.table import FrameTable
from trainkeel.atoms.checks.targets import robust_spread
from trainkeel.base.findings import Finding

_ENERGY_TOLERANCE = 0.005  # eV/atom
_FORCE_TOLERANCE = 0.1  # eV/Å
_TARGET_TOLERANCE = 0.05  # of the target's spread
_MIXED_COUNT, _MIXED_SHARE = 8, 0.2  # conflicts, and their share of all frames


def check_duplicates(table: FrameTable) -> Iterator[Finding]:
    """Warn of copies whose labels differ by over 5 meV/atom, 0.1 eV/Å or 5% of a target's spread.

    Two converged calculations with one method agree better than that. If a fifth of the frames
    conflict, the data holds two sets of labels, and is refused.
    """
    data = table.data
    tolerance = np.array([_TARGET_TOLERANCE * robust_spread(column) for column in data.targets.T])
    originals, count = data.fingerprints().originals(), 0
    is_copy = (originals != np.arange(len(data))) & table.valid & table.valid[originals]
    for copy in np.flatnonzero(is_copy).tolist():
        first, again = sorted((int(originals[copy]), copy))
        if differences := " and ".join(_differences(table, first, again, tolerance)):
            message = f"the same structure as {data.origin(first)}, with {differences}"
            advice = "keep the better calculation"
            yield finding("labels-conflict", f"{message}; {advice}", data.origin(again))
            count += 1
    if count >= max(_MIXED_COUNT, _MIXED_SHARE * len(data)):
        yield finding(
            "labels-mixed",
            f"{count:,} of {len(data):,} frames repeat a structure with other labels, so a model "
            "would learn the mean of two methods; give one set of labels, or "
            "name what tells them apart in data.keys.fidelity or data.keys.state",
        )


def _differences(table: FrameTable, a: int, b: int, tolerance: np.ndarray) -> Iterator[str]:
    """Yield a phrase for each label in which two copies differ."""
    data, has = table.data, table.data.has
    gap = abs(data.energy[a] - data.energy[b])
    if has["energy"][a] and has["energy"][b] and gap > _ENERGY_TOLERANCE * data.sizes[a]:
        yield f"energies {gap:.3g} eV apart"
    if has["forces"][a] and has["forces"][b] and data.sizes[a] == data.sizes[b]:
        # The sorted norms are the same however the copy is rotated or numbered.
        first, second = (np.sort(table.force[table.atoms(i)]) for i in (a, b))
        if (gap := np.abs(first - second).max()) > _FORCE_TOLERANCE:
            yield f"forces up to {gap:.3g} eV/Å apart"
    if (differs := np.abs(data.targets[a] - data.targets[b]) > tolerance).any():
        later, earlier = data.targets[[b, a], differs.argmax()]
        yield f"the targets {later:.4g} and {earlier:.4g}"
