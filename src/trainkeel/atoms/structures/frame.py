"""One structure and its labels, in eV and Å. Cell vectors are rows; virial = -volume x stress."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

import numpy as np
from ase import Atoms
from ase.data import atomic_numbers, chemical_symbols

from trainkeel.base.findings import Origin
from trainkeel.base.settings import Tree

#: What a potential learns. A property model learns `targets`.
LABELS = ("energy", "forces", "virial")


@dataclass(frozen=True, eq=False)
class Frame:
    """One structure. A label that it lacks is None, never zero. All floats are float64."""

    origin: Origin
    symbols: np.ndarray  # (n_atoms,) of str: element symbols, or any type names
    positions: np.ndarray  # (n_atoms, 3), Å
    cell: np.ndarray  # (3, 3), Å; zeros if there is none
    pbc: np.ndarray  # (3,) of bool
    energy: float | None = None  # eV
    forces: np.ndarray | None = None  # (n_atoms, 3), eV/Å
    virial: np.ndarray | None = None  # (3, 3), eV
    targets: np.ndarray | None = None  # (n_targets,) in the file's units; NaN for a missing one
    weight: float = 1.0  # in the loss
    state: np.ndarray | None = None  # (n_features,) conditions such as a temperature, or a fidelity
    atom_state: np.ndarray | None = None  # (n_atoms, n_features) such conditions of each atom
    id: str | None = None  # the user's name for it
    group: str | None = None  # frames of one group stay on one side of a split
    kind: str | None = None  # its `config_type`, by which errors are reported
    fixed: np.ndarray | None = None  # (n_atoms, 3) of bool: held by a constraint in its file
    masked_forces: np.ndarray | None = None  # (n_atoms, 3) of bool: components that are no labels
    label_weights: np.ndarray | None = None  # (3,) in the order of LABELS; they multiply `weight`

    def __len__(self) -> int:
        return len(self.symbols)

    @property
    def volume(self) -> float:
        """The volume of the cell in Å³, or 0 if there is none."""
        return abs(float(np.linalg.det(self.cell)))

    @property
    def force_labels(self) -> np.ndarray:
        """The force components that count in a loss or a metric, (n_atoms, 3) of bool."""
        if self.forces is None or self.masked_forces is None:
            return np.full((len(self), 3), self.forces is not None)
        return ~self.masked_forces

    @property
    def weights(self) -> np.ndarray:
        """The weight of each of `LABELS` in the loss, (3,)."""
        return self.weight * (np.ones(3) if self.label_weights is None else self.label_weights)

    @property
    def formula(self) -> str:
        """The chemical formula, in alphabetical order."""
        return as_formula(Counter(self.symbols.tolist()))

    @classmethod
    def from_atoms(cls, atoms: Atoms, origin: Origin) -> Self:
        """Copy the geometry of ASE's atoms, without any labels."""
        # This is several times quicker than ASE's `get_chemical_symbols`.
        symbols = np.array([chemical_symbols[n] for n in atoms.numbers.tolist()], dtype=str)
        return cls(
            origin, symbols, atoms.get_positions(), atoms.cell.array.copy(), atoms.pbc.copy()
        )

    def to_dict(self) -> Tree:
        """Give the fields as arrays and JSON."""
        origin = self.origin.file, self.origin.index
        return vars(self) | {"origin": origin, "symbols": self.symbols.tolist()}

    @classmethod
    def from_dict(cls, values: Tree) -> Self:
        """Undo `to_dict`, after which any array may have become a list."""
        rest = {key: value for key, value in values.items() if key != "origin"}
        rest |= {key: np.array(value) for key, value in rest.items() if isinstance(value, list)}
        return cls(Origin(*values["origin"]), **rest)

    def to_atoms(self) -> Atoms:
        """Give the geometry to ASE. A type that is no element becomes X, named in `type_name`."""
        numbers = [atomic_numbers.get(name, 0) for name in self.symbols]
        atoms = Atoms(numbers, self.positions, cell=self.cell, pbc=self.pbc)
        if not atomic_numbers.keys() >= set(self.symbols):
            atoms.new_array("type_name", self.symbols)
        return atoms


def as_formula(composition: Mapping[str, int]) -> str:
    """Write the atom counts of each element as a formula, such as `H2O`."""
    counts = sorted(composition.items())
    return "".join(f"{symbol}{count if count > 1 else ''}" for symbol, count in counts)


def complete_cells(cell: np.ndarray, pbc: np.ndarray, span: float) -> np.ndarray:
    """Replace each open direction by a vector of length `span`, normal to the periodic ones.

    Args:
        cell: (n_frames, 3, 3), in Å.
        pbc: (n_frames, 3) of bool.

    Returns:
        Invertible cells, (n_frames, 3, 3).
    """
    basis = cell * pbc[:, :, None]
    basis[~pbc.any(axis=1)] = span * np.eye(3)
    for i in np.flatnonzero(pbc.any(axis=1) & ~pbc.all(axis=1)):
        basis[i, ~pbc[i]] = span * np.linalg.svd(basis[i])[2][pbc[i].sum() :]
    basis[~(np.abs(np.linalg.det(basis)) > 0)] = np.eye(3)  # only in a frame that has an error
    return basis
