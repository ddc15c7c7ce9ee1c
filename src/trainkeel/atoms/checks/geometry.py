"""What the positions alone allow: how close two atoms may be, and how hard they can push."""

from collections.abc import Iterator
from functools import cache

import numpy as np
from ase.data import atomic_numbers, covalent_radii

from trainkeel.atoms.neighbours import NeighbourCache, Pairs
from trainkeel.atoms.structures import Frame, Structures

Fault = tuple[list[int], str]  # the atoms at fault, and a phrase

STRONGEST_BOND = 25.0  # eV/Å; N2 breaks at about 15
_NEAREST = 0.3  # Å
_RADII_SHARE = 0.25
_ALWAYS_APART = _RADII_SHARE * 2 * float(covalent_radii.max())
# The universal screening function of Ziegler, Biersack and Littmark.
_ZBL_WEIGHTS = np.array([0.18175, 0.50986, 0.28022, 0.02817])
_ZBL_DECAYS = np.array([3.19980, 0.94229, 0.40290, 0.20162])
_COULOMB = 14.3996  # eV Å


def numbers(symbols: np.ndarray) -> np.ndarray:
    """Atomic numbers; 0 for a type name that is not a chemical symbol."""
    return np.array([atomic_numbers.get(name, 0) for name in symbols.tolist()], dtype=np.int64)


def radii(symbols: np.ndarray) -> np.ndarray:
    """Covalent radii; 0 for a type name that is not a chemical symbol."""
    z = numbers(symbols)
    return np.where(z > 0, covalent_radii[z], 0.0)


def lengths(vectors: np.ndarray) -> np.ndarray:
    return np.sqrt(np.einsum("...k,...k->...", vectors, vectors))


def shear(tensors: np.ndarray) -> np.ndarray:
    """(n, 3, 3) without their hydrostatic part."""
    return tensors - np.trace(tensors, axis1=1, axis2=2)[:, None, None] * np.eye(3) / 3


def first_atoms(pairs: Pairs, count: int) -> Pairs:
    """The pairs around the first atoms only, to bound the cost of a large frame."""
    end = int(np.count_nonzero(pairs.centre < count))
    return Pairs(pairs.centre[:end], pairs.neighbour[:end], pairs.shift[:end], pairs.closest)


@cache
def _largest_limit(names: frozenset[str]) -> float:
    return max(_NEAREST, _RADII_SHARE * 2 * float(radii(np.array(list(names))).max(initial=0)))


def overlap(frame: Frame, pairs: Pairs) -> Fault | None:
    """The closest pair of those that are closer than any chemistry brings them."""
    if pairs.closest >= _ALWAYS_APART:
        return None
    if pairs.closest >= _largest_limit(frozenset(frame.symbols.tolist())):
        return None
    radius, distance = radii(frame.symbols), lengths(pairs.vectors(frame))
    limit = np.maximum(_NEAREST, _RADII_SHARE * (radius[pairs.centre] + radius[pairs.neighbour]))
    if not (close := distance < limit).any():
        return None
    k = int(np.argmin(np.where(close, distance, np.inf)))
    i, j = sorted((int(pairs.centre[k]), int(pairs.neighbour[k])))
    if i == j:
        return [i], f"atom {i} is {distance[k]:.3g} Å from its own periodic image"
    image = " through a periodic image" if pairs.shift[k].any() else ""
    return [i, j], f"atoms {i} and {j} are {distance[k]:.3g} Å apart{image}"


def overlaps(frame: Frame, pairs: Pairs) -> bool:
    """Whether two atoms lie on top of each other, periodic images included."""
    return overlap(frame, pairs) is not None


def overlapping(
    data: Structures, closest: np.ndarray, neighbours: NeighbourCache
) -> Iterator[tuple[int, Fault]]:
    """Each frame with an `overlap`. `closest` is every frame's smallest distance."""
    for i in np.flatnonzero(closest < _largest_limit(frozenset(data.elements.tolist()))).tolist():
        frame = data[i]
        if fault := overlap(frame, neighbours(frame)):
            yield i, fault


def force_limits(frame: Frame, pairs: Pairs) -> np.ndarray:
    """(atoms,): a generous bound on each force: a bond's pull, and twice the nuclei's push."""
    z = numbers(frame.symbols)
    z = np.where(z > 0, z, atomic_numbers["O"])
    zi, zj = z[pairs.centre], z[pairs.neighbour]
    r = np.maximum(lengths(pairs.vectors(frame)), _NEAREST)
    decay = _ZBL_DECAYS[:, None] * (zi**0.23 + zj**0.23) / 0.4685
    push = _COULOMB * zi * zj / r * (_ZBL_WEIGHTS @ (np.exp(-decay * r) * (decay + 1 / r)))
    return STRONGEST_BOND + 2 * np.bincount(pairs.centre, push, len(frame))
