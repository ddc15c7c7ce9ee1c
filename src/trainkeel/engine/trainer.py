"""The one training loop. Under torchrun every rank runs it, on its share of each batch."""

import math
import os
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from trainkeel.base.console import console_logging
from trainkeel.base.devices import choose_device
from trainkeel.base.errors import InputError
from trainkeel.base.launch import world_size
from trainkeel.base.ranks import joined
from trainkeel.base.settings import parse
from trainkeel.engine import process, shutdown
from trainkeel.engine.config import EngineConfig
from trainkeel.engine.freezing import freeze
from trainkeel.engine.loader import Loader
from trainkeel.engine.objective import Totals, evaluate
from trainkeel.engine.run_writer import Outcome, RunWriter
from trainkeel.engine.sampler import STEP, torch_seed
from trainkeel.engine.startup import start_run
from trainkeel.engine.task import Task
from trainkeel.engine.task_batch import TaskBatch
from trainkeel.guard.supervisor import StepResult
from trainkeel.tracking.listener import Listener, OnRecord
from trainkeel.tracking.services import chosen_services


class Trainer:
    """Trains a task, or resumes the run that it finds in the run folder.

    Args:
        task: The model, its data and its loss.
        config: The sections `train`, `optimizer`, `schedule`, `guard`, `checkpoint` and `log`.
        out: The run folder, or its URL.
        on_record: Gets each line of `metrics.jsonl` as a dict, and can return True to stop the run.
        files: Texts to keep in the run folder, by file name.
        started: For a caller that began this run earlier, and has pulled it if it is at a URL:
            the value of `time.monotonic()` then. `train.max_time` counts from it.

    Example:
        >>> import torch
        >>> class Line(Task):
        ...     def loss(self, batch):
        ...         x, y = batch
        ...         return {"square": (self.model(x) - y).square().sum(dim=1)}
        >>> task = Line(torch.nn.Linear(1, 1), [(x, 2 * x) for x in torch.randn(64, 1)])
        >>> Trainer(task, {"train": {"steps": 20}}, out="runs/line").run().reason
        'Finished 20 steps.'
    """

    def __init__(
        self,
        task: Task,
        config: Mapping[str, object] | EngineConfig | None = None,
        *,
        out: str | os.PathLike[str],
        on_record: OnRecord | None = None,
        files: Mapping[str, str] = {},
        started: float | None = None,
    ) -> None:
        self._task, self._out, self._files = task, out, files
        self._started, self._is_pulled = started or time.monotonic(), started is not None
        self._config = config = parse(EngineConfig, config, "Trainer").for_ranks(world_size())
        if not len(task.train):
            raise InputError("the task has no training samples.")
        for service in chosen_services(config.log):
            service.imported()
        self._on_record = on_record
        self._device = choose_device(config.train.device)
        task.model.to(self._device)
        task.frozen_weights |= freeze(task.model, config.train.freeze)
        self._plan = task.plan(config)
        self._loader = Loader(task.train, self._local_ids, self._plan.steps, config.train.workers)
        self._valid_loss: float | None = None

    def run(self) -> Outcome:
        """Train until the run is done, or is stopped with a checkpoint saved.

        Raises:
            InputError: The folder is in use, or holds a different run.
            GaveUp: The run cannot be kept alive, or its last upload failed. The best model is kept.
        """
        self._listener = Listener(self._on_record)
        with self._session() as stop:
            if outcome := shutdown.outcome_before_restart(self._writer):
                return outcome
            self._start()
            with shutdown.recording_failure(self._writer):
                outcome = self._loop(stop)
            shutdown.await_upload(self._writer, outcome)
        self._listener.raise_any()
        return outcome

    def _loop(self, stop: process.StopRequests) -> Outcome:
        state, writer = self._state, self._writer
        if state.step == 0 and self._config.train.init:
            self._validate()  # the starting model competes for best
        while not state.is_done:
            stop_cause, should_save = self._poll(stop)
            if stop_cause:
                return shutdown.stop(writer, stop_cause)
            if should_save:
                writer.save()
            result = self._train_step()
            if state.step % self._plan.validate_every == 0 or state.is_done:
                state.supervisor.review(is_final=state.is_done)
                self._validate()
            writer.log_step(result)
        return shutdown.finish(writer, self._valid_loss)

    def _poll(self, stop: process.StopRequests) -> tuple[str | None, bool]:
        """Agree on whether to stop and whether to save, as the ranks' signals and clocks differ."""
        writer = self._writer
        cause = "a move of its folder" if writer.folder.is_displaced else stop.reason()
        cause = cause or self._listener.stop_cause
        votes = self._ranks.gather((cause, writer.checkpoints.is_due(self._state.step)))
        causes, is_due = zip(*votes, strict=True)
        return next(filter(None, causes), None), is_due[0]

    def _train_step(self) -> StepResult:
        state, plan, ranks, step = self._state, self._plan, self._ranks, self._state.step
        state.prepare_step()
        position = (step,) if ranks.is_main else (step, ranks.rank)
        process.seed_torch(torch_seed(self._config.train.seed, STEP, *position), self._device)
        loaded = dict(zip(self._local_ids(step), self._loader[step], strict=True))
        ids, weights = plan.sampler[step], state.guard.samples.turned_down
        return state.update(TaskBatch(self._task, plan, ids, state.rate, ranks, loaded, weights))

    def _validate(self) -> None:
        task, state, plan, ranks = self._task, self._state, self._plan, self._ranks
        if not plan.valid_batches:
            return
        batches, workers = plan.valid_batches[ranks.rank :: ranks.size], self._config.train.workers
        # A validation that only closes the run leaves the rates and the patience as they are,
        # so that a run which is extended equals one that was longer from the start.
        is_regular = state.step % plan.validate_every == 0
        with state.averaged():
            totals = ranks.each(lambda: evaluate(task, task.valid, batches, workers).on_cpu())
            metrics = Totals.merged(totals).report(task, state.rate)
            state.best.update(state.step, metrics, plan.scores(metrics), is_regular)
        if is_regular:
            state.scheduler.observe(metrics.get("loss", math.nan))
        self._valid_loss = metrics.get("loss")
        self._writer.record("valid", metrics)

    def _local_ids(self, step: int) -> list[int]:
        """Give the samples of a step's batch that this rank trains on."""
        ids, ranks = self._plan.sampler[step], self._ranks
        return [ids[i] for i in self._plan.shares(tuple(ids), ranks.size)[ranks.rank]]

    @contextmanager
    def _session(self) -> Iterator[process.StopRequests]:
        """Join the other ranks, take over the signals, lock the folder and set PyTorch up."""
        train = self._config.train
        deadline = self._started + train.max_time if train.max_time else None
        with joined() as self._ranks, console_logging(self._ranks.is_main):
            self._writer = writer = RunWriter(self._out, self._config, self._ranks, self._listener)
            with (
                # Outermost, so that no signal cuts the last upload short.
                process.StopRequests(writer.folder.path, deadline) as stop,
                writer.opened(self._is_pulled),
                process.torch_settings(train, self._device),
                self._loader,
            ):
                yield stop

    def _start(self) -> None:
        self._state = start_run(self._task, self._plan, self._device, self._writer, self._files)
