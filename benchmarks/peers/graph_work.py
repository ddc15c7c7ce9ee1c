"""The work that graph_step.py hands to a peer, and the times that go back.

The scripts beside this one run in the peers' own environments, in a folder that holds `work.json`.
"""

import json
import time
from pathlib import Path

import numpy as np
from pymatgen.core import Structure


class Work:
    def __init__(self) -> None:
        work = json.loads(Path("work.json").read_text())
        frames = work["frames"]
        self.model, self.batches = work["model"], work["batches"]
        self.batch_size = max(map(len, self.batches))
        self.structures = [
            Structure(f["cell"], f["symbols"], f["positions"], coords_are_cartesian=True)
            for f in frames
        ]
        self.values = [f["value"] for f in frames]  # the energy, or the target
        self.forces = [np.array(f["forces"], dtype="float32") for f in frames if "forces" in f]
        self._ends: list[dict[str, float]] = []

    def end_step(self, loss: float) -> None:
        self._ends.append({"wall": time.perf_counter(), "cpu": time.process_time(), "loss": loss})

    def finish(self, parameters: int) -> None:
        Path("times.json").write_text(json.dumps({"parameters": parameters, "ends": self._ends}))
