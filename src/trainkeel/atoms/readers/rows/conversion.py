"""Bringing a frame and its labels to eV and Å. Only here are units and signs converted."""

from collections.abc import Hashable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from trainkeel.atoms.config import Units
from trainkeel.atoms.readers.log import Fault, ReadLog
from trainkeel.atoms.readers.rows.geometry import geometry_fault, require_few_atoms
from trainkeel.atoms.readers.rows.keys import is_blank
from trainkeel.atoms.readers.rows.labels import Labels
from trainkeel.atoms.readers.rows.stated_units import UNSETTLED
from trainkeel.atoms.structures import Frame
from trainkeel.atoms.units import Declaration, FileSelector, general_units
from trainkeel.base.findings import as_flags

_DENSEST = 3.0  # Å³ an atom; diamond has 5.7
_UNSETTLED = (
    "It names a unit style of LAMMPS, so its stress may be in bar or atm, or in eV/Å³. Say which "
    "with a key such as stress_unit=bar, or in data.units.files."
)


class UnitConverter:
    """Converts the frames of one file to eV and Å, as `data.units` declares."""

    def __init__(self, units: Units, file_format: str, log: ReadLog) -> None:
        self._units, self._format, self._log = units, file_format, log
        selectors = ((FileSelector.of_file(key, log.file), v) for key, v in units.files.items())
        self._overrides = [(s, v.model_dump(exclude_none=True)) for s, v in selectors if s]
        self._overrides.sort(key=lambda pair: not pair[0].is_whole)  # so that single frames win
        self._known: dict[Hashable, tuple[Declaration, dict[str, float]]] = {}

    @np.errstate(all="ignore")  # numbers that are not finite get findings of their own
    def convert(
        self,
        frame: Frame,
        labels: Labels,
        geometry_format: str | None = None,
        stated: Mapping[str, Any] | None = None,
    ) -> Frame:
        """Convert a frame and attach its labels, or raise a `Fault` if it is unusable.

        Args:
            frame: A frame with no labels, in the file's units.
            geometry_format: The format of a table's structure, which may differ from the file's.
            stated: The units that the file states. Only `data.units.files` overrides them.
        """
        require_few_atoms(len(frame))
        declared, factors = self._declaration(frame, geometry_format or self._format, stated or {})
        if "forces" in labels and stated:
            self._require_force_unit(declared, stated)
        if (length := factors["length"]) != 1:
            frame = replace(frame, positions=frame.positions * length, cell=frame.cell * length)
        if declared.rename:
            names = [declared.rename.get(name, name) for name in frame.symbols.tolist()]
            frame = replace(frame, symbols=np.array(names))
        if fault := geometry_fault(frame):
            tiny = fault.code == "tiny-cell" and declared.length == "Angstrom" and frame.pbc.all()
            self._log.in_nm += bool(tiny and 1000 * frame.volume / len(frame) > _DENSEST)
            raise fault
        if not labels:
            return frame
        if declared.energies == "ignore":
            labels = {label: values for label, values in labels.items() if label != "energy"}
        if declared.stress_kind and len(named := labels.keys() & {"stress", "virial"}) == 1:
            labels = {declared.stress_kind if k in named else k: v for k, v in labels.items()}
        given = {k: v * factors[k] for k, v in labels.items() if not is_blank(v)}
        if "energy" in labels and "energy" not in given:
            if not given:
                message = "The energy is NaN, and there is no other label. Remove the frame."
                raise Fault("nan-energy", message)
            message = "The energy is NaN, so only the frame's other labels are used."
            self._log.add("warning", "nan-energy", message, frame.origin)
        energy = _total(float(given["energy"][0]), frame, declared) if "energy" in given else None
        forces = given["forces"].reshape(-1, 3) if "forces" in given else None
        return replace(frame, energy=energy, forces=forces, virial=_virial(frame, given))

    def _declaration(
        self, frame: Frame, geometry: str, stated: Mapping[str, Any]
    ) -> tuple[Declaration, dict[str, float]]:
        """Work out the units of a frame, and their factors."""
        selected = tuple(s.selects(frame.origin.index, frame.kind) for s, _ in self._overrides)
        if (key := (selected, geometry, *stated.items())) not in self._known:
            labels = geometry if geometry == "atoms" else self._format
            general = general_units(self._units, labels, geometry)
            values = general | {name: unit for name, unit in stated.items() if unit != UNSETTLED}
            self._log.has_own_units |= bool(stated)
            if passed_over := [name for name, value in general.items() if values[name] != value]:
                message = f"It has units of its own, so data.units.{passed_over[0]} is not applied."
                self._log.say_once("units-not-applied", message)
            self._log.formats.update((labels, geometry))
            self._log.units = dict(values)
            for (selector, override), applies in zip(self._overrides, selected, strict=True):
                values |= override if applies else {}
                self._log.units |= override if selector.is_whole else {}
            if stated.get("stress") == UNSETTLED and "stress" not in values:
                raise Fault("bad-value", _UNSETTLED)
            declaration = Declaration(**values)
            self._known[key] = declaration, declaration.factors()
        return self._known[key]

    def _require_force_unit(self, declared: Declaration, stated: Mapping[str, Any]) -> None:
        """Beside energies in Hartree, forces may be per Bohr or per Å, or still be in eV/Å."""
        energy = declared.energy
        is_only_stated = energy == stated.get("energy") and energy not in ("eV", self._units.energy)
        has_length = "length" in stated or declared.length != "Angstrom"
        if is_only_stated and declared.forces == "energy/length" and not has_length:
            example = "Ry/Bohr" if energy == "Ry" else f"{energy}/Angstrom"
            raise Fault(
                "bad-value",
                f"The energy is stated to be in {energy}, but the forces have no unit. Give "
                f"theirs, as in {as_flags({'data.units.forces': example})}.",
            )


def _total(energy: float, frame: Frame, declared: Declaration) -> float:
    """Turn the file's energy into the frame's total energy, with any declared shift."""
    if declared.energies == "per_atom":
        energy *= len(frame)
    if isinstance(declared.shift, dict):
        return energy + sum(declared.shift.get(name, 0.0) for name in frame.symbols.tolist())
    return energy + declared.shift * len(frame) if declared.shift else energy


def _virial(frame: Frame, labels: Mapping[str, np.ndarray]) -> np.ndarray | None:
    """Give the virial, (3, 3) in eV. If there is a stress as well, the two have to agree."""
    stress, virial = labels.get("stress"), labels.get("virial")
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
