"""The trajectory of Quantum ESPRESSO's cp.x: `PREFIX.pos` and the files beside it."""

import re
import warnings
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from ase import Atoms
from ase.io.espresso import label_to_symbol
from ase.units import Bohr, GPa, Hartree

from trainkeel.atoms.readers.log import BrokenFrame, Fault, ReadLog, or_fault, parsing
from trainkeel.atoms.readers.outputs.steps import (
    Lines,
    Rows,
    beside,
    labelled,
    numbers,
    reading,
    split_before,
    stated,
    step_row,
    whole_lines,
)
from trainkeel.atoms.readers.rows.keys import Row
from trainkeel.base.text import read_lines

_ENERGY_COLUMN = 5
_STEP_AND_TIME = re.compile(r"\d+(\s+\S+)?")


def cp_rows(path: Path, log: ReadLog) -> Rows:
    """Stream the steps, matching those of the other files by their numbers."""
    prefix = path.name.rpartition(".pos")[0]
    if (settings := beside(path, f"{prefix}.in", log)) is None:
        fix = f"Put the run's input beside it, as {prefix}.in."
        yield Fault("missing-file", f"A trajectory of cp.x does not name its elements. {fix}")
        return
    files = {kind: beside(path, f"{prefix}.{kind}", log) for kind in ("for", "cel", "str", "evp")}
    others = {kind: dict(_blocks(file, kind)) for kind, file in files.items() if file}
    start = or_fault(_input_atoms, settings, "cel" in others)
    for step, rows in _blocks(path, "pos"):
        yield start if isinstance(start, Fault) else or_fault(_step, start, step, rows, others)


def _blocks(path: Path, kind: str) -> Iterator[tuple[str, Lines]]:
    """Give each step's number and rows. A `.evp` file has the two on one line."""
    lines = (line for line in whole_lines(path) if line and not line.startswith("#"))
    if kind == "evp":
        yield from ((line.split()[0], [line]) for line in lines)
    else:
        blocks = filter(None, split_before(lines, _STEP_AND_TIME.fullmatch))
        yield from ((block[0].split()[0], block[1:]) for block in blocks)


def _input_atoms(path: Path, has_cells: bool) -> Atoms:
    """Read the elements, the cell and the conditions from the input."""
    from dpdata.formats.qe.traj import load_param_file  # slow to import, and seldom needed

    problem = f"The input of cp.x, {path.name}, cannot be read"
    with parsing(problem, "Correct it."), warnings.catch_warnings(record=True) as doubts:
        warnings.simplefilter("always")
        names, _, types, cell = load_param_file(path)
        atoms = Atoms([label_to_symbol(names[i]) for i in types], cell=cell, pbc=True)
        if charge := stated(list(read_lines(path)), r"(?i)[^!]*tot_charge\s*=\s*([-+]?[\d.]+)"):
            atoms.info["charge"] = float(charge)
    if doubts and not has_cells:  # dpdata knows only the cubic lattices
        raise Fault("missing-file", "With this ibrav, the .cel file of cp.x is needed. Add it.")
    return atoms


def _step(start: Atoms, step: str, positions: Lines, others: dict[str, dict[str, Lines]]) -> Row:
    def table(kind: str, count: int) -> np.ndarray:
        return numbers(others[kind][step], count, slice(3))

    if lacking := [kind for kind, steps in others.items() if step not in steps]:
        raise BrokenFrame(f"The .{lacking[0]} file of cp.x has no step {step}. Copy it again.")
    atoms = start.copy()
    with reading(f"Step {step} of cp.x"):
        if len(positions) != len(atoms):
            raise ValueError(f"it has {len(positions)} atoms, and the input has {len(atoms)}")
        atoms.positions = numbers(positions, len(atoms), slice(3)) * Bohr
        if "cel" in others:
            atoms.cell = table("cel", 3).T * Bohr
        energy = None
        if "evp" in others:
            energy = float(others["evp"][step][0].split()[_ENERGY_COLUMN]) * Hartree
        forces = table("for", len(atoms)) * Hartree / Bohr if "for" in others else None
        pressure = table("str", 3) * GPa if "str" in others else None
    return step_row(labelled(atoms, energy, forces, pressure), {})
