"""What the drill trains: tiny models, and generated data that they learn in a few steps."""

import json
from collections.abc import Callable, Mapping
from copy import deepcopy
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np

from trainkeel.genome.readers import tfrecord

STEPS, EPOCHS, VALID = 120, 2, 24

Sample = dict[str, np.ndarray]
#: For a sample, by its data set's name and its index, what spoils it in place.
Spoilers = Mapping[tuple[str, int], Callable[[Sample], None]]


@dataclass
class Subject:
    settings: dict[str, Any]
    #: The labels that its loss reads.
    labels: tuple[str, ...]

    @property
    def size(self) -> int:
        return STEPS * self.settings["train.batch_size"] // EPOCHS

    def write(self, folder: Path, spoilers: Spoilers) -> dict[str, Any]:
        """Write the data, and return the settings that name it."""
        raise NotImplementedError

    def error(self, metrics: Mapping[str, float]) -> float:
        """The validation error, as a share of that of the best constant."""
        raise NotImplementedError


def name_of(file: str) -> str:
    """Of the data set that a file belongs to."""
    return Path(file).name.removeprefix("train-").partition(".")[0]


def _spoilt(sample: Sample, spoil: Callable[[Sample], None]) -> Sample:
    spoil(sample := deepcopy(sample))
    return sample


@dataclass
class Alloy(Subject):
    """Rattled and strained cells of copper and gold."""

    #: Cubes of four atoms, along each axis.
    cubes: tuple[int, int, int] = (1, 1, 1)

    @cached_property
    def _frames(self) -> list[Sample]:
        random = np.random.default_rng(0)
        return [_frame(random, self.cubes) for _ in range(VALID + self.size)]

    @cached_property
    def _texts(self) -> list[str]:
        return list(map(_extxyz, self._frames))

    def write(self, folder: Path, spoilers: Spoilers) -> dict[str, Any]:
        texts, train, valid = self._texts[VALID:], folder / "0.extxyz", folder / "valid.extxyz"
        for (_, index), spoil in spoilers.items():
            texts[index] = _extxyz(_spoilt(self._frames[VALID + index], spoil))
        train.write_text("".join(texts))
        valid.write_text("".join(self._texts[:VALID]))
        return {"data.train": str(train), "data.valid": str(valid), "data.valid_batch_size": VALID}

    def error(self, metrics: Mapping[str, float]) -> float:
        values = np.array([frame[self.labels[0]] for frame in self._frames[:VALID]])
        if "forces" in self.labels:
            return metrics["force_rmse"] / float(np.sqrt(np.mean(values**2)))
        return metrics["mae"] / float(np.abs(values - np.median(values)).mean())


_SITES = np.array([[0, 0, 0], [0, 1, 1], [1, 0, 1], [1, 1, 0]]) / 2
_IMAGES = np.array(list(product((-1, 0, 1), repeat=3)))
_REACH = 3.3  # Å, between the first neighbours and the second


def _frame(random: np.random.Generator, cubes: tuple[int, int, int]) -> Sample:
    """Labelled by a Morse potential, and with a noisy property that spreads like a band gap."""
    sites = np.concatenate([_SITES + corner for corner in np.ndindex(cubes)])
    gold = random.random(len(sites)) < 0.5
    swell = random.normal(0, 0.015)
    cell = (3.7 + 0.2 * gold.mean()) * ((1 + swell) * np.eye(3) + random.normal(0, 0.01, (3, 3)))
    positions = sites @ cell + random.normal(0, random.uniform(0.05, 0.1), sites.shape)
    cell = np.diag(cubes) @ cell
    vectors = positions[None, :, None] + _IMAGES @ cell - positions[:, None, None]
    lengths = np.linalg.norm(vectors, axis=-1)
    near = (lengths > 0) & (lengths < _REACH)
    decay = np.exp(-1.5 * (lengths - (2.6 + 0.08 * gold + 0.08 * gold[:, None])[..., None]))
    pull = np.where(near, 0.9 * (decay - decay**2) / np.maximum(lengths, 0.1), 0)[..., None]
    pairs = 0.3 * np.where(near, decay**2 - 2 * decay, 0)
    return {
        "gold": gold,
        "cell": cell,
        "positions": positions,
        "energy": np.array([pairs.sum() / 2 - np.where(gold, 1.4, 1.9).sum()]),
        "forces": (pull * vectors).sum(axis=(1, 2)),
        "stress": np.einsum("ijsa,ijsb->ab", pull * vectors, vectors) / 2 / np.linalg.det(cell),
        "gap": np.array([np.exp(10 * swell + 2 * gold.mean()) + random.normal(0, 0.3)]),
    }


def _extxyz(frame: Sample) -> str:
    def text(values: np.ndarray) -> str:
        return " ".join(f"{value:.8g}" for value in values.flat)

    head = f'Lattice="{text(frame["cell"])}" Properties=species:S:1:pos:R:3:forces:R:3 pbc="T T T"'
    labels = f"energy={text(frame['energy'])} gap={text(frame['gap'])}"
    rows = zip(frame["gold"], frame["positions"], frame["forces"], strict=True)
    atoms = "".join(f"{'Au' if gold else 'Cu'} {text(r)} {text(f)}\n" for gold, r, f in rows)
    return f'{len(frame["gold"])}\n{head} {labels} stress="{text(frame["stress"])}"\n{atoms}'


_LENGTH, _BINS, _TRACKS = 128, 8, 2
_MOTIFS = np.array([[3, 0, 3, 0, 0, 0], [2, 1, 1, 0, 1, 1]])


class Genome(Subject):
    """Random DNA in which planted motifs drive the counts. Each head has a data set of its own."""

    @cached_property
    def _sets(self) -> list[list[Sample]]:
        heads = sum(key.startswith("model.heads.") for key in self.settings)
        random, count = np.random.default_rng(0), VALID + self.size // heads
        return [[_window(random, head) for _ in range(count)] for head in range(heads)]

    @cached_property
    def _records(self) -> list[list[bytes]]:
        return [list(map(_record, windows)) for windows in self._sets]

    def write(self, folder: Path, spoilers: Spoilers) -> dict[str, Any]:
        for head, records in enumerate(self._records):
            own, train = folder / f"set-{head}", records[VALID:]
            for (name, index), spoil in spoilers.items():
                if name == str(head):
                    train[index] = _record(_spoilt(self._sets[head][VALID + index], spoil))
            (own / "tfrecords").mkdir(parents=True)
            tfrecord.write_records(own / "tfrecords" / f"train-{head}.tfr", train)
            tfrecord.write_records(own / "tfrecords" / f"valid-{head}.tfr", records[:VALID])
            (own / "targets.txt").write_text("\tidentifier\n0\tfirst\n1\tsecond\n")
            shape = {"seq_length": _LENGTH, "target_length": _BINS, "num_targets": _TRACKS}
            coding = {"seq_1hot": True, "pool_width": _LENGTH // _BINS, "crop_bp": 0}
            counts = {"train_seqs": len(train), "valid_seqs": VALID}
            (own / "statistics.json").write_text(json.dumps(shape | coding | counts))
        return {"data.train": [str(folder / f"set-{head}") for head in range(len(self._sets))]}

    def error(self, metrics: Mapping[str, float]) -> float:
        return (1 - metrics["r2"]) ** 0.5


def _window(random: np.random.Generator, head: int) -> Sample:
    bases, rates = random.integers(0, 4, _LENGTH, np.uint8), np.full((_BINS, _TRACKS), 0.2)
    for at in random.choice(_BINS, 4, replace=False):
        track = random.integers(_TRACKS)
        motif, width = _MOTIFS[(head + track) % len(_MOTIFS)], _LENGTH // _BINS
        start = at * width + random.integers(width - len(motif) + 1)
        bases[start : start + len(motif)], rates[at, track] = motif, 4 + head
    return {"bases": bases, "counts": random.poisson(10 * rates) / 10}


def _record(window: Sample) -> bytes:
    counts = window["counts"]
    # Baskerville clips what float16 cannot hold.
    counts = np.where(np.isfinite(counts), counts.clip(-65504, 65504), counts).astype("<f2")
    return tfrecord.example({"sequence": window["bases"].tobytes(), "target": counts.tobytes()})


def _seqnn(heads: int) -> Genome:
    """SeqNN has no default rate or schedule of its own, as it always comes with a config."""
    head = {"name": "final", "units": _TRACKS, "activation": "softplus"}
    settings = {
        "model.name": "seqnn",
        "model.seq_length": _LENGTH,
        "model.activation": "gelu",
        "model.norm_type": "batch",
        "model.bn_momentum": 0.9,
        "model.trunk": [
            {"name": "conv_dna", "filters": 32, "kernel_size": 7, "pool_size": _LENGTH // _BINS},
        ],
        "train.batch_size": 4,
        "optimizer.lr": 0.1,
        "schedule.name": "cosine",
    }
    return Genome(settings | {f"model.heads.h{i}": head for i in range(heads)}, ("counts",))


_POTENTIAL = ("forces", "energy", "stress")
SUBJECTS = {
    "deeppot": Alloy(
        {"model.name": "deeppot", "model.cutoff": 3.5, "model.smooth_from": 1.0, "model.axis": 4}
        | {"model.embedding.layers": [8], "model.fitting.layers": [24], "train.batch_size": 2},
        _POTENTIAL,
        cubes=(2, 2, 1),
    ),
    "m3gnet": Alloy(
        {"model.name": "m3gnet", "model.cutoff": 3.5, "model.threebody_cutoff": 3.0}
        | {"model.width": 8, "model.blocks": 1, "model.max_l": 2, "train.batch_size": 2},
        _POTENTIAL,
    ),
    "megnet": Alloy(
        {"model.name": "megnet", "model.cutoff": 3.5, "data.keys.targets": ["gap"]}
        | {"model.blocks": 1, "model.widths": [16, 8, 8], "model.centres": 16}
        | {"model.embedding": 4, "model.set2set_steps": 1, "train.batch_size": 4}
        | {"optimizer.lr": 0.012},  # at its default, so small a net may not leave its plateau
        ("gap",),
    ),
    "seqnn": _seqnn(heads=1),
    "seqnn-heads": _seqnn(heads=3),
}
