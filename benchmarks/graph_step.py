"""Time an M3GNet or MEGNet training step on the CPU: trainkeel against the original and matgl.

    python benchmarks/graph_step.py m3gnet training.json --original PYTHON --matgl PYTHON
    python benchmarks/graph_step.py megnet crystals.json --target KEY --original PYTHON

Each runs in turn, as a process of its own, in float32, on the same batches in the same order.
M3GNet learns energies and forces. The peers build their graphs beforehand and train through their
own trainers. Our guard stays in. A step's time includes putting its batch together.

The warm-up is left out on every side. By default it is an epoch and a step, since TensorFlow traces
again when it meets the short batch at the end of the first epoch.
"""

import argparse
import json
import math
import statistics
import sys
import tempfile
from itertools import pairwise
from pathlib import Path
from typing import Any

from timing import Result, program, report, run, time_trainkeel

import trainkeel
from trainkeel.atoms.config import DataConfig, LabelKeys
from trainkeel.atoms.readers import read
from trainkeel.atoms.structures import Frame
from trainkeel.base.errors import InputError
from trainkeel.engine.sampler import Sampler

PEERS = ("original", "matgl")
BATCH_SIZES = {"m3gnet": 8, "megnet": 32}
TIMED_EPOCHS = {"m3gnet": 1, "megnet": 5}


def as_record(frame: Frame, target: str | None) -> dict[str, Any]:
    record = {name: getattr(frame, name).tolist() for name in ("symbols", "positions", "cell")}
    if target:
        record["value"] = float(frame.targets[0])
    elif frame.energy is not None and frame.forces is not None:
        record |= {"value": frame.energy, "forces": frame.forces.tolist()}
    if not frame.pbc.all() or not math.isfinite(record.get("value", math.nan)):
        raise InputError(f"{frame.origin} is not periodic or lacks a label. The peers need both.")
    return record


def time_ours(args: argparse.Namespace, folder: Path) -> Result:
    folder.mkdir()
    given = ["--model", args.model, "--data", str(args.data.resolve()), "--seed", "0"]
    given += ["--batch-size", str(args.batch_size), "--steps", str(args.warm_up + args.steps)]
    given += ["--strict"]  # a sample that was left out would change the batches
    given += ["--target", args.target] if args.target else ["--set", "loss.stress=0"]
    settings = ["data.valid_fraction=0", "log.every=1", *args.set]
    result = time_trainkeel(given, settings, folder, args.threads, args.warm_up)
    weights = trainkeel.load(folder / "run").parameters()
    result.note = f"{sum(tensor.numel() for tensor in weights):,}"
    return result


def time_peer(name: str, work: str, args: argparse.Namespace, folder: Path) -> Result:
    folder.mkdir()
    (folder / "work.json").write_text(work)
    script = Path(__file__).resolve().parent / "peers" / f"graph_{name}.py"
    _, peak = run([getattr(args, name), str(script)], folder, args.threads)
    times = json.loads((folder / "times.json").read_text())
    if not all(math.isfinite(end["loss"]) for end in times["ends"]):
        sys.exit(f"The loss of {name} is not finite, so its times mean nothing.")
    wall, cpu = (
        [b[clock] - a[clock] for a, b in pairwise(times["ends"][args.warm_up - 1 :])]
        for clock in ("wall", "cpu")
    )
    # Far less than the time in the table means that the machine was busy.
    print(f"{name}: {statistics.median(cpu):.4f} s of CPU time a step", file=sys.stderr)
    return Result(
        args.model if name == "original" else name, wall, peak, f"{times['parameters']:,}"
    )


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("model", choices=BATCH_SIZES)
    add("data", type=Path, help="periodic structures with their labels")
    add("--target", metavar="KEY", help="what MEGNet learns")
    add("--original", type=program, metavar="PYTHON", help="a Python that has m3gnet or megnet")
    add("--matgl", type=program, metavar="PYTHON", help="a Python that has matgl")
    add("--threads", type=int, default=1, help="CPU threads for every side (default: 1)")
    add("--batch-size", type=int, help="default: 8 for M3GNet, 32 for MEGNet")
    add("--warm-up", type=int, help="steps that are not timed (default: an epoch and one)")
    add("--steps", type=int, help="timed steps (default: an epoch for M3GNet, five for MEGNet)")
    add("--set", action="append", default=[], metavar="KEY=VALUE", help="passed to trainkeel")
    add("--peers-only", action="store_true", help="leave trainkeel out")
    args = parser.parse_args()
    if bool(args.target) != (args.model == "megnet"):
        parser.error("megnet needs --target, and m3gnet takes none")
    for name, least in (("batch_size", 1), ("warm_up", 1), ("steps", 2)):
        if getattr(args, name) is not None and getattr(args, name) < least:
            parser.error(f"--{name.replace('_', '-')} needs to be {least} or more")
    return args


def main() -> None:
    args = arguments()
    config = DataConfig(keys=LabelKeys(targets=[args.target] if args.target else []))
    frames = [as_record(frame, args.target) for frame in read([str(args.data)], config).structures]
    args.batch_size = args.batch_size or BATCH_SIZES[args.model]
    sampler = Sampler([(range(len(frames)), args.batch_size)], 0)
    args.warm_up = args.warm_up or sampler.epoch + 1
    args.steps = args.steps or max(2, TIMED_EPOCHS[args.model] * sampler.epoch)
    batches = [sampler[step] for step in range(args.warm_up + args.steps)]
    work = json.dumps({"model": args.model, "frames": frames, "batches": batches})
    with tempfile.TemporaryDirectory() as scratch:
        ours = None if args.peers_only else time_ours(args, Path(scratch, "trainkeel"))
        peers = [time_peer(n, work, args, Path(scratch, n)) for n in PEERS if getattr(args, n)]
    print(f"{args.model}, {args.data}, batch size: {args.batch_size}, threads: {args.threads}")
    print(f"Steps {args.warm_up + 1} to {args.warm_up + args.steps}\n")
    report([ours, *peers] if ours else peers, ours, "parameters")


if __name__ == "__main__":
    try:
        main()
    except InputError as error:
        sys.exit(str(error))
