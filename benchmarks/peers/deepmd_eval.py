"""Runs in DeePMD-kit's environment: its energies, forces and virials for some frames.

python deepmd_eval.py FRAMES.npz MODEL...      writes MODEL.npz for each
"""

import sys

import numpy as np
from deepmd.infer import DeepPot

frames = np.load(sys.argv[1])
for path in sys.argv[2:]:
    model = DeepPot(path)
    types = [model.get_type_map().index(name) for name in frames["symbols"]]
    energy, forces, virial = model.eval(frames["positions"], frames["cells"], types)
    np.savez(f"{path}.npz", energy=energy, forces=forces, virial=virial)
