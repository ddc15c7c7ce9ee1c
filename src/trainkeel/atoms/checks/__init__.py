"""Checks of structures and their labels. docs/findings.md lists what they find.

`check_structures` runs these checks, in this order:

1. Overlapping atoms (`geometry`).
2. Labels that are NaN, infinite or absent (`labels`).
3. Force outliers (`outliers`).
4. Zeros that stand for no force or stress, as on fixed atoms (`labels`).
5. The type map, and the units and signs of each file (`conventions`).
6. Stress outliers (`outliers`).
7. Energy outliers (`energies`), and more than one zero of energy (`baselines`).
8. Duplicate structures whose labels disagree (`duplicates`).
9. Forces that do not sum to zero (`outliers`), or that turn a molecule (`torque`).
10. Labels that only some frames have (`labels`).

`targets` checks the labels of a property model, and `pretrained` compares labels with the
predictions of the model that a fine-tune starts from.

A rare, difficult and correct frame is the most valuable in a set. So the margins are wide, and an
error usually takes two independent measurements that agree.
"""

import numpy as np

from trainkeel.atoms.checks import composition, labels, outliers
from trainkeel.atoms.checks.conventions import check_conventions, type_map
from trainkeel.atoms.checks.duplicates import check_duplicates
from trainkeel.atoms.checks.energies import check_energies
from trainkeel.atoms.checks.geometry import find_overlap, neighbour_counts, overlaps, small_sel
from trainkeel.atoms.checks.labels import masked, missing_labels
from trainkeel.atoms.checks.summary import summarise
from trainkeel.atoms.checks.table import FrameTable
from trainkeel.atoms.checks.targets import check_targets, constant_targets, mistaken_kinds
from trainkeel.atoms.checks.torque import check_torques
from trainkeel.atoms.neighbours import NeighbourCache, Pairs
from trainkeel.atoms.structures import Frame, Structures
from trainkeel.atoms.structures.cache import release_pages
from trainkeel.base.findings import Finding

__all__ = [
    "check_lengths",
    "check_structures",
    "check_targets",
    "constant_targets",
    "diagnose",
    "masked",
    "missing_labels",
    "mistaken_kinds",
    "neighbour_counts",
    "overlaps",
    "small_sel",
    "summarise",
]

#: Up to so many fidelities or states, a potential's frames are checked for each apart.
_MAX_STATES = 32


def check_structures(
    train: Structures, valid: Structures | None, neighbours: NeighbourCache, is_part: bool = False
) -> list[Finding]:
    """Run every check that needs no model. With `is_part`, a fix must not touch the other data."""
    # The sum is a new object, so the arrays that it gathers are freed on return.
    data = train + (valid or Structures(()))
    parts = _comparable_parts(data) if data else []
    is_part = is_part or len(parts) > 1
    return [found for part in parts for found in _check(part, neighbours, is_part)]


def _comparable_parts(data: Structures) -> list[Structures]:
    """Split a potential's frames by their state, as energies are comparable only within one."""
    if data.targets.size or not (data.state.size or data.atom_state.size):
        return [data]
    of_atoms = np.add.reduceat(data.atom_state, data.offsets[:-1]) / data.sizes[:, None]
    states, which = np.unique(
        np.hstack([data.state, of_atoms.round(8)]), return_inverse=True, axis=0
    )
    if len(states) <= _MAX_STATES:
        return [data.where(which == k) for k in range(len(states))]
    return [data.without_labels({"energy": data.has["forces"] & np.isfinite(data.energy)}, {})]


@np.errstate(all="ignore")  # NaN, infinity and overflow are among the things looked for
def _check(data: Structures, neighbours: NeighbourCache, is_part: bool) -> list[Finding]:
    """Run the checks in order. Each sees only the frames that passed those before."""
    table = FrameTable(data, neighbours, is_part)  # rejects the frames with overlapping atoms
    labels.reject_unusable(table)
    found = list(outliers.check_forces(table))
    labels.mask_zero_forces(table)
    labels.mask_zero_stresses(table)
    composition.mask_squeezed_dimers(table)
    # A file in another unit gets one finding, and not an outlier in each frame.
    skip_stress, skip_energy = np.zeros((2, len(data)), dtype=bool)
    for finding, frames in check_conventions(table):
        found.append(finding)
        skip_stress[frames] |= finding.code.endswith("-units")
        skip_energy[frames] |= finding.code in ("force-units", "energy-per-atom")
    found += type_map.check_unnamed_types(table)
    release_pages()  # each of the next two checks reads another array whole
    outliers.check_stresses(table, skip_stress)
    release_pages()
    found += check_energies(table, skip_energy)
    found += check_duplicates(table)
    found += outliers.check_net_forces(table)
    found += check_torques(table)
    found += labels.check_coverage(table)
    # A file given for both training and validation would have each finding twice.
    return list(dict.fromkeys([*table.errors, *table.masks, *found]))


@np.errstate(all="ignore")
def check_lengths(data: Structures, neighbours: NeighbourCache) -> list[Finding]:
    """Check only the unit of length, which needs no labels."""
    found = check_conventions(FrameTable(data, neighbours)) if data else []
    return [finding for finding, _ in found if finding.code == "length-units"]


@np.errstate(all="ignore")
def diagnose(frame: Frame, pairs: Pairs) -> tuple[list[int], str] | None:
    """Find a certain fault in one frame: its atoms (none for the whole frame) and a phrase."""
    return (
        find_overlap(frame, pairs)
        or labels.find_non_finite(frame)
        or outliers.impossible_forces(frame, pairs)
    )
