"""Reading a DeePMD-kit system: npy sets or raw text, plain or mixed-type, in a folder or HDF5."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np

from trainkeel.atoms.config import DataConfig
from trainkeel.atoms.readers.log import Fault, ReadLog, brief
from trainkeel.atoms.readers.rows.conditions import in_words
from trainkeel.atoms.readers.rows.conversion import UnitConverter
from trainkeel.atoms.readers.rows.samples import SampleFinder
from trainkeel.atoms.readers.rows.unused import unused_finding
from trainkeel.atoms.readers.stores.trees import Rows, Tree
from trainkeel.atoms.structures import Frame

_LABELS = {"energy": "energy", "force": "forces", "virial": "virial"}
_TYPES = "real_atom_types"
# DeePMD-kit draws a frame so many times, which in the mean is a weight.
_COPIES = "numb_copy"
# The energy depends on these, so frames that differ in them have labels of different functions.
# `atom_pref` weights a loss that we do not have.
_CONDITIONS = {"fparam", "aparam", "spin", "efield", "charge_spin", "atom_pref"}
_READ = {"coord", "box", "type", "type_map", _TYPES, _COPIES, *_LABELS}
# dpdata writes these, and they follow from the rest.
_HARMLESS = {"real_atom_names", "atom_numbs", "atom_names", "orig", "move"}
_MAX_TYPES = 10_000
_IF_MISSING = {
    "coord": "A system needs set.*/coord.npy, or coord.raw beside type.raw.",
    "box": "Add it, or an empty file called nopbc if the system is not periodic.",
}


class System:
    """One system. Opening it raises a `Fault` if its types cannot be read.

    `names` are used for the types if it has no `type_map.raw`.
    """

    def __init__(
        self,
        tree: Tree,
        config: DataConfig,
        names: Sequence[str] | None,
        log: ReadLog,
        samples: SampleFinder,
    ) -> None:
        self._tree, self._config, self._log, self._samples = tree, config, log, samples
        self._converter = UnitConverter(config.units, "deepmd", log)
        self._pbc = np.full(3, "nopbc" not in tree.entries)
        self._types = _read_types(tree)
        self._named_by = "the model's element list"
        if "type_map.raw" in tree.entries:
            names, self._named_by = tree.words("type_map.raw"), "type_map.raw"
            log.type_map = tuple(names)
        elif names is None:
            names, self._named_by = [str(i) for i in range(_MAX_TYPES)], "the limit"
            message = "There is no type_map.raw, so the types are called 0, 1, ... Add the file."
            log.add("warning", "unnamed-types", message)
        self._names = np.array(names, dtype=str)
        atoms = len(self._types)
        self._widths = {
            "coord": 3 * atoms,
            "force": 3 * atoms,
            _TYPES: atoms,
            "energy": 1,
            _COPIES: 1,
        }

    def frames(self) -> Iterator[Frame]:
        """Stream the usable frames of all its sets, or else those of its raw files."""
        tree, labelled = self._tree, self._samples.labelled
        sets = {f"{e}/": s for e in tree.entries if e.startswith("set.") and (s := tree.child(e))}
        for prefix, part in (sets or {"": tree}).items():
            suffix = ".npy" if prefix else ".raw"
            optional = [_TYPES, *_LABELS, _COPIES] if labelled else [_TYPES]
            stems = ["coord", "box"] if self._pbc[0] else ["coord"]
            stems += [stem for stem in optional if stem + suffix in part.entries]
            files = {stem: prefix + stem + suffix for stem in (*stems, *self._samples.input_keys)}
            if tables := self._load_set(files, [prefix + entry for entry in part.entries]):
                self._log.keys |= {(_LABELS[s], s + suffix): None for s in stems if s in _LABELS}
                if _COPIES in tables:
                    message = f"The numbers of copies in {_COPIES}{suffix} are applied as weights."
                    self._log.say_once("stated-weights", message)
                yield from self._set_frames(files, tables)
        if labelled:
            self._note_unread(list(sets.values()) or [tree])

    def _set_frames(self, files: dict[str, str], tables: dict[str, Rows]) -> Iterator[Frame]:
        symbols = None if _TYPES in tables else self._names[self._types.astype(int)]
        for i in range(len(tables["coord"])):
            origin = self._log.next_origin()
            try:
                row = {stem: self._row(stem, files[stem], rows[i]) for stem, rows in tables.items()}
                names = self._drop_virtual(row, files[_TYPES]) if symbols is None else symbols
                if not self._config.keeps(names):
                    self._log.pass_over(names)
                    continue
                cell = row["box"].reshape(3, 3) if "box" in row else np.zeros((3, 3))
                labels = {_LABELS[k]: v for k, v in row.items() if k in _LABELS and v.size}
                frame = Frame(origin, names, row["coord"].reshape(-1, 3), cell, self._pbc)
                if self._samples.input_keys:
                    frame = replace(frame, **self._samples.inputs(row, len(frame)))
                if _COPIES in row:
                    frame = replace(frame, weight=_copies(row[_COPIES][0], files[_COPIES]))
                yield self._converter.convert(frame, labels)
            except Fault as fault:
                self._log.error(fault, origin)

    def _load_set(self, files: dict[str, str], present: list[str]) -> dict[str, Rows] | None:
        """Load a set's files, by stem. A fault in any of them leaves all its frames out."""
        tables: dict[str, Rows] = {}
        frames, faults = None, []
        for stem, file in files.items():
            try:
                if file not in present:
                    advice = _IF_MISSING.get(stem, "The model takes it as an input, so add it.")
                    raise Fault("missing-file", f"There is no {file}. {advice}")
                rows = self._tree.rows(file)
                if stem in self._samples.input_keys:
                    self._widths[stem] = _input_width(rows, frames or 1)
                rows = _by_frame(rows, self._width(stem), frames)
                if stem == "coord":
                    coord, frames = rows, len(rows)
                elif frames is not None and len(rows) != frames:
                    raise _miscounted({file: rows, files["coord"]: coord})
                if not len(rows):
                    raise Fault("unreadable-file", f"{file} holds no frame. Export it again.")
                if all(isinstance(row, str) or len(row) != self._width(stem) for row in rows):
                    self._row(stem, file, rows[0])  # no row fits, so this fault is the file's
                tables[stem] = rows
            except Fault as fault:
                faults.append(fault)
        if _TYPES not in files and (unnamed := self._type_fault(self._types, "type.raw")):
            faults.append(unnamed)
        for found in faults:
            self._log.error(found)
        self._log.count += (frames or 0) if faults else 0
        return None if faults else tables

    def _note_unread(self, parts: Sequence[Tree]) -> None:
        """Warn of the files that are not read, and note whether their values vary."""
        files = [(part, e) for part in parts for e in part.entries if e.endswith((".npy", ".raw"))]
        files = [(part, e) for part, e in files if e[:-4] not in self._samples.input_keys]
        if unused := sorted({entry for _, entry in files if entry[:-4] not in _READ | _HARMLESS}):
            self._log.findings.append(unused_finding(unused, self._log.file))
        for part, entry in files:
            if entry[:-4] in _CONDITIONS:
                with suppress(Fault):  # a file that cannot be read shows no difference
                    for row in part.rows(entry):
                        self._samples.conditions.note(entry[:-4], _condition(row), self._log.file)

    def _width(self, stem: str) -> int:
        """Give the number of values that a file has for each frame."""
        return self._widths.get(stem, 9)

    def _row(self, stem: str, file: str, row: np.ndarray | str) -> np.ndarray:
        """Return one frame's row of a file, or raise a `Fault` if it does not fit."""
        if isinstance(row, str):
            code = "non-numeric-label" if stem in _LABELS else "broken-frame"
            raise Fault(code, f"{file} holds '{brief(row)}', which is not a number. Correct it.")
        if len(row) == self._width(stem):
            return row
        code = "label-shape" if stem in _LABELS else "broken-frame"
        problem = f"{len(row):,} values a frame in place of {self._width(stem)}"
        if stem in ("coord", "force", _TYPES):
            code = "label-shape" if stem == "force" else "atom-count-mismatch"
            atoms = len(row) if stem == _TYPES else len(row) / 3
            problem = f"{len(row):,} values a frame ({atoms:g} atoms), but type.raw has "
            problem += f"{len(self._types)} atoms"
        raise Fault(code, f"{file} has {problem}. Export the system again.")

    def _drop_virtual(self, row: dict[str, np.ndarray], file: str) -> np.ndarray:
        """Remove the padding atoms of a mixed-type frame, and give the names of the others."""
        real = row[_TYPES] != -1
        types = row[_TYPES][real]
        if fault := self._type_fault(types, file):
            raise fault
        for stem in row.keys() & {"coord", "force", self._config.keys.atom_state}:
            if len(row[stem]) % len(real) == 0:  # any other size is refused later
                row[stem] = row[stem].reshape(len(real), -1)[real].ravel()
        return self._names[types.astype(int)]

    def _type_fault(self, types: np.ndarray, file: str) -> Fault | None:
        named = (types >= 0) & (types < len(self._names)) & (types == types.round())
        if named.all():
            return None
        known = f"{self._named_by} has {len(self._names):,} types, counted from 0"
        message = f"{file} has type {types[named.argmin()]:g}, but {known}."
        return Fault("bad-types", f"{message} Correct one or the other.")


def _read_types(tree: Tree) -> np.ndarray:
    if words := tree.words("type.raw"):
        with suppress(ValueError):
            return np.array(words, dtype=float)  # np.savetxt writes integers as 1.0e+00
    found = f"holds '{brief(' '.join(words), 40)}'" if words else "is empty"
    raise Fault("bad-types", f"type.raw {found}. Give one whole number for each atom.")


def _condition(row: np.ndarray | str) -> str:
    """Write a frame's values, or only one if all its atoms agree, however many they are."""
    if isinstance(row, str):
        return row
    values = np.unique(row)
    return in_words(values if len(values) == 1 else row)


def _copies(count: float, file: str) -> float:
    if not 0 <= count < np.inf:
        raise Fault("bad-value", f"{file} has {count:g}, which is no number of copies. Correct it.")
    return float(count)


def _input_width(rows: Rows, frames: int) -> int:
    """Give the number of values for each frame in a file that may have any number."""
    return max(sum(np.size(row) for row in rows) // frames, 1)


def _by_frame(rows: Rows, width: int, frames: int | None) -> Rows:
    """Reshape to one flat row for each frame. `frames` is None until the coordinates are read."""
    if isinstance(rows, list):
        if len(rows) != 1 or isinstance(rows[0], str):
            return rows
        rows = rows[0]
    if rows.size == width * (frames or 1) and (rows.ndim == 1 or frames in (None, 1)):
        return rows.reshape(-1, width)
    if rows.ndim == 1:
        return rows.reshape((-1, 1) if width == 1 or not rows.size else (1, -1))
    return rows.reshape(len(rows), int(np.prod(rows.shape[1:])))


def _miscounted(tables: dict[str, Rows]) -> Fault:
    counts = ", but ".join(f"{file} has {len(rows):,} frames" for file, rows in tables.items())
    fix = "Export the system again."
    for file, rows in tables.items():
        if word := next((row for row in rows if isinstance(row, str)), None):
            fix = f"A line of {file} holds the text '{brief(word)}': if a title, start it with #."
            break
    return Fault("frame-count-mismatch", f"{counts}. {fix}")
