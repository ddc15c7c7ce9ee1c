"""Any of our potentials in ASE."""

import os
from collections.abc import Sequence
from importlib import import_module

from ase import Atoms
from ase.calculators import calculator
from ase.stress import full_3x3_to_voigt_6_stress

from trainkeel.atoms.inference import Evaluator
from trainkeel.atoms.models.potential import Potential
from trainkeel.atoms.readers import geometry_fault
from trainkeel.atoms.skin import SkinList
from trainkeel.atoms.structures import Frame
from trainkeel.base.errors import InputError
from trainkeel.base.findings import Origin


class Calculator(calculator.Calculator):
    """`model` is a potential, or anything that `trainkeel.load` takes.

    A DeepPot's embedding is read from a table, made here, unless `exact` is set.
    """

    implemented_properties = ["energy", "free_energy", "energies", "forces", "stress"]  # noqa: RUF012

    def __init__(self, model: Potential | str | os.PathLike[str], *, exact: bool = False) -> None:
        super().__init__()
        # Through the package's front door, as the readers of other tools' files sit above us.
        is_path = isinstance(model, str | os.PathLike)
        self.model: Potential = import_module("trainkeel").load(model) if is_path else model  # type: ignore[assignment]
        if not isinstance(self.model, Potential):
            name = model if is_path else type(model).__name__
            raise InputError(f"{name} is no potential, so it has no forces. Use trainkeel.predict.")
        self._evaluate = Evaluator(self.model, exact)
        self._neighbours = SkinList(self.model.config.reach)
        self._origin: Origin | None = None

    def calculate(
        self,
        atoms: Atoms | None = None,
        properties: Sequence[str] = ("energy",),
        system_changes: Sequence[str] = tuple(calculator.all_changes),
    ) -> None:
        super().calculate(atoms, properties, system_changes)
        assert self.atoms is not None
        if self._origin is None or "numbers" in system_changes:  # a formula is slow to write
            self._origin = Origin(None, self.atoms.get_chemical_formula())
        frame = Frame.from_atoms(self.atoms, self._origin)
        if fault := geometry_fault(frame):
            raise InputError(f"{frame.origin}: {fault.message}")
        self.results = ase_results(frame, self._evaluate(frame, self._neighbours))


def ase_results(frame: Frame, predicted: dict) -> dict:
    """A prediction in ASE's conventions. There is a stress only where there is a volume."""
    energy = float(predicted["energy"])
    results = {"energy": energy, "free_energy": energy}
    results |= {name: predicted[name] for name in ("energies", "forces")}
    if frame.volume > 0:
        results["stress"] = full_3x3_to_voigt_6_stress(-predicted["virial"] / frame.volume)
    return results
