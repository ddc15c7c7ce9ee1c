"""The one object that a training loop reports to. Nothing in it can end a run."""

import logging
import resource
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from time import monotonic
from typing import TYPE_CHECKING, Any, Self

import torch
from torch import Tensor

from trainkeel.base.paths import expanded
from trainkeel.base.remote import is_url
from trainkeel.base.uploads import Uploader
from trainkeel.tracking.config import LogConfig
from trainkeel.tracking.progress import Progress
from trainkeel.tracking.record import Record, Value, plain
from trainkeel.tracking.steps import STEPS, StepsFile
from trainkeel.tracking.text import LearningCurve, MetricsFile

if TYPE_CHECKING:
    from trainkeel.tracking.events import EventFile

log = logging.getLogger("trainkeel")

_REDRAW = 0.2  # seconds


class Tracker:
    """The logs of a run, cut back to `start_step`: that of its checkpoint, or 0 for a new run.

    Steps count from 1. Within a step, record "valid" before "train". `terms` (the weighted loss
    terms) and `validates` fix the columns of the learning curve.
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
            with self._shield("TensorBoard"):
                self._open_events(folder / "tensorboard", config.tensorboard, start_step)
        with suppress(OSError):  # each log reports it
            folder.mkdir(parents=True, exist_ok=True)
        self._flush()
        self._counted = metrics.last_count
        self._progress = Progress(start_step, total_steps)
        self._step = start_step
        self._next_draw = 0.0
        self._origin = monotonic() - elapsed

    def _open_events(self, folder: Path, place: bool | str, start_step: int) -> None:
        # Late, because a protobuf that does not suit TensorBoard fails on import.
        from trainkeel.tracking import events, remote_events

        if isinstance(place, str) and not is_url(place):
            folder = expanded(place)
            folder.parent.mkdir(parents=True, exist_ok=True)
        self._events = events.EventFile(folder, start_step)
        self._files.append(self._events)
        if is_url(place):
            self._uploads = remote_events.RemoteEvents(folder, str(place))

    def __enter__(self) -> Self:
        if self._uploads:
            self._uploads.__enter__().poke()
        with self._shield(self._progress.name):
            self._progress.open()
        return self

    def __exit__(self, *_: object) -> None:
        self.sync()
        self._draw()
        with self._shield(self._progress.name):
            self._progress.close()
        if self._uploads:
            self._uploads.__exit__()

    @property
    def elapsed(self) -> float:
        """Seconds of training, over resumes."""
        return monotonic() - self._origin

    def advance(self, step: int) -> None:
        """Move the bar. Cheap enough for every step."""
        self._step = step
        if monotonic() >= self._next_draw:
            self._draw()

    def note_step(self, step: int, objective: float, grad_norm: float, lr: float) -> None:
        """Keep a step's numbers for the report. They are written with the next record."""
        self._steps.add_step(step, objective, grad_norm, lr)

    def record(self, step: int, split: str, values: Mapping[str, Any]) -> None:
        with self._shield("a record"):
            record = Record(int(step), str(split), self.elapsed, self._plain(values))
            if split == "train":
                self._measure(record)
            loggers: list[Any] = [*self._files, self._progress]
            for logger in loggers:
                with self._shield(logger.name):
                    logger.add(record)
        self._flush()

    def histograms(self, step: int, tensors: Iterable[tuple[str, Tensor]]) -> None:
        if self._events is None:
            return
        with self._shield("a histogram"):
            for name, tensor in tensors:
                with self._shield("a histogram", f" of {name}"):
                    self._events.add_histogram(int(step), name, tensor)
        self._flush()

    def sync(self) -> None:
        """Put what was recorded on disk. Call it before a checkpoint."""
        self._flush(durable=True)
        if self._uploads:
            self._uploads.poke()

    def _flush(self, *, durable: bool = False) -> None:
        for file in (*self._files, self._steps):
            with self._shield(file.name):
                file.flush(durable=durable)

    def _draw(self) -> None:
        self._next_draw = monotonic() + _REDRAW
        with self._shield(self._progress.name):
            self._progress.draw(int(self._step))

    def _plain(self, values: Mapping[str, Any]) -> dict[str, Value]:
        result: dict[str, Value] = {}
        for name, value in values.items():
            result[str(name)] = None
            with self._shield("a value", f" for {name}"):
                result[str(name)] = plain(value)
        return result

    def _measure(self, record: Record) -> None:
        if (samples := record.numbers.get("samples")) is not None:
            (before, then), self._counted = self._counted, (samples, record.time)
            if record.time > then:
                record.values["samples_per_second"] = (samples - before) / (record.time - then)
        with self._shield("the peak memory"):
            record.values["peak_memory_mb"] = round(_peak_memory() / 2**20, 1)

    @contextmanager
    def _shield(self, subject: str, detail: str = "") -> Iterator[None]:
        """Turn any failure into a warning, once for each subject."""
        try:
            yield
        except Exception as error:
            if subject not in self._warned:
                self._warned.add(subject)
                with suppress(Exception):  # standard error may be the very thing that broke
                    log.warning(f"Could not write {subject}{detail}: {error}. Training goes on.")


def _peak_memory() -> int:
    """In bytes: what torch has held on the GPU if it uses one, else what the process has held."""
    if torch.cuda.is_initialized() and (peak := torch.cuda.max_memory_allocated()):
        return peak
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
