"""Checks of positions alone: overlapping atoms, neighbour counts, and a bound on the forces."""

from collections.abc import Iterator, Sequence
from functools import cache

import ase.data
import numpy as np

from trainkeel.atoms.checks.codes import finding
from trainkeel.atoms.graph import element_indices
from trainkeel.atoms.neighbours import NeighbourCache, Pairs
from trainkeel.atoms.structures import Frame, Structures
from trainkeel.base.findings import Finding

#: The atoms at fault, and a phrase that says what is wrong.
Fault = tuple[list[int], str]

MAX_BOND_FORCE = 25.0  # eV/Å; N2 breaks at about 15
_MIN_DISTANCE = 0.3  # Å
_MIN_RADII_SHARE = 0.25
_NEVER_OVERLAPS = _MIN_RADII_SHARE * 2 * float(ase.data.covalent_radii.max())  # Å
# The universal screening function of Ziegler, Biersack and Littmark (ZBL).
_ZBL_WEIGHTS = np.array([0.18175, 0.50986, 0.28022, 0.02817])
_ZBL_DECAYS = np.array([3.19980, 0.94229, 0.40290, 0.20162])
_COULOMB = 14.3996  # eV Å


def atomic_numbers(symbols: np.ndarray) -> np.ndarray:
    """Look up atomic numbers. A type name that is not a chemical symbol gets 0."""
    return np.array([ase.data.atomic_numbers.get(s, 0) for s in symbols.tolist()], dtype=np.int64)


def covalent_radii(symbols: np.ndarray) -> np.ndarray:
    """Look up covalent radii in Å. A type name that is not a chemical symbol gets 0."""
    z = atomic_numbers(symbols)
    return np.where(z > 0, ase.data.covalent_radii[z], 0.0)


def norms(vectors: np.ndarray) -> np.ndarray:
    """Compute Euclidean norms along the last axis."""
    return np.sqrt(np.einsum("...k,...k->...", vectors, vectors))


def deviatoric(tensors: np.ndarray) -> np.ndarray:
    """Remove the hydrostatic part of (n, 3, 3) tensors, which leaves the shear."""
    return tensors - np.trace(tensors, axis1=1, axis2=2)[:, None, None] * np.eye(3) / 3


def find_overlap(frame: Frame, pairs: Pairs) -> Fault | None:
    """Find the closest pair of overlapping atoms, periodic images included.

    Two atoms overlap within 0.3 Å, or within a quarter of the sum of their covalent radii. Dimer
    scans and compressed cells reach about half of that sum, and have to pass.
    """
    if pairs.closest >= _NEVER_OVERLAPS:
        return None
    if pairs.closest >= _overlap_distance(frozenset(frame.symbols.tolist())):
        return None
    radius, distance = covalent_radii(frame.symbols), norms(pairs.vectors(frame))
    bond = radius[pairs.centre] + radius[pairs.neighbour]
    close = distance < np.maximum(_MIN_DISTANCE, _MIN_RADII_SHARE * bond)
    if not close.any():
        return None
    k = int(np.argmin(np.where(close, distance, np.inf)))
    i, j = sorted((int(pairs.centre[k]), int(pairs.neighbour[k])))
    if i == j:
        return [i], f"atom {i} is {distance[k]:.3g} Å from its own periodic image"
    image = " through a periodic image" if pairs.shift[k].any() else ""
    return [i, j], f"atoms {i} and {j} are {distance[k]:.3g} Å apart{image}"


def overlaps(frame: Frame, pairs: Pairs) -> bool:
    """Tell whether any two atoms overlap."""
    return find_overlap(frame, pairs) is not None


def find_overlaps(
    data: Structures, closest: np.ndarray, neighbours: NeighbourCache
) -> Iterator[tuple[int, Fault]]:
    """Yield each frame with an overlap. `closest` is every frame's smallest distance in Å."""
    limit = _overlap_distance(frozenset(data.elements.tolist()))
    for i in np.flatnonzero(closest < limit).tolist():
        frame = data[i]
        if fault := find_overlap(frame, neighbours(frame)):
            yield i, fault


@cache
def _overlap_distance(elements: frozenset[str]) -> float:
    """Give the distance in Å beyond which no two of these elements overlap."""
    largest = float(covalent_radii(np.array(list(elements))).max(initial=0))
    return max(_MIN_DISTANCE, _MIN_RADII_SHARE * 2 * largest)


def closest_distance(data: Structures, neighbours: NeighbourCache) -> float:
    """Give the smallest distance in Å among the frames whose atoms do not overlap, or infinity."""
    distances = neighbours.measure(data)[1]
    sound = (i for i in distances.argsort().tolist() if not overlaps(data[i], neighbours(data[i])))
    return next((float(distances[i]) for i in sound), np.inf)


def force_limits(frame: Frame, pairs: Pairs) -> np.ndarray:
    """Bound the force on each atom, (n_atoms,) in eV/Å.

    The bound is the pull of the strongest bond plus twice the ZBL repulsion of all neighbours, as
    if they pushed the same way. A type that is no element counts as oxygen.
    """
    z = atomic_numbers(frame.symbols)
    z = np.where(z > 0, z, ase.data.atomic_numbers["O"])
    zi, zj = z[pairs.centre], z[pairs.neighbour]
    r = np.maximum(norms(pairs.vectors(frame)), _MIN_DISTANCE)
    decay = _ZBL_DECAYS[:, None] * (zi**0.23 + zj**0.23) / 0.4685
    push = _COULOMB * zi * zj / r * (_ZBL_WEIGHTS @ (np.exp(-decay * r) * (decay + 1 / r)))
    return MAX_BOND_FORCE + 2 * np.bincount(pairs.centre, push, len(frame))


def neighbour_counts(
    data: Structures, neighbours: NeighbourCache, elements: Sequence[str]
) -> list[int]:
    """Count, for each of `elements`, the most neighbours of it that any atom has.

    Frames with other elements or overlapping atoms are skipped, as training leaves them out.
    """
    keep = data.composition()[:, ~np.isin(data.elements, list(elements))].sum(axis=1) == 0
    keep[[i for i, _ in find_overlaps(data, neighbours.measure(data)[1], neighbours)]] = False
    most = neighbours.most_neighbours(data.where(keep))
    return [most.get(name, 0) for name in elements]


def counts_within(
    data: Structures, neighbours: NeighbourCache, elements: Sequence[str], cutoff: float
) -> list[int]:
    """Give `neighbour_counts` within any cutoff, and then the most neighbours of all kinds."""

    def count() -> list[int]:
        most = np.zeros(len(elements) + 1, dtype=int)
        for frame in data:
            if not overlaps(frame, pairs := neighbours(frame)):
                near = pairs.where(norms(pairs.vectors(frame)) < cutoff)
                counts = np.zeros((len(frame), len(elements)), dtype=int)
                types = element_indices([frame], elements)
                np.add.at(counts, (near.centre, types[near.neighbour]), 1)
                most = np.maximum(most, [*counts.max(axis=0), counts.sum(axis=1).max()])
        return most.tolist()

    return data.memoize(["counts within", cutoff, list(elements)], count)


def small_sel(sel: Sequence[int], needed: Sequence[int], elements: Sequence[str]) -> list[Finding]:
    """Give an error if `sel` has no room for the neighbours that `neighbour_counts` found."""
    rows = list(zip(elements, sel, needed, strict=True))
    short = [f"{need} {name} (room for {room})" for name, room, need in rows if room < need]
    if not short:
        return []
    enough = [int(max(room, need)) for _, room, need in rows]
    message = (
        f"sel is too small: an atom's neighbours number up to {', '.join(short)}, so the farthest "
        f"would be cut; set sel to at least {enough}"
    )
    settings = {"model.elements": list(elements), "model.sel": enough}
    return [finding("sel-small", message, cure=settings)]
