"""The contents of a table's cell: a structure in some form, a nested record, or a plain value.

pymatgen's dictionary of a Structure or a Molecule is read without pymatgen.
"""

import re
from collections.abc import Mapping
from os import PathLike
from typing import Any

import numpy as np
from ase import Atoms
from ase.constraints import FixScaled

from trainkeel.atoms.readers.log import BrokenFrame, Fault, parsing
from trainkeel.atoms.readers.rows.geometry import require_ordered
from trainkeel.atoms.readers.tables.array_columns import NUMBERS, position_keys
from trainkeel.atoms.readers.texts.structure_text import text_format

_MAX_DEPTH = 16
_PLAIN = (str, float, int, list, np.ndarray, np.generic, Atoms)
STRUCTURE_NAMES = ("structure", "structures", "molecule", "molecules", "atoms")
FILE_COLUMNS = ("file", "filename", "file_name", "path")
_STRUCTURE_FILE = re.compile(
    r"(?:\.(?:cif|vasp|poscar|xyz|extxyz)|(?<![^/\\._-])(?-i:POSCAR|CONTCAR)[^/\\\s]*)"
    r"(?:\.(?:gz|bz2|xz))?\Z",
    re.IGNORECASE,
)
_PRINTED = re.compile(r"""\s*\{.*?["']sites["']\s*:""", re.DOTALL)
_SCALARS = {str, float, int, bool, list, type(None)}
_SAME_PLACE = 0.05  # Å, which allows for fractions with three decimals


def is_structure(value: object) -> bool:
    """Tell whether a `plain` value is a structure. A dictionary may be printed, as in CSV."""
    if isinstance(value, str):
        is_text = "\n" in value and (text_format(value.lstrip()) or text_format(value))
        return bool(is_text or _PRINTED.match(value))
    return isinstance(value, Atoms) or has_sites(value)


def is_file_name(value: object) -> bool:
    """Tell whether a value is the name of a CIF, POSCAR or XYZ file."""
    return isinstance(value, str) and "\n" not in value and bool(_STRUCTURE_FILE.search(value))


def holds_structure(value: object) -> bool:
    """Tell whether a value is a structure or a file's name, or a record with one of those."""
    try:
        columns = flatten({"": value})
    except Fault:
        return False
    whole = any(is_structure(cell) or is_file_name(cell) for cell in columns.values())
    return whole or bool(position_keys(columns))


def is_record(value: object) -> bool:
    """Tell whether a value is a whole row: a structure with other values beside it."""
    return isinstance(value, dict) and not has_sites(value) and holds_structure(value)


def plain(value: Any) -> Any:
    """Convert pymatgen's, pandas' and torch's objects to dictionaries, lists and None."""
    if isinstance(value, np.ndarray) and value.dtype == object and value.ndim == 1:
        return [plain(item) for item in value]  # pandas' form of a nested list from Parquet
    if value is None or isinstance(value, _PLAIN):
        return value
    if isinstance(value, dict) and not hasattr(value, "as_dict"):
        return unwrap_array(value)
    if isinstance(value, PathLike):
        return str(value)
    if type(value).__name__ in ("NAType", "NaTType"):
        return None
    with parsing(f"A {type(value).__name__} cannot be read", "Build it again."):
        if hasattr(value, "as_dict"):
            state = getattr(value, "state", None)  # users set it, and as_dict drops it
            return {**value.as_dict(), **({} if state is None else {"state": state})}
        if isinstance(value, Mapping):
            return dict(value)
        return value.tolist() if hasattr(value, "tolist") else value


def unwrap_array(value: Any) -> Any:
    """Convert an array that monty's `dumpfn` wrote to a list. Any other value is unchanged."""
    packed = isinstance(value, dict) and value.get("@module") == "numpy"
    return value.get("data") if packed else value


def flatten(record: Mapping, prefix: str = "", depth: int = 0) -> dict[str, Any]:
    """Give each value of a nested record under its dotted key. A structure stays whole."""
    if depth > _MAX_DEPTH:
        raise BrokenFrame(f"The row is nested over {_MAX_DEPTH} deep. Flatten it.")
    flat: dict[str, Any] = {}
    for name, cell in record.items():
        if (key := str(name)).startswith("@"):  # pymatgen's notes of class and version
            continue
        if type(cell) in _SCALARS:
            flat[prefix + key] = cell
            continue
        value = plain(cell)
        if isinstance(value, dict) and not has_sites(value):
            flat |= flatten(value, f"{prefix}{key}.", depth + 1)
        else:
            flat[prefix + key] = value
    return flat


def has_sites(value: object) -> bool:
    """Tell whether a value is pymatgen's dictionary of a structure."""
    # Not any Mapping: pymatgen's Composition is one, and raises for a key that is no element.
    if not (isinstance(value, dict) and "sites" in value):
        return False
    # A row's own `sites` may be a count, a list of indices or a whole structure.
    is_list = isinstance(sites := value["sites"], list | tuple | np.ndarray) and np.iterable(sites)
    return "lattice" in value or (is_list and all(isinstance(s, dict) for s in sites[:1]))


def from_sites(structure: Mapping[str, Any]) -> tuple[Atoms, dict[str, Any]]:
    """Build the atoms, with site properties as arrays, and give the dictionary's other keys."""
    with parsing("The pymatgen dictionary cannot be read", "Export it again.", "it has no {}"):
        sites = structure["sites"]
        atoms = _geometry(sites, structure.get("lattice"))
        rest = {key: v for key, v in structure.items() if key not in ("sites", "lattice")}
        if structure.get("lattice") is not None and _is_formal(rest.get("charge"), sites):
            del rest["charge"]
        properties = [site.get("properties") or {} for site in sites]
        for name in dict.fromkeys(name for site in properties for name in site):
            values = [site[name] for site in properties if site.get(name) is not None]
            if name not in atoms.arrays and (array := _per_atom(values, len(atoms))) is not None:
                atoms.arrays[name] = array
            else:  # if these are the forces, the label finder says what is wrong with them
                rest[f"sites.{name}"] = values or None
        if (free := atoms.arrays.get("selective_dynamics")) is not None and free.shape[1:] == (3,):
            fixed = atoms.arrays.pop("selective_dynamics") == 0
            atoms.constraints = [FixScaled(i, fixed[i]) for i in np.flatnonzero(fixed.any(axis=1))]
    return atoms, rest


def _is_formal(charge: object, sites: list[Any]) -> bool:
    """Tell whether a crystal's charge is the sum of its oxidation states.

    pymatgen writes that sum unless a charge was set, and guessed states need not add up to 0.
    """
    species = [kind for site in sites for kind in site["species"]] if charge else []
    total = sum((kind.get("oxidation_state") or 0) * kind.get("occu", 1) for kind in species)
    return bool(total) and isinstance(charge, int | float) and abs(charge - total) < 1e-6


def _geometry(sites: list[Any], lattice: Any) -> Atoms:
    numbers = [_element(i, site["species"]) for i, site in enumerate(sites)]
    if lattice is None:
        if any("lattice" in site for site in sites):
            raise ValueError("it is a list of periodic sites, and no whole structure")
        return Atoms(numbers=numbers, positions=_vectors([site["xyz"] for site in sites]))
    cell = _vectors(plain(lattice["matrix"])).reshape(3, 3)
    pbc = [True] * 3 if lattice.get("pbc") is None else lattice["pbc"]
    if len(pbc) != 3 or not all(flag in (0, 1) for flag in pbc):
        raise ValueError(f"pbc is {pbc!r} in place of three of true and false")
    return Atoms(numbers=numbers, positions=_positions(sites, cell), cell=cell, pbc=pbc)


@np.errstate(all="ignore")  # the coordinates are checked later
def _positions(sites: list[Any], cell: np.ndarray) -> np.ndarray:
    """Give the positions, (n_atoms, 3), from `abc` as pymatgen does. Any `xyz` has to agree."""
    abc, xyz = [site.get("abc") for site in sites], [site.get("xyz") for site in sites]
    if any(place is None for place in abc):
        return _vectors([site["xyz"] for site in sites])
    positions = _vectors(abc) @ cell
    if all(place is not None for place in xyz):
        gaps = _vectors(xyz) - positions
        if (np.abs(gaps) > _SAME_PLACE).any():
            gaps -= np.rint(gaps @ np.linalg.pinv(cell)) @ cell  # one of them may be wrapped
            if (gap := np.linalg.norm(gaps, axis=1)).max() > 2 * _SAME_PLACE:
                raise ValueError(f"abc and xyz of site {gap.argmax()} are {gap.max():.2g} Å apart")
    return positions


def _element(site: int, species: list[Any]) -> int:
    """Give a site's atomic number. Fe²⁺ and Fe³⁺ on one site are iron, whatever their spins."""
    if len(species) == 1 and species[0].get("occu") == 1 and species[0]["element"] in NUMBERS:
        return NUMBERS[species[0]["element"]]  # nearly every site, so it has to be quick
    shares: dict[str, float] = {}
    for kind in species:
        shares[kind["element"]] = shares.get(kind["element"], 0) + float(kind.get("occu", 1))
    if list(shares.values()) != [1]:
        require_ordered(site, shares)
    (name,) = shares
    if name not in NUMBERS:
        raise ValueError(f"site {site} holds {name!r:.20}, which is no element")
    return NUMBERS[name]


def _vectors(rows: Any) -> np.ndarray:
    return np.array(rows, dtype=float).reshape(len(rows), 3)


def _per_atom(values: list[Any], atoms: int) -> np.ndarray | None:
    """Stack a site property, or return None unless it is numeric and every atom has it."""
    try:
        array = np.array([v["data"] if isinstance(v, dict) else v for v in values])
    except (KeyError, ValueError):
        return None
    return array if len(array) == atoms and array.ndim < 3 and array.dtype.kind in "biuf" else None
