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
import re
import sys
import tempfile
from itertools import pairwise
from pathlib import Path

from timing import NEVER, Result, program, report, run, time_trainkeel

from trainkeel.base.documents import read_document
from trainkeel.base.errors import InputError
from trainkeel.interop.deepmd_keys import Training

BACK_ENDS = {"tensorflow": "--tf", "pytorch": "--pt"}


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


def time_ours(args: argparse.Namespace, folder: Path) -> Result:
    write_input(args, args.steps, folder)
    given = ["input.json", "--steps", str(args.steps)]
    settings = [f"log.every={args.every}", *args.set]
    return time_trainkeel(given, settings, folder, args.threads, warm_up=args.every)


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
    report([ours, *peers] if ours else peers, ours, "own average")


if __name__ == "__main__":
    try:
        main()
    except InputError as error:
        sys.exit(str(error))
