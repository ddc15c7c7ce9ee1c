"""Runs in either side's environment: times steps of ASE's dynamics.

python ase_steps.py trainkeel|exact|deepmd MODEL STRUCTURE STEPS CLOCK      writes steps.npz
"""

import resource
import sys
import time

import ase.io
import numpy as np
from ase import units
from ase.md.verlet import VelocityVerlet

side, model, structure, steps, clock = sys.argv[1:]
atoms = ase.io.read(structure)
if side == "deepmd":
    from deepmd.calculator import DP

    atoms.calc = DP(model)
else:
    from trainkeel.atoms import Calculator

    atoms.calc = Calculator(model, exact=side == "exact")

forces, energy = atoms.get_forces(), atoms.get_potential_energy()
dynamics = VelocityVerlet(atoms, 0.5 * units.fs)
dynamics.run(2)
marks = [getattr(time, clock)() for _ in dynamics.irun(int(steps))]
peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (
    1 if sys.platform == "darwin" else 1024
)
np.savez("steps.npz", seconds=np.diff(marks), forces=forces, energy=energy, peak_bytes=peak)
