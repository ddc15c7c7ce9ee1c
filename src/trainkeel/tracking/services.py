"""Weights & Biases and MLflow. A thread calls each, so that no slow server holds training up."""

import json
import math
import os
import re
import secrets
import threading
import time
from abc import ABC, abstractmethod
from collections import deque
from dataclasses import dataclass
from pathlib import Path
from textwrap import shorten
from typing import Any, ClassVar

from trainkeel.base import formats
from trainkeel.base.console import log
from trainkeel.base.extras import import_extra
from trainkeel.base.files import atomic_write
from trainkeel.base.migrations import stamp
from trainkeel.base.redaction import redacted
from trainkeel.base.settings import Layer
from trainkeel.tracking.config import LogConfig
from trainkeel.tracking.entry import Entry

TRACKERS = "trackers.json"
_PROJECT = "trainkeel"
#: Seconds between two tries after a failure, and the most records that wait meanwhile.
_RETRY, _BACKLOG = 30.0, 100_000


@dataclass(frozen=True)
class TrackedRun:
    """What a service is told of a run."""

    #: It is kept in the run's folder, so that a resume continues the same run on the service.
    id: str
    name: str
    settings: Layer

    @classmethod
    def of(cls, folder: Path, settings: Layer) -> "TrackedRun":
        """Describe the run in a folder, and give it an id unless it has one."""
        if not (path := folder / TRACKERS).exists():
            atomic_write(path, json.dumps(stamp("trackers") | {"id": secrets.token_hex(8)}))
        return cls(formats.read_json("trackers", path)["id"], folder.resolve().name, settings)


class Service(ABC):
    """Sends a run's records to one tracker. After a failure they wait, and it tries again."""

    #: The name of its package, of our extra and of its key in `log`.
    name: ClassVar[str]

    def __init__(self, choice: bool | str, run: TrackedRun) -> None:
        self._package = self.imported()
        self._choice, self._run = choice if isinstance(choice, str) else None, run
        self._waiting: deque[Entry] = deque(maxlen=_BACKLOG)
        self._has_work, self._is_ending = threading.Event(), threading.Event()
        self._stage, self._is_open, self._has_warned = "running", False, False
        self._thread = threading.Thread(target=self._work, name=self.name, daemon=True)
        self._thread.start()

    @classmethod
    def imported(cls) -> Any:
        """Import the service's client, or say how to install it."""
        return import_extra(cls.name, cls.name, f"log.{cls.name}")

    def add(self, entry: Entry) -> None:
        """Queue a record."""
        self._waiting.append(entry)
        self._has_work.set()

    def close(self, stage: str, patience: float) -> None:
        """Send what is left and how the run ended, and wait up to `patience` seconds for that."""
        self._stage = stage
        self._is_ending.set()
        self._has_work.set()
        self._thread.join(patience)
        if left := len(self._waiting):
            log.warning("%s lacks the last %d records. They are in metrics.jsonl.", self.name, left)

    def _work(self) -> None:
        while True:
            self._has_work.clear()
            is_last = self._is_ending.is_set()
            is_sent = self._try_sending(is_last)
            if is_last:
                return
            if is_sent:
                self._has_work.wait()
            else:
                self._is_ending.wait(_RETRY)

    def _try_sending(self, is_last: bool) -> bool:
        try:
            if not self._is_open:
                self._open()
                self._is_open = True
            while self._waiting:
                entry = self._waiting[0]
                numbers = {"time": entry.time} | entry.numbers
                self._send(entry, {f"{entry.split}/{k}": v for k, v in numbers.items()})
                self._waiting.popleft()
            if is_last:
                self._finish(self._stage)
        except Exception as error:  # each client has exceptions of its own
            if not self._has_warned:
                self._has_warned, cause = True, shorten(redacted(str(error)), 600)
                log.warning("Could not write to %s: %s. Training goes on.", self.name, cause)
            return False
        return True

    @abstractmethod
    def _open(self) -> None:
        """Find the run on the service, or else create it."""

    @abstractmethod
    def _send(self, entry: Entry, values: dict[str, float]) -> None:
        """Send one record, unless the service has it from before a kill."""

    @abstractmethod
    def _finish(self, stage: str) -> None:
        """Mark the run as ended."""


class _WandB(Service):
    name = "wandb"

    def _open(self) -> None:
        self._remote = self._package.init(
            project=self._choice or os.environ.get("WANDB_PROJECT") or _PROJECT,
            id=self._run.id,
            name=os.environ.get("WANDB_NAME") or self._run.name,
            resume="allow",
            reinit="create_new",  # beside any run of the calling program's own
            settings=self._package.Settings(console="off", quiet=True),
        )
        self._remote.config.update(self._run.settings, allow_val_change=True)
        self._first_step = self._remote.step

    def _send(self, entry: Entry, values: dict[str, float]) -> None:
        if entry.step >= self._first_step:  # a step's validation comes before its training record
            self._remote.log(values, step=entry.step, commit=entry.split == "train")

    def _finish(self, stage: str) -> None:
        self._remote.finish(exit_code=int(stage not in ("done", "stopped")))


class _MLflow(Service):
    name = "mlflow"

    def _open(self) -> None:
        self._client = client = self._package.MlflowClient(self._choice)
        title = os.environ.get("MLFLOW_EXPERIMENT_NAME") or _PROJECT
        known = client.get_experiment_by_name(title)
        experiment = known.experiment_id if known else client.create_experiment(title)
        found = client.search_runs([experiment], f"tags.trainkeel_id = '{self._run.id}'")
        tags = {"trainkeel_id": self._run.id}
        run = found[0] if found else client.create_run(experiment, None, tags, self._run.name)
        self._id = run.info.run_id
        client.update_run(self._id, "RUNNING")
        # A parameter can never change there, so a run that is extended keeps its first ones.
        settings = {_plain(key): f"{value!s:.6000}" for key, value in self._run.settings.items()}
        new = [pair for pair in settings.items() if pair[0] not in run.data.params]
        client.log_batch(self._id, params=[self._package.entities.Param(*pair) for pair in new])
        self._sent = {
            (split, point.step)
            for split in ("train", "valid")
            for point in client.get_metric_history(self._id, f"{split}/time")
        }

    def _send(self, entry: Entry, values: dict[str, float]) -> None:
        if (entry.split, entry.step) not in self._sent:
            point, now = self._package.entities.Metric, int(1000 * time.time())
            finite = [
                (_plain(name), value) for name, value in values.items() if math.isfinite(value)
            ]
            self._client.log_batch(self._id, [point(*each, now, entry.step) for each in finite])

    def _finish(self, stage: str) -> None:
        status = {"done": "FINISHED", "stopped": "KILLED"}.get(stage, "FAILED")
        self._client.set_terminated(self._id, status)


def chosen_services(config: LogConfig) -> dict[type[Service], bool | str]:
    """Give the services that are turned on, each with its setting."""
    choices: dict[type[Service], bool | str] = {_WandB: config.wandb, _MLflow: config.mlflow}
    return {service: choice for service, choice in choices.items() if choice}


def _plain(name: str) -> str:
    """Replace the characters that MLflow refuses in a name, which a user's target may have."""
    return re.sub(r"[^\w./ -]|\.\.|//|/\.?$", "_", name)[:250]
