"""Time a DeepPot-SE training step on the CPU: trainkeel against DeePMD-kit's back ends.

    python benchmarks/deeppot_step.py input.json --tensorflow PATH_TO_DP --pytorch PATH_TO_DP

Each runs in turn, as a process of its own, on the same input and in the same environment.
Validation and checkpoints are taken out on every side. Our guard and the fast path's checks of
itself stay in. A step time is that of a logging interval over its length, and the first interval,
which holds the start-up, is left out.

TensorFlow runs one more forward pass for each line that it logs. The last column, DeePMD-kit's
own average, shows how much that matters.
"""

import argparse
import json
import os
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

from trainkeel.base.documents import read_document
from trainkeel.base.errors import InputError
from trainkeel.interop.deepmd_keys import Training

NEVER = 10**9
THREADS = (
    "OMP_NUM_THREADS",
    "MKL_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "DP_INTRA_OP_PARALLELISM_THREADS",
)
BACK_ENDS = {"tensorflow": "--tf", "pytorch": "--pt"}


@dataclass
class Result:
    name: str
    seconds: list[float]  # for a step, in each interval
    peak_bytes: int
    own_average: str = ""

    @property
    def median(self) -> float:
        return statistics.median(self.seconds)


def write_input(args: argparse.Namespace, steps: int, folder: Path) -> None:
    document = read_document(args.input)
    training = document["training"]
    for key in ("validation_data", "numb_epoch", "stat_file", "save_dir", *Training.aliases):
        training.pop(key, None)
    training |= {"numb_steps": steps, "disp_freq": args.every, "save_freq": NEVER}
    training |= {"disp_training": True, "time_training": True}
    training |= {"disp_file": "lcurve.out", "save_ckpt": "model.ckpt"}
    data = training.get("training_data", training)
    systems = [data["systems"]] if isinstance(data["systems"], str) else data["systems"]
    data["systems"] = [str(args.input.resolve().parent / system) for system in systems]
    if args.precision:
        for net in ("descriptor", "fitting_net"):
            document["model"].setdefault(net, {})["precision"] = args.precision
    folder.mkdir()
    (folder / "input.json").write_text(json.dumps(document, indent=2))


def run(command: list[str], folder: Path, threads: int) -> tuple[str, int]:
    """The output of a command, and its peak resident memory in bytes."""
    environment = os.environ | dict.fromkeys(THREADS, str(threads))
    environment |= {"DP_INTER_OP_PARALLELISM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    print(f"Running {' '.join(command)}", file=sys.stderr)
    with (folder / "output.txt").open("w") as log:
        process = subprocess.Popen(command, cwd=folder, env=environment, stdout=log, stderr=log)
        _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    output = (folder / "output.txt").read_text(errors="replace")
    if process.returncode:
        sys.exit(f"{output[-3000:]}\n{command[0]} ended with status {process.returncode}.")
    return output, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def time_ours(args: argparse.Namespace, folder: Path) -> Result:
    write_input(args, args.steps, folder)
    command = [sys.executable, "-m", "trainkeel", "train", "input.json"]
    command += ["--steps", str(args.steps), "--out", "run"]
    for setting in (
        f"log.every={args.every}",
        f"train.validate_every={NEVER}",
        "checkpoint.every_time=null",
        *args.set,
    ):
        command += ["--set", setting]
    _, peak = run(command, folder, args.threads)
    lines = (folder / "run" / "metrics.jsonl").read_text().splitlines()
    records: list[dict[str, Any]] = [json.loads(line) for line in lines]
    records = [r for r in records if r.get("split") == "train" and r["step"] >= args.every]
    seconds = [(b["time"] - a["time"]) / (b["step"] - a["step"]) for a, b in pairwise(records)]
    return Result("trainkeel", seconds, peak)


def time_peer(name: str, args: argparse.Namespace, folder: Path) -> Result:
    write_input(args, args.peer_steps, folder)
    command = [getattr(args, name), BACK_ENDS[name], "train", "input.json", "--skip-neighbor-stat"]
    output, peak = run(command, folder, args.threads)
    # Each line gives the time since the line before it.
    found = re.findall(r"batch +(\d+): total wall time = ([\d.]+) s", output, re.IGNORECASE)
    marks = [(int(step), float(time)) for step, time in found if int(step) >= args.every]
    seconds = [time / (step - before) for (before, _), (step, time) in pairwise(marks)]
    if len(seconds) < 2:
        sys.exit(f"{output[-3000:]}\nThis output has no step times as DeePMD-kit 3.2 logs them.")
    average = re.search(r"average training time: ([\d.]+)", output)
    return Result(f"DeePMD-kit, {name}", seconds, peak, average[1] if average else "")


def report(results: list[Result], ours: Result | None) -> None:
    print("| | median s/step | quartiles | mean | last quarter | peak GB | own average |")
    print("|---" * 7 + "|")
    for result in results:
        seconds = result.seconds
        low, _, high = statistics.quantiles(seconds, n=4, method="inclusive")
        print(
            f"| {result.name} | {result.median:.4f} | {low:.4f} to {high:.4f} "
            f"| {statistics.mean(seconds):.4f} "
            f"| {statistics.median(seconds[len(seconds) * 3 // 4 :]):.4f} "
            f"| {result.peak_bytes / 1e9:.2f} | {result.own_average} |"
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


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("input", type=Path, help="a DeePMD-kit input; data paths are relative to it")
    for name in BACK_ENDS:
        add(f"--{name}", type=program, metavar="PATH_TO_DP", help=f"a dp that has {name}")
    add("--threads", type=int, default=1, help="CPU threads for every side (default: 1)")
    add("--precision", choices=["float64", "float32"], help="of the nets (default: the input's)")
    add("--steps", type=int, default=2000, help="ours, as the fast path refines itself (2000)")
    add("--peer-steps", type=int, default=120, help="DeePMD-kit's (default: 120)")
    add("--every", type=int, default=20, help="steps in a timed interval (default: 20)")
    add("--set", action="append", default=[], metavar="KEY=VALUE", help="passed to trainkeel")
    add("--peers-only", action="store_true", help="leave trainkeel out")
    args = parser.parse_args()
    if args.every < 1 or min(args.steps, args.peer_steps) < 3 * args.every:
        parser.error("--steps and --peer-steps need three intervals of --every steps or more")
    return args


def main() -> None:
    args = arguments()
    with tempfile.TemporaryDirectory() as scratch:
        ours = None if args.peers_only else time_ours(args, Path(scratch, "trainkeel"))
        peers = [time_peer(n, args, Path(scratch, n)) for n in BACK_ENDS if getattr(args, n)]
    print(f"{args.input}, threads: {args.threads}, precision: {args.precision or 'as the input'}\n")
    report([ours, *peers] if ours else peers, ours)


if __name__ == "__main__":
    try:
        main()
    except InputError as error:
        sys.exit(str(error))
