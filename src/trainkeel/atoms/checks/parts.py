"""The frames of one file, and what they are measured to show."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from trainkeel.atoms.checks.bonds import Bonds
from trainkeel.atoms.checks.levels import Levels
from trainkeel.atoms.checks.survey import Survey, typical
from trainkeel.atoms.checks.witnesses import Change
from trainkeel.atoms.checks.work import Ratio, Steps
from trainkeel.atoms.units import Declaration


@dataclass(frozen=True, eq=False)
class Part:
    """One file, or several small ones. Each measurement is of a bounded sample, and made once."""

    survey: Survey
    frames: np.ndarray
    #: Those that are fit to be measured.
    sample: np.ndarray
    declared: Declaration
    #: What has been found wrong with that so far.
    change: Change

    @classmethod
    def of(cls, survey: Survey, frames: np.ndarray) -> "Part":
        # Another unit can make most of the frames look faulty, and then those are the evidence.
        sound, data = frames[survey.sound[frames]], survey.data
        sample = sound if 2 * len(sound) > len(frames) else frames[survey.finite[frames]]
        values = data.read_as["files"].get(data.origin(frames[0]).file or "", {})
        return cls(survey, frames, sample, Declaration(**values), {})

    def changed(self, change: Change) -> "Part":
        return replace(self, change={**self.change, **change})

    def corrections(self, change: Change) -> dict[str, float]:
        """The factors by which a further change would leave the length and the labels as read."""
        after = replace(self.declared, **{**self.change, **change}).factors()
        factors = {name: after[name] / before for name, before in self._factors.items()}
        if self.gave_stress:
            factors["virial"] = factors["stress"] * factors["length"] ** 3
        return factors

    def total_correction(self, change: Change, atoms: float) -> float:
        """The same for the total energy of so many atoms."""
        after = {**self.change, **change}.get("energies", self.declared.energies)
        power = (after == "per_atom") - (self.declared.energies == "per_atom")
        return self.corrections(change)["energy"] * atoms**power

    @cached_property
    def files(self) -> list[str]:
        data = self.survey.data
        return [data.files[k] or "" for k in np.unique(data.file_index[self.frames]).tolist()]

    @cached_property
    def gave_stress(self) -> bool:
        """A virial has the unit of the energy, and a stress has one of its own."""
        return self.files[0] in self.survey.data.read_as["stresses"]

    @cached_property
    def bonds(self) -> Bonds | None:
        return Bonds.sample(self.survey, self.sample, self.corrections({})["length"])

    @cached_property
    def steps(self) -> Steps:
        return Steps.sample(self.survey, self.sample, self.corrections({})["length"])

    @cached_property
    def work(self) -> Ratio | None:
        return self.steps.of_forces()

    @cached_property
    def levels(self) -> Levels | None:
        bond = typical(self.bonds.length) if self.bonds else np.inf
        return Levels.of(self.survey, self.sample, self.corrections({})["length"], bond)

    @cached_property
    def _factors(self) -> dict[str, float]:
        return self.declared.factors()
