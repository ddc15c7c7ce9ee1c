"""Rows to frames: the one way that ASE's files and all tables take."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from numbers import Real

import numpy as np
from ase import Atoms

from trainkeel.atoms.config import DataConfig, Units
from trainkeel.atoms.readers.assembly import Assembler
from trainkeel.atoms.readers.keys import Entries, Row
from trainkeel.atoms.readers.labels import LabelFinder
from trainkeel.atoms.readers.ledger import Fault, Ledger
from trainkeel.atoms.readers.samples import SampleFinder
from trainkeel.atoms.readers.sites import require_order
from trainkeel.atoms.structures import Frame


def frames_of(
    rows: Iterable[Row | Fault],
    config: DataConfig,
    ledger: Ledger,
    samples: SampleFinder,
    labels: bool,
    *,
    vasp: bool = False,
) -> Iterator[tuple[Frame, Atoms]]:
    """The usable rows of one file. With `vasp` it is VASP's own output, whose units are known."""
    units = Units() if vasp else config.units
    assemble = Assembler(units, ledger)
    finder = LabelFinder(config.keys, units, ledger) if labels and not config.keys.targets else None
    for row in rows:
        origin = ledger.next_origin()
        try:
            if isinstance(row, Fault):
                raise row
            atoms, entries = row.atoms, Entries(row)
            for site, shares in _occupancies(atoms):
                require_order(site, shares)
            if (fields := samples(row, entries, ledger, origin)) is None:
                continue
            found: dict[str, np.ndarray] | None = {}
            if finder and len(atoms):
                by_vasp = vasp or getattr(atoms.calc, "name", None) == "vasp"
                found = finder(entries, len(atoms), fields["group"], vasp=by_vasp)
            if found is None:
                continue
            symbols = np.array(atoms.get_chemical_symbols(), dtype=str)
            frame = assemble(origin, symbols, atoms.positions, atoms.cell.array, atoms.pbc, found)
        except Fault as fault:
            ledger.error(fault, origin)
        else:
            _keep_scalars(row)
            yield replace(frame, **fields), atoms
    if finder:
        finder.close()


def _occupancies(atoms: Atoms) -> list[tuple[str, dict]]:
    """Of a CIF's shared site, ASE keeps one atom and leaves a note."""
    note = atoms.info.get("occupancy")
    sites = note.items() if isinstance(note, dict) else ()
    return [(site, shares) for site, shares in sites if isinstance(shares, dict)]


def _keep_scalars(row: Row) -> None:
    for key, value in row.columns.items():
        if isinstance(value, str):  # a line break would end an XYZ file's comment
            row.atoms.info[key] = " ".join(value.split())
        elif isinstance(value, Real | np.bool_):
            row.atoms.info[key] = value
