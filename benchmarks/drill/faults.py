"""The faults. Each acts on a run from outside: on its files, its tensors or its process."""

import errno
import math
import os
import signal
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from subjects import EPOCHS, Sample, Spoilers, Subject

from trainkeel.base import retries
from trainkeel.base.tensorfile import named_tensors

Random = np.random.Generator


@dataclass
class Live:
    """What a fault can reach in a running process."""

    model: torch.nn.Module
    optimizer: torch.optim.Optimizer
    data: Any


class Fault:
    """No fault, and the moments at which one can act. All that it draws comes from `random`."""

    #: It ends the process, and the same command is then run again.
    interrupts = False

    def __init__(self, subject: Subject, step: int, random: Random) -> None:
        self.subject, self.step, self.random = subject, step, random
        #: What was drawn, for the record.
        self.about: dict[str, Any] = {}

    def spoilers(self, batches: Sequence[Sequence[tuple[str, int]]]) -> Spoilers:
        """`batches` holds the samples of each step of the first epoch."""
        return {}

    def settings(self, clean_rate: float) -> dict[str, Any]:
        return {}

    def before_step(self, step: int, live: Live) -> None: ...

    def after_step(self, step: int, live: Live) -> None: ...

    def before_rerun(self, run: Path) -> None: ...

    def _pick(self, items: Sequence[Any]) -> Any:
        return items[self.random.integers(len(items))]

    def _between(self, low: float, high: float) -> float:
        return math.exp(self.random.uniform(math.log(low), math.log(high)))


class BadSamples(Fault):
    """One in the step's batch, and up to two more in later ones. All come in the first epoch."""

    def spoilers(self, batches: Sequence[Sequence[tuple[str, int]]]) -> Spoilers:
        self.step = math.ceil(self.step / EPOCHS)
        later = self.random.integers(self.step, len(batches) + 1, self.random.integers(3))
        self.about["label"] = self.label = self._pick(self.subject.labels)
        return {tuple(self._pick(batches[step - 1])): self.spoil for step in (self.step, *later)}

    def spoil(self, sample: Sample) -> None:
        raise NotImplementedError

    def _set_one(self, values: np.ndarray, value: float) -> None:
        values.flat[self.random.integers(values.size)] = value


class NanLabel(BadSamples):
    def spoil(self, sample: Sample) -> None:
        # An energy of NaN is a missing label, which is masked and is no fault.
        self._set_one(sample["forces" if self.label == "energy" else self.label], math.nan)


class InfLabel(BadSamples):
    def spoil(self, sample: Sample) -> None:
        self._set_one(sample[self.label], self._pick([math.inf, -math.inf]))


class BadInput(BadSamples):
    """A coordinate of NaN or Inf, or a byte that is no base."""

    def spoil(self, sample: Sample) -> None:
        if "bases" in sample:
            self._set_one(sample["bases"], self.random.integers(5, 256))
        else:
            self._set_one(sample["positions"], self._pick([math.nan, math.inf]))


class Impossible(BadSamples):
    """Two atoms on top of each other, or a negative count."""

    def spoil(self, sample: Sample) -> None:
        if "counts" in sample:
            self._set_one(sample["counts"], -self._between(1, 1000))
        else:
            image = self._pick([0, 1]) * sample["cell"][0]
            sample["positions"][1] = sample["positions"][0] + image + self._pick([0, 1e-3, 0.1])


class Placeholder(BadSamples):
    """One number is what a code writes for an overflow, or for no result."""

    def spoil(self, sample: Sample) -> None:
        self._set_one(sample[self.label], self._pick([65504, 999999, 1e20]))


class Thousandfold(BadSamples):
    def spoil(self, sample: Sample) -> None:
        sample[self.label] *= 1000


class WrongUnit(BadSamples):
    """As from kcal/mol, kJ/mol or hartree, or with the sign flipped."""

    def spoil(self, sample: Sample) -> None:
        signs = [] if self.label == "counts" else [-1]
        factor = self.about.setdefault("factor", self._pick([23.06, 96.49, 1 / 27.21, *signs]))
        sample[self.label] *= factor


class Poison(Fault):
    """One number of a tensor is overwritten, or a stretch of them."""

    def __init__(self, *arguments: Any, place: str, huge: bool) -> None:
        super().__init__(*arguments)
        self.place = place
        size = self._between(1e4, 1e30) if huge else self._pick([math.nan, math.nan, math.inf])
        self.value = size * self._pick([1, -1])

    @torch.no_grad()
    def after_step(self, step: int, live: Live) -> None:
        if step != self.step:
            return
        tensors = {
            "weights": live.model.named_parameters(),
            "buffers": live.model.named_buffers(),
            "moments": named_tensors(live.optimizer.state_dict()["state"]),
        }[self.place]
        name, tensor = self._pick(
            [(n, t) for n, t in tensors if t.is_floating_point() and not n.endswith("step")]
        )
        start = int(self.random.integers(tensor.numel()))
        stop = min(start + self._pick([1, 64]), tensor.numel())
        tensor.put_(torch.arange(start, stop), tensor.new_full([stop - start], self.value))
        self.about |= {"tensor": name, "value": f"{self.value:.1e}", "count": stop - start}


class HighRate(Fault):
    """The whole schedule is too high, as from a wrong --lr."""

    def settings(self, clean_rate: float) -> dict[str, Any]:
        self.step, self.about["factor"] = 1, self._between(10, 1000)
        return {"optimizer.lr": clean_rate * self.about["factor"]}


class RateJump(Fault):
    """The schedule is too high from the step on, as from a wrong restart or milestone."""

    def settings(self, clean_rate: float) -> dict[str, Any]:
        self.about["factor"] = self._between(10, 1000)
        return {}

    def before_step(self, step: int, live: Live) -> None:
        for group in live.optimizer.param_groups if step >= self.step else ():
            group["lr"] *= self.about["factor"]


def _die(*_: Any) -> None:
    os.kill(os.getpid(), signal.SIGKILL)


class Kill(Fault):
    """SIGKILL, between the backward pass and the update."""

    interrupts = True

    def before_step(self, step: int, live: Live) -> None:
        if step == self.step:
            live.optimizer.register_step_pre_hook(_die)


class KillSaving(Fault):
    """SIGKILL in the next save, at one of the moments at which it waits for the disk."""

    interrupts = True

    def before_step(self, step: int, live: Live) -> None:
        if step == self.step:
            self.about["syncs"] = syncs = int(self.random.integers(6))
            calls = iter([*[os.fsync] * syncs, _die])
            os.fsync = lambda file: next(calls)(file)


class DamagedCheckpoint(Kill):
    """A kill, after which the newest checkpoint is damaged."""

    def __init__(self, *arguments: Any, damage: Callable[[Path, Random], None]) -> None:
        super().__init__(*arguments)
        self.damage = damage

    def before_rerun(self, run: Path) -> None:
        self.damage(max((run / "checkpoints").glob("step-*")), self.random)


def _any_file(checkpoint: Path, random: Random) -> Path:
    return checkpoint / ("manifest.json" if random.random() < 0.25 else "state.safetensors")


def _truncate(checkpoint: Path, random: Random) -> None:
    file = _any_file(checkpoint, random)
    os.truncate(file, random.integers(file.stat().st_size - 1))


def _flip_bit(checkpoint: Path, random: Random) -> None:
    file = _any_file(checkpoint, random)
    content = bytearray(file.read_bytes())
    content[random.integers(len(content))] ^= 1 << random.integers(8)
    file.write_bytes(content)


def _remove_manifest(checkpoint: Path, random: Random) -> None:
    (checkpoint / "manifest.json").unlink()


class FailingReads(Fault):
    """After the step the data cannot be read: a few times, or for as long as the process lives."""

    def __init__(self, *arguments: Any, lasting: bool) -> None:
        super().__init__(*arguments)
        self.interrupts = lasting
        self.left = math.inf if lasting else int(self.random.integers(1, len(retries.PAUSES)))

    def before_step(self, step: int, live: Live) -> None:
        if step != self.step:
            return
        read, code = type(live.data).__getitem__, self._pick([errno.EIO, errno.ESTALE])

        def failing(data: Any, index: Any) -> Any:
            if self.left:
                self.left -= 1
                raise OSError(code, os.strerror(code))
            return read(data, index)

        type(live.data).__getitem__ = failing
        retries.PAUSES = tuple(pause / 1000 for pause in retries.PAUSES)  # only to save waiting


#: By family, each kind and what makes it.
FAMILIES: dict[str, dict[str, Callable[..., Fault]]] = {
    "sample": {
        "nan-label": NanLabel,
        "inf-label": InfLabel,
        "bad-input": BadInput,
        "impossible": Impossible,
        "placeholder": Placeholder,
        "thousandfold": Thousandfold,
        "wrong-unit": WrongUnit,
    },
    "state": {
        f"{size}-{place}": partial(Poison, place=place, huge=size == "huge")
        for size in ("nan", "huge")
        for place in ("weights", "buffers", "moments")
    },
    "rate": {"high-rate": HighRate, "rate-jump": RateJump},
    "kill": {"kill": Kill, "kill-saving": KillSaving},
    "checkpoint": {
        "truncated": partial(DamagedCheckpoint, damage=_truncate),
        "bit-flip": partial(DamagedCheckpoint, damage=_flip_bit),
        "no-manifest": partial(DamagedCheckpoint, damage=_remove_manifest),
    },
    "read": {
        "brief-outage": partial(FailingReads, lasting=False),
        "lasting-outage": partial(FailingReads, lasting=True),
    },
}
KINDS = {kind: make for family in FAMILIES.values() for kind, make in family.items()}
