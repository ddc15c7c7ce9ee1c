"""The one training loop."""

import logging
import math
import os
import time
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Literal

from trainkeel.base.console import speaking
from trainkeel.base.errors import GaveUp, InputError
from trainkeel.base.settings import parse
from trainkeel.engine import process, resume
from trainkeel.engine.checkpoints import Checkpoints
from trainkeel.engine.config import EngineConfig
from trainkeel.engine.loader import Loader
from trainkeel.engine.objective import TaskWork, Totals, evaluate
from trainkeel.engine.plan import Plan
from trainkeel.engine.run_folder import BEST, LAST, RunFolder
from trainkeel.engine.sampler import STEP, torch_seed
from trainkeel.engine.state import State
from trainkeel.engine.task import Task
from trainkeel.guard.supervisor import StepResult
from trainkeel.optim.build import depends_on_length
from trainkeel.tracking.tracker import Tracker

log = logging.getLogger("trainkeel")


@dataclass(frozen=True)
class Outcome:
    """How a run ended. `status.json` holds the same."""

    state: Literal["running", "done", "stopped", "gave_up", "failed"]
    reason: str
    step: int
    best_step: int | None
    #: The best model's validation metrics.
    metrics: dict[str, float]
    incidents: int
    out: Path


class Trainer:
    """Trains a task in the folder `out`, or resumes the run that it finds there.

    `config` has the sections `train`, `optimizer`, `schedule`, `guard`, `checkpoint` and `log`.
    """

    def __init__(
        self,
        task: Task,
        config: Mapping[str, Any] | EngineConfig | None = None,
        *,
        out: str | os.PathLike[str],
    ) -> None:
        self._started = time.monotonic()
        self._task = task
        self._config = config = parse(EngineConfig, config, "Trainer")
        self._settings = config.model_dump(mode="json")
        self._plan = Plan(task, config)
        self._device = process.choose_device(config.train.device)
        self._loader = Loader(
            task.train, self._plan.sampler, self._plan.steps, config.train.workers
        )
        self._folder = RunFolder(out, config.log.lcurve)
        self._checkpoints = Checkpoints(self._folder.path / "checkpoints", config.checkpoint)

    def run(self) -> Outcome:
        """Returns when the run is done, or is stopped with a checkpoint saved.

        Raises:
            InputError: The folder is in use, or holds a different run.
            GaveUp: The run cannot be kept alive. Its best model is intact.
        """
        limit = self._config.train.max_time
        with (
            speaking(),
            self._folder.locked(),
            process.torch_settings(self._config.train, self._device),
            process.StopRequests(self._folder.path, limit and self._started + limit) as stop,
            self._open(),
            self._loader,
        ):
            try:
                return self._loop(stop)
            except GaveUp as error:
                self._state.keep_proven_model()
                self._status("gave_up", str(error))
                raise
            except BaseException as error:
                self._status("failed", f"{type(error).__name__}: {error}")
                raise

    def _loop(self, stop: process.StopRequests) -> Outcome:
        state, logs = self._state, self._config.log
        if not state.step and self._config.train.init:
            self._validate()  # the starting model competes for best
        while not self._is_done:
            if reason := stop.reason():
                return self._pause(reason)
            if self._checkpoints.is_due(state.step):
                self._save()
            result = self._train_step()
            if self._is_due(self._plan.validate_every):
                self._validate()
            if self._is_due(logs.every) or state.step == 1:
                self._log(result)
            if logs.histograms_every and self._is_due(logs.histograms_every):
                self._log_histograms()
            self._tracker.advance(state.step)
        return self._finish()

    def _train_step(self) -> StepResult:
        task, state = self._task, self._state
        task.fast &= not state.guard._state.plain_path
        task.before_step(state.step)
        process.seed_torch(torch_seed(self._config.train.seed, STEP, state.step), self._device)
        work = TaskWork(task, self._plan.sampler[state.step], state.rate, self._settings)
        work.samples = self._loader[state.step]
        result = state.guard._step(work)
        state.step += 1
        state.samples += len(work)
        if result.applied:
            if not self._config.guard.enabled and not math.isfinite(result.loss + result.grad_norm):
                raise GaveUp(
                    f"Step {state.step}: the loss is {result.loss:.3g} and the gradient norm "
                    f"{result.grad_norm:.3g}. The guard is off; with it, the cause would be named."
                )
            for sums in result.outputs if isinstance(result.outputs, list) else [result.outputs]:
                state.recent.add(sums)
            if state.average:
                state.average.update()
        if state.step == self._plan.steps:
            state.guard.finish()
        return result

    def _validate(self) -> None:
        task, state = self._task, self._state
        if not self._plan.valid_batches:
            return
        with state.averaged():
            totals = evaluate(
                task, task.valid, self._plan.valid_batches, self._config.train.workers
            )
            metrics = totals.report(task, state.rate)
            state.best.offer(state.step, metrics)
        state.scheduler.observe(metrics.get("loss", math.nan))
        self._tracker.record(state.step, "valid", metrics)

    def _log(self, result: StepResult) -> None:
        state = self._state
        values = state.recent.report(self._task, state.rate)
        values |= {"lr": result.lr, "grad_norm": result.grad_norm, "samples": state.samples}
        self._tracker.record(state.step, "train", values)
        state.recent = Totals()

    def _log_histograms(self) -> None:
        weights = list(self._task.model.named_parameters())
        tensors = [(f"weights/{name}", weight.detach()) for name, weight in weights]
        tensors += [(f"gradients/{name}", w.grad) for name, w in weights if w.grad is not None]
        self._tracker.histograms(self._state.step, tensors)

    @property
    def _is_done(self) -> bool:
        return self._plan.is_done(self._state.step, self._state.best.validations_since)

    def _is_due(self, every: int) -> bool:
        return self._state.step % every == 0 or self._is_done

    def _open(self) -> Tracker:
        """Resume from the newest checkpoint, or start afresh."""
        task, config, folder = self._task, self._config, self._folder
        task.model.to(self._device).train()
        task.fast &= config.train.fast_path
        self._state = State(task, config, self._plan.schedule, folder)
        self._identity = resume.identity(task, self._settings, self._plan.steps, self._device)
        if saved := self._checkpoints.newest():
            self._resume(saved)
        elif (folder.path / BEST).exists() or (folder.path / LAST).exists():
            raise InputError(
                f"{folder.path} holds a model but no checkpoint to resume from. Choose another "
                "--out; --init can start from that model."
            )
        task.plan(config.train, self._plan.steps / self._plan.sampler.epoch)
        self._checkpoints.go_on_from(self._state.step if saved else None)
        self._status("running", "")
        folder.write_config(self._settings, task.files)
        self._tracker = Tracker(
            folder.path,
            config.log,
            start_step=self._state.step,
            total_steps=self._plan.steps,
            elapsed=saved["elapsed"] if saved else 0.0,
            terms=list(task.weights(1.0) or ()),
            validates=bool(self._plan.valid_batches),
        )
        if not self._save():
            raise InputError(f"cannot save a checkpoint in {folder.path}. Choose another --out.")
        return self._tracker

    def _resume(self, saved: dict[str, Any]) -> None:
        state, before = self._state, saved["identity"]
        resume.check_same_run(before, self._identity, self._folder.path)
        state.load_state_dict(saved)
        if self._is_done and state.step < self._plan.steps:
            log.info("Patience ended this run. To train on, start a new one with --init.")
        elif self._plan.steps > before["total_steps"]:
            log.info(
                "Extending the run from %d to %d steps.", before["total_steps"], self._plan.steps
            )
            if depends_on_length(self._config.schedule):
                log.info("That moves the schedule: the learning rate is now %.3g.", state.lr)
        log.info("This run is done." if self._is_done else f"Resuming after step {state.step}.")

    def _save(self) -> bool:
        state = self._state
        if self._checkpoints.last == state.step:
            return True
        if state.step and state.guard._state.snapshots.poisoned():
            return False  # never saved; the guard meets it in the next step
        self._tracker.sync()
        about = {"identity": self._identity, "elapsed": self._tracker.elapsed}
        saved = self._checkpoints.save(state.step, state.state_dict() | about)
        if saved and state.step:
            state.write_models()
            self._status("running", "")
        return saved

    def _pause(self, reason: str) -> Outcome:
        self._save()
        resumption = f"The same command resumes after step {self._checkpoints.last}."
        return self._status("stopped", f"Stopped by {reason}. {resumption}")

    def _finish(self) -> Outcome:
        state = self._state
        state.guard.finish()
        state.guard._supervisor.judge_result()
        if not (self._save() and state.write_models()):
            raise GaveUp(
                f"The last step is done, but its result could not be saved in {self._folder.path}. "
                "Make room, and run the same command again."
            )
        if state.step < self._plan.steps:
            waited = state.best.validations_since
            return self._status("done", f"Stopped early: no new best in {waited} validations.")
        return self._status("done", f"Finished {state.step} steps.")

    def _status(self, word: Any, reason: str) -> Outcome:
        state, best = self._state, self._state.best.model
        outcome = Outcome(
            word,
            reason,
            state.step,
            best.get("step"),
            best.get("metrics", {}),
            len(state.guard.incidents),
            self._folder.path,
        )
        self._folder.write_status({**asdict(outcome), "out": str(outcome.out)})
        return outcome
