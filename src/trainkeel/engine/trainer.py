"""The one training loop."""

import logging
import math
import os
import time
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Literal

import torch

from trainkeel.base.console import speaking
from trainkeel.base.errors import GaveUp, InputError
from trainkeel.base.settings import parse
from trainkeel.engine import process, resume
from trainkeel.engine.checkpoints import Checkpoints
from trainkeel.engine.config import EngineConfig
from trainkeel.engine.ema import Average
from trainkeel.engine.objective import TaskWork, Totals, evaluate
from trainkeel.engine.run_folder import BEST, LAST, RunFolder
from trainkeel.engine.sampler import STEP, spread, torch_seed
from trainkeel.engine.selection import Best, model_file
from trainkeel.engine.task import Task
from trainkeel.guard.guard import Guard
from trainkeel.guard.supervisor import StepResult
from trainkeel.optim.build import build_clipping, build_optimizer, build_schedule, depends_on_length
from trainkeel.optim.scheduler import Scheduler
from trainkeel.tracking.tracker import Tracker

log = logging.getLogger("trainkeel")

DEFAULT_STEPS = 10_000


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
        if not len(task.train):
            raise InputError("the task has no training samples.")
        self._device = process.choose_device(config.train.device)
        self._sampler = task.sampler(config.train)
        self._valid = spread(task.valid_batches(config.train), config.train.valid_batches)
        if not self._valid and (config.train.patience or config.schedule.name == "plateau"):
            raise InputError("train.patience and the plateau schedule need validation data.")
        epoch = self._sampler.epoch
        self._total = config.train.steps or math.ceil((config.train.epochs or 0) * epoch)
        self._total = self._total or DEFAULT_STEPS
        self._validate_every = config.train.validate_every or epoch * math.ceil(100 / epoch)
        self._min_steps = max(config.train.min_steps, config.train.min_epochs * epoch)
        self._schedule = build_schedule(config.schedule, config.optimizer.lr, self._total)
        self._settings = config.model_dump(mode="json")
        self._folder = RunFolder(out)
        self._checkpoints = Checkpoints(self._folder.path / "checkpoints", config.checkpoint.keep)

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
        ):
            self._set_up()
            with self._open():
                try:
                    return self._loop(stop)
                except GaveUp as error:
                    self._status("gave_up", str(error))
                    raise
                except BaseException as error:
                    self._status("failed", f"{type(error).__name__}: {error}")
                    raise

    def _loop(self, stop: process.StopRequests) -> Outcome:
        config = self._config
        while not self._is_done:
            result = self._train_step()
            if self._is_due(self._validate_every):
                self._validate()
            if self._is_due(config.log.every) or self._step == 1:
                self._log(result)
            if config.log.histograms_every and self._is_due(config.log.histograms_every):
                self._log_histograms()
            self._tracker.advance(self._step)
            if self._is_done:
                break
            if reason := stop.reason():
                return self._pause(reason)
            waited = time.monotonic() - self._saved_at
            if self._is_due(config.checkpoint.every) or waited >= (
                config.checkpoint.every_time or math.inf
            ):
                self._save()
        return self._finish()

    def _train_step(self) -> StepResult:
        task, done = self._task, self._step
        task.fast &= not self._supervisor.plain_path
        task.before_step(done)
        process.seed_torch(torch_seed(self._config.train.seed, STEP, done), self._device)
        work = TaskWork(task, self._sampler[done], self._rate, self._settings)
        result = self._guard._step(work)
        self._step += 1
        self._samples += len(work)
        if not result.applied:
            return result
        if not self._config.guard.enabled and not math.isfinite(result.loss + result.grad_norm):
            raise GaveUp(
                f"Step {self._step}: the loss is {result.loss:.3g} and the gradient norm "
                f"{result.grad_norm:.3g}. The guard is off; with it, the cause would be named."
            )
        for sums in result.outputs if isinstance(result.outputs, list) else [result.outputs]:
            self._recent.add(sums)
        if self._average:
            self._average.update()
        return result

    def _validate(self) -> None:
        if not self._valid:
            return
        if self._step == self._total:
            self._guard.finish()
        with self._averaged():
            metrics = evaluate(self._task, self._task.valid, self._valid).report(
                self._task, self._rate
            )
            self._best.offer(self._step, metrics)
        self._scheduler.observe(metrics.get("loss", math.nan))
        self._tracker.record(self._step, "valid", metrics)

    def _log(self, result: StepResult) -> None:
        values = self._recent.report(self._task, self._rate)
        if result.applied:
            values |= {"lr": result.lr, "grad_norm": result.grad_norm}
        self._tracker.record(self._step, "train", {**values, "samples": self._samples})
        self._recent = Totals()

    def _log_histograms(self) -> None:
        weights = dict(self._task.model.named_parameters())
        tensors = [(f"weights/{name}", weight) for name, weight in weights.items()]
        tensors += [(f"gradients/{n}", w.grad) for n, w in weights.items() if w.grad is not None]
        self._tracker.histograms(self._step, tensors)

    @property
    def _rate(self) -> float:
        """The scheduled rate as a share of the base rate. Loss weights follow it, not the cap."""
        return min(self._scheduler.get_last_lr()[0] / self._config.optimizer.lr, 1.0)  # type: ignore[return-value]

    @property
    def _is_done(self) -> bool:
        return self._step >= self._total or self._out_of_patience

    @property
    def _out_of_patience(self) -> bool:
        patience = self._config.train.patience or math.inf
        return self._best.validations_since >= patience and self._step >= self._min_steps

    def _is_due(self, every: int) -> bool:
        return self._step % every == 0 or self._is_done

    def _averaged(self) -> AbstractContextManager:
        return self._average.applied() if self._average else nullcontext()

    def _set_up(self) -> None:
        config, task = self._config, self._task
        task.model.to(self._device).train()
        task.fast &= config.train.fast_path
        optimizer = build_optimizer(task.model.parameters(), config.optimizer)
        self._scheduler = Scheduler(optimizer, self._schedule)
        self._average = Average(task.model, config.train.ema) if config.train.ema else None
        self._best = Best(task, self._folder)
        extra: dict[str, Any] = {"task": task} | ({"ema": self._average} if self._average else {})
        self._guard = Guard(
            task.model,
            optimizer,
            scheduler=self._scheduler,
            out=self._folder.path,
            clip=build_clipping(config.optimizer),
            accumulate=config.train.accumulate,
            extra_state=extra,
            **config.guard.model_dump(),
        )
        self._supervisor = self._guard._supervisor
        # The scheduler comes after the optimizer, because loading it sets the rate.
        self._parts = {"model": task.model, "optimizer": optimizer, "scheduler": self._scheduler}
        self._parts |= {"guard": self._guard, "best": self._best, **extra}
        self._identity = {
            "settings": self._settings,
            "data": task.fingerprint(),
            "total_steps": self._total,
            "platform": {
                "device": self._device.type,
                "thread count": torch.get_num_threads(),
                "PyTorch version": str(torch.__version__),
            },
        }
        self._step, self._samples, self._recent = 0, 0, Totals()
        self._saved_at, self._saved_step = time.monotonic(), -1

    def _open(self) -> Tracker:
        """Resume from the newest checkpoint, or start afresh."""
        state = self._checkpoints.newest()
        if state:
            self._resume(state)
        elif (self._folder.path / BEST).exists():
            raise InputError(
                f"{self._folder.path} holds a model but no checkpoint to resume from. Choose "
                "another --out; --init can start from that model."
            )
        self._checkpoints.discard_after(self._step)
        self._status("running", "")
        self._folder.write_config(self._settings)
        self._tracker = Tracker(
            self._folder.path,
            self._config.log,
            start_step=self._step,
            total_steps=self._total,
            elapsed=state["elapsed"] if state else 0.0,
            terms=list(self._task.weights(1.0) or ()),
            validates=bool(self._valid),
        )
        if not state and not self._save():
            raise InputError(
                f"cannot save a checkpoint in {self._folder.path}. Choose another --out."
            )
        if not self._step and self._config.train.init:
            self._validate()  # the starting model competes for best
        return self._tracker

    def _resume(self, state: dict[str, Any]) -> None:
        resume.check_same_run(state["identity"], self._identity, self._folder.path)
        for name, part in self._parts.items():
            part.load_state_dict(state[name])
        self._step, self._samples = state["step"], state["samples"]
        self._recent, self._saved_step = Totals(**state["recent"]), self._step
        if self._total > (total := state["identity"]["total_steps"]):
            moved = depends_on_length(self._config.schedule)
            note = f" That moves the schedule: the rate is now {self._rate * self._config.optimizer.lr:.3g}."
            log.info("Extending the run from %d to %d steps.%s", total, self._total, note * moved)
        log.info(
            "This run is already done." if self._is_done else f"Resuming after step {self._step}."
        )

    def _save(self) -> bool:
        """A state that is not finite is never saved; the guard meets it in the next step."""
        if self._saved_step == self._step:
            return True
        if self._step and self._supervisor.snapshots.poisoned():
            return False
        self._tracker.sync()
        state = {name: part.state_dict() for name, part in self._parts.items()}
        state |= {"step": self._step, "samples": self._samples, "recent": vars(self._recent)}
        state |= {"identity": self._identity, "elapsed": self._tracker.elapsed}
        saved = self._checkpoints.save(self._step, state)
        self._saved_at = time.monotonic()
        if saved:
            self._saved_step = self._step
            self._write_models()
            self._status("running", "")
        return saved

    def _write_models(self) -> bool:
        if not self._step:
            return True
        with self._averaged():
            last = model_file(self._task, self._step, {})
        # With nothing to validate on, best means last.
        names = [LAST] if self._best.model else [LAST, BEST]
        return all(self._folder.write_model(name, last) for name in names) and self._best.write()

    def _pause(self, reason: str) -> Outcome:
        self._save()
        return self._status(
            "stopped",
            f"Stopped by {reason}. The same command resumes after step {self._saved_step}.",
        )

    def _finish(self) -> Outcome:
        self._guard.finish()
        if poisoned := self._supervisor.snapshots.poisoned():
            raise GaveUp(f"The run ended with NaN or Inf in the {poisoned[0]}.")
        histories = self._supervisor.histories.values()
        if any(history.has_collapsed(self._config.guard.collapse_steps) for history in histories):
            raise GaveUp(
                "The run ended collapsed: its loss is no better than that of a constant. Lower "
                "the learning rate, and check that the labels belong to the inputs."
            )
        if not all(history.is_learning for history in histories):
            log.warning("The model is not yet better than a constant. Train it for longer.")
        if not (self._save() and self._write_models()):
            raise GaveUp(
                f"The last step is done, but its result could not be saved in {self._folder.path}. "
                "Make room, and run the same command again."
            )
        if self._step < self._total:
            waited = self._best.validations_since
            return self._status("done", f"Stopped early: no new best in {waited} validations.")
        return self._status("done", f"Finished {self._step} steps.")

    def _status(self, state: Any, reason: str) -> Outcome:
        best = self._best.model
        incidents = len(self._guard.incidents)
        metrics = best.get("metrics", {})
        outcome = Outcome(
            state, reason, self._step, best.get("step"), metrics, incidents, self._folder.path
        )
        self._folder.write_status({**asdict(outcome), "out": str(outcome.out)})
        return outcome
