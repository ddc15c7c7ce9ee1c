"""A potential's errors by group, with the defaults and with those of release 0.1.0.

    python benchmarks/rare_groups.py copper/test.json --model m3gnet --out runs/copper
    python benchmarks/rare_groups.py silicon/training.extxyz --valid silicon/test.extxyz \\
        --model deeppot --steps 3333 --out runs/silicon

Runs that are already in --out are resumed or reused.
"""

import argparse
import time
from pathlib import Path

import yaml

import trainkeel

#: What takes a run back to the earlier defaults.
BEFORE = {
    "deeppot": {"data.rare_repeats": 1, "train.batch_size": "auto", "loss.intensive": False},
    "m3gnet": {"data.rare_repeats": 1},
}
#: The factors to meV/atom, meV/Å and GPa.
FIGURES = {"energy_mae": 1000, "force_mae": 1000, "stress_mae": 160.2177}


def print_groups(groups: dict) -> None:
    print("| Group | Part | Frames | Energy, meV/atom | Forces, meV/Å | Stress, GPa |")
    print("| --- " * 6 + "|")
    for name, scores in groups.items():
        for part, own in (("trained", scores.get("trained")), ("held out", scores)):
            if own and own["frames"]:
                cells = (f"{own[k] * unit:.3g}" if k in own else "" for k, unit in FIGURES.items())
                print(f"| {Path(name).name} | {part} | {own['frames']} | {' | '.join(cells)} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", nargs="+")
    parser.add_argument("--valid", nargs="+", default=[])
    parser.add_argument("--model", choices=BEFORE, required=True)
    parser.add_argument("--steps", type=int)
    parser.add_argument("--epochs", type=float)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    parser.add_argument("--only", choices=["before", "now"])
    parser.add_argument("--out", type=Path, required=True)
    args = parser.parse_args()

    pairs = (setting.split("=", 1) for setting in args.set)
    given = {key: yaml.safe_load(value) for key, value in pairs}
    for side in [args.only] if args.only else ["before", "now"]:
        started = time.process_time()
        outcome = trainkeel.train(
            model=args.model,
            data=args.data,
            valid=args.valid or None,
            steps=args.steps,
            epochs=args.epochs,
            seed=args.seed,
            settings=(BEFORE[args.model] if side == "before" else {}) | given,
            out=args.out / side,
        )
        print(f"\n{args.out / side}: {time.process_time() - started:.0f} s of CPU\n")
        print_groups(trainkeel.test(outcome.out, args.data + args.valid)["groups"])


if __name__ == "__main__":
    main()
