"""A potential under test, and what the tests find out about it."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Literal

import numpy as np
from ase import Atoms
from ase.calculators import calculator
from ase.data import covalent_radii

from trainkeel.atoms.calculator import ase_results
from trainkeel.atoms.inference import Evaluator
from trainkeel.atoms.neighbours import find_lengths, find_pairs
from trainkeel.atoms.neighbours.skin import SkinList
from trainkeel.atoms.nn.potential import Potential
from trainkeel.atoms.structures import Frame
from trainkeel.base.findings import Origin

Kind = Literal["holes", "kinks", "unbound", "drift", "collapses"]
_ORIGIN = Origin(None, "a structure of the probe")


@dataclass(frozen=True)
class Flaw:
    """One way in which a potential failed, with the structures from which it could learn better."""

    kind: Kind
    test: str
    elements: list[str]
    message: str
    structures: Sequence[Atoms] = ()


@dataclass(frozen=True)
class Curve:
    """One model's line in a plot. `y` may have a column for each of several lines."""

    title: str
    axes: tuple[str, str]
    x: np.ndarray
    y: np.ndarray


@dataclass
class Observations:
    """What the tests have found of one model."""

    flaws: list[Flaw] = field(default_factory=list)
    curves: list[Curve] = field(default_factory=list)
    #: For each temperature of the dynamics, how they went.
    dynamics: list[dict[str, float]] = field(default_factory=list)
    properties: dict[str, object] = field(default_factory=dict)
    #: What could not be tried, and why.
    notes: list[str] = field(default_factory=list)


class Subject(calculator.Calculator):
    """A potential as a calculator that refuses nothing, as the tests need only differences.

    Args:
        state: The frame parameters of every structure, if the model takes any.
    """

    implemented_properties = ["energy", "free_energy", "forces", "stress"]  # noqa: RUF012

    def __init__(self, model: Potential, state: np.ndarray | None = None) -> None:
        super().__init__()
        self.cutoff, self._reach, self._state = model.cutoff, model.config.reach, state
        self._evaluate, self._neighbours = Evaluator(model), SkinList(self._reach)

    def calculate(
        self,
        atoms: Atoms | None = None,
        properties: Sequence[str] = ("energy",),
        system_changes: Sequence[str] = tuple(calculator.all_changes),
    ) -> None:
        super().calculate(atoms, properties, system_changes)
        assert self.atoms is not None
        frame = self._frame(self.atoms)
        self.results = ase_results(frame, self._evaluate(frame, self._neighbours), True)

    def energies(self, structures: Sequence[Atoms], together: bool = False) -> np.ndarray:
        """Give each structure's energy in eV/atom. Small ones are quicker `together`."""
        frames, search = list(map(self._frame, structures)), partial(find_pairs, cutoff=self._reach)
        batches = [frames] if together else [[frame] for frame in frames]
        totals = [self._evaluate.batch(batch, search)["energy"].cpu() for batch in batches]
        return np.concatenate(totals) / [len(frame) for frame in frames]

    def _frame(self, atoms: Atoms) -> Frame:
        return replace(Frame.from_atoms(atoms, _ORIGIN), state=self._state)


def closeness(atoms: Atoms) -> float:
    """Give the smallest of the pairs' distances, as a share of the sum of their covalent radii."""
    radii = covalent_radii[atoms.numbers]
    ends, lengths = find_lengths([Frame.from_atoms(atoms, _ORIGIN)], 3 * radii.max())
    return float((lengths / radii[ends].sum(axis=1)).min(initial=1.5))


def elements_of(atoms: Atoms) -> list[str]:
    """List a structure's elements in alphabetical order."""
    return sorted(atoms.symbols.species())


def repeated(atoms: Atoms, thickness: float) -> Atoms:
    """Repeat a cell until it is this thick in each periodic direction, in Å."""
    return atoms.repeat(repeats(atoms, thickness))


def repeats(atoms: Atoms, thickness: float) -> tuple[int, int, int]:
    """Count the copies along each axis that `repeated` takes."""
    counts = np.ceil(thickness * np.linalg.norm(atoms.cell.reciprocal(), axis=1))
    return tuple(np.where(atoms.pbc, counts, 1).astype(int).tolist())
