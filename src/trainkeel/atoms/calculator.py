"""An ASE calculator for any of our potentials."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from ase import Atoms
from ase.calculators import calculator
from ase.stress import full_3x3_to_voigt_6_stress

from trainkeel.atoms.checks.codes import CODES
from trainkeel.atoms.config import LabelKeys
from trainkeel.atoms.inference import Evaluator, PotentialSource, open_potential
from trainkeel.atoms.matching import UNDETERMINED, require_learnt
from trainkeel.atoms.neighbours.skin import SkinList
from trainkeel.atoms.nn.potential import Potential
from trainkeel.atoms.readers.log import Fault
from trainkeel.atoms.readers.rows.geometry import geometry_fault
from trainkeel.atoms.readers.rows.samples import SampleFinder
from trainkeel.atoms.structures import Frame, Structures
from trainkeel.base.devices import Device
from trainkeel.base.errors import InputError
from trainkeel.base.findings import Finding, Origin, require_allowable
from trainkeel.registry.ensembles import mean_and_spread, members_of

#: ASE's names for the results that depend on the reference energies.
ENERGIES = ("energy", "free_energy", "energies")
#: ASE's results by name, which it leaves untyped.
Results = dict[str, Any]


class Calculator(calculator.Calculator):
    """An ASE calculator that gives a potential's energy, forces and stress, also for each atom.

    Several potentials are a committee. It gives their mean, and `results` also has their standard
    deviations, as `energy_std`, `forces_std` and so on.

    Args:
        model: A potential or any path that `trainkeel.load` takes, a list of these, or an
            ensemble's folder.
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

    implemented_properties = [*ENERGIES, "forces", "stress", "stresses"]  # noqa: RUF012

    def __init__(
        self,
        model: PotentialSource | Sequence[PotentialSource],
        *,
        exact: bool = False,
        allow: str | Sequence[str] = (),
        device: Device | None = None,
    ) -> None:
        super().__init__()
        self.models = [open_potential(source, device) for source in members_of(model)]
        self.model = self.models[0]
        self._members = [Member(each, exact, allow) for each in self.models]

    def check_state(self, atoms: Atoms, tol: float = 1e-15) -> list[str]:
        """List what has changed since the last call. ASE itself would not notice another state."""
        changes = super().check_state(atoms, tol)
        if self.atoms is not None:
            before, now = (self._stated(each) for each in (self.atoms, atoms))
            changes += [key for key in now if not np.array_equal(before[key], now[key])]
        return changes

    def _stated(self, atoms: Atoms) -> dict[str, Any]:
        """Find the values of the models' other inputs, such as `fparam`, in `info` or `arrays`."""
        keys = (key for member in self._members for key in member.input_keys)
        return {key: atoms.info.get(key, atoms.arrays.get(key)) for key in keys}

    def calculate(
        self,
        atoms: Atoms | None = None,
        properties: Sequence[str] = ("energy",),
        system_changes: Sequence[str] = tuple(calculator.all_changes),
    ) -> None:
        super().calculate(atoms, properties, system_changes)
        assert self.atoms is not None
        frame, stated = Frame.from_atoms(self.atoms, Origin(None, 0)), self._stated(self.atoms)
        each = [member.results(frame, stated, properties) for member in self._members]
        self.results = mean_and_spread(each)


class Member:
    """One potential in a simulation. It refuses a structure of which it has learnt too little."""

    def __init__(self, model: Potential, exact: bool, allow: str | Sequence[str]) -> None:
        self._allow = [allow] if isinstance(allow, str) else list(allow)
        require_allowable(self._allow, CODES)
        self._model, self.evaluate = model, Evaluator(model, exact)
        self._neighbours = SkinList(model.config.reach)
        self._inputs = SampleFinder(LabelKeys(**model.record.data.get("keys", {})), False, [])
        #: The names of the model's other inputs, such as `fparam`.
        self.input_keys = self._inputs.input_keys
        #: What is slow to work out of a list of elements: its name, and whether it has an energy.
        self._known: dict[bytes, tuple[Origin, list[Finding]]] = {}

    def admit(self, frame: Frame, stated: dict[str, Any], needs_energy: bool) -> tuple[Frame, bool]:
        """Give a frame its name and its other inputs, and tell whether its energy is known."""
        key = frame.symbols.tobytes()
        origin, undetermined = self._known.get(key) or (Origin(None, frame.formula), None)
        if fault := geometry_fault(frame):
            raise InputError(f"{origin}: {fault}")
        try:
            inputs = self._inputs.inputs(stated, len(frame)) if self.input_keys else {}
        except Fault as missing:
            raise InputError(f"{origin}, in atoms.info or atoms.arrays: {missing}") from None
        frame = replace(frame, **inputs)
        if undetermined is None:
            undetermined = require_learnt(self._model, Structures([frame]), self._allow)
            if len(self._known) > 4096:  # a search may try new elements without end
                self._known.clear()
            self._known[key] = origin, undetermined
        if undetermined and needs_energy:
            raise InputError(
                f"{undetermined[0].message}. Forces, and differences between structures of "
                f"this composition, are valid: for those, give allow={UNDETERMINED!r}."
            )
        return replace(frame, origin=origin), not undetermined

    def results(self, frame: Frame, stated: dict[str, Any], properties: Sequence[str]) -> Results:
        """Compute ASE's results, with the atoms' own stresses only if they are asked for."""
        frame, has_energy = self.admit(frame, stated, not set(properties).isdisjoint(ENERGIES))
        results = ase_results(frame, self.evaluate(frame, self._neighbours), has_energy)
        if "stresses" in properties and frame.volume > 0:
            results["stresses"] = self._stresses(frame)
        return results

    def _stresses(self, frame: Frame) -> np.ndarray:
        """Give each end of a pair half of its part in the stress, as LAMMPS does."""
        pairs, stresses = self._neighbours(frame), np.zeros((len(frame), 3, 3))
        _, gradient = self.evaluate.pair_terms(frame, pairs)
        halves = pairs.vectors(frame)[:, :, None] * gradient[:, None, :] / (2 * frame.volume)
        for ends in (pairs.centre, pairs.neighbour):
            np.add.at(stresses, ends, halves)
        return full_3x3_to_voigt_6_stress(stresses)


def ase_results(frame: Frame, predicted: dict[str, np.ndarray], with_energy: bool) -> Results:
    """Put a prediction into ASE's conventions. There is a stress only where there is a volume."""
    results: Results = {"forces": predicted["forces"]}
    if with_energy:
        energy = float(predicted["energy"])
        results |= {"energy": energy, "free_energy": energy, "energies": predicted["energies"]}
    if frame.volume > 0:
        results["stress"] = full_3x3_to_voigt_6_stress(-predicted["virial"] / frame.volume)
    return results
