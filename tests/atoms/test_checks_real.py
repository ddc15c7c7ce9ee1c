"""The checks on real DFT data: silent when it is clean, and exact when it is not."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest
from ase import units

from trainkeel.atoms.checks import check_structures, diagnose
from trainkeel.atoms.neighbours import NeighbourCache
from trainkeel.atoms.readers import read
from trainkeel.atoms.structures import Structures

PAIRS = NeighbourCache(6.0)
SETS = {
    "water": "water/data",
    "silicon": "silicon/*.extxyz",
    "nopbc": "deepmd-layouts/nopbc/data",
    "virial": "deepmd-layouts/virial",
    "mixed": "deepmd-layouts/mixed-type",
    "hdf5": "deepmd-layouts/hdf5/test.hdf5",
}
# The HDF5 frame holds random numbers.
TRUE_WARNINGS = {
    "water": {"energy-float32"},
    "nopbc": {"energy-float32"},
    "mixed": {"energy-float32"},
    "hdf5": {"force-drift"},
}


@pytest.fixture(scope="module")
def load(shared):
    return cache(lambda name: list(read([str(shared / "data" / SETS[name])]).structures))


def check(frames):
    return check_structures(Structures(frames), None, PAIRS)


@pytest.mark.parametrize("name", SETS)
def test_clean_data_gets_only_true_warnings(load, name):
    assert {f.code for f in check(load(name))} == TRUE_WARNINGS.get(name, set())
    assert not any(diagnose(frame, PAIRS(frame)) for frame in load(name))


def test_all_sets_mixed_lose_no_frame(load):
    findings = check([frame for name in SETS for frame in load(name)])
    assert all(f.bars_set for f in findings if f.severity == "error")
    assert [f.code for f in findings].count("energy-baselines") == 1


@pytest.mark.parametrize("name", ["water", "silicon", "nopbc"])
@pytest.mark.parametrize("share", [0.01, 0.2])
def test_forces_1000_times_too_large(load, name, share):
    frames = list(load(name))
    # A thousand times the force in a relaxed frame is still a force that atoms can have.
    unrelaxed = [i for i, frame in enumerate(frames) if np.abs(frame.forces).max() > 0.25]
    chosen = np.random.default_rng(0).choice(unrelaxed, int(share * len(frames)), replace=False)
    for i in chosen:
        frames[i] = replace(frames[i], forces=1000 * frames[i].forces)
    errors = {f.place for f in check(frames) if f.severity == "error"}
    assert errors == {str(frames[i].origin) for i in chosen}


@pytest.mark.parametrize(
    ("name", "factors", "cure"),
    [
        ("water", {"forces": -1}, "flip_forces"),
        ("silicon", {"forces": -1}, "flip_forces"),
        ("nopbc", {"forces": -1}, "flip_forces"),
        ("silicon", {"virial": -1}, "flip_stress"),
        ("virial", {"virial": -1}, "flip_stress"),
        ("silicon", {"virial": 10 / units.GPa}, "times what the energies imply"),
        ("virial", {"virial": 1 / units.GPa}, "shear stress"),
        ("water", {"forces": 23.06, "energy": 23.06}, "in kcal/mol"),
        ("water", {"forces": 1 / units.Hartree, "energy": 1 / units.Hartree}, "in Hartree"),
        ("silicon", {"positions": 1 / units.Bohr, "cell": 1 / units.Bohr}, "in Bohr"),
    ],
)
def test_a_wrong_convention_is_refused_with_its_cure(load, name, factors, cure):
    frames = [replace(f, **{k: getattr(f, k) * v for k, v in factors.items()}) for f in load(name)]
    findings = [f for f in check(frames) if f.code != "energy-float32"]
    assert findings[0].bars_set
    assert cure in findings[0].message


def test_a_swapped_type_map(load):
    frames = [replace(f, symbols=np.where(f.symbols == "H", "O", "H")) for f in load("virial")]
    assert [f.code for f in check(frames)] == ["types-swapped"]
