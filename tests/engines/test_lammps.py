"""Our potentials in the real LAMMPS, against the calculator."""

import os
import re
import subprocess
from pathlib import Path

import ase.io
import numpy as np
import pytest
from ase import Atoms, units
from ase.calculators.lammps import convert
from support import cli

from trainkeel.atoms import Calculator
from trainkeel.commands.exporting import export

#: Its ranks talk through shared memory, and may be root's, as in a container.
MPI = {"OMPI_MCA_pml": "ob1", "OMPI_MCA_btl": "self,sm", "PRTE_MCA_if_include": "lo"}
MPI |= {"OMPI_ALLOW_RUN_AS_ROOT": "1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1"}
ONE_STEP = """
compute e all pe/atom
compute s all stress/atom NULL virial
compute p all pressure NULL virial
dump d all custom 1 atoms.txt id c_e fx fy fz c_s[1] c_s[2] c_s[3]
dump_modify d sort id format float %.12g
thermo_style custom pe c_p[1] c_p[2] c_p[3] c_p[6] c_p[5] c_p[4]
run 0
print "$(pe) $(c_p[1]) $(c_p[2]) $(c_p[3]) $(c_p[6]) $(c_p[5]) $(c_p[4])" file totals.txt
"""


@pytest.fixture(autouse=True)
def _in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def lammps(script, ranks=1):
    Path("in.lammps").write_text(script)
    launcher = ["mpirun", "--oversubscribe", "-np", str(ranks)] * (ranks > 1)
    line = [*launcher, "lmp", "-in", "in.lammps"]
    return subprocess.run(line, env=os.environ | MPI, capture_output=True, text=True, timeout=300)


def setup(run, atoms, style="metal"):
    """Write the data, with its types in another order than the model's. Use the printed lines."""
    order = {"specorder": ["Pd", "Ni"], "masses": True, "units": style.replace("lj", "metal")}
    ase.io.write("cell.data", atoms, "lammps-data", **order)
    lines = export(str(run), "lammps", Path("my model.safetensors")).splitlines()[1:-1]
    boundary = " ".join("p" if periodic else "f" for periodic in atoms.pbc)
    start = [f"units {style}", f"boundary {boundary}", "read_data cell.data"]
    return "\n".join([*start, *lines, "pair_coeff * * Pd Ni\n"])


def assert_as_calculator(run, atoms, ranks=1, style="metal", before=""):
    done = lammps(before + setup(run, atoms, style) + ONE_STEP, ranks)
    assert done.returncode == 0, done.stdout + done.stderr
    totals, rows = np.loadtxt("totals.txt"), np.loadtxt("atoms.txt", skiprows=9)
    volume = (
        convert(atoms.get_volume(), "distance", "metal", style)
        * convert(1, "distance", "metal", style) ** 2
    )
    found = {
        "energy": convert(totals[0], "energy", style, "metal"),
        "energies": convert(rows[:, 1], "energy", style, "metal"),
        "forces": convert(rows[:, 2:5], "force", style, "metal"),
        "stress": -convert(totals[1:], "pressure", style, "metal") * units.bar,
        "stresses": convert(rows[:, 5:] / volume, "pressure", style, "metal") * units.bar,
    }
    calculator = Calculator(run)
    for name, values in found.items():
        expected = calculator.get_property(name, atoms)
        if name == "stresses":  # an atom's own is not symmetric, and LAMMPS takes one triangle
            expected = expected[:, :3]
        np.testing.assert_allclose(values, expected, atol=1e-6, rtol=1e-6, err_msg=name)


@pytest.mark.parametrize(("repeat", "ranks"), [((1, 1, 2), 1), ((1, 1, 2), 2), ((14, 3, 3), 2)])
def test_it_agrees_with_the_calculator(run, alloy, repeat, ranks):
    assert_as_calculator(run, alloy(repeat), ranks)


def test_in_the_core_in_other_units_and_with_a_rank_that_has_no_atom(run):
    cluster = Atoms("PdNi2", [[3, 3, 3], [3, 3, 4.5], [5, 3.5, 4]], cell=[40, 9, 9])
    assert np.abs(Calculator(run).get_forces(cluster)).max() > 30
    assert_as_calculator(run, cluster, ranks=2, style="real")


@pytest.mark.parametrize("run", ["m3gnet"], indirect=True)
def test_a_model_that_does_not_know_its_hops(run, alloy):
    Path("forget.py").write_text(
        "from trainkeel.integrations.lammps import _import_apart\n"
        "_import_apart()\n"
        "from trainkeel.atoms import M3GNet\n"
        "M3GNet.hops = None\n"
    )
    assert_as_calculator(run, alloy((6, 3, 3)), ranks=2, before="python source forget.py\n")


def test_the_energy_is_conserved(run, alloy):
    dynamics = (
        "velocity all create 600 1\nfix f all nve\nthermo 10\nthermo_style custom step etotal\n"
    )
    done = lammps(setup(run, alloy((3, 3, 4), 0.02)) + dynamics + "run 1000\n")
    steps, totals = np.array(
        re.findall(r"^ +(\d+) +([-.\d]+) *$", done.stdout, re.MULTILINE), float
    ).T
    assert len(steps) == 101
    assert abs(np.polyfit(steps, totals, 1)[0]) * 1000 / 36 < 1e-4


@pytest.mark.parametrize("run", ["m3gnet"], indirect=True)
def test_refusals_end_every_rank(run, alloy):
    done = lammps(setup(run, alloy(), "lj") + ONE_STEP)
    assert done.returncode
    assert "Write `units metal`" in done.stderr
    ghosts = setup(run, alloy((4, 4, 4))).replace("EXISTS 0", "EXISTS 1")
    assert "on no ghosts" in lammps(ghosts + ONE_STEP, ranks=2).stderr


@pytest.mark.parametrize("run", ["deeppot"], indirect=True)
def test_python_can_drive_it(run, alloy):
    script = re.sub(r"  python .*\n", "", setup(run, atoms := alloy())) + ONE_STEP
    code = f"""
import lammps
from trainkeel.integrations.lammps import load
lmp = lammps.lammps()
load(lmp, {str(run)!r})
lmp.commands_string({script!r})
"""
    subprocess.run(["python", "-c", code], env=os.environ | MPI, check=True, capture_output=True)
    assert np.loadtxt("totals.txt")[0] == pytest.approx(Calculator(run).get_potential_energy(atoms))


def test_the_tutorial():
    page = (Path(__file__).parents[2] / "docs/tutorial-simulation.md").read_text("utf-8")
    printed = ""
    for language, code in re.findall(r"^```(\w+)\n(.*?)^```", page, re.DOTALL | re.MULTILINE):
        if language == "python":
            exec(code, {})
        elif language == "text":
            done = lammps(code)
            assert done.returncode == 0, done.stdout + done.stderr
        for line in re.findall(r"^trainkeel (.*)", code, re.MULTILINE):
            result = cli(*line.split())
            assert result.returncode == 0, result.stderr
            printed += result.stdout
    assert "no hole, collapse, kink or drift" in printed
    assert "for 500 steps with 108 atoms" in done.stdout
