"""What a fine-tune on one element forgets of two others, with and without replay.

A potential learns silicon and tantalum, and is then fine-tuned on copper. The old errors are of
the frames that it was never trained on. With `unlabelled`, it has to label the old frames itself.
"""

import argparse
from pathlib import Path

import ase.io

import trainkeel

METRICS = ("force_mae", "energy_mae")


def errors(run: Path, data: list[str]) -> list[float]:
    scores = trainkeel.test(run, data)
    return [scores[name] for name in METRICS]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for flag in ("--old", "--new"):
        parser.add_argument(flag, nargs="+", required=True, metavar="FILE")
    parser.add_argument("--model", default="m3gnet")
    parser.add_argument(
        "--steps", type=int, nargs=2, default=(1500, 500), metavar=("FIRST", "THEN")
    )
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path, default=Path("runs/replay"))
    args = parser.parse_args()

    first = args.out / "start"
    trainkeel.train(model=args.model, data=args.old, steps=args.steps[0], seed=args.seed, out=first)
    bare = [atoms.copy() for file in args.old for atoms in ase.io.read(file, ":")]
    for atoms in bare:
        atoms.info, atoms.arrays = {}, {k: atoms.arrays[k] for k in ("numbers", "positions")}
    ase.io.write(unlabelled := args.out / "unlabelled.extxyz", bare)

    before = errors(first, args.old)
    print("| Replay | Old forces | Ratio | Old energies | Ratio | New forces | New energies |")
    print("| --- " * 7 + "|")
    for name, files in {"none": [], "labelled": args.old, "unlabelled": [str(unlabelled)]}.items():
        run, settings = args.out / name, {"data.replay.files": files}
        trainkeel.train(
            data=args.new,
            init=first,
            steps=args.steps[1],
            seed=args.seed,
            settings=settings,
            out=run,
        )
        old = (f"{e:.3g} | {e / b:.2f}" for e, b in zip(errors(run, args.old), before, strict=True))
        print(f"| {name} | {' | '.join([*old, *(f'{e:.3g}' for e in errors(run, args.new))])} |")


if __name__ == "__main__":
    main()
