"""Finding the crystal of which a structure is a rattled supercell."""

from itertools import product

import numpy as np
from ase import Atoms
from ase.lattice import BravaisLattice, identify_lattice
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

#: How far an atom may be off its site, as a share of the usual distance between neighbours.
_OFF_SITE, _OFF_SITE_WHEN_RATTLED = 0.005, 0.3
#: The shortest translations of any lattice are among the ways to this many nearest atoms.
_CANDIDATES = 32
#: A wider gap between layers is a vacuum, in Å.
_VACUUM = 5.0
_IMAGES = np.array(list(product((-1, 0, 1), repeat=3)))


def primitive_cell(atoms: Atoms, is_rattled: bool = False) -> Atoms:
    """Give the smallest cell that a periodic structure repeats, with its atoms at their means.

    In one that `is_rattled`, a real distortion is averaged away with the noise.
    """
    cell = atoms.cell.minkowski_reduce()[0].array
    off_site = _OFF_SITE_WHEN_RATTLED if is_rattled else _OFF_SITE
    translations, sites = _translations(atoms, cell, off_site)
    vectors = (translations[:, None] + _IMAGES @ cell).reshape(-1, 3)
    basis: list[np.ndarray] = []
    for vector in vectors[np.linalg.norm(vectors, axis=1).argsort(kind="stable")]:
        if len(basis) < 3 and np.linalg.matrix_rank([*basis, vector], tol=0.05) > len(basis):
            basis.append(vector)
    lattice, firsts = np.array(basis), np.unique(sites, return_index=True)[1]
    if not np.isclose(abs(np.linalg.det(lattice)) * len(atoms), atoms.get_volume() * len(firsts)):
        return Atoms(atoms.numbers, atoms.positions, cell=cell, pbc=True)
    offsets = _wrapped(atoms.positions - atoms.positions[firsts][sites], lattice)
    means = np.array([offsets[sites == k].mean(axis=0) for k in range(len(firsts))])
    return Atoms(atoms.numbers[firsts], atoms.positions[firsts] + means, cell=lattice, pbc=True)


def _translations(atoms: Atoms, cell: np.ndarray, off_site: float) -> tuple[np.ndarray, np.ndarray]:
    """Find the shifts that map a structure onto itself, and number the sites that they join."""
    count, numbers = len(atoms), atoms.numbers
    ways = _wrapped(atoms.positions[None] - atoms.positions[:, None], cell)
    lengths = np.linalg.norm(ways, axis=2)
    spacing = np.median((lengths + np.diag(np.full(count, np.inf))).min(axis=1))
    tolerance = off_site * min(spacing, np.linalg.norm(cell, axis=1).min())
    is_other = np.where(numbers[:, None] == numbers, 0, np.inf)
    rows, shifts, images = np.arange(count), [], []
    alike = (lengths[0] + is_other[0]).argsort()[: np.count_nonzero(numbers == numbers[0])]
    for j in alike[:_CANDIDATES]:
        misses = _wrapped(ways - ways[0, j], cell)
        image = (np.linalg.norm(misses, axis=2) + is_other).argmin(axis=1)
        # The atoms' displacements cancel over a permutation, so the mean makes the shift exact.
        mean = misses[rows, image].mean(axis=0)
        worst = np.linalg.norm(misses[rows, image] - mean, axis=1).max()
        if worst < tolerance and len(set(image)) == count:
            shifts.append(ways[0, j] + mean)
            images.append(image)
    links = np.tile(rows, len(images)), np.concatenate(images)
    return np.array(shifts), connected_components(coo_array((np.ones(len(links[0])), links)))[1]


def _wrapped(vectors: np.ndarray, cell: np.ndarray) -> np.ndarray:
    return vectors - np.rint(vectors @ np.linalg.inv(cell)) @ cell


def is_bulk(atoms: Atoms) -> bool:
    """Tell whether a structure is periodic in all directions, and has no vacuum in any."""
    if not atoms.pbc.all():
        return False
    scaled = np.sort(atoms.get_scaled_positions(), axis=0)
    gaps = np.diff(scaled, axis=0, append=scaled[:1] + 1).max(axis=0)
    return bool((gaps / np.linalg.norm(atoms.cell.reciprocal(), axis=1) < _VACUUM).all())


def standardised(atoms: Atoms) -> tuple[Atoms, BravaisLattice]:
    """Give a relaxed primitive cell in the standard orientation of its Bravais lattice."""
    lattice, operation = identify_lattice(atoms.cell, eps=5e-3)
    standard = Atoms(atoms.numbers, atoms.positions, cell=operation @ atoms.cell, pbc=True)
    standard.set_cell(lattice.tocell(), scale_atoms=True)
    standard.wrap()
    return standard, lattice
