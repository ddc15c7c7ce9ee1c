"""Time a SeqNN training step on the CPU: trainkeel against Baskerville.

    python benchmarks/seqnn_step.py params.json DATA --baskerville CLONE --python ITS_PYTHON

Each runs in turn, as a process of its own, on the same files and in the same environment. A step
includes reading its batch, augmentation, the loss, the training metrics and the update. Validation
and checkpoints are taken out on both sides, and our guard stays in. A step time is that of an
interval over its length, and the first interval, which holds the start-up, is left out.
"""

import argparse
import os
import re
import tempfile
from itertools import pairwise
from pathlib import Path

from timing import Result, program, report, run, time_trainkeel


def time_ours(args: argparse.Namespace, folder: Path) -> Result:
    arguments = [str(args.params), "--data", str(args.data), "--steps", str(args.steps)]
    settings = [f"log.every={args.every}", *args.set]
    return time_trainkeel(arguments, settings, folder, args.threads, warm_up=args.every)


def time_peer(args: argparse.Namespace, folder: Path) -> Result:
    search = [str(args.baskerville / "src"), *filter(None, [os.environ.get("PYTHONPATH")])]
    command = ["env", f"PYTHONPATH={os.pathsep.join(search)}", args.python]
    command += [str(Path(__file__).resolve().with_name("seqnn_peer.py"))]
    command += [str(args.params), str(args.data), str(args.steps)]
    output, peak = run(command, folder, args.threads)
    found = re.findall(r"^clock (\d+) (\S+) (\S+)$", output, re.MULTILINE)
    wall, cpu = ({int(line[0]): float(line[column]) for line in found} for column in (1, 2))
    busy = step_times(cpu, args.every)
    return Result("Baskerville", step_times(wall, args.every), peak, f"{sum(busy) / len(busy):.4f}")


def step_times(clock: dict[int, float], every: int) -> list[float]:
    steps = [step for step in clock if step and step % every == 0]
    return [(clock[b] - clock[a]) / (b - a) for a, b in pairwise(steps)]


def place(text: str) -> Path:
    if not Path(text).exists():
        raise argparse.ArgumentTypeError(f"{text} does not exist")
    return Path(text).resolve()


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("params", type=place, help="a Baskerville params.json")
    add("data", type=place, help="a Baskerville data folder, for the first head")
    add("--baskerville", type=place, metavar="CLONE", help="a clone of calico/baskerville")
    add("--python", type=program, help="a Python with TensorFlow 2.15 and Baskerville's needs")
    add("--threads", type=int, default=1, help="CPU threads for both sides (default: 1)")
    add("--steps", type=int, default=40, help="on each side (default: 40)")
    add("--every", type=int, default=5, help="steps in a timed interval (default: 5)")
    add("--set", action="append", default=[], metavar="KEY=VALUE", help="passed to trainkeel")
    add("--peers-only", action="store_true", help="leave trainkeel out")
    args = parser.parse_args()
    if args.every < 1 or args.steps < 3 * args.every:
        parser.error("--steps needs three intervals of --every steps or more")
    if bool(args.baskerville) != bool(args.python) or (args.peers_only and not args.python):
        parser.error("Baskerville needs both --baskerville and --python")
    return args


def main() -> None:
    args = arguments()
    with tempfile.TemporaryDirectory() as mine, tempfile.TemporaryDirectory() as theirs:
        ours = None if args.peers_only else time_ours(args, Path(mine))
        peers = [time_peer(args, Path(theirs))] if args.baskerville else []
    print(f"{args.params}, {args.data}, threads: {args.threads}\n")
    report([ours, *peers] if ours else peers, ours, "mean CPU s/step")


if __name__ == "__main__":
    main()
