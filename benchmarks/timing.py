"""What the step benchmarks share: each side as a process of its own, and the table of results."""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

NEVER = 10**9
THREADS = (
    "OMP_NUM_THREADS",
    "MKL_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "DP_INTRA_OP_PARALLELISM_THREADS",
    "TF_NUM_INTRAOP_THREADS",
)
#: How many operations TensorFlow runs side by side. PyTorch runs one.
POOLS = ("DP_INTER_OP_PARALLELISM_THREADS", "TF_NUM_INTEROP_THREADS")


@dataclass
class Result:
    name: str
    seconds: list[float]  # for a step, in each interval
    peak_bytes: int
    note: str = ""

    @property
    def median(self) -> float:
        return statistics.median(self.seconds)


def run(command: list[str], folder: Path, threads: int) -> tuple[str, int]:
    """The output of a command, and its peak resident memory in bytes."""
    environment = os.environ | dict.fromkeys(THREADS, str(threads))
    environment |= dict.fromkeys(POOLS, "1") | {"CUDA_VISIBLE_DEVICES": ""}
    print(f"Running {' '.join(command)}", file=sys.stderr)
    with (folder / "output.txt").open("w") as log:
        process = subprocess.Popen(command, cwd=folder, env=environment, stdout=log, stderr=log)
        _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    output = (folder / "output.txt").read_text(errors="replace")
    if process.returncode:
        sys.exit(f"{output[-3000:]}\n{command[0]} ended with status {process.returncode}.")
    return output, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def time_trainkeel(
    arguments: Sequence[str], settings: Sequence[str], folder: Path, threads: int, warm_up: int
) -> Result:
    """`trainkeel train` with its guard, but no validation or checkpoint on the way."""
    command = [sys.executable, "-m", "trainkeel", "train", *arguments, "--out", "run"]
    for setting in (f"train.validate_every={NEVER}", "checkpoint.every_time=null", *settings):
        command += ["--set", setting]
    _, peak = run(command, folder, threads)
    records = map(json.loads, (folder / "run" / "metrics.jsonl").read_text().splitlines())
    timed = [r for r in records if r.get("split") == "train" and r["step"] >= warm_up]
    seconds = [(b["time"] - a["time"]) / (b["step"] - a["step"]) for a, b in pairwise(timed)]
    return Result("trainkeel", seconds, peak)


def report(results: list[Result], ours: Result | None, note: str) -> None:
    print(f"| | median s/step | quartiles | mean | last quarter | peak GB | {note} |")
    print("|---" * 7 + "|")
    for result in results:
        seconds = result.seconds
        low, _, high = statistics.quantiles(seconds, n=4, method="inclusive")
        print(
            f"| {result.name} | {result.median:.4f} | {low:.4f} to {high:.4f} "
            f"| {statistics.mean(seconds):.4f} "
            f"| {statistics.median(seconds[len(seconds) * 3 // 4 :]):.4f} "
            f"| {result.peak_bytes / 1e9:.2f} | {result.note} |"
        )
    for peer in results:
        if ours and peer is not ours:
            by_mean = statistics.mean(peer.seconds) / statistics.mean(ours.seconds)
            print(
                f"Against {peer.name}: {peer.median / ours.median:.2f} times as fast by medians, "
                f"{by_mean:.2f} by means, in {ours.peak_bytes / peer.peak_bytes:.2f} of its memory."
            )


def program(name: str) -> str:
    if not (found := shutil.which(name)):
        raise argparse.ArgumentTypeError(f"{name} is not a program")
    return str(Path(found).absolute())
