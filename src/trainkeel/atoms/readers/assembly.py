"""A file's numbers to a `Frame`: the one place where units and signs are converted."""

import math
from collections.abc import Mapping

import numpy as np
from ase import units as ase_units

from trainkeel.atoms.config import Units
from trainkeel.atoms.readers.geometry import geometry_fault
from trainkeel.atoms.readers.ledger import Fault, Ledger
from trainkeel.atoms.structures import Frame
from trainkeel.base.findings import Origin

MAX_ATOMS = 1_000_000
_FACTORS = {
    "eV": 1.0,
    "meV": 1e-3,
    "Hartree": ase_units.Hartree,
    "Ry": ase_units.Rydberg,
    "kcal/mol": ase_units.kcal / ase_units.mol,
    "kJ/mol": ase_units.kJ / ase_units.mol,
    "Angstrom": 1.0,
    "Bohr": ase_units.Bohr,
    "nm": ase_units.nm,
    "eV/Angstrom^3": 1.0,
    "GPa": ase_units.GPa,
    "kbar": 1e3 * ase_units.bar,
    "bar": ase_units.bar,
}


def require_few_atoms(count: int) -> None:
    if count > MAX_ATOMS:
        message = f"The frame has {count:,} atoms, and the limit is {MAX_ATOMS:,}."
        raise Fault("frame-too-large", f"{message} Cut it up, or remove it.")


class Assembler:
    def __init__(self, units: Units, ledger: Ledger) -> None:
        self._ledger = ledger
        self._length = _FACTORS[units.length]
        energy = _FACTORS[units.energy]
        stress_sign = -1 if units.flip_stress else 1
        self._factors = {
            "energy": energy,
            "forces": energy / self._length * (-1 if units.flip_forces else 1),
            "virial": energy * stress_sign,
            "stress": _FACTORS[units.stress] * stress_sign,
        }

    def __call__(
        self,
        origin: Origin,
        symbols: np.ndarray,
        positions: np.ndarray,
        cell: np.ndarray,
        pbc: np.ndarray,
        labels: Mapping[str, np.ndarray],
    ) -> Frame:
        """Labels are flat float64 arrays of the right size. An unusable frame raises `Fault`."""
        require_few_atoms(len(symbols))
        positions, cell = _scaled(positions, self._length), _scaled(cell, self._length)
        bare = Frame(origin, symbols, positions, cell, pbc)
        if finding := geometry_fault(bare):
            raise Fault(finding.code, finding.message)
        given = {k: _scaled(v, self._factors[k]) for k, v in labels.items() if not is_blank(v)}
        if "energy" in labels and "energy" not in given:
            if not given:
                message = "The energy is NaN, and there is no other label. Remove the frame."
                raise Fault("nan-energy", message)
            message = "The energy is NaN, so only the frame's other labels are used."
            self._ledger.warn("nan-energy", message, origin)
        energy = float(given["energy"][0]) if "energy" in given else None
        forces = given["forces"].reshape(-1, 3) if "forces" in given else None
        virial = _virial(bare, given.get("stress"), given.get("virial"))
        return Frame(origin, symbols, positions, cell, pbc, energy, forces, virial)


def is_blank(values: np.ndarray) -> bool:
    """All NaN, which is how people write a label that they lack."""
    return math.isnan(values[0]) and bool(np.isnan(values).all())


def _scaled(values: np.ndarray, factor: float) -> np.ndarray:
    return values if factor == 1 else values * factor


def _virial(
    frame: Frame, stress: np.ndarray | None, virial: np.ndarray | None
) -> np.ndarray | None:
    if stress is None:
        return None if virial is None else virial.reshape(3, 3)
    if (volume := frame.volume) < 1e-9:
        message = "The frame has a stress but its cell has no volume. Add one or remove the other."
        raise Fault("stress-without-cell", message)
    derived = -volume * stress
    # A value that is not finite is passed on, whichever of the two holds it.
    if virial is None or not np.isfinite(derived).all():
        return derived.reshape(3, 3)
    if np.isfinite(virial).all():
        worst = np.abs(virial - derived).argmax()
        # Wide enough for a stress that was printed with five decimals.
        if abs(virial[worst] - derived[worst]) > 0.01 * np.abs(virial).max() + 1e-5 * volume:
            raise Fault(
                "stress-virial-mismatch",
                f"The virial has {virial[worst]:.6g} eV where -volume × stress is "
                f"{derived[worst]:.6g} eV. Choose one in data.keys, or declare data.units.stress.",
            )
    return virial.reshape(3, 3)
