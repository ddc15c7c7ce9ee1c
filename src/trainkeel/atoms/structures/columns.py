"""Frames as flat arrays, in memory or in the cache. `Structures` is a view of some of them."""

import hashlib
import json
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import pairwise

import numpy as np

from trainkeel.atoms.structures.cache import Add, Cache, Entry, release_pages
from trainkeel.atoms.structures.fingerprints import AXES, grid_coordinates
from trainkeel.atoms.structures.frame import LABELS, Frame
from trainkeel.base.caching import digest
from trainkeel.base.findings import Origin
from trainkeel.base.limits import MAX_ELEMENTS, PastLimit

#: The arrays that have a row for each atom. The others have one for each frame.
PER_ATOM = ("species", "positions", "forces", "flags", "atom_state")
#: The bits of an atom's `flags`, by axis: a constraint holds it, and its force is masked.
FIXED, MASKED = np.array([[1, 2, 4], [8, 16, 32]], dtype=np.uint8)
#: What a checksum covers. Stored runs hold such checksums, so only an empty array can be added.
_CONTENT = (
    *("sizes", "species", "positions", "cell", "pbc", "flags", "weight"),
    *("has", "energy", "forces", "virial", "targets", "state", "label_weights", "atom_state"),
)
_BLOCK = 2**14  # atoms
_RESIDENT = 2**19  # atoms, after which a pass over the frames lets go of what it has mapped


class Columns:
    """The frames of one reading, with an array for each of their fields.

    Attributes:
        arrays: By name. `species` indexes `elements`, and `file_index` the files in `notes`.
        notes: What is no number, as JSON: the files, the elements, and any ids, groups and kinds.
        cache: The cache that holds the arrays, if one does.
        offsets: The index of each frame's first atom, and then the total, (n_frames + 1,).
    """

    def __init__(self, entry: Entry, cache: Cache | None = None) -> None:
        self.arrays, self.notes, self._content = entry
        self.cache = cache
        #: The columns that `with_masks` made these from.
        self.unmasked: Columns | None = None
        self.offsets = offsets_of(self.arrays["sizes"])
        self.elements = np.array(self.notes["elements"], dtype=str)

    @classmethod
    def of(cls, frames: Iterable[Frame]) -> "Columns":
        """Collect frames in memory."""
        blocks: dict[str, list[np.ndarray]] = {}
        notes = write_columns(frames, lambda name, rows: blocks.setdefault(name, []).append(rows))
        arrays = {name: np.concatenate(blocks.pop(name)) for name in list(blocks)}
        return cls(Entry(arrays, notes, ""))

    def with_notes(self, **notes: object) -> "Columns":
        """Make columns with the same arrays and more notes, which give them another `identity`."""
        return Columns(Entry(dict(self.arrays), self.notes | notes, self._content), self.cache)

    def with_state(self, state: np.ndarray) -> "Columns":
        """Give every frame the same state, (n_features,)."""
        columns = self.with_notes(state=state.tolist())
        columns.arrays["state"] = np.tile(state, (len(self.offsets) - 1, 1))
        return columns

    def with_masks(self, has: np.ndarray, flags: np.ndarray) -> "Columns":
        """Hide some labels. The values stay where they are, so nothing large is copied."""
        masked = self.with_notes(mask=hashlib.sha256(has.tobytes() + flags.tobytes()).hexdigest())
        masked.arrays |= {"has": has, "flags": flags}
        masked.unmasked = self.unmasked or self
        return masked

    @cached_property
    def identity(self) -> str:
        """A hash of the arrays and the notes."""
        arrays = () if self._content else self.arrays.values()
        hashes = [hashlib.sha256(array.tobytes()).hexdigest() for array in arrays]
        return digest(json.dumps([self._content, hashes, self.notes]))

    @cached_property
    def grid_coordinates(self) -> np.ndarray:
        """What the frames' fingerprints are made of, (n_frames, 4). All subsets share it."""
        arrays, coordinates = self.arrays, np.zeros((len(self.offsets) - 1, AXES))
        for block in blocks_of(arrays["sizes"]):
            atoms = slice(self.offsets[block.start], self.offsets[block.stop])
            species, positions = arrays["species"][atoms], arrays["positions"][atoms]
            sizes, cell, pbc = (arrays[name][block] for name in ("sizes", "cell", "pbc"))
            coordinates[block] = grid_coordinates(
                self.elements, species, positions, sizes, cell, pbc
            )
        return coordinates

    def checksums(self) -> dict[str, str]:
        """Hash, for each file, all the numbers that were read from it."""
        index, files = self.arrays["file_index"], self.notes["files"]
        hashes = {file: hashlib.sha256() for file in files}
        starts = np.flatnonzero(np.diff(index, prepend=-1)).tolist()
        for start, end in pairwise([*starts, len(index)]):
            checksum = hashes[files[index[start]]]
            atoms = slice(self.offsets[start], self.offsets[end])
            for name in _CONTENT:
                rows = self.arrays[name][atoms if name in PER_ATOM else slice(start, end)]
                checksum.update(np.ascontiguousarray(rows).data)
        return {file or "the data in memory": hashes[file].hexdigest()[:20] for file in files}

    def gather(self, name: str, rows: np.ndarray) -> Iterator[np.ndarray]:
        """Yield one array's values for some frames, a block at a time."""
        sizes = self.arrays["sizes"][rows]
        for block in blocks_of(sizes):
            chosen = rows[block]
            if name in PER_ATOM:
                within = offsets_of(sizes[block])
                shift = np.repeat(self.offsets[chosen] - within[:-1], sizes[block])
                chosen = shift + np.arange(within[-1])
            yield self.arrays[name].take(chosen, axis=0)

    def frame(self, i: int) -> Frame:
        """Return one row as a frame, whose arrays are views."""
        arrays, notes = self.arrays, self.notes
        atoms = slice(self.offsets[i], self.offsets[i + 1])
        has_energy, has_forces, has_virial = arrays["has"][i].tolist()
        fixed = masked_forces = None
        if np.count_nonzero(flags := arrays["flags"][atoms]):
            masks = (flags[:, None] & bits > 0 for bits in (FIXED, MASKED))
            fixed, masked_forces = (mask if mask.any() else None for mask in masks)
        label_weights = arrays["label_weights"][i]  # NaN if only other frames have them
        return Frame(
            origin=Origin(notes["files"][arrays["file_index"][i]], int(arrays["index_in_file"][i])),
            symbols=self.elements.take(arrays["species"][atoms]),
            positions=arrays["positions"][atoms],
            cell=arrays["cell"][i],
            pbc=arrays["pbc"][i],
            energy=float(arrays["energy"][i]) if has_energy else None,
            forces=arrays["forces"][atoms] if has_forces else None,
            virial=arrays["virial"][i] if has_virial else None,
            targets=arrays["targets"][i] if arrays["targets"].size else None,
            weight=float(arrays["weight"][i]),
            state=arrays["state"][i] if arrays["state"].size else None,
            atom_state=arrays["atom_state"][atoms] if arrays["atom_state"].size else None,
            id=notes["id"][i] if "id" in notes else None,
            group=notes["group"][i] if "group" in notes else None,
            kind=notes["kind"][i] if "kind" in notes else None,
            fixed=fixed,
            masked_forces=masked_forces,
            label_weights=label_weights if label_weights.size and label_weights[0] >= 0 else None,
        )


def offsets_of(sizes: np.ndarray) -> np.ndarray:
    """Give the running sum of `sizes`, from 0 to the total."""
    return np.concatenate([[0], np.cumsum(sizes)])


def blocks_of(sizes: np.ndarray, atoms: int = 2**17) -> Iterator[slice]:
    """Cut frames into runs of about so many atoms, to bound what is in memory at once."""
    offsets, released = offsets_of(sizes), 0
    starts = np.flatnonzero(np.diff(offsets[:-1] // atoms, prepend=-1)).tolist()
    for start, end in pairwise([*starts, len(sizes)]):
        yield slice(start, end)
        if offsets[end] - released > _RESIDENT:
            released = offsets[end]
            release_pages()


def take_atoms(frames: Iterator[Frame], atoms: int) -> list[Frame]:
    """Take the next frames, until they have so many atoms."""
    taken = []
    while atoms > 0 and (frame := next(frames, None)) is not None:
        taken.append(frame)
        atoms -= len(frame)
    return taken


def write_columns(frames: Iterable[Frame], add: Add) -> dict[str, Sequence[str | None]]:
    """Pass the frames' arrays to `add`, a block at a time, and return their `Columns.notes`."""
    stream = iter(frames)
    files: dict[str | None, int] = {}
    elements: dict[str, int] = {}
    names: dict[str, list[str | None]] = {"id": [], "group": [], "kind": []}
    tables: dict[str, list[np.ndarray]] = {"targets": [], "state": [], "label_weights": []}
    width = 0  # of the atoms' states, which the frames of one reading all have or all lack
    while True:  # the last block is empty, so that even no frames give every array
        block = take_atoms(stream, _BLOCK)
        for name, rows in _arrays(block, files, elements).items():
            add(name, rows)
        states = [frame.atom_state for frame in block if frame.atom_state is not None]
        width = width or (states[0].shape[1] if states else 0)
        add("atom_state", np.concatenate(states or [np.empty((sum(map(len, block)), width))]))
        for name, listed in names.items():
            listed += [getattr(frame, name) for frame in block]
        for name, parts in tables.items():
            parts.append(_table([getattr(frame, name) for frame in block]))
        if not block:
            break
    for name, parts in tables.items():  # only now is their width known
        add(name, stack_tables(parts))
    given = {name: listed for name, listed in names.items() if any(n is not None for n in listed)}
    return {"files": list(files), "elements": list(elements), **given}


def stack_tables(tables: Sequence[np.ndarray]) -> np.ndarray:
    """Concatenate tables, and pad the narrower ones with NaN."""
    width = max(table.shape[1] for table in tables)
    padded = [np.pad(t, ((0, 0), (0, width - t.shape[1])), constant_values=np.nan) for t in tables]
    return np.concatenate(padded)


def _arrays(
    frames: Sequence[Frame], files: dict[str | None, int], elements: dict[str, int]
) -> dict[str, np.ndarray]:
    """Convert a block of frames, and add any new names to `files` and `elements`."""
    symbols = np.concatenate([np.array([], dtype=str), *(f.symbols for f in frames)])
    names, species = np.unique(symbols, return_inverse=True)
    if (count := len(elements.keys() | set(names.tolist()))) > MAX_ELEMENTS:
        raise PastLimit(
            f"With {frames[-1].origin.file or 'these structures'}, the data has {count:,} elements "
            f"or types, and the limit is {MAX_ELEMENTS}. Give atoms of one kind the same name."
        )
    codes = [elements.setdefault(name, len(elements)) for name in names.tolist()]
    forces = (np.zeros((len(f), 3)) if f.forces is None else f.forces for f in frames)
    virials = [np.zeros((3, 3)) if f.virial is None else f.virial for f in frames]
    has = [(f.energy is not None, f.forces is not None, f.virial is not None) for f in frames]
    file_index = [files.setdefault(f.origin.file, len(files)) for f in frames]
    return {
        "file_index": np.array(file_index, dtype=np.int64),
        "index_in_file": np.array([f.origin.index for f in frames], dtype=np.int64),
        "sizes": np.array([len(f) for f in frames], dtype=np.int64),
        "species": np.array(codes, dtype=np.int16)[species],
        "positions": np.concatenate([np.empty((0, 3)), *(f.positions for f in frames)]),
        "cell": np.array([f.cell for f in frames], dtype=float).reshape(-1, 3, 3),
        "pbc": np.array([f.pbc for f in frames], dtype=bool).reshape(-1, 3),
        "has": np.array(has, dtype=bool).reshape(-1, len(LABELS)),
        "energy": np.array([0.0 if f.energy is None else f.energy for f in frames], dtype=float),
        "forces": np.concatenate([np.empty((0, 3)), *forces]),
        "flags": np.concatenate([np.empty(0, np.uint8), *map(_flags, frames)]),
        "virial": np.array(virials, dtype=float).reshape(-1, 3, 3),
        "weight": np.array([f.weight for f in frames], dtype=float),
    }


def _flags(frame: Frame) -> np.ndarray:
    flags = np.zeros(len(frame), dtype=np.uint8)
    for mask, bits in ((frame.fixed, FIXED), (frame.masked_forces, MASKED)):
        if mask is not None:
            flags |= mask @ bits
    return flags


def _table(rows: Sequence[np.ndarray | None]) -> np.ndarray:
    """Stack rows, with NaN in place of a missing one."""
    table = np.full((len(rows), max((len(r) for r in rows if r is not None), default=0)), np.nan)
    for i, row in enumerate(rows):
        if row is not None:
            table[i] = row
    return table
