"""The frames of one file, and what they are measured to show."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from trainkeel.atoms.checks.bonds import Bonds
from trainkeel.atoms.checks.fit_witnesses import fit_witnesses
from trainkeel.atoms.checks.levels import Levels
from trainkeel.atoms.checks.pair_fit import PairFit
from trainkeel.atoms.checks.plausibility import bond_lengths, force_sizes, stress_sizes
from trainkeel.atoms.checks.survey import Survey, end_to_end, typical
from trainkeel.atoms.checks.witnesses import CERTAIN, Witness
from trainkeel.atoms.checks.work import work_witnesses
from trainkeel.atoms.units import LENGTHS, Declaration

_GLANCE, _CLOSE_LOOK = (5, 12), (12, 40)  # the fewest and the most frames to measure
_GLANCED_STEPS = 6
_GLANCED_ATOMS = 300
_STUDIED_ATOMS = 8000
_MOST_SORTED = 1000
_NOISE = 1e-5  # of a force
_ODD = 2.5  # the factor by which a glance must be off to earn a close look


@dataclass(frozen=True, eq=False)
class Part:
    """One file, or several small ones. Each measurement is of a bounded sample, and made once."""

    survey: Survey
    frames: np.ndarray
    #: Those that are fit to be measured.
    sample: np.ndarray
    declared: Declaration
    #: The unit that its lengths are taken to be in.
    length: str
    #: A glance, which is all that right data costs, is too little to refuse a file on.
    closely: bool = False

    @classmethod
    def of(cls, survey: Survey, frames: np.ndarray) -> "Part":
        # Another unit can make most of the frames look faulty, and then those are the evidence.
        sound, data = frames[survey.sound[frames]], survey.data
        sample = sound if 2 * len(sound) > len(frames) else frames[survey.finite[frames]]
        declared = Declaration(**data.read_as["files"].get(data.origin(frames[0]).file or "", {}))
        return cls(survey, frames, sample, declared, declared.length)

    @cached_property
    def studied(self) -> "Part":
        whole = self.closely or len(self.sample) <= min(self._effort, _GLANCED_STEPS)
        return self if whole else replace(self, closely=True)

    @cached_property
    def files(self) -> list[str]:
        data = self.survey.data
        return [data.files[k] or "" for k in np.unique(data.file_index[self.frames]).tolist()]

    @cached_property
    def stress_kind(self) -> str:
        """What the name of its key says. A virial has the unit of the energy."""
        return "stress" if self.files[0] in self.survey.data.read_as["stresses"] else "virial"

    def has(self, label: str) -> bool:
        return bool(self.survey.has[label][self.frames].any())

    @property
    def scale(self) -> float:
        """What its lengths, as they were read, are to be multiplied by."""
        return LENGTHS[self.length] / LENGTHS[self.declared.length]

    @cached_property
    def bonds(self) -> Bonds | None:
        return Bonds.of(self.survey, self._measured, self.scale)

    @cached_property
    def length_witnesses(self) -> list[Witness]:
        return list(bond_lengths(self.bonds)) if self.bonds else []

    @cached_property
    def witnesses(self) -> list[Witness]:
        """Of its labels as they were read, with its lengths in the right unit."""
        survey, sample, scale = self.survey, self.sample, self.scale
        steps = self._effort if self.closely else _GLANCED_STEPS
        found = list(work_witnesses(survey, sample, scale, steps))
        if self.bonds and (fit := PairFit.of(self.bonds)):
            # Of two witnesses of the same thing, a certain and closer one is enough.
            best = {(w.of, w.over): w.scatter for w in found if w.clarity >= CERTAIN}
            fitted = fit_witnesses(fit, scale)
            found += [w for w in fitted if w.scatter < best.get((w.of, w.over), np.inf)]
        if scale == 1 and not any(w.over is None for w in found):
            found += force_sizes(survey, sample)
        if not any(w.of == "virial" and w.bounds[1] < np.inf for w in found):
            found += stress_sizes(survey, sample, scale)
        return found

    @cached_property
    def looks_odd(self) -> bool:
        """Or the glance showed nothing of forces that more frames might explain."""
        forces = typical(self.survey.peak_force[self.sample]) > _NOISE
        if forces and not any(w.of == "forces" and w.bounds[1] < np.inf for w in self.witnesses):
            return True
        odd_length = any(not 0.7 < w.ratio < 1.4 for w in self.length_witnesses)
        return odd_length or any(map(_is_odd, self.witnesses))

    @cached_property
    def levels(self) -> Levels | None:
        bond = typical(self.bonds.shortest) if self.bonds else np.inf
        return Levels.of(self.survey, self.sample, self.scale, bond)

    @cached_property
    def _measured(self) -> np.ndarray:
        """Frames with forces: half from all over, and half alike, as those show the most."""
        survey, sample = self.survey, end_to_end(self.sample, _MOST_SORTED)
        if len(sample) <= self._effort:
            return sample
        force = survey.square_force[sample] / survey.data.sizes[sample]
        if len(moving := sample[force > 1e-3 * np.sort(force)[-len(sample) // 4]]) >= self._effort:
            sample = moving
        kinds = survey.formula[sample] + survey.data.sizes[sample] + survey.volume[sample].round(1)
        _, kind, count = np.unique(kinds, return_inverse=True, return_counts=True)
        alike = end_to_end(sample[kind == count.argmax()], self._effort // 2 + 1)
        return np.union1d(alike, end_to_end(np.setdiff1d(sample, alike), self._effort - len(alike)))

    @cached_property
    def _effort(self) -> int:
        """The number of frames to measure."""
        atoms, frames = (_STUDIED_ATOMS, _CLOSE_LOOK) if self.closely else (_GLANCED_ATOMS, _GLANCE)
        return int(np.clip(atoms // typical(self.survey.data.sizes[self.sample]), *frames))


def _is_odd(witness: Witness) -> bool:
    limit, size = min(*witness.bounds, max(_ODD, witness.scatter**1.5)), abs(witness.ratio)
    # One that shows no sign is too rough to make anything of a small ratio.
    if witness.over == "forces" and witness.scatter > 1.5:
        return True  # a stress that the forces do not explain may be in another order
    return size > limit or (witness.clarity > 0 and (witness.ratio < 0 or size < 1 / limit))
