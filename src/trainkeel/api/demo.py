"""A small alloy set labelled by ASE's EMT, with a few accidents planted in it."""

from pathlib import Path
from typing import Any

import ase.io
import numpy as np
from ase import Atoms
from ase.build import bulk
from ase.calculators.emt import EMT
from ase.calculators.singlepoint import SinglePointCalculator

#: A small net and a short run, at a learning rate that is far too high.
SETTINGS: dict[str, Any] = {
    "model.cutoff": 5.0,
    "model.smooth_from": 2.0,
    "model.axis": 8,
    "model.embedding.layers": [16, 32],
    "model.fitting.layers": [64, 64],
    "train.steps": 2500,
    "train.batch_size": 2,
    "train.validate_every": 500,
    "optimizer.lr": 0.5,
    "schedule.final_lr": 1e-4,
    "log.every": 500,
    "check.enabled": False,
}


def alloys(count: int, seed: int) -> list[Atoms]:
    """Rattled and strained cells of 32 copper and gold atoms."""
    random, frames = np.random.default_rng(seed), []
    for _ in range(count):
        gold = random.uniform(0.1, 0.9)
        atoms = bulk("Cu", "fcc", a=3.6 + 0.48 * gold, cubic=True).repeat(2)
        atoms.symbols[random.permutation(32)[: round(32 * gold)]] = "Au"
        strain = np.eye(3) + random.normal(0, 0.012, (3, 3))
        atoms.set_cell(atoms.cell @ strain, scale_atoms=True)
        atoms.positions += random.normal(0, random.uniform(0.04, 0.12), (32, 3))
        atoms.calc = EMT()
        labels = atoms.get_properties(["energy", "forces", "stress"])
        atoms.calc = SinglePointCalculator(
            atoms, **{k: labels[k] for k in ("energy", "forces", "stress")}
        )
        frames.append(atoms)
    return frames


def plant_accidents(frames: list[Any]) -> list[str]:
    """Spoil three frames, and say how."""
    frames[7].calc.results["forces"][4, 1] = np.nan
    frames[21].positions[9] = frames[21].positions[2]
    frames[40].calc.results["forces"] *= 1000
    return [
        "frame 7 has a NaN among its forces",
        "frame 21 has two atoms on top of each other",
        "frame 40 has forces 1,000 times too large",
    ]


def write_data(folder: Path) -> tuple[dict[str, str], list[str]]:
    """Returns the files `train`, `valid` and `test`, and the accidents in the first."""
    sets = {"train": alloys(160, seed=0), "valid": alloys(20, seed=1), "test": alloys(20, seed=2)}
    accidents = plant_accidents(sets["train"])
    folder.mkdir(parents=True, exist_ok=True)
    for name, frames in sets.items():
        ase.io.write(folder / f"{name}.extxyz", frames)
    return {name: str(folder / f"{name}.extxyz") for name in sets}, accidents
