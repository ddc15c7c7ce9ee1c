"""Taking Keras's steps through the guard's phases, and keeping its logs true."""

import math
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from trainkeel.guard.batch import GuardedBatch
from trainkeel.guard.config import GuardConfig
from trainkeel.guard.incident_log import IncidentLog
from trainkeel.guard.incidents import Action, Incident
from trainkeel.guard.state import GuardState
from trainkeel.guard.supervisor import Supervisor
from trainkeel.integrations.keras.batch import KerasBatch
from trainkeel.integrations.keras.runner import KerasRunner, Logs, Update


class Driver:
    """Guards one model with one optimizer, over any number of fits."""

    def __init__(self, model: Any, config: GuardConfig, out: Path | None) -> None:
        self.model, self.runner = model, KerasRunner(model)
        self.state = GuardState(self.runner, config, {"optimizer": self.runner.mirror.moments}, out)
        self.state.log = _KerasLog(self.runner, config, out)
        self.state.on_restore = self._note_restore
        self.supervisor = Supervisor(self.state)
        #: The latest logs that are true of the weights as they are now.
        self.logs: Logs = {}
        #: Whether the epoch's metrics hold any step. If not, they read 0, which would look best.
        self.has_metrics = False
        self._is_restored = False

    def begin_fit(self) -> None:
        """Never go back beyond weights that the last fit did not leave, however like them."""
        if self.state.steps and not self.runner.mirror.has_same_weights():
            self.runner.mirror.pull()
            self.state.start(self.state.steps)

    def step(self, data: list[Any], place: str) -> Logs:
        """Make one guarded step, and give the logs for the other callbacks."""
        state, runner, supervisor = self.state, self.runner, self.supervisor
        is_single = self.model.steps_per_execution == 1
        self._batch = batch = KerasBatch.of(data, place, state.log.quarantine, is_single)
        state.log.seen += len(batch)
        runner.follow_compile()
        runner.begin(state.recovery)
        start, applied = runner.buffers.now(), None
        try:
            supervisor.begin()
            accepted = supervisor.judge(batch)
            if accepted and accepted[0] is not batch:
                # What is left of a batch repeats some samples, and so is not fit to learn from.
                runner.buffers.set(start.buffers)
            elif accepted:
                runner.update = accepted[1].outputs[0]
                supervisor.apply(*accepted)
                applied = runner.update
        finally:
            self._end(applied)
        if state.recovery.has_leapt:  # the one harmful update that can be foreseen
            self.review()
        return self.logs or self.model.get_metrics_result()

    def review(self, is_final: bool = False) -> None:
        """Judge the last update, as `Guard.review` and `Guard.finish` do."""
        self.runner.begin(self.state.recovery)
        try:
            self.supervisor.review(is_final)
        finally:
            self._end(None)

    def _end(self, applied: Update | None) -> None:
        """Hand the state back. After a rollback, the metrics forget the steps that were undone."""
        is_restored, self._is_restored = self._is_restored, False
        self.runner.end(applied)
        if applied:
            self.logs, self.has_metrics = applied.logs, True
        if is_restored:
            self.model.reset_metrics()
            self.has_metrics = False
            self.runner.begin(self.state.recovery)
            self.logs = self.runner.logs_of(self._batch) or self.logs
            self.runner.end(None)

    def _note_restore(self) -> None:
        self._is_restored = True


class _KerasLog(IncidentLog):
    """A bad sample costs its whole batch, and an incident tells that batch's place."""

    def set_aside(
        self, batch: GuardedBatch, culprits: list[int], exempt: Iterable[Any] = ()
    ) -> str | None:
        return (
            super().set_aside(batch, culprits, exempt) if culprits else None
        ) or super().set_aside(batch, [])

    def record(
        self, incident: Incident, batch: GuardedBatch, action: Action, **details: object
    ) -> str:
        norm, loss = incident.details.pop("grad_norm", 0), incident.details.get("loss", math.nan)
        incident.details.pop("no_ids", None)
        incident.note(spoilt_update=bool(norm) and math.isfinite(float(loss)))
        if isinstance(batch, KerasBatch) and incident.verdict == "bad_sample":
            incident.note(place=batch.place)
        action = "drop_batch" if action == "quarantine" else action
        return super().record(incident, batch, action, **details)
