"""Measure trainkeel beside its peers, and print the tables. docs/benchmarks.md has the method.

Each result is stored as soon as it exists, and the tables show all that the folder holds. A chosen
measurement is taken again, except for a peer's 20-minute run.
"""

import argparse
import sys
from collections.abc import Iterator
from pathlib import Path

from trainkeel.base.errors import InputError

from .measure import measure
from .process import Failed
from .results import Result, Results
from .tables import page
from .works import ACCURACY, BASKERVILLE, OUR_STEPS, OURS, PARTS, WORKS, Part, Side, Work


def chosen(args: argparse.Namespace, results: Results) -> Iterator[tuple[Work, Part, Side]]:
    for part, work, side in ((p, w, s) for p in PARTS for w in WORKS for s in w.sides):
        if part.name not in args.part or work.name not in args.work or side.name not in args.side:
            continue
        if part is ACCURACY and not (work.accuracy and side in (OURS, work.peers[0])):
            continue
        if side is BASKERVILLE and not args.baskerville:
            print("Baskerville is left out. Give its clone with --baskerville.", file=sys.stderr)
            continue
        kept = part is ACCURACY and side is not OURS and results.sound(work, part, side)
        if not kept or args.peer_steps.get(work.name, kept.steps) != kept.steps:
            yield work, part, side


def absolute(text: str) -> Path:
    return Path(text).resolve()


def steps_of_work(text: str) -> tuple[str, int]:
    name, _, steps = text.partition("=")
    if name not in OUR_STEPS or not steps.isdecimal() or not int(steps):
        raise argparse.ArgumentTypeError(f"{text} is not WORK=N for {', '.join(OUR_STEPS)}")
    return name, int(steps)


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.bench",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    sides = [side for work in WORKS for side in work.sides]
    for flag, things in (("--work", WORKS), ("--part", PARTS), ("--side", sides)):
        names = list(dict.fromkeys(thing.name for thing in things))
        text = f"any of {', '.join(names)} (default: all)"
        add(flag, nargs="+", choices=names, default=names, metavar="NAME", help=text)
    for flag, default, text in (
        ("--data", "../shared/data", "holds water, silicon, crystals and genome-tiny"),
        ("--envs", "runs/peers", "of the peers' environments, made if they are missing"),
        ("--out", "runs/bench", "of the results"),
    ):
        add(flag, type=absolute, default=default, metavar="FOLDER", help=f"{text} ({default})")
    add("--baskerville", type=absolute, metavar="CLONE", help="a clone of calico/baskerville")
    add("--steps", type=int, metavar="N", help="timed steps on every side, in place of the usual")
    for flag, text in (("--our-steps", "our"), ("--peer-steps", "the peer's")):
        text = f"the length of {text} run for accuracy"
        add(flag, nargs="+", type=steps_of_work, default=[], metavar="WORK=N", help=text)
    add("--set", action="append", default=[], metavar="KEY=VALUE", help="passed to trainkeel")
    add("--tables", action="store_true", help="measure nothing, and print what is stored")
    args = parser.parse_args()
    args.our_steps, args.peer_steps = dict(args.our_steps), dict(args.peer_steps)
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
    for work, part, side in () if args.tables else chosen(args, results):
        print(f"Measuring {side.name} on {work.name}, {part.name}", file=sys.stderr)
        try:
            result = measure(work, part, side, results, args)
        except (Failed, InputError, OSError) as error:
            print(f"That failed: {error}", file=sys.stderr)
            result, failures = Result(failure=str(error)), failures + 1
        results.save(work, part, side, result)
    print(page(results) or f"There is no result in {args.out}.")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
