"""What the repulsive core changes: M3GNet's holes, its test error and its dynamics at 5,000 K.

    python benchmarks/core_effect.py FILE... --set data.units.stress=bar

A fifth of the frames is held out and scored. The core takes no part in training, so one run serves
for the model with it and the model without.
"""

import argparse
from pathlib import Path

import trainkeel
from trainkeel.base import formats, tensorfile
from trainkeel.cli.options import settings_from


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs="+")
    parser.add_argument("--set", action="append", metavar="KEY=VALUE")
    parser.add_argument("--epochs", type=int, default=12)
    parser.add_argument("--seed", type=int, default=11)
    parser.add_argument("--out", type=Path, default=Path("runs/core"))
    args = parser.parse_args()

    settings = settings_from(args.set) | {"data.valid_fraction": 0.2, "data.split.seed": args.seed}
    length = {"epochs": args.epochs, "seed": args.seed}
    run = trainkeel.train(
        model="m3gnet", data=args.data, **length, settings=settings, out=args.out / "run"
    ).out
    stored = formats.read_model(run / "best.safetensors")
    for core in ("zbl", "none"):
        stored["model"]["repulsion"] = core
        tensorfile.dump("model", stored, path := args.out / f"{core}.safetensors")
        scores = trainkeel.test(path, args.data)
        found = trainkeel.probe(
            path, args.data, temperatures=[5000], steps=2000, out=args.out / core
        )
        print(f"{core}: {scores['energy_mae']:.5f} eV/atom, {scores['force_mae']:.5f} eV/Å")
        for flaw in (*found["holes"], *found["collapses"], *found["drift"]):
            print(f"  {flaw['message']}")


if __name__ == "__main__":
    main()
