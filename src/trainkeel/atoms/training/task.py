"""What the tasks on structures share: batches, origins, diagnoses and the fast path."""

from collections.abc import Collection, Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np

from trainkeel.atoms.audit.auditing import Witnesses, audit_frames, examiner_for
from trainkeel.atoms.audit.examiner import Examiner, Observed
from trainkeel.atoms.checks import diagnose, overlaps
from trainkeel.atoms.config import DataConfig, LossConfig
from trainkeel.atoms.neighbours import NeighbourCache
from trainkeel.atoms.nn.fast_path import FastPath
from trainkeel.atoms.nn.model import AtomicModel
from trainkeel.atoms.structures import Frame, Structures
from trainkeel.atoms.training import batching, rarity, report_data
from trainkeel.base.console import log
from trainkeel.base.errors import InputError
from trainkeel.base.settings import Tree
from trainkeel.engine.audit import Audit, Deadline
from trainkeel.engine.config import EngineConfig, TrainConfig
from trainkeel.engine.figures import ReportData
from trainkeel.engine.loader import read
from trainkeel.engine.plan import Plan
from trainkeel.engine.sampler import PackedSampler, Sampler, in_order, packed
from trainkeel.engine.task import ComputeMode, Fingerprint, Task
from trainkeel.guard.batch import Diagnosis
from trainkeel.guard.samples import SampleRecord

#: Beyond this many frames, no rank should have to find the neighbours of the other ranks' frames.
_MAX_FRAMES_FOR_EXACT_COST = 10_000


@dataclass(frozen=True)
class Split:
    """The training or the validation frames of a run."""

    frames: Structures
    #: Every system that was read, in order. One with no frame left is included, because a list
    #: of batch sizes or of weights has an entry for it.
    systems: Sequence[str | None]

    @classmethod
    def of(cls, frames: Structures) -> "Split":
        """Make a split whose systems are the files of these frames."""
        return cls(frames, frames.files)


class AtomsTask(Task):
    """A task whose samples are frames. A subclass gives the loss."""

    model: AtomicModel
    train: Structures
    valid: Structures
    compute_mode = ComputeMode(fast_path=True)

    def __init__(
        self,
        model: AtomicModel,
        train: Split,
        valid: Split | None = None,
        *,
        loss: LossConfig,
        data: DataConfig | None = None,
        neighbours: NeighbourCache | None = None,
        fast_path: FastPath | None = None,
    ) -> None:
        super().__init__(model, train.frames, valid.frames if valid else train.frames.subset([]))
        self._splits = {"training": train} | ({"validation": valid} if valid else {})
        self._loss, self._data = loss, data or DataConfig()
        self._neighbours = neighbours or NeighbourCache(model.config.reach)
        self._fast_path = fast_path or FastPath()
        self.turns_down = self._data.down_weight

    def _on_chosen_path(self) -> AbstractContextManager[None]:
        """Make the model use its fast path, or its plain one, as `compute_mode` says."""
        fast = self.compute_mode.fast_path
        return self.model.using(self._fast_path.function if fast else None, fast)

    def origin(self, index: int) -> tuple[str | None, int]:
        origin = self.train.origin(index)
        return origin.file, origin.index

    def plan(self, config: EngineConfig) -> Plan:
        train = config.train
        if train.mixed_precision and not self.model.config.allows_mixed_precision:
            raise InputError(
                f"train.mixed_precision is {train.mixed_precision}, which only our own graph nets "
                "take, with model.precision: float32. Remove it."
            )
        sampler, valid_batches = self._sampler(train), self._valid_batches(train)
        plan = Plan(config, sampler, valid_batches, cost=self._cost, piece_size=self._piece_size)
        if train.fast_path:
            self._fast_path.plan(train, plan.epochs * len(self.train))
        return plan

    def _sampler(self, config: TrainConfig) -> Sampler:
        frames, systems = self._splits["training"].frames, self._splits["training"].systems
        data = self._data
        if limited := batching.packing_costs(frames, config.batch_size, self._neighbours):
            if data.by_system:
                raise InputError(f"the batch size {config.batch_size} needs data.by_system: false.")
            return PackedSampler(*limited, config.seed, self._repeats())
        groups = batching.make_groups(frames, systems, config.batch_size, data.by_system)
        if len(groups) < len(systems) and data.system_weights not in (None, "prob_sys_size"):
            raise InputError(
                f"the system weights are {data.system_weights}, but batches mix the systems. "
                "Use data.by_system with a batch size other than mixed:N, or drop the weights."
            )
        shares = batching.group_odds(groups, data.system_weights if len(groups) > 1 else None)
        drawn = np.flatnonzero(shares)
        groups = [groups[i] for i in drawn]
        return Sampler(groups, config.seed, shares[drawn].tolist(), self._repeats())

    def _repeats(self) -> np.ndarray | None:
        """Give how often each training frame is drawn in an epoch, or None for once each."""
        if self._data.rare_repeats == 1:
            return None
        repeats = rarity.repeats(
            self._splits["training"].frames, self._neighbours, self._data.rare_repeats
        )
        if rare := np.count_nonzero(repeats > 1):
            log.info(
                "%d of %d training frames have a rare kind of structure, and are drawn up to %d "
                "times as often as the rest (data.rare_repeats).",
                rare,
                len(repeats),
                repeats.max(),
            )
        return repeats

    def _valid_batches(self, config: TrainConfig) -> list[list[int]]:
        if not (split := self._splits.get("validation")):
            return []
        rule = self._data.valid_batch_size or config.batch_size
        if isinstance(rule, list) and not self._data.valid_batch_size:
            rule = "auto"  # that list is about the training systems
        if limited := batching.packing_costs(split.frames, rule, self._neighbours):
            return packed(np.arange(len(split.frames)), *limited)
        return in_order(
            batching.make_groups(split.frames, split.systems, rule, self._data.by_system)
        )

    def _cost(self, index: int) -> float:
        if len(self.train) > _MAX_FRAMES_FOR_EXACT_COST:
            return float(self.train.sizes[index])
        frame = read(self.train, index)
        return self.model.cost(frame, self._neighbours(frame))

    def _piece_size(self, samples: Sequence[Frame]) -> int | None:
        """Give how many of these frames fit in a CPU's cache, where that is faster."""
        max_pairs = self.model.pairs_in_cache
        if not (max_pairs and self.compute_mode.fast_path and self.model.offsets.is_cpu):
            return None
        pairs = sum(len(self._neighbours(frame).centre) for frame in samples)
        return max(1, round(len(samples) * max_pairs / max(pairs, 1)))

    def before_step(self, done: int) -> None:
        if self.compute_mode.fast_path:
            self._fast_path.update(done)

    def diagnose(self, sample: Frame, quick: bool = False) -> Diagnosis | None:
        pairs = self._neighbours(sample)
        # Atoms almost on top of each other saturate the net, and the loss can then look ordinary.
        if quick and not overlaps(sample, pairs):
            return None
        fault = diagnose(sample, pairs)
        return Diagnosis(text=fault[1], atoms=fault[0]) if fault else None

    def describe(self, samples: Sequence[Frame] | None = None) -> Tree:
        stored: Tree = {
            "model": self.model.config.model_dump(mode="json"),
            "loss": self._loss.model_dump(mode="json"),
        }
        if samples is not None:
            stored["batch"] = [frame.to_dict() for frame in samples]
        return stored

    @staticmethod
    def unpack(batch: Sequence[Tree]) -> Structures:
        """Rebuild the frames of the `batch` in an incident's bundle."""
        return Structures(map(Frame.from_dict, batch))

    def fingerprint(self) -> Fingerprint:
        data = {
            f"{file} ({name})": text
            for name, split in self._splits.items()
            for file, text in split.frames.memoize("fingerprint", partial(_hashes, split.frames))
        }
        return Fingerprint(data=data, checksums=checksums(s.frames for s in self._splits.values()))

    def report_data(self, trained: np.ndarray, max_samples: int) -> ReportData:
        return report_data.build(
            self.model, self.train, trained, self.valid, self._loss, max_samples
        )

    @cached_property
    def _examiner(self) -> Examiner:
        return examiner_for(self.train, self._neighbours, self.model.config, self._loss)

    def score_labels(self, record: SampleRecord) -> np.ndarray:
        recent, mean = (marks.astype(float) for marks in record.marks())
        observed = Observed(recent, mean, is_trained=np.ones(len(mean), dtype=bool))
        return self._examiner.scores(observed) / self._examiner.caution(observed)

    def audit(self, record: SampleRecord, quarantine: Collection[int], deadline: Deadline) -> Audit:
        # These are the run's own frames, without any that it replays.
        train, valid = self._splits["training"].frames, self._splits.get("validation")
        rows = np.setdiff1d(np.arange(len(train)), np.array(list(quarantine), dtype=int))
        data = train.subset(rows) + (valid.frames if valid else train.subset([]))
        rows = np.concatenate([rows, np.full(len(data) - len(rows), -1)])
        witnesses = Witnesses([self.model], np.zeros_like(rows), rows >= 0, rows, record)
        examiner = examiner_for(data, self._neighbours, self.model.config, self._loss)
        return audit_frames(examiner, witnesses, deadline)

    def state_dict(self) -> Tree:
        return self._fast_path.state_dict()

    def load_state_dict(self, state: Tree) -> None:
        self._fast_path.load_state_dict(state)


def checksums(sets: Iterable[Structures]) -> dict[str, str]:
    """Hash the files that these frames are from, with their other frames and their constraints."""
    pieces = (columns for frames in sets for columns, _ in frames.pieces)
    by_file: dict[str, str] = {}
    for columns in dict.fromkeys(columns.unmasked or columns for columns in pieces):
        by_file |= Structures(columns).memoize("checksums", columns.checksums)
    return by_file


def _hashes(frames: Structures) -> list[tuple[str | None, str]]:
    return [
        (file, f"{len(indices)} frames with hash {frames.digest(indices)[:16]}")
        for file, indices in frames.by_file().items()
    ]
