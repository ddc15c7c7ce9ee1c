"""The probe's tests of stability, on pair potentials whose faults are known."""

import numpy as np
import pytest
import torch
from ase.build import bulk

from trainkeel.atoms import Potential, PotentialConfig
from trainkeel.atoms.graph import sum_by
from trainkeel.atoms.probe.dynamics import run_dynamics
from trainkeel.atoms.probe.scans import find_hole, scan_cell, scan_dimer
from trainkeel.atoms.probe.subject import Observations, Subject, closeness

CUTOFF = 4.0


class Pairwise(Potential):
    def __init__(self, function):
        super().__init__(PotentialConfig(name="pair", elements=["Cu"], cutoff=CUTOFF))
        self.function = function

    def atomic_energies(self, graph):
        return sum_by(self.function(graph.vectors.norm(dim=1)) / 2, graph.centre, len(graph.types))


def bare_morse(r):
    decay = torch.exp(-1.6 * (r - 2.6))
    return 0.5 * (decay**2 - 2 * decay)


def morse(r):
    return bare_morse(r) * (1 - (r / CUTOFF) ** 12) ** 2


def flaws(function):
    subject, found, crystal = Subject(Pairwise(function)), Observations(), bulk("Cu", cubic=True)
    scan_dimer(subject, ("Cu", "Cu"), found)
    scan_cell(subject, crystal, "Cu", found)
    run_dynamics(subject, crystal.repeat(2), [300, 5000], 100, found)
    return {(flaw.kind, flaw.test): flaw for flaw in found.flaws}


def test_a_sound_potential_has_no_flaw():
    assert flaws(morse) == {}


def test_a_hole_behind_a_low_wall_is_found_by_every_test():
    found = flaws(lambda r: morse(r) - 0.03 * (2.6 / r) ** 14 * (1 - (r / CUTOFF) ** 12) ** 2)
    assert found.keys() == {("holes", "dimer"), ("holes", "compression"), ("collapses", "dynamics")}
    assert all(closeness(flaw.structures[0]) > 0.5 for flaw in found.values())


def test_a_hard_cutoff_is_a_kink():
    assert "jumps by 0.1 eV" in flaws(bare_morse)["kinks", "dimer"].message


def test_forces_that_are_not_the_gradient_drift():
    assert ("drift", "dynamics") in flaws(lambda r: morse(r) + 0.3 * (r.detach() < 3.2) * 1.0)


def test_a_crystal_that_would_rather_expand_is_unbound():
    found = flaws(lambda r: morse(r) + 1.5 * (1 - (r / CUTOFF) ** 12) ** 2)
    assert ("unbound", "expansion") in found
    assert not any(kind == "holes" for kind, _ in found)


@pytest.mark.parametrize(
    ("energies", "hole"),
    [
        ([0, -3, -5, -4, 2, 30], None),  # a bond
        ([0, 0.3, -5, -4, 2, 30], None),  # behind a low bump
        ([0, -1, 80, 78, 200, 900], None),  # a ripple high on the wall
        ([0, -1, 4, 3, 200, 900], (2, 3)),
        ([0, -1, -2, -4, -9, -30], (4, 5)),  # with no wall at all
        ([0, -1, 4, 9, np.nan, 50], (3, 4)),
    ],
)
def test_what_counts_as_a_hole(energies, hole):
    assert find_hole(np.array(energies, dtype=float), np.arange(6) > 3) == hole
