"""The one training loop. Under torchrun every rank runs it, on its share of each batch."""

import logging
import math
import os
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from trainkeel.base.console import speaking
from trainkeel.base.errors import GaveUp
from trainkeel.base.ranks import joined, world_size
from trainkeel.base.settings import parse
from trainkeel.engine import process, resume
from trainkeel.engine.config import EngineConfig
from trainkeel.engine.keeper import Keeper, Outcome
from trainkeel.engine.loader import Loader
from trainkeel.engine.objective import Totals, evaluate
from trainkeel.engine.plan import Plan
from trainkeel.engine.sampler import STEP, shares, torch_seed
from trainkeel.engine.state import State
from trainkeel.engine.task import Task
from trainkeel.engine.task_work import TaskWork
from trainkeel.guard.supervisor import StepResult
from trainkeel.optim.build import depends_on_length

__all__ = ["Outcome", "Trainer"]

log = logging.getLogger("trainkeel")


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
        self._task, self._out = task, out
        self._config = config = parse(EngineConfig, config, "Trainer").for_ranks(world_size())
        self._settings = config.model_dump(mode="json")
        self._plan = plan = Plan(task, config)
        self._device = process.choose_device(config.train.device)
        self._loader = Loader(task.train, self._own_samples, plan.steps, config.train.workers)

    def run(self) -> Outcome:
        """Returns when the run is done, or is stopped with a checkpoint saved.

        Raises:
            InputError: The folder is in use, or holds a different run.
            GaveUp: The run cannot be kept alive. Its best model is intact.
        """
        with self._session() as stop:
            if outcome := self._keeper.earlier_ending():
                return outcome
            self._open()
            try:
                return self._loop(stop)
            except GaveUp as error:
                self._state.keep_proven_model()
                self._keeper.status("gave_up", str(error))
                raise
            except BaseException as error:
                self._keeper.status("failed", f"{type(error).__name__}: {error}")
                raise

    @contextmanager
    def _session(self) -> Iterator[process.StopRequests]:
        with joined() as self._ranks, speaking(self._ranks.leads):
            self._keeper = keeper = Keeper(self._out, self._config, self._ranks)
            limit = self._config.train.max_time
            with (
                keeper.holding(),
                process.torch_settings(self._config.train, self._device),
                process.StopRequests(keeper.folder.path, limit and self._started + limit) as stop,
                self._loader,
            ):
                yield stop

    def _loop(self, stop: process.StopRequests) -> Outcome:
        state, keeper, logs = self._state, self._keeper, self._config.log
        if not state.step and self._config.train.init:
            self._validate()  # the starting model competes for best
        while not self._is_done:
            # Clocks and signals differ between the ranks, so they have to agree.
            calls = self._ranks.gather((stop.reason(), keeper.checkpoints.is_due(state.step)))
            if reason := next((reason for reason, _ in calls if reason), None):
                return self._pause(reason)
            if calls[0][1]:
                keeper.save()
            result = self._train_step()
            if self._is_due(self._plan.validate_every):
                self._validate()
            if self._is_due(logs.every) or state.step == 1:
                self._log(result)
            if logs.histograms_every and self._is_due(logs.histograms_every):
                self._log_histograms()
            if keeper.tracker:
                keeper.tracker.advance(state.step)
        return self._finish()

    def _train_step(self) -> StepResult:
        task, state, step = self._task, self._state, self._state.step
        if state.guard._state.plain_path:
            task.fast, task.autocast = False, None
        task.before_step(step)
        position = (step, self._ranks.rank) if self._ranks.rank else (step,)
        process.seed_torch(torch_seed(self._config.train.seed, STEP, *position), self._device)
        ready = dict(zip(self._loader.ids(step), self._loader[step], strict=True))
        work = TaskWork(
            task, self._plan.sampler[step], state.rate, self._settings, self._ranks, ready
        )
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

    def _own_samples(self, step: int) -> list[int]:
        ids, ranks = self._plan.sampler[step], self._ranks
        return [ids[i] for i in shares(ids, self._task.cost, ranks.size)[ranks.rank]]

    def _validate(self) -> None:
        task, state, ranks = self._task, self._state, self._ranks
        if not self._plan.valid_batches:
            return
        own, workers = (
            self._plan.valid_batches[ranks.rank :: ranks.size],
            self._config.train.workers,
        )
        with state.averaged():
            totals = ranks.each(lambda: evaluate(task, task.valid, own, workers).on_cpu())
            metrics = Totals.of(totals).report(task, state.rate)
            state.best.offer(state.step, metrics)
        state.scheduler.observe(metrics.get("loss", math.nan))
        self._keeper.record("valid", metrics)

    def _log(self, result: StepResult) -> None:
        state = self._state
        values = Totals.of(self._ranks.gather(state.recent.on_cpu())).report(self._task, state.rate)
        values |= {"lr": result.lr, "grad_norm": result.grad_norm, "samples": state.samples}
        self._keeper.record("train", values)
        state.recent = Totals()

    def _log_histograms(self) -> None:
        weights = list(self._task.model.named_parameters())
        tensors = [(f"weights/{name}", weight.detach()) for name, weight in weights]
        tensors += [(f"gradients/{name}", w.grad) for name, w in weights if w.grad is not None]
        if self._keeper.tracker:
            self._keeper.tracker.histograms(self._state.step, tensors)

    @property
    def _is_done(self) -> bool:
        return self._plan.is_done(self._state.step, self._state.best.validations_since)

    def _is_due(self, every: int) -> bool:
        return self._state.step % every == 0 or self._is_done

    def _open(self) -> None:
        """Resume from the newest checkpoint, or start afresh."""
        task, config, plan, ranks = self._task, self._config, self._plan, self._ranks
        task.model.to(self._device).train()
        task.fast &= config.train.fast_path
        task.autocast = process.half_dtype(config.train)
        self._state = State(task, config, plan.schedule, self._keeper.folder, ranks)
        identity = ranks.lead(
            lambda: resume.identity(task, self._settings, plan.steps, self._device, ranks.size)
        )
        if saved := self._keeper.newest():
            self._resume(saved, identity)
        else:
            self._state.agree()
        if ranks.size > 1:
            size = len(plan.sampler[0])
            log.info(
                "%d ranks share each batch. The first has %d samples in all.", ranks.size, size
            )
        task.plan(config.train, plan.steps / plan.sampler.epoch)
        self._keeper.start(self._state, identity, saved, validates=bool(plan.valid_batches))

    def _resume(self, saved: dict[str, Any], identity: Mapping[str, Any]) -> None:
        state, before = self._state, saved["identity"]
        resume.check_same_run(before, identity, self._keeper.folder.path)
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

    def _pause(self, reason: str) -> Outcome:
        self._keeper.save()
        resumption = f"The same command resumes after step {self._keeper.checkpoints.last}."
        return self._keeper.status("stopped", f"Stopped by {reason}. {resumption}")

    def _finish(self) -> Outcome:
        state, keeper = self._state, self._keeper
        state.guard.finish()
        state.guard._supervisor.judge_result()
        if not (keeper.save() and self._ranks.lead(state.write_models)):
            raise GaveUp(
                f"The last step is done, but its result could not be saved in {keeper.folder.path}."
                " Make room, and run the same command again."
            )
        if state.step < self._plan.steps:
            waited = state.best.validations_since
            return keeper.status("done", f"Stopped early: no new best in {waited} validations.")
        return keeper.status("done", f"Finished {state.step} steps.")
