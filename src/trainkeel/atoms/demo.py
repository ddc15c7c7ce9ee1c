"""A small alloy set labelled by ASE's EMT, with a few accidents planted in it."""

from pathlib import Path

import ase.io
import numpy as np
from ase import Atoms
from ase.build import bulk
from ase.calculators.emt import EMT
from ase.calculators.singlepoint import SinglePointCalculator
from ase.units import Bohr

from trainkeel.base.settings import Layer
from trainkeel.registry.domain import Demo

_LABELS = ["energy", "forces", "stress"]
#: A short run, at a learning rate that is far too high. Each model adds its own small net.
_SHORT_RUN = {
    "train.steps": 800,
    "train.batch_size": 2,
    "train.validate_every": 200,
    "optimizer.lr": 0.5,
    "schedule.warmup_ratio": 0,
    "schedule.final_lr": 1e-4,
    "log.every": 200,
}


def alloys(count: int, seed: int) -> list[Atoms]:
    """Make rattled and strained cells of 32 copper and gold atoms."""
    random, frames = np.random.default_rng(seed), []
    for _ in range(count):
        gold = random.uniform(0.1, 0.9)
        atoms = bulk("Cu", "fcc", a=3.6 + 0.48 * gold, cubic=True).repeat(2)
        atoms.symbols[random.permutation(32)[: round(32 * gold)]] = "Au"
        strain = np.eye(3) + random.normal(0, 0.012, (3, 3))
        atoms.set_cell(atoms.cell @ strain, scale_atoms=True)
        atoms.positions += random.normal(0, random.uniform(0.04, 0.12), (32, 3))
        atoms.calc = EMT()
        labels = atoms.get_properties(_LABELS)
        atoms.calc = SinglePointCalculator(atoms, **{name: labels[name] for name in _LABELS})
        frames.append(atoms)
    return frames


def demo(settings: Layer, scratch: Path, folder: Path) -> Demo:
    """Write the data in `scratch`. The settings name it as if it were in `folder`."""
    train, valid, test = alloys(160, seed=0), alloys(20, seed=1), alloys(20, seed=2)
    train[21].positions[9] = train[21].positions[2]
    accidents = ["frame 21 has two atoms on top of each other"]
    if "data.keys.targets" in settings:
        for atoms in train + valid + test:
            atoms.info["energy_per_atom"] = atoms.calc.results["energy"] / len(atoms)
        mean = np.mean([atoms.info["energy_per_atom"] for atoms in train])
        baseline = np.mean([abs(atoms.info["energy_per_atom"] - mean) for atoms in test])
        verdict = f"MAE {{mae:.4f}} eV/atom; predicting the mean gives {baseline:.4f} eV/atom"
        train[40].info["energy_per_atom"] = np.nan
        accidents.append("frame 40 has NaN as its label, which reading already finds")
        train[90].info["energy_per_atom"] *= -1
        accidents.append("frame 90 has its label's sign flipped, which only the audit can find")
    else:
        baseline = np.sqrt(np.mean([atoms.get_forces() ** 2 for atoms in test]))
        verdict = f"force RMSE {{force_rmse:.3f}} eV/Å; predicting zero gives {baseline:.3f} eV/Å"
        train[7].calc.results["forces"][4, 1] = np.nan
        train[40].calc.results["forces"] *= 1000
        accidents.insert(0, "frame 7 has a NaN among its forces")
        accidents.append("frame 40 has forces 1,000 times too large")
        train[90].calc.results["forces"] *= Bohr
        train[120].calc.results["forces"] = train[120].get_forces()[::-1]
        accidents.append("frame 90 has its forces in eV/Bohr, which only the audit can find")
        accidents.append("frame 120 has its forces in reverse order, likewise")

    files = {}
    for name, frames in {"train": train, "valid": valid, "test": test}.items():
        ase.io.write(scratch / f"{name}.extxyz", frames)
        files[name] = str(folder / f"{name}.extxyz")
    settings = _SHORT_RUN | settings | {"data.train": files["train"], "data.valid": files["valid"]}
    about = "Copper-gold cells are labelled with ASE's EMT."
    return Demo(about, settings, files["test"], accidents, verdict)
