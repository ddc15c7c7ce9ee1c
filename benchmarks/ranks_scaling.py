"""Two single-thread ranks of one run, against two independent single-thread runs side by side.

    python benchmarks/ranks_scaling.py --model m3gnet --data training.extxyz --batch-size 8

The ranks' global batch is twice --batch-size, so each process has the same work in both cases.
Other options go to `trainkeel train`. The first epoch, which fills the caches, is left out.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from timing import NEVER, THREADS

TORCHRUN = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]


def start(launcher: list[str], options: list[str], out: Path) -> subprocess.Popen:
    command = [sys.executable, *launcher, "-m", "trainkeel", "train", *options, "--out", str(out)]
    for setting in (f"train.validate_every={NEVER}", "data.valid_fraction=0", "log.every=1"):
        command += ["--set", setting]
    environment = os.environ | dict.fromkeys(THREADS, "1") | {"CUDA_VISIBLE_DEVICES": ""}
    with out.with_suffix(".log").open("w") as log:
        return subprocess.Popen(command, env=environment, stdout=log, stderr=log)


def rate(process: subprocess.Popen, out: Path, epochs: int) -> float:
    """Samples a second."""
    if process.wait():
        sys.exit(out.with_suffix(".log").read_text()[-3000:])
    records = [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]
    first, *_, last = records[len(records) // epochs :]
    return (last["samples"] - first["samples"]) / (last["time"] - first["time"])


def loopback_bytes() -> int:
    return int(Path("/sys/class/net/lo/statistics/tx_bytes").read_text())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--batch-size", type=int, default=8, help="of each process")
    parser.add_argument("--epochs", type=int, default=3, help="that each process works through")
    args, options = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as scratch:
        each = [*options, f"--batch-size={args.batch_size}", f"--epochs={args.epochs}"]
        outs = [Path(scratch, name) for name in ("a", "b")]
        runs = [start([], [*each, f"--seed={seed}"], out) for seed, out in enumerate(outs)]
        apart = sum(rate(run, out, args.epochs) for run, out in zip(runs, outs, strict=True))
        both = [*options, f"--batch-size={2 * args.batch_size}", f"--epochs={2 * args.epochs}"]
        out = Path(scratch, "ranks")
        before = loopback_bytes()
        together = rate(start(TORCHRUN, both, out), out, args.epochs)
        steps = json.loads((out / "status.json").read_text())["step"]
        sent = (loopback_bytes() - before) / steps / 2
    print(f"Two independent runs: {apart:.1f} samples a second in all")
    print(f"Two ranks: {together:.1f}, which is {together / apart:.0%} of that")
    print(f"Each rank sent {sent / 1e6:.3f} MB a step, if nothing else used the loopback device")


if __name__ == "__main__":
    main()
