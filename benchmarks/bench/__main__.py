"""Measure trainkeel beside its peers, and print the tables. docs/benchmarks.md has the method.

Each result is stored as soon as it exists, and the tables show all that the folder holds. A chosen
measurement is taken again, except for a peer's long run for accuracy.
"""

import argparse
import sys
from collections.abc import Iterator
from pathlib import Path

from trainkeel.base.errors import InputError

from . import variants
from .measure import measure
from .process import Failed
from .results import Result, Results
from .tables import page
from .works import ACCURACY, BASKERVILLE, PARTS, SEEDS, TRIALS, WORKS, Trial


def chosen(args: argparse.Namespace, results: Results) -> Iterator[Trial]:
    for trial in TRIALS:
        work, part, side = trial.work, trial.part, trial.side
        if part.name not in args.part or work.name not in args.work or side.name not in args.side:
            continue
        if trial.seed not in SEEDS[: args.rounds]:
            continue
        if side is BASKERVILLE and not args.baskerville:
            print("Baskerville is left out. Give its clone with --baskerville.", file=sys.stderr)
        elif part is not ACCURACY or side.is_ours or not results.sound(trial):
            yield trial


def absolute(text: str) -> Path:
    return Path(text).resolve()


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.bench",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    sides = [trial.side for trial in TRIALS]
    for flag, things in (("--work", WORKS), ("--part", PARTS), ("--side", sides)):
        names = list(dict.fromkeys(thing.name for thing in things))
        names += ["variants"] * (things is WORKS)
        text = f"any of {', '.join(names)} (default: all)"
        add(flag, nargs="+", choices=names, default=names, metavar="NAME", help=text)
    for flag, default, text in (
        ("--data", "../shared/data", "holds a folder for each data set"),
        ("--envs", "runs/peers", "of the peers' environments, made if they are missing"),
        ("--out", "runs/bench", "of the results"),
    ):
        add(flag, type=absolute, default=default, metavar="FOLDER", help=f"{text} ({default})")
    add("--baskerville", type=absolute, metavar="CLONE", help="a clone of calico/baskerville")
    add("--rounds", type=int, choices=range(1, len(SEEDS) + 1), help="fewer than all")
    add("--steps", type=int, metavar="N", help="timed steps on every side, in place of the usual")
    add("--set", action="append", default=[], metavar="KEY=VALUE", help="passed to trainkeel")
    add("--tables", action="store_true", help="measure nothing, and print what is stored")
    args = parser.parse_args()
    if args.steps is not None and args.steps < 2:
        parser.error(f"--steps is {args.steps}, but a spread needs 2 or more")
    if not (args.tables or args.data.is_dir()):
        parser.error(f"{args.data} is no folder. Give the data's folder with --data")
    if args.baskerville and not (args.baskerville / "src" / "baskerville").is_dir():
        parser.error(f"{args.baskerville} has no src/baskerville. Give the root of the clone")
    return args


def main() -> int:
    args, failures = arguments(), 0
    results = Results(args.out)
    args.out.mkdir(parents=True, exist_ok=True)
    for trial in () if args.tables else chosen(args, results):
        print(f"Measuring {trial}", file=sys.stderr)
        try:
            result = measure(trial, results, args)
        except (Failed, InputError, OSError) as error:
            print(f"That failed: {error}", file=sys.stderr)
            result, failures = Result(failure=str(error)), failures + 1
        results.save(trial, result)
    if "variants" in args.work and args.baskerville and not args.tables:
        for seed in SEEDS[: args.rounds]:
            print(f"Measuring variants.{seed}", file=sys.stderr)
            variants.measure(seed, args)
    print(page(results) or f"There is no result in {args.out}.")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
