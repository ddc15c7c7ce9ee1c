"""The size of a long run's report, and the time that `trainkeel report` takes to write it.

python benchmarks/report_size.py [STEPS]
"""

import json
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from trainkeel.base.findings import Origin
from trainkeel.engine.run_folder import REPORT, RunFolder
from trainkeel.guard.incidents import Incident, IncidentFolder

#: What a potential logs.
METRICS = ["energy_mae", "energy_rmse", "force_mae", "force_rmse", "virial_rmse", "stress_mae"]
METRICS += ["stress_rmse", "loss", "objective"]
OF_A_STEP = ["lr", "grad_norm", "samples_per_second", "peak_memory_mb"]


def write_run(folder: Path, steps: int) -> None:
    """A training record at every step, a validation at every 1,000th, and 100 incidents."""
    random, names = np.random.default_rng(0), METRICS + OF_A_STEP
    with (folder / "metrics.jsonl").open("w") as file:
        for step in range(1, steps + 1):
            values = (random.lognormal(0, 0.4, len(names)) * (step + 100) ** -0.5).tolist()
            start = {"step": step, "split": "train", "time": step / 20}
            print(json.dumps(start | dict(zip(names, values, strict=True))), file=file)
            if step % 1000 == 0:
                valid = dict.fromkeys(METRICS, 1.2 * (step + 100) ** -0.5)
                print(json.dumps(start | {"split": "valid"} | valid), file=file)
    incidents = IncidentFolder(folder, 0)
    for number, step in enumerate(sorted(random.integers(steps, size=100).tolist()), 1):
        incident = Incident(step, "spike", "bad_sample", "quarantine", [Origin("data", step)])
        incident.note(loss=1e6, grad_norm=1e7)
        incidents.write(number, incident, {"weights": {}})
    RunFolder(folder).write_status({"state": "done", "step": steps})


def main(steps: int) -> None:
    with tempfile.TemporaryDirectory() as name:
        write_run(folder := Path(name), steps)
        began = time.monotonic()
        subprocess.run([sys.executable, "-m", "trainkeel", "report", name], check=True)
        wall, used = time.monotonic() - began, resource.getrusage(resource.RUSAGE_CHILDREN)
        log, page = ((folder / file).stat().st_size / 1e6 for file in ("metrics.jsonl", REPORT))
    print(f"{steps:,} steps, {log:.0f} MB of records: a report of {page:.2f} MB")
    print(f"{wall:.1f} s, of which {used.ru_utime + used.ru_stime:.1f} s on the CPU")


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 1_000_000)
