"""Training any potential on energies, forces and virials."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from trainkeel.atoms import batching, losses
from trainkeel.atoms.checks import diagnose, overlaps
from trainkeel.atoms.config import DataConfig, LossConfig
from trainkeel.atoms.graph import Graph, element_indices
from trainkeel.atoms.models.potential import FastPath, Potential
from trainkeel.atoms.neighbours import NeighbourCache
from trainkeel.atoms.structures import LABELS, Frame, Structures
from trainkeel.base.errors import InputError
from trainkeel.base.findings import Origin
from trainkeel.engine.config import TrainConfig
from trainkeel.engine.sampler import Sampler, in_order
from trainkeel.engine.task import Task
from trainkeel.guard.work import Diagnosis


class Tuner(Protocol):
    """Owns a model's fast path, and keeps it true to the plain one."""

    @property
    def path(self) -> FastPath | None: ...
    def tune(self, done: int) -> None: ...
    def state_dict(self) -> dict[str, Any]: ...
    def load_state_dict(self, state: Mapping[str, Any]) -> None: ...


@dataclass(frozen=True)
class Split:
    frames: Structures
    #: Every system that was read, in order, even one with no frame left: a list of batch sizes
    #: or of weights has an entry for it.
    systems: Sequence[str | None]

    @classmethod
    def of(cls, frames: Structures) -> "Split":
        return cls(frames, frames.files)


class PotentialTask(Task):
    model: Potential
    may_differentiate = False  # a potential turns autograd on for itself

    def __init__(
        self,
        model: Potential,
        train: Split,
        valid: Split | None = None,
        *,
        loss: LossConfig,
        data: DataConfig | None = None,
        neighbours: NeighbourCache | None = None,
        tuner: Tuner | None = None,
    ) -> None:
        super().__init__(model, train.frames, valid.frames if valid else None)
        self._splits = {"training": train} | ({"validation": valid} if valid else {})
        self._loss, self._data = loss, data or DataConfig()
        self._neighbours = neighbours or NeighbourCache(model.cutoff)
        ranges = {name: getattr(loss, name) or (0, 0) for name in LABELS}
        self._ranges = {name: ends for name, ends in ranges.items() if any(ends)}
        self._offsets = model.offsets.numpy(force=True).copy()
        self._tuner = tuner
        self.fast = tuner is not None

    def collate(self, samples: Sequence[Frame]) -> tuple[Graph, losses.Labels, bool]:
        has_virial = any(frame.virial is not None for frame in samples)
        return (
            self.model.graph(samples, self._neighbours),
            losses.collate_labels(samples),
            has_virial,
        )

    def loss(self, batch: tuple[Graph, losses.Labels, bool]) -> dict[str, Tensor]:
        graph, labels, has_virial = batch
        virial = has_virial and ("virial" in self._ranges or not torch.is_grad_enabled())
        with self.model.using(self._tuner.path if self._tuner and self.fast else None):
            return losses.term_sums(self.model(graph, virial), labels, graph, self._loss)

    def counts(self, samples: Sequence[Frame]) -> dict[str, float]:
        return losses.counts(samples)

    def weights(self, rate: float) -> dict[str, float]:
        return {name: end + (start - end) * rate for name, (start, end) in self._ranges.items()}

    def metrics(self, means: Mapping[str, float]) -> dict[str, float]:
        return losses.metrics(means)

    def constant_loss(self, samples: Sequence[Frame]) -> dict[str, float]:
        offsets = (self._offsets[element_indices([f], self.model.elements)].sum() for f in samples)
        each = [
            losses.constant_sums(f, e, self._loss) for f, e in zip(samples, offsets, strict=True)
        ]
        return {name: sum(sums[name] for sums in each) for name in LABELS}

    def origin(self, index: int) -> tuple[str | None, int]:
        origin = self.train.origin(index)
        return origin.file, origin.index

    def sampler(self, config: TrainConfig) -> Sampler:
        systems, data = self._splits["training"].systems, self._data
        groups = batching.groups_of(self.train, systems, config.batch_size, data.by_system)
        if len(groups) < len(systems) and data.system_weights not in (None, "prob_sys_size"):
            raise InputError(
                f"the system weights are {data.system_weights}, but batches mix the systems. "
                "Use data.by_system with a batch size other than mixed:N, or drop the weights."
            )
        shares = batching.shares_of(groups, data.system_weights if groups[1:] else None)
        drawn = np.flatnonzero(shares)
        return Sampler([groups[i] for i in drawn], config.seed, shares[drawn].tolist())

    def valid_batches(self, config: TrainConfig) -> list[list[int]]:
        if not (split := self._splits.get("validation")):
            return []
        rule = self._data.valid_batch_size or config.batch_size
        if isinstance(rule, list) and not self._data.valid_batch_size:
            rule = "auto"  # that list is about the training systems
        return in_order(batching.groups_of(split.frames, split.systems, rule, self._data.by_system))

    def before_step(self, done: int) -> None:
        if self._tuner and self.fast:
            self._tuner.tune(done)

    def is_doubtful(self, samples: Sequence[Frame]) -> bool:
        # Atoms almost on top of each other saturate the net, and the loss can then look ordinary.
        return any(overlaps(frame, self._neighbours(frame)) for frame in samples)

    def diagnose(self, sample: Frame) -> Diagnosis | None:
        found = diagnose(sample, self._neighbours(sample))
        return Diagnosis(text=found[1], atoms=found[0]) if found else None

    def describe(self) -> dict[str, Any]:
        model = self.model.config.model_dump(mode="json")
        data = self._data.model_dump(mode="json", include={"keys", "units"}, exclude_defaults=True)
        return {"model": model, "loss": self._loss.model_dump(mode="json"), "data": data}

    def pack(self, samples: Sequence[Frame]) -> list[dict[str, Any]]:
        return [
            {field.name: getattr(frame, field.name) for field in fields(frame)}
            | {"origin": (frame.origin.file, frame.origin.index), "symbols": frame.symbols.tolist()}
            for frame in samples
        ]

    @staticmethod
    def unpack(packed: Sequence[dict[str, Any]]) -> Structures:
        raw = (Frame(**values) for values in packed)
        return Structures(
            replace(frame, origin=Origin(*values["origin"]), symbols=np.array(frame.symbols))
            for frame, values in zip(raw, packed, strict=True)
        )

    def fingerprint(self) -> dict[str, str]:
        return {
            f"{file} ({name})": f"{len(own)} frames with hash {split.frames.digest(own)[:16]}"
            for name, split in self._splits.items()
            for file, own in split.frames.by_file().items()
        }

    def state_dict(self) -> dict[str, Any]:
        return self._tuner.state_dict() if self._tuner else {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if self._tuner:
            self._tuner.load_state_dict(state)
        self._offsets = self.model.offsets.numpy(force=True).copy()  # the model was loaded first
