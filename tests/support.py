"""Small models, data and helpers that many tests share."""

import json
import re
import resource
import subprocess
import sys
import time
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import ase.io
import numpy as np
import torch
from ase.build import bulk
from ase.calculators.emt import EMT
from ase.calculators.singlepoint import SinglePointCalculator
from torch import nn

import trainkeel
from trainkeel.atoms.demo import alloys
from trainkeel.atoms.readers import read
from trainkeel.base import tensorfile

#: A DeepPot that takes a few milliseconds a step. Only its sizes differ from the defaults, so it
#: trains with SOAP, a float32 fitting net, a warm-up and a moving average, as users' models do.
TINY = {
    "model.cutoff": 4.0,
    "model.smooth_from": 1.0,
    "model.axis": 4,
    "model.embedding.layers": [4, 8],
    "model.fitting.layers": [16, 16],
    "train.batch_size": "auto",
    "log.tensorboard": False,
}
#: For two runs that add the same numbers in another order, and are to agree to many digits.
FLOAT64 = {"model.fitting.precision": "float64"}
#: For two runs of different lengths that are to agree. By default the schedule follows the length.
FIXED_SCHEDULE = {"schedule.name": "constant", "schedule.warmup_steps": 5}
#: Together, this variable and these options keep torchrun on loopback.
LOOPBACK = {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}
RENDEZVOUS = ["--rdzv-backend=c10d", "--rdzv-conf=store_type=file", "--local-addr=127.0.0.1"]


def flags(settings):
    return [x for key, value in settings.items() for x in ("--set", f"{key}={json.dumps(value)}")]


def command(*arguments):
    return [sys.executable, "-m", "trainkeel", *map(str, arguments)]


def cli(*arguments, **options):
    return subprocess.run(command(*arguments), capture_output=True, text=True, **options)


@contextmanager
def file_size_limit(size):
    """Like a full disk: a write is cut short, and the next one fails."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def wait_until(condition, process):
    deadline = time.monotonic() + 120
    while not condition():
        assert process.poll() is None, "the run ended too soon"
        assert time.monotonic() < deadline
        time.sleep(0.002)


_alloys = cache(alloys)


def write_alloys(path, count=24, seed=0, spoil=None):
    ase.io.write(path, _alloys(count, seed))
    if spoil:
        frames = ase.io.read(path, ":")
        spoil(frames)
        ase.io.write(path, frames)
    return str(path)


#: An M3GNet that takes a few milliseconds a step.
SMALL_M3GNET = {
    "model.name": "m3gnet",
    "model.blocks": 1,
    "model.width": 8,
    "model.cutoff": 3.5,
    "model.threebody_cutoff": 3.0,
    "train.compile": False,
    "log.tensorboard": False,
}


def labelled(atoms, **info):
    """A copy with EMT's energy and forces."""
    atoms = atoms.copy()
    atoms.info |= info
    labels = {name: EMT().get_property(name, atoms) for name in ("energy", "forces")}
    atoms.calc = SinglePointCalculator(atoms, **labels)
    return atoms


def cells(count, seed=0, guest="Pd", guests=(1, 2, 3), size=3.65, **info):
    """Rattled and labelled cells of 8 nickel atoms, with some of them replaced."""
    random, frames = np.random.default_rng(seed), []
    for i in range(count):
        atoms = bulk("Ni", a=size + random.uniform(-0.05, 0.05), cubic=True).repeat((2, 1, 1))
        atoms.symbols[random.permutation(8)[: guests[i % len(guests)]]] = guest
        atoms.positions += random.normal(0, 0.08, (8, 3))
        frames.append(labelled(atoms, **info))
    return frames


def sorted_cells(count, number):
    """Such cells with the same atoms in the same order, as a system has them."""
    frames = cells(count, seed=number, guests=(number + 1,))
    return [labelled(atoms[atoms.numbers.argsort(kind="stable")]) for atoms in frames]


def written(path, frames):
    ase.io.write(path, frames)
    return str(path)


def write_system(folder, frames, type_map, named=True):
    """A DeePMD-kit system, of frames with the same atoms in the same order."""
    Path(folder, "set.000").mkdir(parents=True)
    np.savetxt(Path(folder, "type.raw"), [type_map.index(s) for s in frames[0].symbols], fmt="%d")
    if named:
        Path(folder, "type_map.raw").write_text("\n".join(type_map))
    arrays = {
        "box": [a.cell.array for a in frames],
        "coord": [a.positions for a in frames],
        "energy": [a.get_potential_energy() for a in frames],
        "force": [a.get_forces() for a in frames],
    }
    for name, values in arrays.items():
        np.save(Path(folder, f"set.000/{name}.npy"), np.reshape(values, (len(frames), -1)))
    return str(folder)


def frames_of(path):
    return read([str(path)]).structures


@cache
def documented_codes(data="structures"):
    """Each code that docs/findings.md lists for `structures` or `genomes`, with its action."""
    page = (Path(__file__).parents[1] / "docs/findings.md").read_text(encoding="utf-8")
    section = page.split(f"\n## {data.title()}\n")[1].split("\n## ")[0]
    return dict(re.findall(r"^\| `([a-z0-9-]+)` \| ([a-z ]+) \|[^|]+\|$", section, re.MULTILINE))


def weights(run, name="last"):
    return tensorfile.load("model", run / f"{name}.safetensors")["weights"]


def same(a, b):
    return a.keys() == b.keys() and all(torch.equal(a[key], b[key]) for key in a)


def records(run, split=None):
    lines = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    return [line for line in lines if split in (None, line["split"])]


def regression_data(count=256, seed=0):
    random = torch.Generator().manual_seed(seed)
    x = torch.randn(count, 4, generator=random)
    return x, x[:, :1].sin() + x[:, 1:2] * x[:, 2:3] + 0.1 * torch.randn(count, 1, generator=random)


def small_net(*middle):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 32), *middle, nn.Tanh(), nn.Linear(32, 1))


class Regression(trainkeel.Task):
    def __init__(self, *middle):
        train, valid = (list(zip(*regression_data(n, n), strict=True)) for n in (128, 32))
        super().__init__(small_net(*middle), train, valid)

    def loss(self, batch):
        x, y = batch
        return {"square": (self.model(x) - y).square().sum(dim=1)}

    def constant_loss(self, samples):
        return {"square": sum(float(y**2) for _, y in samples)}
