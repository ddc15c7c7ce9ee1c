"""Structures and their labels, in eV and Å. Cell vectors are rows; virial = -volume x stress."""

import hashlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from ase import Atoms

from trainkeel.base.findings import Origin

#: What a potential learns. A property model learns `targets`.
LABELS = ("energy", "forces", "virial")


@dataclass(frozen=True, eq=False)
class Frame:
    """One structure. A label that it lacks is None, never zero. All floats are float64."""

    origin: Origin
    symbols: np.ndarray  # (atoms,) of str: element symbols, or any type names
    positions: np.ndarray  # (atoms, 3)
    cell: np.ndarray  # (3, 3); zeros if there is none
    pbc: np.ndarray  # (3,) of bool
    energy: float | None = None
    forces: np.ndarray | None = None  # (atoms, 3)
    virial: np.ndarray | None = None  # (3, 3)
    targets: np.ndarray | None = None  # (targets,) in the file's units; NaN for one that it lacks
    weight: float = 1.0  # in the loss
    state: np.ndarray | None = None  # (features,) conditions such as a temperature, or a fidelity
    id: str | None = None  # the user's name for it
    group: str | None = None  # frames of one group stay on one side of a split

    def __len__(self) -> int:
        return len(self.symbols)

    @property
    def volume(self) -> float:
        return abs(float(np.linalg.det(self.cell)))

    @classmethod
    def from_atoms(cls, atoms: Atoms, origin: Origin) -> "Frame":
        """The geometry alone, with no labels."""
        symbols = np.array(atoms.get_chemical_symbols(), dtype=str)
        return cls(
            origin, symbols, atoms.get_positions(), atoms.cell.array.copy(), atoms.pbc.copy()
        )


class Structures(Sequence[Frame]):
    """A data set as flat arrays with offsets. Indexing gives a `Frame` of views into them.

    Where `has[label]` is false the label's array holds zeros, which mean nothing. `targets` and
    `state` have no columns if no frame has any.
    """

    def __init__(self, frames: Iterable[Frame]) -> None:
        frames = list(frames)
        files: dict[str | None, int] = {}
        self.file_index = np.array([files.setdefault(f.origin.file, len(files)) for f in frames])
        self.files = list(files)
        self.index_in_file = np.array([f.origin.index for f in frames], dtype=np.int64)
        self.sizes = np.array([len(f) for f in frames], dtype=np.int64)
        self.offsets = np.concatenate([[0], np.cumsum(self.sizes)])
        symbols = np.concatenate([np.array([], dtype=str), *(f.symbols for f in frames)])
        self.elements, species = np.unique(symbols, return_inverse=True)
        self.species = species.astype(np.int16)
        self.positions = np.concatenate([np.empty((0, 3)), *(f.positions for f in frames)])
        self.cell = np.array([f.cell for f in frames], dtype=float).reshape(-1, 3, 3)
        self.pbc = np.array([f.pbc for f in frames], dtype=bool).reshape(-1, 3)
        self.has = {
            label: np.array([getattr(f, label) is not None for f in frames], dtype=bool)
            for label in LABELS
        }
        self.energy = np.array([0.0 if f.energy is None else f.energy for f in frames], dtype=float)
        self.forces = np.zeros_like(self.positions)
        self.virial = np.zeros_like(self.cell)
        for i, frame in enumerate(frames):
            if frame.forces is not None:
                self.forces[self.offsets[i] : self.offsets[i + 1]] = frame.forces
            if frame.virial is not None:
                self.virial[i] = frame.virial
        self.targets = _table([f.targets for f in frames])
        self.state = _table([f.state for f in frames])
        self.weight = np.array([f.weight for f in frames], dtype=float)
        self.ids = [f.id for f in frames]
        self.groups = [f.group for f in frames]

    def __len__(self) -> int:
        return len(self.sizes)

    def __iter__(self) -> Iterator[Frame]:
        return (self[i] for i in range(len(self)))

    def __getitem__(self, i: int) -> Frame:  # type: ignore[override]
        i = range(len(self))[i]
        atoms = slice(self.offsets[i], self.offsets[i + 1])
        return Frame(
            origin=self.origin(i),
            symbols=self.elements[self.species[atoms]],
            positions=self.positions[atoms],
            cell=self.cell[i],
            pbc=self.pbc[i],
            energy=float(self.energy[i]) if self.has["energy"][i] else None,
            forces=self.forces[atoms] if self.has["forces"][i] else None,
            virial=self.virial[i] if self.has["virial"][i] else None,
            targets=self.targets[i] if self.targets.size else None,
            weight=float(self.weight[i]),
            state=self.state[i] if self.state.size else None,
            id=self.ids[i],
            group=self.groups[i],
        )

    @property
    def labelled(self) -> np.ndarray:
        """(frames,) of bool: whether a frame has any label or target."""
        return np.any(list(self.has.values()), axis=0) | ~np.isnan(self.targets).all(axis=1)

    def origin(self, i: int) -> Origin:
        return Origin(self.files[self.file_index[i]], int(self.index_in_file[i]))

    def subset(self, indices: Iterable[int]) -> "Structures":
        return Structures(self[i] for i in indices)

    def by_file(self) -> dict[str | None, np.ndarray]:
        """The indices of each file's frames. A DeePMD-kit system counts as one file."""
        order = np.argsort(self.file_index, kind="stable")
        ends = np.cumsum(np.bincount(self.file_index.astype(int)))
        return dict(zip(self.files, np.split(order, ends), strict=False))

    def composition(self) -> np.ndarray:
        """(frames, elements): how many atoms of each of `elements` a frame has."""
        counts = np.zeros((len(self), len(self.elements)), dtype=np.int64)
        np.add.at(counts, (np.repeat(np.arange(len(self)), self.sizes), self.species), 1)
        return counts

    def digest(self, indices: Iterable[int]) -> str:
        """A hash of the content of some frames, whatever their files are called."""
        digest = hashlib.sha256()
        for frame in map(self.__getitem__, indices):
            digest.update(" ".join(frame.symbols).encode())
            for name in ("positions", "cell", "pbc", *LABELS, "targets", "weight", "state"):
                value = getattr(frame, name)
                digest.update(b"-" if value is None else np.ascontiguousarray(value).tobytes())
        return digest.hexdigest()


def _table(rows: Sequence[np.ndarray | None]) -> np.ndarray:
    table = np.full((len(rows), max((len(r) for r in rows if r is not None), default=0)), np.nan)
    for i, row in enumerate(rows):
        if row is not None:
            table[i] = row
    return table
