"""TensorBoard's event files.

Written from TensorBoard's own messages, and not by `SummaryWriter`: that imports TensorFlow where
it is installed, and writes from a thread which a full disk kills.
"""

import time
from pathlib import Path
from typing import Any

import torch
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import HistogramProto, Summary
from torch import Tensor

from trainkeel.base.holding import require_held
from trainkeel.base.wire import framed
from trainkeel.tracking.journal import Journal
from trainkeel.tracking.record import Record

_PREFIX = "events.out.tfevents."
_BINS = 30


class EventFile:
    """One file for each start of the run."""

    def __init__(self, folder: Path, start_step: int) -> None:
        self.name = str(folder)
        self._folder = folder
        # A START event makes readers forget what earlier files hold from its step on.
        purge = SessionLog(status=SessionLog.START)
        header = _entry(file_version="brain.Event:2")
        header += _entry(step=start_step + 1 if start_step else 0, session_log=purge)
        self._journal = Journal(folder / _PREFIX, header)
        self._named = False

    def add(self, record: Record) -> None:
        values = [
            Summary.Value(tag=_tag(record.split, name), simple_value=value)
            for name, value in record.numbers.items()
        ]
        self._journal.add(_entry(step=record.step, summary=Summary(value=values)))

    def add_histogram(self, step: int, name: str, tensor: Tensor) -> None:
        numbers = torch.as_tensor(tensor).detach().cpu().to_dense()
        numbers = (numbers.abs() if numbers.is_complex() else numbers).double().flatten()
        finite = numbers[numbers.isfinite()]
        values = []
        if len(finite):
            values.append(Summary.Value(tag=_tag(name), histo=_histogram(finite)))
        if lost := len(numbers) - len(finite):
            values.append(Summary.Value(tag=_tag("nonfinite", name), simple_value=lost))
        self._journal.add(_entry(step=step, summary=Summary(value=values)))

    def flush(self, *, durable: bool = False) -> None:
        require_held(self._folder)
        self._folder.mkdir(exist_ok=True)
        if not self._named:
            self._journal.path, self._named = _next_file(self._folder), True
        self._journal.flush(durable=durable)


def begun_at(path: Path) -> float | None:
    """The time of an event file's first entry. None if it is no such file, or has none yet."""
    if not path.name.startswith(_PREFIX):
        return None
    with path.open("rb") as file:
        head = file.read(256)
    length = int.from_bytes(head[:8], "little")
    return Event.FromString(head[12 : 12 + length]).wall_time if len(head) >= 12 + length else None


def _next_file(folder: Path) -> Path:
    """Readers take files in the order of their names, so this counts and does not trust a clock."""
    ends = [path.name.removeprefix(_PREFIX) for path in folder.iterdir()]
    last = max((int(end) for end in ends if end.isdecimal()), default=0)
    return folder / f"{_PREFIX}{last + 1:06d}"


def _entry(**fields: Any) -> bytes:
    return framed(Event(wall_time=time.time(), **fields).SerializeToString())


def _tag(*parts: str) -> str:
    return "/".join(map(str, parts)).encode(errors="replace").decode()


def _histogram(values: Tensor) -> HistogramProto:
    low, high = values.min().item(), values.max().item()
    # Binned at unit scale, since high - low can overflow.
    scale = max(abs(low), abs(high)) or 1.0
    start, end = low / scale, high / scale
    counts, limits = [float(len(values))], [high]
    if start < end:
        counts = torch.histc((values / scale - start) / (end - start), _BINS, 0, 1).tolist()
        limits = [(start + (end - start) * i / _BINS) * scale for i in range(1, _BINS)] + [high]
    return HistogramProto(
        min=low,
        max=high,
        num=len(values),
        sum=values.sum().item(),
        sum_squares=values.dot(values).item(),
        bucket_limit=limits,
        bucket=counts,
    )
