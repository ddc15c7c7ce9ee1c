"""An ASE calculator for any of our potentials."""

import os
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from ase import Atoms
from ase.calculators import calculator
from ase.stress import full_3x3_to_voigt_6_stress

from trainkeel.atoms.checks.codes import CODES
from trainkeel.atoms.config import LabelKeys
from trainkeel.atoms.inference import Evaluator
from trainkeel.atoms.matching import UNDETERMINED, require_learnt
from trainkeel.atoms.neighbours.skin import SkinList
from trainkeel.atoms.nn.potential import Potential
from trainkeel.atoms.readers.log import Fault
from trainkeel.atoms.readers.rows.geometry import geometry_fault
from trainkeel.atoms.readers.rows.samples import SampleFinder
from trainkeel.atoms.structures import Frame, Structures
from trainkeel.base.devices import Device, choose_device
from trainkeel.base.errors import InputError
from trainkeel.base.findings import Finding, Origin, require_allowable
from trainkeel.registry.models import load

#: ASE's names for the results that depend on the reference energies.
ENERGIES = ("energy", "free_energy", "energies")
#: ASE's results by name, which it leaves untyped.
Results = dict[str, Any]


class Calculator(calculator.Calculator):
    """An ASE calculator that gives a potential's energy, forces and stress.

    Args:
        model: A potential, or any path that `trainkeel.load` takes.
        exact: Do without the lookup table that makes some models faster.
        allow: Codes of findings to override. Otherwise what the model never learnt is refused.
        device: Where to compute, as `train.device` names it. By default a path is loaded to `auto`,
            and a model stays where it is.

    Example:
        >>> from ase.build import bulk
        >>> atoms = bulk("Cu", cubic=True)
        >>> atoms.calc = Calculator("runs/alloy")
        >>> atoms.get_forces().shape
        (4, 3)
    """

    implemented_properties = ["energy", "free_energy", "energies", "forces", "stress"]  # noqa: RUF012

    def __init__(
        self,
        model: Potential | str | os.PathLike[str],
        *,
        exact: bool = False,
        allow: str | Sequence[str] = (),
        device: Device | None = None,
    ) -> None:
        super().__init__()
        self._allow = [allow] if isinstance(allow, str) else list(allow)
        require_allowable(self._allow, CODES)
        loaded = load(model) if isinstance(model, str | os.PathLike) else model
        if not isinstance(loaded, Potential):
            name = type(model).__name__ if loaded is model else model
            raise InputError(f"{name} is no potential, so it has no forces. Use trainkeel.predict.")
        loaded.require_one_head("the model" if loaded is model else str(model))
        if device or loaded is not model:
            loaded.to(choose_device(device or "auto"))
        self.model = loaded
        self._evaluate = Evaluator(self.model, exact)
        self._neighbours = SkinList(self.model.config.reach)
        self._inputs = SampleFinder(LabelKeys(**loaded.record.data.get("keys", {})), False, [])
        # These hold while the atoms are of the same elements, and are slow to compute.
        self._symbols = np.array([], dtype=str)
        self._origin = Origin(None, "")
        self._undetermined: list[Finding] = []

    def check_state(self, atoms: Atoms, tol: float = 1e-15) -> list[str]:
        """List what has changed since the last call. ASE itself would not notice another state."""
        changes = super().check_state(atoms, tol)
        if self.atoms is not None:
            before, now = (self._stated(each) for each in (self.atoms, atoms))
            changes += [key for key in now if not np.array_equal(before[key], now[key])]
        return changes

    def _stated(self, atoms: Atoms) -> dict[str, Any]:
        """Find the values of the model's other inputs, such as `fparam`, in `info` or `arrays`."""
        return {key: atoms.info.get(key, atoms.arrays.get(key)) for key in self._inputs.input_keys}

    def calculate(
        self,
        atoms: Atoms | None = None,
        properties: Sequence[str] = ("energy",),
        system_changes: Sequence[str] = tuple(calculator.all_changes),
    ) -> None:
        super().calculate(atoms, properties, system_changes)
        assert self.atoms is not None
        frame = Frame.from_atoms(self.atoms, self._origin)
        is_new = not np.array_equal(frame.symbols, self._symbols)
        if is_new:
            frame = replace(frame, origin=Origin(None, self.atoms.get_chemical_formula()))
        if fault := geometry_fault(frame):
            raise InputError(f"{frame.origin}: {fault}")
        if stated := self._stated(self.atoms):
            try:
                frame = replace(frame, **self._inputs.inputs(stated, len(frame)))
            except Fault as missing:
                raise InputError(
                    f"{frame.origin}, in atoms.info or atoms.arrays: {missing}"
                ) from None
        if is_new:
            alone = Structures([replace(frame, origin=Origin(None, 0))])
            self._undetermined = require_learnt(self.model, alone, self._allow)
            self._symbols, self._origin = frame.symbols, frame.origin
        if self._undetermined and not set(properties).isdisjoint(ENERGIES):
            raise InputError(
                f"{self._undetermined[0].message}. Forces, and differences between structures of "
                f"this composition, are valid: for those, give allow={UNDETERMINED!r}."
            )
        predicted = self._evaluate(frame, self._neighbours)
        self.results = ase_results(frame, predicted, with_energy=not self._undetermined)


def ase_results(frame: Frame, predicted: dict[str, np.ndarray], with_energy: bool) -> Results:
    """Put a prediction into ASE's conventions. There is a stress only where there is a volume."""
    results: Results = {"forces": predicted["forces"]}
    if with_energy:
        energy = float(predicted["energy"])
        results |= {"energy": energy, "free_energy": energy, "energies": predicted["energies"]}
    if frame.volume > 0:
        results["stress"] = full_3x3_to_voigt_6_stress(-predicted["virial"] / frame.volume)
    return results
