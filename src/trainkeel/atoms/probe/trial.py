"""The tests of one probe: what they take from the data, and running them on a potential."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import combinations_with_replacement, islice
from pathlib import Path

import numpy as np
from ase import Atoms

from trainkeel.atoms.checks.table import formula_ids
from trainkeel.atoms.probe.crystals import is_bulk, primitive_cell
from trainkeel.atoms.probe.dynamics import run_dynamics
from trainkeel.atoms.probe.properties import measure_properties
from trainkeel.atoms.probe.scans import scan_cell, scan_dimer
from trainkeel.atoms.probe.subject import Observations, Subject, closeness, repeated
from trainkeel.atoms.structures import Frame, Structures

_MOST_DIMERS, _MOST_SYSTEMS = 120, 3
#: Larger frames are passed over, unless the data has no others.
_MOST_ATOMS = 300
#: A crystal is sought in this many frames, and has at most this many atoms in its primitive cell.
_CRYSTAL_TRIES, _MOST_SITES = 12, 24
#: The least thickness of the cell of the dynamics, in Å.
_DYNAMICS_CELL = 7.0


@dataclass(frozen=True)
class Trial:
    """The structures to try. Every model gets the same, so that they can be compared."""

    dimers: list[tuple[str, str]]
    #: By a name for messages.
    cells: dict[str, Atoms]
    #: Where the dynamics begin.
    start: Atoms
    crystal: Atoms | None
    notes: list[str]

    def run(self, subject: Subject, temperatures: Sequence[float], steps: int) -> Observations:
        """Run every test on one potential."""
        found = Observations()
        with np.errstate(all="ignore"):  # a failing model gives NaN, which the tests report
            for name, atoms in self.cells.items():
                scan_cell(subject, atoms, name, found)
            for pair in self.dimers:
                scan_dimer(subject, pair, found)
            run_dynamics(subject, self.start, temperatures, steps, found)
            if self.crystal:
                measure_properties(subject, self.crystal, found)
        return found


def plan_trial(data: Structures, crystal: Atoms | None = None) -> Trial:
    """Choose the structures from the data, which has to have some with two atoms or a cell.

    Args:
        crystal: The one whose properties are wanted. By default the data's most stable.
    """
    present, notes = data.composition() > 0, []
    together = present.T.astype(float) @ present
    pairs = list(combinations_with_replacement(range(len(data.elements)), 2))
    if len(pairs) > _MOST_DIMERS:
        notes.append(
            f"Of {len(pairs):,} pairs of elements, the {_MOST_DIMERS} commonest are tried."
        )
        pairs = sorted(sorted(pairs, key=lambda pair: -together[pair])[:_MOST_DIMERS])
    names = data.elements.tolist()

    systems = list(_ranked_systems(data))
    chosen = [frames[i] for frames in systems for i in sorted({0, len(frames) // 2})]
    cells = {_name(frame): frame.to_atoms() for frame in chosen}
    start = max((frames[0] for frames in systems), key=lambda frame: len(set(frame.symbols)))
    crystal = primitive_cell(crystal) if crystal else next(_crystals(systems), None)
    if crystal:
        cells = {f"the crystal {crystal.get_chemical_formula(empirical=True)}": crystal} | cells
    else:
        notes.append(
            "No crystal was found in the data, so there are no properties. Give --crystal."
        )
    dimers = [(names[a], names[b]) for a, b in pairs]
    return Trial(dimers, cells, repeated(start.to_atoms(), _DYNAMICS_CELL), crystal, notes)


def _ranked_systems(data: Structures) -> Iterator[Structures]:
    """Yield the frames of each of the commonest compositions, from the lowest energy up."""
    data = data.where(data.sizes <= max(_MOST_ATOMS, data.sizes.min()))
    formulas = formula_ids(data.composition())
    energies = np.where(data.has["energy"], data.energy / data.sizes, np.inf)
    for formula, _ in Counter(formulas.tolist()).most_common(_MOST_SYSTEMS):
        rows = np.flatnonzero(formulas == formula)
        rows = rows[energies[rows].argsort(kind="stable")]
        # The lowest energy of all may be a faulty frame's, or one in a hole of another model.
        first = next((k for k, i in enumerate(rows[:20]) if closeness(data[i].to_atoms()) > 0.6), 0)
        yield data.subset(rows[first:])


def _crystals(systems: Sequence[Structures]) -> Iterator[Atoms]:
    for frames in systems:
        periodic = (frame.to_atoms() for frame in frames if frame.pbc.all())
        for atoms in islice(filter(is_bulk, periodic), _CRYSTAL_TRIES):
            cell = primitive_cell(atoms, is_rattled=True) if len(atoms) <= _MOST_ATOMS else atoms
            if len(cell) <= _MOST_SITES:
                yield cell


def _name(frame: Frame) -> str:
    return f"{frame.formula} ({Path(frame.origin.file or 'data').name}[{frame.origin.index}])"
