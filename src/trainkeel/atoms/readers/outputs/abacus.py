"""ABACUS's `running_*.log`, with the files of positions that dpdata reads beside it."""

import re
from contextlib import suppress
from itertools import chain, pairwise, takewhile
from pathlib import Path

import numpy as np
from ase import Atoms
from ase.geometry import find_mic
from ase.io.espresso import label_to_symbol
from ase.units import Bohr, GPa

from trainkeel.atoms.readers.log import Fault, ReadLog, or_fault
from trainkeel.atoms.readers.outputs.steps import (
    Lines,
    Rows,
    after,
    beside,
    cut_short,
    electrons,
    has,
    labelled,
    name_skipped,
    not_converged,
    numbers,
    reading,
    split_before,
    stated,
    step_row,
    whole_lines,
)
from trainkeel.atoms.readers.rows.keys import Row
from trainkeel.base.text import read_lines

_ENERGY = r"(?:final etot is|#TOTAL ENERGY#)\s+(\S+)"
_LOOP_END = re.compile(f"{_ENERGY}|[! ]*(?i:convergence has not been|SCF is not converged)")
_POSITIONS, _CELL = "(?:DIRECT|CARTESIAN) COORDINATES", r"Lattice vectors: \(Cartesian"
_MD_STEP = r"STEP OF MOLECULAR DYNAMICS\s*:\s*(\d+)"
_NEXT_STEP = ("STEP OF", "RELAX STEP", "TOTAL-FORCE", "tauc_", "taud_")
_KBAR = 0.1 * GPa
_LOG_PRECISION = 1e-3  # Å; the log rounds the lattice to six digits


def abacus_rows(path: Path, log: ReadLog) -> Rows:
    """Stream the steps of a single point, a relaxation or molecular dynamics."""
    pieces = split_before(whole_lines(path), _LOOP_END.match)
    header = next(pieces)
    if (first := next(pieces, None)) is None:
        if has(header, "Finish Time"):
            fix = "Give the log of a self-consistent run."
            yield Fault("frame-unlabelled", f"This run of ABACUS has no total energy. {fix}")
        else:
            yield cut_short("ABACUS")
        return
    run = or_fault(_Run, path, header, log)
    if isinstance(run, Fault):
        yield run
        return
    is_numbered = stated(header, _MD_STEP) is not None
    before, number, undumped = header, -1, []
    for lines, following in pairwise(chain([first], pieces, [[]])):
        if following and not has(lines, *_NEXT_STEP):  # a hybrid functional's inner loop
            continue
        # Old versions number only some steps of dynamics, and do so after their energies.
        number = int((is_numbered and stated(before, _MD_STEP)) or number + 1)
        if run.dump is not None and number not in run.dump:
            undumped.append(number)
        else:
            yield or_fault(run.step, number, before is header, before, lines)
        before = lines
    if has(before, "ELEC=", "ELEC ITER", "STEP OF") and not has(before, "Finish Time"):
        yield cut_short("ABACUS")
    name_skipped(log, undumped, "MD_dump lacks their positions. See md_dumpfreq.")
    name_skipped(log, sorted(run.dump or ()), "They are in MD_dump, but not in the log.")


class _Run:
    """Follows the geometry from step to step."""

    def __init__(self, path: Path, header: Lines, log: ReadLog) -> None:
        self._path, self._log = path, log
        # The copy in the output folder is the input as it was run.
        file = beside(path, "INPUT", log) or beside(path, "../INPUT", log)
        self._input = list(read_lines(file)) if file else []
        with reading("The header of ABACUS's log"):
            self._scale = float(stated(header, r"lattice constant \(Bohr\)\s*=\s*(\S+)") or "")
            labels = [row.split()[0].removeprefix("tau") for row in _position_rows(header)]
            symbols = [label_to_symbol(re.sub("^[cd]_", "", label)) for label in labels]
            self._atoms = Atoms(symbols, pbc=True)
            self._move(header)
            self._conditions = self._electrons(header)
        #: The blocks of MD_dump that are still to be read, by step.
        self.dump: dict[int, Lines] | None = None
        self._is_md = "running_md" in path.name or stated(header, _MD_STEP) is not None
        if self._is_md and (dump := beside(path, "MD_dump", log)):
            blocks = split_before(whole_lines(dump), lambda line: line.startswith("MDSTEP"))
            self.dump = {int(n): b for b in blocks if (n := stated(b[:1], r"MDSTEP:\s*(\d+)"))}

    def step(self, number: int, is_first: bool, before: Lines, lines: Lines) -> Row:
        """Read a step, whose geometry is printed in the lines `before` its energy."""
        block = self.dump.pop(number) if self.dump else None
        with reading("ABACUS's step"):
            if not (is_first or self._is_md):
                self._move(before)
            if (energy := stated(lines[:1], _ENERGY)) is None:
                raise not_converged("ABACUS")
            forces = _table(lines, r"#?TOTAL-FORCE \(eV", len(self._atoms))
            if forces is None and not (block or has(lines, "FINAL_ETOT", "Finish Time", "STEP")):
                raise cut_short("ABACUS")
            pressure = _table(lines, "#?TOTAL-STRESS", 3)
            pressure = None if pressure is None else pressure * _KBAR
            if block:
                atoms, forces, pressure = self._dumped(block, forces, pressure)
            elif is_first:
                atoms = self._given()
            elif self._is_md:
                raise Fault("missing-file", "ABACUS's MD_dump is not beside its log. Put it there.")
            else:
                atoms = self._atoms.copy() if after(before, _POSITIONS) else self._relaxed(number)
            return step_row(labelled(atoms, float(energy), forces, pressure), self._conditions)

    def _move(self, lines: Lines) -> None:
        """Take over the cell and the positions that some lines print."""
        atoms, scale = self._atoms, self._scale * Bohr
        if cell := after(lines, _CELL):
            atoms.cell = numbers(cell[1:], 3, slice(3)) * scale
        if table := after(lines, _POSITIONS):
            values = numbers(_position_rows(lines), len(atoms), slice(1, 4))
            is_direct = table[0].startswith("DIRECT")
            atoms.positions = values @ atoms.cell.array if is_direct else values * scale

    def _given(self) -> Atoms:
        """Give the first geometry with all its digits, if the input still is what was run."""
        name = stated(self._input, r"stru_file\s+([^\s#]+)") or "STRU"
        if file := beside(self._path, f"../{name}", self._log):
            with suppress(Exception):  # the log alone is enough
                given, logged = self._stru(file), self._atoms
                _, distances = find_mic(given.positions - logged.positions, logged.cell)
                if max(distances.max(), np.abs(given.cell - logged.cell).max()) < _LOG_PRECISION:
                    return given
        return self._atoms.copy()

    def _relaxed(self, index: int) -> Atoms:
        name = f"STRU_ION{index}_D"
        if (file := beside(self._path, name, self._log)) is None:
            problem = f"ABACUS printed no positions for this step, and there is no {name}."
            raise Fault("missing-file", f"{problem} Run it with out_stru 1.")
        return self._stru(file)

    def _stru(self, path: Path) -> Atoms:
        from dpdata.formats.abacus import stru  # slow to import, and seldom needed

        found = stru.get_frame_from_stru(str(path))
        return Atoms(self._atoms.numbers, found["coords"][0], cell=found["cells"][0], pbc=True)

    def _dumped(
        self, block: Lines, forces: np.ndarray | None, pressure: np.ndarray | None
    ) -> tuple[Atoms, np.ndarray | None, np.ndarray | None]:
        """Read a block of MD_dump, whose labels have more digits than those from the log."""
        from dpdata.formats.abacus import md

        rows = [*filter(None, block), "", ""]
        has_pressure = has(rows, "VIRIAL")
        if len(rows) < len(self._atoms) + (13 if has_pressure else 9):
            raise cut_short("ABACUS")
        positions, cells, dumped, pressures = md.get_coords_from_dump(rows, [len(self._atoms)])
        atoms = Atoms(self._atoms.numbers, positions[0], cell=cells[0], pbc=True)
        forces = forces if dumped is None else dumped[0]
        return atoms, forces, pressures[0] if has_pressure and pressures.any() else pressure

    def _electrons(self, header: Lines) -> dict[str, object]:
        def setting(name: str) -> float:  # 0 leaves it to ABACUS
            return float(stated(self._input, rf"{name}\s+([^\s#]+)") or 0)

        counts = re.findall(r"total electron number of element \S+ = (\S+)", "\n".join(header))
        charge = sum(map(float, counts)) - setting("nelec") if counts and setting("nelec") else 0
        return electrons(charge - setting("nelec_delta"), setting("nupdown") or None)


def _position_rows(lines: Lines) -> Lines:
    rows = takewhile(lambda row: len(row.split()) > 3, after(lines, _POSITIONS)[1:])
    return [row for row in rows if not row.startswith("atom ")]


def _table(lines: Lines, title: str, count: int) -> np.ndarray | None:
    """Read the last three columns under a title, past its rules and its headings."""
    if not (table := after(lines, title)):
        return None
    rows = [row for row in table[1:] if re.search(r"\d\s|nan", row)]
    if len(rows) < count:
        raise cut_short("ABACUS")
    return numbers(rows, count, slice(-3, None))
