"""Training a model of tracks on any number of data sets, each with its head."""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from trainkeel.base.devices import upload
from trainkeel.base.findings import Origin
from trainkeel.base.settings import Tree
from trainkeel.engine.audit import Audit, Deadline
from trainkeel.engine.config import EngineConfig
from trainkeel.engine.figures import ReportData
from trainkeel.engine.loader import Dataset, read
from trainkeel.engine.objective import evaluate
from trainkeel.engine.plan import Plan
from trainkeel.engine.sampler import AUGMENT, InterleavedSampler, in_order, stream
from trainkeel.engine.task import FLOOR, ComputeMode, Fingerprint, Tally, Task
from trainkeel.genome import metrics, report_data
from trainkeel.genome.audit import tallies
from trainkeel.genome.audit.tracks import audit_tracks
from trainkeel.genome.checks.targets import diagnose, track_means
from trainkeel.genome.config import AugmentConfig, GenomeTrainConfig
from trainkeel.genome.losses import TrackLossConfig, sample_losses
from trainkeel.genome.model import TrackModel
from trainkeel.genome.strands import reverse_complement, shifted, turned_back
from trainkeel.genome.tracks import Tracks
from trainkeel.genome.windows import Interval, Joined, Sample, Window
from trainkeel.guard.batch import Diagnosis
from trainkeel.guard.samples import SampleRecord
from trainkeel.guard.thresholds import LEARNING

#: Most of a count's loss is noise that no model removes, so a small gain on a constant is real.
_REAL_GAIN = 0.002
#: The bits of -0.0 in float16. Those of every negative number are larger.
_MINUS_ZERO = 0x8000


class GenomeTask(Task):
    """Fits a model to the tracks of windows of a genome.

    Args:
        model: The model, which has a head for each data set.
        train: The training windows of each head.
        valid: The validation windows of each head.
        tracks: The tracks of each head.
        loss: The `loss` section.
        augment: The `augment` section.
        transfer: With `linear` only the heads learn, and with `adapter` also the adapter.
        sources: The path of each head's data, by which the audit names it.
    """

    model: TrackModel
    train: Joined
    valid: Joined
    compute_mode = ComputeMode(fast_path=True)
    differentiates_inputs = False

    def __init__(
        self,
        model: TrackModel,
        train: Sequence[Dataset[Window]],
        valid: Sequence[Dataset[Window]],
        tracks: Sequence[Tracks],
        loss: TrackLossConfig,
        augment: AugmentConfig,
        transfer: str | None = None,
        sources: Sequence[str] = (),
    ) -> None:
        super().__init__(model, Joined(train), Joined(valid))
        self._tracks, self._loss, self._augment = tracks, loss, augment
        self._names = model.config.head_names[: len(tracks)]
        self._sources = sources or self._names
        model.trunk.requires_grad_(transfer not in ("linear", "adapter"))
        #: The layers that run as in evaluation, so that frozen batch norms keep their statistics.
        self._at_rest: list[nn.Module] = [model.trunk] if transfer == "linear" else []
        if transfer == "adapter":
            self._at_rest = [m for m in model.trunk.modules() if isinstance(m, nn.BatchNorm1d)]
            for weight in model.adapter_weights():
                weight.requires_grad_()
        self.frozen_weights = {name for name, w in model.named_parameters() if not w.requires_grad}
        self._seed, self._flip, self._shift = 0, False, 0
        self._means: dict[int, Tensor] = {}
        self._constants: dict[tuple[int, Origin], list[float]] = {}
        with torch.no_grad():
            self._first_penalties = [float(model.penalty(head)) for head in range(len(tracks))]
        self._penalty = torch.zeros(())

    def collate(self, samples: Sequence[Sample]) -> tuple[int, Tensor, Tensor]:
        bases, targets = zip(*((w.bases, w.targets) for _, w in samples), strict=True)
        return samples[0].head, stacked(bases), stacked(targets)

    def loss(self, batch: tuple[int, Tensor, Tensor]) -> dict[str, Tensor | Tally]:
        head, bases, targets = batch
        model, tracks = self.model, self._tracks[head]
        model.fast = self.compute_mode.fast_path
        for layer in self._at_rest:
            layer.eval()
        flip, shift = (self._flip, self._shift) if model.training else (False, 0)
        logits = self._loss.is_binary and model.ends_in_sigmoid(head)
        bases = shifted(reverse_complement(bases) if flip else bases, shift)
        outputs, penalty = model(bases, head, logits=logits), model.penalty(head)
        self._penalty = penalty.detach()
        if flip:
            outputs = turned_back(outputs, tracks.strand_pair)
        losses = sample_losses(outputs, targets, self._loss, logits, tracks.weights) + penalty
        predicted = outputs.detach().sigmoid() if logits else outputs.detach()
        predicted, measured = (metrics.counted(values, tracks) for values in (predicted, targets))
        tally = Tally(metrics.tally(predicted, measured, self._loss.is_binary))
        terms: dict[str, Tensor | Tally] = {
            "total": losses,
            f"loss/{head}": losses.detach(),
            f"tally/{head}": tally,
        }
        if model.training:  # Counts that are far too large show only in the loss above its floor.
            terms[FLOOR] = sample_losses(targets, targets, self._loss, weights=tracks.weights)
        return terms

    def weights(self, rate: float) -> dict[str, float]:
        return {"total": 1.0}

    @property
    def is_linear(self) -> bool:
        return self._loss.takes_counts

    def metrics(self, means: Mapping[str, Any]) -> dict[str, float]:
        by_head: dict[str, dict[str, float]] = {}  # by the metric, and then by the head's name
        for head, name in enumerate(self._names):
            if f"tally/{head}" in means:
                for key, values in metrics.by_track(means[f"tally/{head}"]).items():
                    by_head.setdefault(key, {})[name] = metrics.mean_over_tracks(values)
                by_head.setdefault("loss", {})[name] = means[f"loss/{head}"]
        logged = {key: _finite_mean(by_head[key].values()) for key in by_head if key != "loss"}
        if len(self._names) > 1:
            for key, values_by_head in by_head.items():
                logged |= {f"{key}/{name}": value for name, value in values_by_head.items()}
        return logged

    def constant_loss(self, samples: Sequence[Sample]) -> dict[str, float]:
        head = samples[0].head
        if self._penalty.is_cpu:
            penalty = float(self._penalty)
            constant, floor = map(sum, zip(*map(self._remembered, samples), strict=True))
        else:  # To take the windows one by one would cost more kernels and waits than it saves.
            numbers = torch.cat([self._constant_and_floor(samples), self._penalty[None]])
            constant, floor, penalty = numbers.tolist()
        # Without its penalty a healthy model can look no better than a constant. Weights that have
        # blown up must not raise the bar with them.
        total = constant + min(penalty, self._first_penalties[head]) * len(samples)
        return {"total": (total - abs(total) * _REAL_GAIN - floor) / LEARNING}

    def _remembered(self, sample: Sample) -> list[float]:
        key = sample.head, sample.window.origin
        if key not in self._constants:
            self._constants[key] = self._constant_and_floor([sample]).tolist()
        return self._constants[key]

    def _constant_and_floor(self, samples: Sequence[Sample]) -> Tensor:
        """Sum over some windows the loss of each track's mean, and that of the targets: (2,)."""
        head, device = samples[0].head, next(self.model.parameters()).device
        if head not in self._means:
            means = track_means(self.train.parts[head], self._loss.takes_counts)
            self._means[head] = upload(torch.tensor(means, dtype=torch.float32), device)
        targets = upload(stacked(window.targets for _, window in samples), device).float()
        flat, weights = self._means[head].expand(targets.shape), self._tracks[head].weights
        losses = [sample_losses(p, targets, self._loss, weights=weights) for p in (flat, targets)]
        return torch.stack(losses).double().sum(dim=1)

    def origin(self, index: int) -> tuple[str | None, int]:
        origin = read(self.train, index).window.origin
        return origin.file, origin.index

    def plan(self, config: EngineConfig) -> Plan:
        train = config.train
        assert isinstance(train, GenomeTrainConfig)
        self._seed, self.model.checkpointing = train.seed, train.checkpointing
        sampler = InterleavedSampler(self.train.ranges, train.batch_size, train.seed)
        valid_batches = in_order([(indices, train.batch_size) for indices in self.valid.ranges])
        heads = dict(zip(self._names, self.train.ranges, strict=False))
        return Plan(config, sampler, valid_batches, heads=heads, monitor=self._monitor())

    def _monitor(self) -> Mapping[str, Mapping[str, float]]:
        """Follow Baskerville: the bce, or else r + R² / 4 for one data set and r for several."""
        key, sign = ("loss", 1) if self._loss.is_binary else ("pearsonr", -1)
        if len(self._names) > 1:
            return {"": {key: sign}} | {name: {f"{key}/{name}": sign} for name in self._names}
        return {"": {"loss": 1} if key == "loss" else {"pearsonr": -1, "r2": -1 / 4}}

    def before_step(self, done: int) -> None:
        """Draw one augmentation for the whole batch, however it is cut."""
        random, max_shift = stream(self._seed, AUGMENT, done), self._augment.shift
        self._flip = bool(random.integers(2)) and self._augment.rc
        self._shift = int(random.integers(-max_shift, max_shift + 1))

    def diagnose(self, sample: Sample, quick: bool = False) -> Diagnosis | None:
        window, takes_counts = sample.window, self._loss.takes_counts
        if quick and not (takes_counts and _has_negative_targets(window)):
            return None
        text = diagnose(window, self._tracks[sample.head], takes_counts)
        return Diagnosis(text) if text else None

    def describe(self, samples: Sequence[Sample] | None = None) -> Tree:
        stored: Tree = {
            "model": self.model.config.model_dump(mode="json"),
            "loss": self._loss.model_dump(mode="json"),
        }
        if samples is not None:
            stored["tracks"] = [tracks.to_dict() for tracks in self._tracks]
            stored["batch"] = [
                vars(window) | {"head": head, "origin": (window.origin.file, window.origin.index)}
                for head, window in samples
            ]
        return stored

    @staticmethod
    def unpack(batch: Sequence[Tree]) -> list[list[Window]]:
        """Rebuild the `batch` in an incident's bundle, as the windows of each head up to its."""
        windows = []
        for values in batch:
            interval = Interval(*values["interval"]) if values["interval"] else None
            origin = Origin(*values["origin"])
            windows.append(Window(origin, interval, values["bases"], values["targets"]))
        return [[] for _ in range(batch[0]["head"])] + [windows]

    def report_data(self, trained: np.ndarray, max_samples: int) -> ReportData:
        """Make figures for each head, and score each head's data set as a group."""
        report = ReportData(groups={name: {} for name in self._names})
        parts = {"train": (self.train, trained), "valid": (self.valid, np.arange(len(self.valid)))}
        drawn_part = "valid" if len(self.valid) else "train"
        for part, (data, usable) in parts.items():
            for head, indices in enumerate(data.ranges):
                members = usable[(indices.start <= usable) & (usable < indices.stop)]
                if not len(members):
                    continue
                chosen = report_data.choose_windows(self.model, members, max_samples)
                scores = evaluate(self, data, [[index] for index in chosen]).report(self)
                scores = {k: v for k, v in scores.items() if k != "objective" and "/" not in k}
                counts = {"frames": len(chosen), "total": len(members)}
                report.groups[self._names[head]][part] = scores | counts
                if part == drawn_part:
                    self._add_figures(report, head, (data[index].window for index in chosen))
        return report

    def _add_figures(self, report: ReportData, head: int, windows: Iterable[Window]) -> None:
        suffix = f", {self._names[head]}" if len(self._names) > 1 else ""
        predictions = report_data.HeadPredictions(
            self.model, head, self._tracks[head], self._loss.is_binary, suffix
        )
        for window in windows:
            predictions.add(window)
            report.used += 1
        report.figures += predictions.figures()
        report.worst.append(predictions.worst())

    def audit(self, record: SampleRecord, quarantine: Collection[int], deadline: Deadline) -> Audit:
        heads, sweeps = [tallies.Tallies(tracks) for tracks in self._tracks], []
        for head, own in enumerate(heads):
            parts = self.train.parts[head], self.valid.parts[head]
            sweeps += tallies.sweeps_of(self.model, head, *parts, own)
        tallies.run(sweeps, deadline)
        return audit_tracks(list(zip(self._sources, heads, strict=True)))

    def fingerprint(self) -> Fingerprint:
        data: dict[str, str] = {}
        checksums: dict[str, str] = {}
        for role, joined in (("training", self.train), ("validation", self.valid)):
            for name, windows in zip(self._names, joined.parts, strict=True):
                digest = windows.digest()[:16]
                data[f"{name} ({role})"] = f"{len(windows)} windows with hash {digest}"
                checksums |= windows.checksums()
        for name, tracks in zip(self._names, self._tracks, strict=True):
            data[f"{name} (strand pairs)"] = str(tracks.strand_pair)
            if tracks.weights:
                data[f"{name} (track weights)"] = str(tracks.weights)
        return Fingerprint(data=data, checksums=checksums)

    def state_dict(self) -> Tree:
        return {"flip": self._flip, "shift": self._shift, "penalties": self._first_penalties}

    def load_state_dict(self, state: Tree) -> None:
        self._flip, self._shift = state["flip"], state["shift"]
        self._first_penalties = state["penalties"]


def _has_negative_targets(window: Window) -> bool:
    # A negative count leaves the loss finite. Its sign is far quicker to find as an integer.
    return window.targets is not None and bool(window.targets.view(np.uint16).max() > _MINUS_ZERO)


def stacked(arrays: Iterable[Any]) -> Tensor:
    """Stack arrays into memory that torch aligns, as the last bits of a sum depend on that."""
    return torch.stack([torch.from_numpy(np.require(array, requirements="W")) for array in arrays])


def _finite_mean(values: Iterable[float]) -> float:
    finite = [value for value in values if math.isfinite(value)]
    return sum(finite) / len(finite) if finite else math.nan
