"""The one object that a training loop reports to. Nothing in it can end a run."""

import resource
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from time import monotonic
from typing import TYPE_CHECKING, Self

import torch
from torch import Tensor

from trainkeel.base.console import log
from trainkeel.base.paths import expanded
from trainkeel.base.remote import is_url
from trainkeel.base.uploads import Uploader
from trainkeel.tracking.config import LogConfig
from trainkeel.tracking.entry import Entry, Value, as_value
from trainkeel.tracking.progress import REDRAW, TrainingProgress
from trainkeel.tracking.services import Service, TrackedRun, chosen_services
from trainkeel.tracking.steps import STEPS, StepsFile
from trainkeel.tracking.text import LearningCurve, MetricsFile

if TYPE_CHECKING:
    from trainkeel.tracking.events import EventFile

#: Seconds to wait for an experiment tracker at the exit. A signal may soon be followed by a kill.
_PATIENCE, _HURRIED = 60.0, 10.0


class Tracker:
    """Writes the logs of a run, and shows its progress.

    Steps count from 1. Within a step, record "valid" before "train".

    Args:
        folder: The run folder.
        config: The `log` section.
        start_step: The step of the run's checkpoint, or 0. The logs are cut back to it.
        total_steps: The length of the run.
        elapsed: The seconds of training before this start.
        terms: The loss terms that have a weight, for the columns of the learning curve.
        validates: Whether the run has validation data, likewise.
        settings: The run's config by dotted key, for the experiment trackers.
    """

    def __init__(
        self,
        folder: Path,
        config: LogConfig,
        *,
        start_step: int,
        total_steps: int,
        elapsed: float,
        terms: Sequence[str] = (),
        validates: bool = False,
        settings: Mapping[str, object] = {},
    ) -> None:
        self._warned: set[str] = set()
        metrics = MetricsFile(folder / "metrics.jsonl", start_step)
        self._files: list[MetricsFile | LearningCurve | EventFile] = [metrics]
        self._steps = StepsFile(folder / STEPS, start_step)
        if config.lcurve:
            self._files.append(LearningCurve(folder / config.lcurve, start_step, terms, validates))
        self._events: EventFile | None = None
        self._uploads: Uploader | None = None
        if config.tensorboard:
            with self._best_effort("TensorBoard"):
                self._open_events(folder, config.tensorboard, start_step)
        with suppress(OSError):  # each log reports it
            folder.mkdir(parents=True, exist_ok=True)
        self._services: list[Service] = []
        for service, choice in chosen_services(config).items():
            with self._best_effort(service.name):
                self._services.append(service(choice, TrackedRun.of(folder, dict(settings))))
        self.note_stage("running", is_urgent=True)
        self._flush()
        self._last_count = metrics.last_count
        self._progress = TrainingProgress(start_step, total_steps)
        self._step = start_step
        self._next_draw = 0.0
        self._origin = monotonic() - elapsed

    def _open_events(self, run: Path, place: bool | str, start_step: int) -> None:
        # Imported late, because a protobuf that does not suit TensorBoard fails on import.
        from trainkeel.tracking import events

        folder = run / "tensorboard"
        if isinstance(place, str) and not is_url(place):
            folder = expanded(place)
            folder.parent.mkdir(parents=True, exist_ok=True)
        self._events = events.EventFile(folder, run, start_step)
        self._files.append(self._events)
        if is_url(place):
            self._uploads = events.RemoteEvents(folder, str(place))

    def __enter__(self) -> Self:
        if self._uploads:
            self._uploads.__enter__().poke()
        with self._best_effort(self._progress.name):
            self._progress.bar.open()
        return self

    def __exit__(self, *_: object) -> None:
        self.sync()
        self._draw()
        with self._best_effort(self._progress.name):
            self._progress.bar.close()
        if self._uploads:
            self._uploads.__exit__()
        for service in self._services:
            service.close(*self._ending)

    @property
    def elapsed(self) -> float:
        """The seconds of training, over all starts of the run."""
        return monotonic() - self._origin

    def advance(self, step: int) -> None:
        """Move the bar. This is cheap enough to call at every step."""
        self._step = step
        if monotonic() >= self._next_draw:
            self._draw()

    def note_step(self, step: int, objective: float, grad_norm: float, lr: float) -> None:
        """Keep a step's numbers for the report. They are written with the next record."""
        with self._best_effort(self._steps.name):
            self._steps.add_step(step, objective, grad_norm, lr)

    def record(self, step: int, split: str, values: Mapping[str, object]) -> Entry | None:
        """Write the metrics of `train` or `valid` at a step to every log, and return the entry."""
        entry = None
        with self._best_effort("a record"):
            entry = Entry(int(step), str(split), self.elapsed, self._as_values(values))
            if split == "train":
                self._add_throughput(entry)
            for logger in (*self._files, *self._services, self._progress):
                with self._best_effort(logger.name):
                    logger.add(entry)
        self._flush()
        return entry

    def note_stage(self, stage: str, is_urgent: bool) -> None:
        """Keep how the run stands, which the experiment trackers are told at the exit."""
        self._ending = stage, _HURRIED if is_urgent else _PATIENCE

    def histograms(self, step: int, tensors: Iterable[tuple[str, Tensor]]) -> None:
        """Write a histogram of each named tensor for TensorBoard."""
        if self._events is None:
            return
        with self._best_effort("a histogram"):
            for name, tensor in tensors:
                with self._best_effort("a histogram", f" of {name}"):
                    self._events.add_histogram(int(step), name, tensor)
        self._flush()

    def sync(self) -> None:
        """Put what was recorded on disk. Call it before a checkpoint."""
        self._flush(durable=True)
        if self._uploads:
            self._uploads.poke()

    def _flush(self, *, durable: bool = False) -> None:
        for file in (*self._files, self._steps):
            with self._best_effort(file.name):
                file.flush(durable=durable)

    def _draw(self) -> None:
        self._next_draw = monotonic() + REDRAW
        with self._best_effort(self._progress.name):
            self._progress.draw(int(self._step))

    def _as_values(self, values: Mapping[str, object]) -> dict[str, Value]:
        result: dict[str, Value] = {}
        for name, value in values.items():
            result[str(name)] = None
            with self._best_effort("a value", f" for {name}"):
                result[str(name)] = as_value(value)
        return result

    def _add_throughput(self, entry: Entry) -> None:
        """Add the samples per second since the last training entry, and the peak memory."""
        if (samples := entry.numbers.get("samples")) is not None:
            before, then = self._last_count
            self._last_count = samples, entry.time
            if entry.time > then:
                entry.values["samples_per_second"] = (samples - before) / (entry.time - then)
        with self._best_effort("the peak memory"):
            entry.values["peak_memory_mb"] = round(_peak_memory() / 2**20, 1)

    @contextmanager
    def _best_effort(self, subject: str, detail: str = "") -> Iterator[None]:
        """Turn any failure into a warning, once for each subject."""
        try:
            yield
        except Exception as error:
            if subject not in self._warned:
                self._warned.add(subject)
                with suppress(Exception):  # standard error may be the very thing that broke
                    log.warning(f"Could not write {subject}{detail}: {error}. Training goes on.")


def _peak_memory() -> int:
    """Give the peak bytes of torch on the GPU if it uses one, and else those of the process."""
    for backend in (torch.cuda, torch.xpu):
        if backend.is_initialized() and (peak := backend.max_memory_allocated()):
            return peak
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
