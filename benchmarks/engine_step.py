"""Time a step of dynamics in LAMMPS and in TorchSim, against one with ASE's calculator.

    python benchmarks/engine_step.py MODEL STRUCTURE --repeat 3

Run it in the environment of `make test-engines`, with one thread. Each side starts from the same
structure at 300 K, and takes steps of 0.5 fs with no thermostat.
"""

import argparse
import re
import subprocess
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import ase.io
import numpy as np
import torch
import torch_sim
from ase import Atoms, units
from ase.md.verlet import VelocityVerlet

from trainkeel.atoms import Calculator
from trainkeel.commands.exporting import export
from trainkeel.integrations.torchsim import Model

WARM_UP, TIMESTEP, KT = 10, 0.5 * units.fs, 300 * units.kB


def in_ase(model: str, atoms: Atoms, steps: int) -> float:
    atoms = atoms.copy()
    atoms.calc, widths = Calculator(model), np.sqrt(KT * atoms.get_masses())
    atoms.set_momenta(widths[:, None] * np.random.default_rng(0).normal(size=(len(atoms), 3)))
    dynamics = VelocityVerlet(atoms, TIMESTEP)
    dynamics.run(WARM_UP)
    start = time.perf_counter()
    dynamics.run(steps)
    return time.perf_counter() - start


def in_torchsim(model: str, atoms: Atoms, steps: int) -> float:
    wrapped = Model(model)
    state = torch_sim.io.atoms_to_state([atoms], wrapped.device, torch.float64)
    state, times = torch_sim.nve_init(state, wrapped, kT=KT), []
    for _ in range(WARM_UP + steps):
        state = torch_sim.nve_step(state, wrapped, dt=TIMESTEP)
        times.append(time.perf_counter())
    return times[-1] - times[WARM_UP - 1]


def in_lammps(model: str, atoms: Atoms, steps: int, ranks: int) -> float:
    elements = sorted(atoms.symbols.species())
    with TemporaryDirectory() as folder:
        ase.io.write(Path(folder, "cell"), atoms, "lammps-data", specorder=elements, masses=True)
        lines = export(model, "lammps", Path(folder, "model")).splitlines()[1:-1]
        script = ["units metal", "read_data cell", *lines, f"pair_coeff * * {' '.join(elements)}"]
        script += ["velocity all create 300 1", "timestep 0.0005", "fix f all nve"]
        Path(folder, "in").write_text("\n".join([*script, f"run {WARM_UP}", f"run {steps}\n"]))
        command = ["mpirun", "-np", str(ranks), "lmp", "-in", "in"]
        printed = subprocess.check_output(command, cwd=folder, text=True)
    return float(re.findall(r"Loop time of (\S+)", printed)[-1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("structure")
    parser.add_argument("--repeat", type=int, nargs="+", default=[1])
    parser.add_argument("--steps", type=int, default=100)
    args = parser.parse_args()
    atoms = ase.io.read(args.structure).repeat(
        args.repeat if len(args.repeat) > 1 else args.repeat[0]
    )
    given = args.model, atoms, args.steps
    seconds = {"ASE": in_ase(*given), "TorchSim": in_torchsim(*given)}
    seconds |= {f"LAMMPS, {ranks} ranks": in_lammps(*given, ranks) for ranks in (1, 2)}
    for name, total in seconds.items():
        ratio = total / seconds["ASE"]
        print(
            f"{name}: {1e3 * total / args.steps:.1f} ms for {len(atoms)} atoms, {ratio:.2f} times"
        )


if __name__ == "__main__":
    main()
