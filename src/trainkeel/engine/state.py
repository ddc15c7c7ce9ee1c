"""Everything that affects the next step, and so everything that a checkpoint holds."""

import math
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace

import torch

from trainkeel.base.console import log
from trainkeel.base.errors import GaveUp
from trainkeel.base.findings import Origin
from trainkeel.base.ranks import Ranks
from trainkeel.base.record import Record
from trainkeel.base.settings import Tree
from trainkeel.base.tensorfile import cpu_copy
from trainkeel.base.words import listing
from trainkeel.engine.best_models import BestModels, model_file, record_of
from trainkeel.engine.ema import EMA
from trainkeel.engine.objective import Totals
from trainkeel.engine.plan import Plan
from trainkeel.engine.run_folder import BEST, LAST, RunFolder, best_file
from trainkeel.engine.task import ComputeMode, Task
from trainkeel.guard.batch import GuardedBatch
from trainkeel.guard.runner import StepRunner
from trainkeel.guard.snapshots import Stateful
from trainkeel.guard.state import GuardState
from trainkeel.guard.supervisor import StepResult, Supervisor
from trainkeel.optim.build import build_clipping, build_optimizer
from trainkeel.optim.scheduler import Scheduler
from trainkeel.optim.schedules import TwoStages

#: The steps for which the marks of the samples may stay on the device.
_SETTLE_EVERY = 256


class State:
    """A run in progress: its model, optimizer, scheduler, guard, average and best models."""

    def __init__(self, task: Task, plan: Plan, folder: RunFolder, ranks: Ranks) -> None:
        config = plan.config
        self.task, self.plan, self._folder, self._ranks = task, plan, folder, ranks
        self.step = self.samples = 0
        #: While a finished run is being extended, the step at which it had finished.
        self.finished_at: int | None = None
        #: This rank's training loss since the last record.
        self._recent = Totals()
        self.best = BestModels(task, folder)
        self.ema = EMA(task.model, config.train.ema) if config.train.ema else None
        optimizer = build_optimizer(task.model.parameters(), config.optimizer)
        self.scheduler = Scheduler(optimizer, plan.schedule)
        scaler = None
        if task.compute_mode.autocast is torch.float16:
            scaler = torch.amp.GradScaler(next(task.model.parameters()).device.type)
        clip, accumulate = build_clipping(config.optimizer), config.train.accumulate
        self.guard = GuardState(
            StepRunner(task.model, [optimizer], scaler, clip, accumulate, ranks),
            config.guard.model_copy(update={"snapshot_every": plan.snapshot_every}),
            {"task": task},
            folder.path if ranks.is_main else None,
            is_own_loop=True,
        )
        self.guard.patience = plan.guard_patience
        self.guard.snapshots.constants = task.frozen_weights
        self.guard.on_restore = self._after_rollback
        self.supervisor = Supervisor(self.guard)
        # The scheduler comes after the optimizer, because loading it sets the rate.
        self._parts: dict[str, Stateful] = {
            "model": task.model,
            "optimizer": optimizer,
            "scheduler": self.scheduler,
            "guard": self.guard,
            "best": self.best,
            "task": task,
        }
        if self.ema:
            self._parts["ema"] = self.ema
        if scaler:
            self._parts["scaler"] = scaler

    @property
    def is_done(self) -> bool:
        """Whether the run has taken all its steps, or has run out of patience."""
        return self.plan.is_done(self.step, self.best.validations_since)

    @property
    def lr(self) -> float:
        """The scheduled learning rate of the next step, without the guard's cap."""
        return float(self.scheduler.get_last_lr()[0])

    @property
    def rate(self) -> float:
        """What the loss's weights follow, from 1 to 0: `lr` over the base rate, or the stage."""
        if isinstance(schedule := self.plan.schedule, TwoStages):
            return float(self.step < schedule.steps)
        return min(self.lr / self.plan.config.optimizer.lr, 1.0)

    @property
    def quarantine(self) -> set[int]:
        """The indices of the training samples that the guard has set aside."""
        return self.guard.log.quarantine

    def is_nonfinite(self) -> bool:
        """Tell whether training has left NaN or Inf in the state."""
        return bool(self.step and self.guard.snapshots.scan().nonfinite)

    def prepare_step(self) -> None:
        """Get the task ready for a step. Once the guard has blamed the fast path, it stays off."""
        if self.guard.plain_path:
            self.task.compute_mode = ComputeMode()
        self.task.before_step(self.step)

    def update(self, batch: GuardedBatch) -> StepResult:
        """Make one guarded update. A batch counts as a step even if the guard drops it."""
        result = self.supervisor.step(batch)
        self.scheduler.step()
        self.step += 1
        self.samples += len(batch)
        if result.applied:
            self._after_update(result)
        self._follow_samples()
        return result

    def _after_update(self, result: StepResult) -> None:
        if not self.plan.config.guard.enabled and not math.isfinite(result.loss + result.grad_norm):
            raise GaveUp(
                f"Step {self.step}: the loss is {result.loss:.3g} and the gradient norm "
                f"{result.grad_norm:.3g}. The guard is off; with it, the cause would be named."
            )
        pieces = result.outputs if isinstance(result.outputs, list) else [result.outputs]
        for piece in pieces:
            self._recent.add(piece.sums)
            if piece.marks is not None:
                self.guard.samples.note(self.step, piece.ids, piece.marks)
        if self.ema:
            self.ema.update()

    def _after_rollback(self) -> None:
        self._recent = Totals()  # of steps that no longer count
        if self.ema:
            # It soon forms again, and a copy in the snapshot would make every checkpoint larger.
            self.ema.reset()

    def _follow_samples(self) -> None:
        """Bring the record of the samples up to date, and weigh their labels if that is due."""
        task, record = self.task, self.guard.samples
        is_due = task.turns_down and self.guard.acts and self.plan.weighs_labels_at(self.step)
        if is_due or self.step % _SETTLE_EVERY == 0:
            record.settle(self._ranks, len(task.train))
        if not (is_due and record.visits.any()):
            return
        if new := record.judge(self._ranks.on_main(lambda: task.score_labels(record))):
            names = listing((Origin(*task.origin(index)) for index in new), 3)
            log.info("Step %d: turning down labels that stay far out, in %s.", self.step, names)

    def pop_train_metrics(self) -> dict[str, float]:
        """Compute the training metrics of all ranks since the last call."""
        parts, self._recent = self._ranks.gather(self._recent.on_cpu()), Totals()
        return Totals.merged(parts).report(self.task, self.rate)

    def check_result(self) -> None:
        """Refuse to call a run done if its model is useless, with the guard on or off."""
        guard, heads = self.guard, self.guard.heads.values()
        if names := guard.snapshots.scan().nonfinite:
            raise GaveUp(f"The run ended with NaN or Inf in the {names[0]}.")
        flat = [head for head in heads if not head.progress.is_learning]
        steps = guard.config.collapse_steps
        if any(head.history.is_dead or head.progress.has_collapsed(steps) for head in flat):
            if guard.acts:
                guard.restore()
            raise GaveUp(
                "The run ended collapsed: its loss is no better than that of a constant. Lower "
                "the learning rate, and check that the labels belong to the inputs."
            )
        if flat:
            log.warning("The model is not yet better than a constant. Train it for longer.")

    def broadcast_weights(self) -> None:
        """Give every rank the main rank's weights, whatever its own script has drawn."""
        if self._ranks.size > 1:
            model = self.task.model
            model.load_state_dict(self._ranks.on_main(lambda: cpu_copy(model.state_dict())))
            if self.ema:
                self.ema.reset()

    def averaged(self) -> AbstractContextManager[None]:
        """Put into the model, for a while, the weights that are validated and saved."""
        return self.ema.applied() if self.ema else nullcontext()

    def write_models(self) -> bool:
        """Write the last model and the best ones, and return whether all are on disk."""
        last = self._model_file(self.step)
        names = [LAST, BEST] if self._last_is_best else [LAST]
        return all(self._folder.write_model(name, last) for name in names) and self.best.write()

    def write_safe_model(self) -> None:
        """After giving up with nothing validated, save the guard's safe snapshot as the best."""
        if self.guard.acts and self._last_is_best:
            step = self.guard.snapshots.sound.get("step", 0)
            self._folder.write_model(BEST, self._model_file(step))

    def keep_finished_models(self) -> None:
        """Copy the models of a finished run to a folder of their own, before it is extended."""
        files = dict.fromkeys((LAST, BEST), self._model_file(self.step))
        files |= {best_file(head): model for head, model in self.best.models.items()}
        self._ranks.on_main(lambda: self._folder.write_finished(self.step, files))
        self.finished_at = self.step

    @property
    def _last_is_best(self) -> bool:
        """With no validation the last model is the best, unless a finished one is there."""
        return not self.best.model and self.finished_at is None

    def _model_file(self, step: int) -> Tree:
        with self.averaged():
            return model_file(self.task, step, {})

    def state_dict(self) -> Tree:
        """Collect what a checkpoint holds. All ranks must call this."""
        self.guard.samples.settle(self._ranks, len(self.task.train))
        record = record_of(self.task.model)
        return {name: part.state_dict() for name, part in self._parts.items()} | {
            "step": self.step,
            "samples": self.samples,
            "finished_at": self.finished_at,
            "recent": self._ranks.gather(vars(self._recent.on_cpu())),
            "record": record.to_dict() if record else None,
        }

    def load_state_dict(self, state: Tree) -> None:
        """Restore a checkpoint, which any number of ranks may have saved."""
        for name, part in self._parts.items():
            part.load_state_dict(state[name])
        self.step, self.samples = state["step"], state["samples"]
        self.finished_at = state["finished_at"]
        recent = state["recent"][self._ranks.rank :: self._ranks.size]
        self._recent = Totals.merged(Totals(**totals) for totals in recent)
        # A resumed run does not open its starting model, so only the checkpoint has all the record.
        if state["record"] and (present := record_of(self.task.model)):
            stored = Record(**state["record"])
            allowed = sorted({*stored.allowed, *present.allowed})
            self.task.model.record = replace(stored, allowed=allowed)  # type: ignore[assignment]
