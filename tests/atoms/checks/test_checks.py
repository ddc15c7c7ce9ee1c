"""Each accident, planted in small sets that EMT has labelled."""

import re
from dataclasses import replace

import numpy as np
import pytest
from ase import Atoms, units
from ase.build import bulk, molecule
from ase.calculators.emt import EMT
from hypothesis import given
from hypothesis import strategies as st

from trainkeel.atoms import checks
from trainkeel.atoms.neighbours import NeighbourCache
from trainkeel.atoms.structures import Frame, Structures
from trainkeel.base.findings import Origin

PAIRS = NeighbourCache(5.0)


def label(atoms, index=0, file="a.xyz"):
    atoms.calc = EMT()
    periodic = atoms.pbc.all()
    return replace(
        Frame.from_atoms(atoms, Origin(file, index)),
        energy=atoms.get_potential_energy() - 3.5 * len(atoms),
        forces=atoms.get_forces(),
        virial=-atoms.get_volume() * atoms.get_stress(voigt=False) if periodic else None,
    )


def alloy(seed, rattle=0.08, repeat=(2, 2, 1)):
    atoms = bulk("Cu", cubic=True, a=3.7) * repeat
    atoms.symbols[::4] = "Au"
    atoms.rattle(rattle, seed=seed)
    return atoms


@pytest.fixture(scope="module")
def frames():
    return [label(alloy(i), i) for i in range(40)]


@pytest.fixture(scope="module")
def strained():
    crystals = [bulk("Cu", a=a) for a in np.linspace(3.3, 3.55, 8)]
    return [label(atoms, i) for i, atoms in enumerate(crystals)]


def check(train, valid=None):
    return checks.check_structures(Structures(train), valid and Structures(valid), PAIRS)


def places(findings):
    return [(f.code, f.index) for f in findings]


def plant(frames, index, **changes):
    return [replace(f, **changes) if i == index else f for i, f in enumerate(frames)]


def scale(frames, name, factor):
    return [replace(f, **{name: getattr(f, name) * factor}) for f in frames]


def test_clean_sets_have_no_finding(frames, strained):
    assert check(frames[:30], frames[30:]) == check(strained) == check([]) == []


def test_odd_but_valid_geometries_have_no_finding():
    left_handed, unwrapped, wire = alloy(1), alloy(2), alloy(3)
    left_handed.set_cell(left_handed.cell[[1, 0, 2]])
    unwrapped.positions[3] += 7 * unwrapped.cell[0]
    wire.pbc, wire.cell = (True, False, False), [wire.cell[0], [0, 0, 0], [0, 0, 0]]
    dimers = [Atoms("Cu2", [[0, 0, 0], [0, 0, d]]) for d in (1.1, 2.2, 9)]
    every = [Atoms("Cu"), *dimers, left_handed, unwrapped, wire, bulk("Cu"), Atoms("Au")]
    odd = [label(atoms, i) for i, atoms in enumerate(every)]
    assert places(check(odd)) == [("label-coverage", None)]
    assert [check([frame]) for frame in odd] == [[]] * len(odd)


@pytest.mark.parametrize("names", [("Au", "Cu"), ("big", "small")])
@pytest.mark.parametrize(("cells", "gap"), [(0, 0.0), (0, 0.001), (1, 0.2)])
def test_overlap_names_frame_pair_and_distance(frames, names, cells, gap):
    frames = [replace(f, symbols=np.where(f.symbols == "Au", *names)) for f in frames]
    positions = frames[7].positions.copy()
    positions[11] = positions[3] + cells * frames[7].cell[0] + [0, gap, 0]
    bad = plant(frames, 7, positions=positions)
    (found,) = check(bad)
    phrase = f"atoms 3 and 11 are {gap:g} Å apart" + " through a periodic image" * cells
    assert (found.code, found.severity, found.place) == ("atoms-overlap", "error", "a.xyz[7]")
    assert phrase in found.message
    assert checks.diagnose(bad[7], PAIRS(bad[7])) == ([3, 11], phrase)
    assert [f.origin.index for f in bad if checks.overlaps(f, PAIRS(f))] == [7]


def test_the_overlap_limit_follows_the_elements():
    def overlapping(atoms):
        frame = Frame.from_atoms(atoms, Origin(None, 0))
        return checks.diagnose(frame, PAIRS(frame))

    assert overlapping(Atoms("H2", [[0, 0, 0], [0, 0, 0.5]])) is None
    assert overlapping(Atoms("Au2", [[0, 0, 0], [0, 0, 0.5]]))[0] == [0, 1]
    assert "its own periodic image" in overlapping(Atoms("Au", cell=[0.5, 9, 9], pbc=True))[1]


@given(
    name=st.sampled_from(["energy", "forces", "virial"]),
    value=st.sampled_from([np.nan, np.inf, -np.inf, 1e300, -1e30, 1e6]),
    index=st.integers(0, 19),
)
@pytest.mark.filterwarnings("error")
def test_one_wild_value_is_one_error_on_its_frame(frames, name, value, index):
    array = np.array(getattr(frames[index], name))
    array.flat[-1] = value
    (found,) = check(plant(frames[:20], index, **{name: array}))
    assert (found.severity, found.index) == ("error", index)
    assert found.code.endswith("outlier" if np.isfinite(value) else "not-finite")


def test_diagnose_blames_only_what_is_certain(frames):
    frame, pairs = frames[0], PAIRS(frames[0])
    forces = frame.forces.copy()
    forces[5, 1] = np.nan
    fault = checks.diagnose(replace(frame, forces=forces), pairs)
    assert fault == ([5], "the force label of atom 5 is NaN")
    assert "too large" in checks.diagnose(replace(frame, forces=1000 * frame.forces), pairs)[1]
    assert checks.diagnose(replace(frame, forces=10 * frame.forces), pairs) is None


def test_scaled_forces_are_errors_and_hard_frames_are_kept(frames):
    scaled = [replace(f, forces=f.forces * (1 if i % 5 else 1000)) for i, f in enumerate(frames)]
    assert places(check(scaled)) == [("force-outlier", i) for i in range(0, 40, 5)]

    squeezed = alloy(0)
    squeezed.set_distance(1, 2, 1.1)
    hard = [alloy(50, rattle=0.35), squeezed, Atoms("Au2", [[0, 0, 0], [0, 0, 1.2]])]
    mixed = [label(a, i) for i, a in enumerate([*(alloy(i, 0.002) for i in range(20)), *hard])]
    assert np.abs(mixed[-1].forces).max() > 100
    # The dimer is kept too. Only its energy goes, which alone would fix the reference of gold.
    assert places(check(mixed)) == [("energy-dimer", 22), ("label-coverage", None)]


def test_one_unexplained_force_is_no_error(frames):
    forces = frames[2].forces.copy()
    forces[4] = [120, 0, 0]
    assert places(check(plant(frames, 2, forces=forces))) == [("force-net", 2), ("force-high", 2)]


def test_absent_labels(frames):
    partial = [replace(f, virial=None) if f.origin.index > 9 else f for f in frames]
    bare, coverage = check(plant(partial, 39, energy=None, forces=None))
    assert (bare.code, bare.severity, bare.index) == ("frame-unlabelled", "error", 39)
    assert re.match(r"10 of 40 frames have virial.*a\.xyz\[10-38\]", coverage.message)

    terms = {"energy": "energy", "virial": "virial"}
    (found,) = checks.missing_labels(Structures(partial[10:]), terms, ["E", "F"])
    assert (found.code, found.severity, found.index) == ("label-absent", "error", None)
    assert all(words in found.message for words in ("E, F", "loss.virial", "data.keys.stress"))


@pytest.mark.parametrize("name", ["forces", "virial"])
def test_zeros_are_placeholders_unless_symmetry_makes_them(frames, name):
    zeroed = plant(frames, 4, **{name: 0 * getattr(frames[4], name)})
    assert places(check(zeroed)) == [("label-zero", 4)]
    assert check(scale([label(alloy(0, rattle=0))], "forces", 0)) == []


@pytest.mark.parametrize("shift", [0.5, -150])
def test_baselines_name_the_groups(frames, shift):
    other = [
        replace(f, origin=Origin("b.xyz", i), energy=f.energy + shift * len(f))
        for i, f in enumerate(frames[30:])
    ]
    (found,) = check(frames[:30], other)
    named = re.search(r"\+0 for a.xyz; (\S+) for b.xyz", found.message)
    assert (found.code, found.severity) == ("energy-baselines", "error")
    assert float(named[1]) == pytest.approx(shift, abs=0.05)


def test_isolated_atoms_are_no_outliers_beside_one_molecule():
    shaken = [molecule("C6H6") for _ in range(12)]
    for seed, atoms in enumerate(shaken):
        atoms.rattle(0.002, seed=seed)
    every = [Frame.from_atoms(a, Origin("m", i)) for i, a in enumerate(shaken)]
    every = [replace(f, energy=-80.0 + 0.01 * i) for i, f in enumerate(every)]
    every += [replace(Frame.from_atoms(Atoms(s), Origin(s, 0)), energy=0.0) for s in "CH"]
    assert check(every) == []


def test_energies_per_atom(frames):
    (found,) = check(plant(frames, 6, energy=frames[6].energy / len(frames[6])))
    assert (found.code, found.index) == ("energy-stray", 6)
    assert "looks like an energy per atom" in found.message

    sizes = [label(alloy(i, repeat=(1 + i % 3, 1, 1)), i) for i in range(9)]
    assert check(sizes) == []
    divided = [replace(f, energy=f.energy / len(f)) for f in sizes]
    assert places(check(divided)) == [("energy-per-atom", None)]


def test_float32_is_reported_only_where_it_costs_precision(frames):
    def rounded(frames):
        return [replace(f, energy=round(float(np.float32(f.energy)), 6)) for f in frames]

    deep = [replace(f, energy=f.energy - 60_000) for f in frames]
    assert check(deep) == check(rounded(frames)) == []
    (found,) = check(rounded(deep))
    assert (found.code, "3.9 meV" in found.message) == ("energy-float32", True)


def test_a_conflict_is_found_reordered_wrapped_and_rounded(frames):
    frame, order = frames[8], np.random.default_rng(0).permutation(16)
    positions = (frame.positions[order] - frame.cell[1]).astype(np.float32).astype(float)
    copy = replace(frame, origin=Origin("v.xyz", 0), positions=positions)
    copy = replace(copy, symbols=frame.symbols[order], forces=frame.forces[order])
    assert check([*frames, copy]) == []
    assert places(check([*frames, *scale([copy], "forces", 2)])) == [("labels-conflict", 0)]
    nudged = positions + 0.002 * np.eye(16, 3)
    assert check([*frames, *scale([replace(copy, positions=nudged)], "forces", 2)]) == []


def test_gradients_show_in_the_bonds_and_in_the_work(frames):
    path = [label(Atoms("Cu2", [[0, 0, 0], [0, 0, 1.7 + 0.05 * i]]), i) for i in range(30)]
    assert check(path) == []
    forces_only = [replace(f, energy=None) for f in frames]
    for data, evidence in ((forces_only, "short bonds"), (path, "energy rises")):
        (found,) = check(scale(data, "forces", -1))
        assert (found.code, evidence in found.message) == ("force-sign", True)
    assert places(check(scale(path, "forces", units.Bohr))) == [("force-units", None)]


def test_a_whole_set_in_another_unit_is_one_error(frames):
    assert places(check(scale(frames, "forces", 1000))) == [("force-units", None)]
    found = check(scale(scale(frames, "positions", 1 / units.Bohr), "cell", 1 / units.Bohr))
    assert found[0].cure == {"data.units.length": "Bohr"}
    in_nm = check(scale([label(molecule("C6H6"))], "positions", 0.1))
    assert places(in_nm) == [("atoms-overlap", 0), ("length-units", None)]


def test_many_files_of_one_frame_are_judged_together(frames):
    apart = [replace(f, origin=Origin(f"{i}/OUTCAR", 0)) for i, f in enumerate(frames)]
    (found,) = check(scale(apart, "forces", -1))
    assert found.message.startswith("in 0/OUTCAR, 1/OUTCAR, 2/OUTCAR and 37 more")


def test_neighbour_counts_and_sel():
    crystals = [bulk("Cu") * (6, 5, 5), bulk("Ag", a=3.0)]
    data = Structures(Frame.from_atoms(atoms, Origin("a", 0)) for atoms in crystals)
    needed = checks.neighbour_counts(data, NeighbourCache(4.0), ["Au", "Cu"])
    assert needed == [0, 12 + 6]
    assert checks.small_sel([0, 18], needed, ["Au", "Cu"]) == []
    (found,) = checks.small_sel([4, 12], needed, ["Au", "Cu"])
    assert (found.severity, found.cure["model.sel"]) == ("error", [4, 18])


def test_summary_gives_coverage_and_finite_ranges():
    frame = Frame.from_atoms(Atoms("CO", [[0, 0, 0], [0, 0, 1.1]]), Origin("a", 0))
    forces = np.array([[0, 0, -2], [np.inf, 0, 2]])
    data = Structures([replace(frame, energy=-3.0, forces=forces), replace(frame, energy=-5.0)])
    assert checks.summarise("train", data, {"energy": ["E"], "forces": ["F"]}).splitlines() == [
        "train: 2 frames of 2 atoms in 1 file",
        "  elements  C, O",
        "  energy    2 of 2 frames, -2.5 to -1.5 eV/atom, from E",
        "  forces    1 of 2 frames, -2 to 2 eV/Å, from F",
        "  virial    none",
    ]
