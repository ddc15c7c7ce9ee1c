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
from statistics import median

from bench.process import NEVER, THREADS

TORCHRUN = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
TORCHRUN += ["--rdzv-backend=c10d", "--rdzv-conf=store_type=file"]


def start(launcher: list[str], options: list[str], out: Path) -> subprocess.Popen:
    command = [sys.executable, *launcher, "-m", "trainkeel", "train", *options, "--out", str(out)]
    for setting in (f"train.validate_every={NEVER}", "data.valid_fraction=0", "log.every=9"):
        command += ["--set", setting]
    environment = os.environ | dict.fromkeys(THREADS, "1") | {"CUDA_VISIBLE_DEVICES": ""}
    environment["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"  # or it listens beyond loopback
    with out.with_suffix(".log").open("w") as log:
        return subprocess.Popen(command, env=environment, stdout=log, stderr=log)


def rate(process: subprocess.Popen, out: Path, epochs: int) -> float:
    """Samples a second."""
    if process.wait():
        sys.exit(out.with_suffix(".log").read_text()[-3000:])
    records = [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]
    first, *_, last = (r for r in records if r["step"] >= records[-1]["step"] / epochs)
    return (last["samples"] - first["samples"]) / (last["time"] - first["time"])


def loopback_bytes() -> int:
    return int(Path("/sys/class/net/lo/statistics/tx_bytes").read_text())


def one_round(options: list[str], batch_size: int, epochs: int, scratch: str) -> float:
    each = [*options, f"--batch-size={batch_size}", f"--epochs={epochs}"]
    outs = [Path(scratch, name) for name in ("a", "b")]
    runs = [start([], [*each, f"--seed={seed}"], out) for seed, out in enumerate(outs)]
    apart = sum(rate(run, out, epochs) for run, out in zip(runs, outs, strict=True))
    both = [*options, f"--batch-size={2 * batch_size}", f"--epochs={2 * epochs}"]
    out, before = Path(scratch, "ranks"), loopback_bytes()
    together = rate(start(TORCHRUN, both, out), out, epochs)
    sent = (loopback_bytes() - before) / json.loads((out / "status.json").read_text())["step"] / 2
    print(
        f"Samples a second: {apart:.1f} apart and {together:.1f} as ranks, {together / apart:.0%}. "
        f"Each rank sent {sent / 1e6:.3f} MB a step, if nothing else used the loopback device.",
        flush=True,
    )
    return together / apart


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--batch-size", type=int, default=8, help="of each process")
    parser.add_argument("--epochs", type=int, default=3, help="that each process works through")
    parser.add_argument("--rounds", type=int, default=3, help="as a machine's pace drifts")
    args, options = parser.parse_known_args()
    shares = []
    for _ in range(args.rounds):
        with tempfile.TemporaryDirectory() as scratch:
            shares.append(one_round(options, args.batch_size, args.epochs, scratch))
    print(f"Two ranks train {median(shares):.0%} as fast as two independent runs (the median).")


if __name__ == "__main__":
    main()
