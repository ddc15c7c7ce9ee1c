"""Time to step 1, step time and memory of the real command on many small structures (Linux).

    python benchmarks/large_data.py 100000 1000000

Each size is started twice with one cache, and so is read and checked only the first time. Memory is
the peak of RssAnon, summed over the process tree, which leaves out mapped files.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
from ase.data import chemical_symbols

SYSTEMS = 200
#: Of a cube, so that no two atoms come close.
CORNERS = np.indices((2, 2, 2)).reshape(3, -1).T / 2


def write_data(folder: Path, count: int, elements: int) -> None:
    """DeePMD-kit systems of 4 to 8 atoms, each on a spring to its site."""
    rng = np.random.default_rng(0)
    for k, frames in enumerate(map(len, np.array_split(np.arange(count), SYSTEMS))):
        types = rng.integers(elements, size=4 + k % 5)
        edges = rng.uniform(4.6, 5.4, (frames, 1, 3))
        moves = rng.normal(0, 0.1, (frames, len(types), 3))
        moves -= moves.mean(axis=1, keepdims=True)
        arrays = {
            "coord": CORNERS[: len(types)] * edges + moves,
            "box": edges * np.eye(3),
            "energy": (moves**2).sum(axis=(1, 2)) - (3 + types / elements).sum(),
            "force": -2 * moves,
        }
        (system := folder / f"system{k:03}" / "set.000").mkdir(parents=True)
        np.savetxt(system.parent / "type.raw", types, fmt="%d")
        np.savetxt(system.parent / "type_map.raw", chemical_symbols[11:][:elements], fmt="%s")
        for name, values in arrays.items():
            np.save(system / f"{name}.npy", values.reshape(frames, -1))


def anonymous_mb(pid: int) -> float:
    with suppress(OSError, IndexError):  # it has ended
        own = int(Path(f"/proc/{pid}/status").read_text().split("RssAnon:")[1].split()[0]) / 1024
        lists = Path(f"/proc/{pid}/task").glob("*/children")
        return own + sum(anonymous_mb(int(c)) for file in lists for c in file.read_text().split())
    return 0.0


def cpu_seconds(pid: int) -> float:
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def start(folder: Path, out: Path, args: argparse.Namespace) -> tuple[float, float, float, float]:
    """Seconds to step 1 by the clock and of CPU, the median step in ms, and the peak in MB."""
    settings = [f"data.cache={folder / 'cache'}", "log.every=1", "train.valid_batches=2"]
    line = [sys.executable, "-m", "trainkeel", "train", "--data", str(folder / "data")]
    line += ["--model", args.model, "--steps", str(args.steps), "--batch-size", "8"]
    line += ["--out", str(out), *(word for setting in settings for word in ("--set", setting))]
    metrics, output = out / "metrics.jsonl", out.with_suffix(".log")
    began, first, peak = time.monotonic(), None, 0.0
    with output.open("w") as log, subprocess.Popen(line, stdout=log, stderr=log) as run:
        while run.poll() is None:
            peak = max(peak, anonymous_mb(run.pid))
            if not first and metrics.exists() and metrics.stat().st_size:
                first = time.monotonic() - began, cpu_seconds(run.pid)
            time.sleep(0.05)
    if run.returncode or not first:
        sys.exit(output.read_text())
    records = map(json.loads, metrics.read_text().splitlines())
    times = [record["time"] for record in records if record["split"] == "train"]
    return *first, 1000 * float(np.median(np.diff(times))), peak


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("sizes", nargs="+", type=int, help="numbers of structures")
    parser.add_argument("--model", default="m3gnet", choices=["m3gnet", "deeppot"])
    parser.add_argument("--elements", type=int, default=8)
    parser.add_argument("--steps", type=int, default=30)
    args = parser.parse_args()
    print("structures   start  to step 1, s  of CPU, s  step, ms  memory, MB  cache, MB")
    for size in args.sizes:
        with tempfile.TemporaryDirectory() as name:
            write_data((folder := Path(name)) / "data", size, args.elements)
            for which in ("first", "second"):
                clock, cpu, step, peak = start(folder, folder / which, args)
                disk = sum(path.stat().st_size for path in (folder / "cache").rglob("*")) / 2**20
                figures = f"{clock:13.1f} {cpu:10.1f} {step:9.1f} {peak:11,.0f} {disk:10,.0f}"
                print(f"{size:10,} {which:>7} {figures}", flush=True)


if __name__ == "__main__":
    main()
