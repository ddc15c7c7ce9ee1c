"""A data set of structures, as a view of flat arrays."""

import hashlib
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import TypedDict, TypeVar

import numpy as np
from numpy.typing import DTypeLike

from trainkeel.atoms.structures.columns import (
    MASKED,
    PER_ATOM,
    Columns,
    blocks_of,
    offsets_of,
    stack_tables,
)
from trainkeel.atoms.structures.fingerprints import Fingerprints
from trainkeel.atoms.structures.frame import LABELS, Frame
from trainkeel.base.findings import Finding, Origin
from trainkeel.base.settings import Tree

T = TypeVar("T")

#: An array of more bytes than this goes to the cache's disk, if the frames are there.
_LARGE = 2**25


class ReadAs(TypedDict):
    """How some frames were read. A suggested fix of their units has to build on that."""

    #: What was set in `data.units`.
    units: Tree
    #: For each file that is not in eV and Å, the fields of its `Declaration`.
    files: dict[str, Tree]
    #: The files with units of their own, to which the general `data.units` does not apply.
    own_units: list[str]
    #: The files that gave a stress, and not only a virial.
    stresses: list[str]
    #: The files that gave either as six values, whose order is a convention.
    six_stresses: list[str]
    type_maps: list[list[str]]


def _column(name: str) -> "cached_property[np.ndarray]":
    return cached_property(lambda data: data._gather(name))


def _table(name: str) -> "cached_property[np.ndarray]":
    return cached_property(lambda data: stack_tables([c.arrays[name][r] for c, r in data.pieces]))


def _names(key: str) -> "cached_property[list[str | None]]":
    def gather(data: "Structures") -> list[str | None]:
        names: list[str | None] = []
        for columns, rows in data.pieces:
            given = columns.notes.get(key)
            names += [given[row] for row in rows.tolist()] if given else [None] * len(rows)
        return names

    return cached_property(gather)


class Structures(Sequence[Frame]):
    """A sequence of frames, whose fields can also be had as arrays over the whole set.

    A subset copies nothing, and an array is put together only when it is first used.

    Attributes:
        sizes, index_in_file, weight, energy: (n_frames,).
        cell, virial: (n_frames, 3, 3).
        pbc: (n_frames, 3).
        positions, forces: (n_atoms, 3), with the frames' atoms one after the other.
        flags: The bits of `FIXED` and `MASKED`, (n_atoms,).
        targets, state: (n_frames, n_values), with no columns if no frame has any.
        atom_state: (n_atoms, n_values), likewise.
        ids, groups, kinds: A name or None for each frame.
        pieces: The frames are these rows of these columns, one piece after the other.
    """

    sizes, index_in_file, weight = _column("sizes"), _column("index_in_file"), _column("weight")
    positions, cell, pbc = _column("positions"), _column("cell"), _column("pbc")
    energy, forces, virial = _column("energy"), _column("forces"), _column("virial")
    flags, targets, state = _column("flags"), _table("targets"), _table("state")
    atom_state = _column("atom_state")
    ids, groups, kinds = _names("id"), _names("group"), _names("kind")

    def __init__(self, frames: Iterable[Frame] | Columns) -> None:
        columns = frames if isinstance(frames, Columns) else Columns.of(frames)
        self.pieces = [(columns, np.arange(len(columns.arrays["sizes"])))]

    @classmethod
    def _of(cls, pieces: list[tuple[Columns, np.ndarray]]) -> "Structures":
        data = cls.__new__(cls)
        data.pieces = [(columns, rows) for columns, rows in pieces if len(rows)] or cls(()).pieces
        return data

    def __add__(self, other: "Structures") -> "Structures":
        return self._of(self.pieces + other.pieces)

    def __len__(self) -> int:
        return sum(len(rows) for _, rows in self.pieces)

    def __iter__(self) -> Iterator[Frame]:
        return (columns.frame(row) for columns, rows in self.pieces for row in rows.tolist())

    def __getitem__(self, index: int) -> Frame:  # type: ignore[override]
        i = index + len(self) if index < 0 else index
        for columns, rows in self.pieces:
            if 0 <= i < len(rows):
                return columns.frame(rows[i])
            i -= len(rows)
        raise IndexError(index)

    def subset(self, indices: Iterable[int]) -> "Structures":
        """Select frames by their indices, in that order."""
        chosen = indices if isinstance(indices, np.ndarray) else np.fromiter(indices, np.int64)
        starts = offsets_of(np.array([len(rows) for _, rows in self.pieces]))
        piece = np.searchsorted(starts, chosen, "right") - 1
        cuts = np.flatnonzero(np.diff(piece, prepend=-1))
        runs = zip(piece[cuts], np.split(chosen, cuts[1:]), strict=False)
        return self._of([(self.pieces[k][0], self.pieces[k][1][i - starts[k]]) for k, i in runs])

    def where(self, mask: np.ndarray) -> "Structures":
        """Select frames by a mask, (n_frames,) of bool."""
        return self.subset(np.flatnonzero(mask))

    @cached_property
    def offsets(self) -> np.ndarray:
        """The index of each frame's first atom, and then the total, (n_frames + 1,)."""
        return offsets_of(self.sizes)

    @cached_property
    def has(self) -> dict[str, np.ndarray]:
        """For each of `LABELS`, which frames have it. For the others its array means nothing."""
        return dict(zip(LABELS, self._gather("has").T, strict=True))

    @property
    def labelled(self) -> np.ndarray:
        """Whether each frame has any label or target."""
        return np.any(list(self.has.values()), axis=0) | ~np.isnan(self.targets).all(axis=1)

    @cached_property
    def files(self) -> list[str | None]:
        """The frames' files, in the order of appearance."""
        names = []
        for columns, rows in self.pieces:
            index = columns.arrays["file_index"][rows]
            names += [columns.notes["files"][k] for k in index[np.diff(index, prepend=-1) != 0]]
        return list(dict.fromkeys(names))

    @cached_property
    def file_index(self) -> np.ndarray:
        """Each frame's index into `files`."""
        number, parts = {name: k for k, name in enumerate(self.files)}, []
        for columns, rows in self.pieces:
            numbers = np.array([number.get(name, 0) for name in columns.notes["files"]], np.int64)
            parts.append(numbers[columns.arrays["file_index"][rows]])
        return np.concatenate(parts)

    @cached_property
    def elements(self) -> np.ndarray:
        """The sorted names of the elements that occur."""
        present = (names[np.flatnonzero(np.bincount(codes))] for names, codes in self._codes())
        return np.unique(np.concatenate([np.array([], dtype=str), *present]))

    @cached_property
    def species(self) -> np.ndarray:
        """Each atom's index into `elements`, (n_atoms,)."""
        find = self.elements.searchsorted
        parts = (find(names).astype(np.int16)[codes] for names, codes in self._codes())
        return np.concatenate([np.array([], dtype=np.int16), *parts])

    @cached_property
    def read_as(self) -> ReadAs:
        """How the frames were read. Those that no reader made count as read in eV and Å."""
        whole = ReadAs(units={}, files={}, own_units=[], stresses=[], six_stresses=[], type_maps=[])
        for columns in dict.fromkeys(columns for columns, _ in self.pieces):
            if part := columns.notes.get("read_as"):
                whole["units"] |= part["units"]
                whole["files"] |= part["files"]
                whole["own_units"] += part["own_units"]
                whole["stresses"] += part["stresses"]
                whole["six_stresses"] += part["six_stresses"]
                whole["type_maps"] += part["type_maps"]
        return whole

    def origin(self, i: int) -> Origin:
        """Return a frame's file and its index there, without building the frame."""
        return Origin(self.files[self.file_index[i]], int(self.index_in_file[i]))

    def is_among(self, origins: Collection[Origin]) -> np.ndarray:
        """Tell for each frame whether it has one of these origins, (n_frames,) of bool."""
        mask = np.isin(self.index_in_file, [o.index for o in origins if o.index is not None])
        mask[mask] = [self.origin(i) in origins for i in np.flatnonzero(mask).tolist()]
        return mask

    def relevant(self, findings: Sequence[Finding]) -> list[Finding]:
        """Keep the findings that are about one of these frames, or about a whole set."""
        named = self.is_among({Origin(found.file, found.index) for found in findings})
        origins = {self.origin(i) for i in np.flatnonzero(named).tolist()}
        return [found for found in findings if found.concerns(origins)]

    def by_file(self) -> dict[str | None, np.ndarray]:
        """Give the indices of each file's frames. A DeePMD-kit system counts as one file."""
        order = np.argsort(self.file_index, kind="stable")
        ends = np.cumsum(np.bincount(self.file_index))
        return dict(zip(self.files, np.split(order, ends), strict=False))

    def composition(self, elements: Sequence[str] | None = None) -> np.ndarray:
        """Count the atoms of these elements, or of `self.elements`, (n_frames, n_elements)."""
        names = self.elements if elements is None else np.array(elements, dtype=str)
        dtype = np.int16 if self.sizes.max(initial=0) < 2**12 else np.int32
        counts, width = self.zeros((len(self), len(names)), dtype), len(self.elements)
        source, target = np.nonzero(self.elements[:, None] == names)
        for block, atoms in self.blocks():
            sizes = self.sizes[block]
            slots = np.repeat(np.arange(len(sizes)) * width, sizes) + self.species[atoms]
            found = np.bincount(slots, minlength=len(sizes) * width).reshape(-1, width)
            counts[block, target] = found[:, source]
        return counts

    def fingerprints(self, with_state: bool = True) -> Fingerprints:
        """Give the frames' fingerprints. Another state makes another sample, if `with_state`."""
        parts = [(c.unmasked or c).grid_coordinates[rows] for c, rows in self.pieces]
        prints = Fingerprints(np.concatenate(parts))
        return prints.with_state(self.state) if with_state and self.state.size else prints

    def without_labels(
        self, labels: Mapping[str, np.ndarray], components: Mapping[int, np.ndarray]
    ) -> "Structures":
        """Return the same frames with some labels masked.

        Args:
            labels: For some of `LABELS`, (n_frames,) of bool: which frames lose that label.
            components: For some frames by index, (n_atoms, 3) of bool: the forces that they lose.
        """
        sources = {c: (c.arrays["has"].copy(), c.arrays["flags"].copy()) for c, _ in self.pieces}
        start = 0
        for columns, rows in self.pieces:
            has, flags = sources[columns]
            for label, lost in labels.items():
                has[rows[lost[start : start + len(rows)]], LABELS.index(label)] = False
            for i, row in enumerate(rows.tolist(), start):
                if i in components:
                    flags[columns.offsets[row] : columns.offsets[row + 1]] |= components[i] @ MASKED
            start += len(rows)
        masked = {columns: columns.with_masks(*arrays) for columns, arrays in sources.items()}
        return self._of([(masked[columns], rows) for columns, rows in self.pieces])

    def digest(self, indices: Iterable[int]) -> str:
        """Hash the content of some frames, whatever their files' names or their masks."""
        digest = hashlib.sha256()
        unmasked = self._of([(columns.unmasked or columns, rows) for columns, rows in self.pieces])
        for f in unmasked.subset(indices):
            energy, weight = (
                None if f.energy is None else np.float64(f.energy),
                np.float64(f.weight),
            )
            parts = (
                f.positions,
                f.cell,
                f.pbc,
                energy,
                f.forces,
                f.virial,
                f.targets,
                weight,
                f.state,
            )
            digest.update(" ".join(f.symbols.tolist()).encode())
            digest.update(b"".join([b"-" if part is None else part.tobytes() for part in parts]))
            if f.atom_state is not None:
                digest.update(f.atom_state.tobytes())
            if f.label_weights is not None and (f.label_weights != 1).any():
                digest.update(f.label_weights.tobytes())
        return digest.hexdigest()

    @cached_property
    def identity(self) -> list[tuple[str, str]]:
        """A cache key that is the same only for the same frames from the same places."""
        return [(c.identity, hashlib.sha256(rows.tobytes()).hexdigest()) for c, rows in self.pieces]

    def memoize(self, key: object, compute: Callable[[], T]) -> T:
        """Compute a result that depends only on these frames and `key`, or take it from the cache.

        Only a large set has a cache. Key and result go there as JSON, so tuples come back as lists.
        """
        if not (cache := next((c.cache for c, _ in self.pieces if c.cache), None)):
            return compute()
        if (value := cache.load_result([self.identity, key])) is None:
            value = compute()
            cache.save_result([self.identity, key], value)
        return value

    def zeros(self, shape: tuple[int, ...], dtype: DTypeLike = float) -> np.ndarray:
        """Allocate an array, on the cache's disk if it is large and the frames are there."""
        cache, dtype = self.pieces[0][0].cache, np.dtype(dtype)
        is_large = np.prod(shape) * dtype.itemsize > _LARGE
        return cache.scratch(shape, dtype) if cache and is_large else np.zeros(shape, dtype)

    def blocks(self) -> Iterator[tuple[slice, slice]]:
        """Give runs of frames, each with the run of its atoms, for a pass in bounded memory."""
        for frames in blocks_of(self.sizes):
            yield frames, slice(self.offsets[frames.start], self.offsets[frames.stop])

    def _gather(self, name: str) -> np.ndarray:
        (first, rows), *others = self.pieces
        whole = first.arrays[name]
        if not others and np.array_equal(rows, np.arange(len(first.offsets) - 1)):
            return whole
        shape = (int(self.offsets[-1]) if name in PER_ATOM else len(self), *whole.shape[1:])
        array, end = self.zeros(shape, whole.dtype), 0
        for columns, rows in self.pieces:
            for block in columns.gather(name, rows):
                array[end : end + len(block)] = block
                end += len(block)
        return array

    def _codes(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield the atoms in blocks: the elements of their columns, and indices into those."""
        for columns, rows in self.pieces:
            yield from ((columns.elements, codes) for codes in columns.gather("species", rows))
