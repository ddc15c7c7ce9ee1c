"""What `audit` finds of labels that were spoiled on purpose, and what they cost the model.

    python benchmarks/wrong_labels.py training.extxyz --test test.extxyz --out runs/silicon
    python benchmarks/wrong_labels.py molecules/molecules.json --target u0_atom --share 0.03 \\
        --model megnet --epochs 100 --out runs/u0

With `--share 0` the data stays clean. A run that is already in --out is reused.
"""

import argparse
import json
import time
from dataclasses import replace
from pathlib import Path

import ase.io
import numpy as np
import yaml
from ase.calculators.singlepoint import SinglePointCalculator
from ase.units import Bohr, Hartree, kcal, mol

import trainkeel
from trainkeel.atoms.config import DataConfig
from trainkeel.atoms.readers import read
from trainkeel.base.settings import assign


def times(factor):
    return lambda frame, *_: replace(frame, forces=frame.forces * factor)


def shuffled(frame, random, _):
    return replace(frame, forces=random.permutation(frame.forces))


def noisy(frame, random, _):
    noise = random.normal(0, 0.6 * frame.forces.std(), frame.forces.shape)
    return replace(frame, forces=frame.forces + noise - noise.mean(axis=0))


def shifted(frame, random, _):
    return replace(frame, energy=frame.energy + random.choice([-0.25, 0.25]) * len(frame))


def swapped(frame, random, frames):
    return replace(frame, targets=frames[random.integers(len(frames))].targets)


def converted(frame, random, _):
    factor = random.choice([Hartree, 1 / Hartree, mol / kcal, kcal / mol, 1000, 0.001])
    return replace(frame, targets=frame.targets * factor)


OF_FRAMES = {
    "sign": times(-1),
    "energy": shifted,
    "times 0.53": times(Bohr),
    "shuffled": shuffled,
    "times 1.89": times(1 / Bohr),
    "noise": noisy,
    "over 27.2": times(1 / Hartree),
}
OF_TABLES = {"swapped": swapped, "unit": converted}


def spoil(frames, share, seed):
    """Give the frames with that share spoiled, and the kind of damage by index."""
    random = np.random.default_rng(seed)
    kinds = OF_FRAMES if frames[0].targets is None else OF_TABLES
    damage, names = {}, list(kinds)
    for i in random.permutation(len(frames)).tolist():
        kind = names[len(damage) % len(names)]
        # No factor and no order changes forces that are zero.
        has_effect = kind not in OF_FRAMES or kind == "energy" or frames[i].forces.std() > 0.15
        if has_effect and len(damage) < round(share * len(frames)):
            damage[i] = kind
    spoilt = [
        kinds[damage[i]](frame, random, frames) if i in damage else frame
        for i, frame in enumerate(frames)
    ]
    return spoilt, damage


def write(path, frames, target):
    images = [frame.to_atoms() for frame in frames]
    for atoms, frame in zip(images, frames, strict=True):
        if kind := frame.kind or frame.group:
            atoms.info["config_type"] = kind
        if target:
            atoms.info[target] = frame.targets[0]
            continue
        stress = None if frame.virial is None else -frame.virial / frame.volume
        labels = {"energy": frame.energy, "forces": frame.forces, "stress": stress}
        atoms.calc = SinglePointCalculator(atoms, **labels)
    ase.io.write(path, images)


def timed(function, *arguments):
    started = time.process_time()
    return function(*arguments), time.process_time() - started


def print_audit(run, damage, total, sizes):
    """`sizes` has the change of each label of a table, in the model's held-out errors."""
    _, passed = timed(trainkeel.predict, run, run.parent / "data.extxyz")
    audit, took = timed(trainkeel.audit, run)
    reasons = {suspect["index"]: suspect["reason"] for suspect in audit["suspects"]}
    for i in sorted(damage.keys() | reasons.keys(), key=lambda i: damage.get(i, "sound")):
        print(f"{i:6} {damage.get(i, 'sound'):11} {reasons.get(i, 'MISSED')}")
    print(f"Spoiled and named: {len(damage.keys() & reasons.keys())} of {len(damage)}")
    for least in (1, 3, 10) if sizes else ():
        large = {i for i in damage if sizes[i] > least}
        print(f"  of those off by over {least} MAE: {len(large & reasons.keys())} of {len(large)}")
    print(f"Sound and named: {len(reasons.keys() - damage.keys())} of {total - len(damage)}")
    down = {entry["index"] for entry in audit["turned_down"]}
    print(f"Turned down: {len(down & damage.keys())} spoiled, {len(down - damage.keys())} sound")
    print(f"The audit took {took:.2f} s, or {took / passed:.2f} passes of prediction.")


def sizes_of_damage(run, frames, spoilt, damage):
    """Compare each change with the model's error on the sound samples that it has not seen."""
    unseen = json.loads((run / "split-used.json").read_text())["used"][0]
    sound = [i for i, part in enumerate(unseen) if part == "v" and i not in damage]
    predicted = trainkeel.predict(run, [frames[i].to_atoms() for i in sound])["prediction"]
    error = np.abs(predicted - [frames[i].targets[0] for i in sound]).mean()
    print(f"MAE on the {len(sound)} sound validation samples: {error:.4g}")
    return {i: abs(spoilt[i].targets[0] - frames[i].targets[0]) / error for i in damage}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", nargs="+")
    parser.add_argument("--test", nargs="+", help="Clean data, to score the model on.")
    parser.add_argument("--target")
    parser.add_argument("--model", default="m3gnet")
    parser.add_argument("--epochs", type=float, default=12)
    parser.add_argument("--share", type=float, default=0.07)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--read", action="append", default=[], metavar="KEY=VALUE", help="In data.")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    parser.add_argument("--out", type=Path, required=True)
    args = parser.parse_args()

    reading = {"keys": {"targets": [args.target] if args.target else []}}
    for key, value in (pair.split("=", 1) for pair in args.read):
        assign(reading, key, yaml.safe_load(value))
    frames = list(read(args.data, DataConfig(**reading)).structures)
    spoilt, damage = spoil(frames, args.share, args.seed)
    args.out.mkdir(parents=True, exist_ok=True)
    write(args.out / "data.extxyz", spoilt, args.target)
    settings = {key: yaml.safe_load(value) for key, value in (s.split("=", 1) for s in args.set)}
    run = trainkeel.train(
        model=args.model,
        data=args.out / "data.extxyz",
        target=args.target,
        epochs=args.epochs,
        seed=args.seed,
        settings=settings,
        out=args.out / "run",
    ).out
    if args.test:
        scores = trainkeel.test(run, args.test)
        for name, group in ({"all": scores} | scores["groups"]).items():
            errors = (f"{key} {value:.4g}" for key, value in group.items() if key.endswith("mae"))
            print(f"{Path(name).name}: {', '.join(errors)}")
    sizes = sizes_of_damage(run, frames, spoilt, damage) if args.target else {}
    print_audit(run, damage, len(frames), sizes)


if __name__ == "__main__":
    main()
