"""One guarded step, in its phases: begin, attempt, judge, recover, apply."""

import logging
import math
from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from trainkeel.base.errors import GaveUp
from trainkeel.guard import policy
from trainkeel.guard.config import GuardConfig
from trainkeel.guard.controls import Controls
from trainkeel.guard.history import Alarm, History, Reading
from trainkeel.guard.incidents import Incident
from trainkeel.guard.learner import Learner, Moment, Pass, is_out_of_memory, set_random_state
from trainkeel.guard.ledger import Case, Ledger
from trainkeel.guard.policy import Evidence
from trainkeel.guard.replay import Replay
from trainkeel.guard.snapshots import Snapshots, Stateful
from trainkeel.guard.work import Work

log = logging.getLogger("trainkeel")


@dataclass(frozen=True)
class StepResult:
    #: Batches so far, this one included. It never goes back.
    step: int
    #: Whether the weights were updated.
    applied: bool
    #: Of the samples that were used. NaN if the step was not applied.
    loss: float = math.nan
    grad_norm: float = math.nan
    #: The learning rate, with any cap.
    lr: float = math.nan
    #: What `loss_fn` returned after the loss, detached. With `accumulate`, a list of them.
    outputs: Any = None
    incidents: list[Incident] = field(default_factory=list)


class Supervisor:
    def __init__(
        self, learner: Learner, config: GuardConfig, extra: Mapping[str, Stateful], out: Path | None
    ) -> None:
        self.learner = learner
        self.config = config
        self.acts = config.enabled and not config.watch_only
        self.ledger = Ledger(learner, config, out)
        self.incidents = self.ledger.incidents
        self.snapshots = Snapshots(learner, extra, config.snapshot_memory_mb * 2**20, out)
        self.controls = Controls()
        self.recovery = policy.Recovery()
        self.histories: dict[str, History] = {}
        self.steps = 0
        #: The fast path has failed, and stays off.
        self.plain_path = False
        self._last: Work | None = None

    def step(self, work: Work) -> StepResult:
        known = len(self.incidents)
        self._last = work
        self._begin(work)
        rest = self.ledger.admit(work)
        good = self._judge(rest) if rest else None
        if good is None:
            self.learner.optimizer.zero_grad()
            return StepResult(self.steps, applied=False, incidents=self.incidents[known:])
        rest, result = good
        rate = self._apply(rest, result)
        split = self.learner.accumulate > 1
        outputs = result.outputs if split or result.outputs[1:] else result.outputs[0]
        applied = result.reading.finite or self.learner.scaler is None
        incidents = self.incidents[known:]
        return StepResult(
            self.steps, applied, result.loss, result.reading.norm, rate, outputs, incidents
        )

    def finish(self) -> None:
        if self._last is not None and self.config.enabled:
            self._scan(self._last)

    def judge_result(self) -> None:
        """A run must not pass for done if its model is useless, with the guard on or off."""
        if poisoned := self.snapshots.poisoned():
            raise GaveUp(f"The run ended with NaN or Inf in the {poisoned[0]}.")
        histories = self.histories.values()
        if any(history.has_collapsed(self.config.collapse_steps) for history in histories):
            if self.acts:
                self._restore()
            raise GaveUp(
                "The run ended collapsed: its loss is no better than that of a constant. Lower "
                "the learning rate, and check that the labels belong to the inputs."
            )
        if not all(history.is_learning for history in histories):
            log.warning("The model is not yet better than a constant. Train it for longer.")

    def _begin(self, work: Work) -> None:
        """What needs the state between two steps: snapshots, and alarms on the past steps."""
        done, self.steps = self.steps, self.steps + 1
        if not self.config.enabled:
            return
        if not done:
            self.ledger.start()
            self.snapshots.start()
        if self.controls.review_is_due:
            self._review(work, self.controls.doubtful_openers(self._history(work)))
        history = self._history(work)
        if alarm := history.trend(self.config.collapse_steps):
            self._weigh_trend(work, alarm)
        elif history.is_stagnant(self.config.collapse_steps):
            log.warning("Step %d: the loss has not fallen since the run began.", done)
        if done and done % self.config.snapshot_every == 0 and self._scan(work):
            if self.snapshots.pending and all(h.is_healthy for h in self.histories.values()):
                self.snapshots.proven = self.snapshots.pending
                self.recovery.highest_used = min(self.learner.rate, self.recovery.cap or math.inf)
            self.snapshots.pending = self.snapshots.take(done, self._history_states())

    def _judge(self, work: Work) -> tuple[Work, Pass] | None:
        """The samples to learn from and their pass, or None if there is to be no update."""
        if not self.config.enabled:
            return work, self.learner.backward(work)
        start = self.learner.now()
        first = self._attempt(work, start)
        history = self._history(work)
        if first.reading.finite and not (history.is_spike(first.reading) or work.is_doubtful()):
            self.controls.add(self.steps, work)
            self.ledger.muted = False
            return work, first
        if self.ledger.muted:
            return work, first

        after, gradients = self.learner.now(), [p.grad for p in self.learner.parameters]
        replay = self._replay(work, start)
        try:
            if not self._is_overflow(replay, first) and self._recover(replay, first):
                return self._second_attempt(replay)
        finally:
            set_random_state(after.random)
        self.learner.set_buffers(after.buffers)
        for parameter, gradient in zip(self.learner.parameters, gradients, strict=True):
            parameter.grad = gradient
        return work, first

    def _attempt(self, work: Work, start: Moment) -> Pass:
        while True:
            try:
                return self.learner.backward(work)
            except (RuntimeError, MemoryError) as error:
                if not (self.acts and is_out_of_memory(error)):
                    raise
            # Out here, where the traceback no longer keeps the failed pass's tensors alive.
            self.learner.optimizer.zero_grad()
            self.learner.rewind(start)
            piece = self.learner.piece_size(work)
            case = self._open(work, Evidence("out_of_memory"))
            case.incident.note(piece=piece)
            if piece == 1 or not work.divisible:
                self._give_up(case, f"there is no memory for {work.origin(0)} and its piece")
            self.learner.fits = math.ceil(piece / 2)
            self.ledger.close(case, "split", fits=self.learner.fits)

    def _is_overflow(self, replay: Replay, first: Pass) -> bool:
        """A loss scale that is too high, which the scaler lowers by itself."""
        overflowed = math.isfinite(first.loss) and not first.reading.finite
        return bool(self.learner.scaler) and overflowed and replay.run(replay.work).reading.finite

    def _recover(self, replay: Replay, first: Pass) -> bool:
        """Find the cause and act. If so, `replay.work` is left as what is still to be learnt."""
        work, reading = replay.work, first.reading
        alarm: Alarm = "spike" if reading.finite else "nonfinite"
        operation = None if reading.finite else replay.operation(work)
        evidence = replay.of_step(alarm, reading)
        verdict = policy.verdict(evidence)
        if verdict == "kept":
            return False
        self.learner.rewind(replay.start)
        case = self._open(work, evidence, reading, operation)
        if not self.acts:
            self.ledger.close(case, "none")
            self.ledger.muted = verdict == "bad_state"
            return False

        remaining = list(range(len(work)))
        if verdict == "transient":
            self.ledger.close(case, "replay")
        elif verdict == "fast_path":
            self.plain_path = True
            self.ledger.close(case, "plain_path")
        elif verdict == "bad_state":
            remaining = []
            # One of the first samples may have done it, before there was anything to compare.
            if not self._review(work, self.controls.opening):
                self._roll_back(case, evidence)
        else:
            remaining = [i for i in remaining if i not in evidence.culprits]
            if remaining or replay.controls or case.incident.details.get("diagnoses"):
                self._set_aside(case)
            else:
                self._withhold(case, reading)
        replay.remaining = remaining
        return True

    def _second_attempt(self, replay: Replay) -> tuple[Work, Pass] | None:
        if not replay.remaining:
            return None
        work = replay.work.take(replay.remaining)
        with work.plain() if self.plain_path else nullcontext():
            result = replay.run(work, scaled=True)
        if result.reading.finite or self.learner.scaler:
            return work, result
        log.warning("Step %d failed once more, and is skipped.", self.steps)
        self.learner.rewind(replay.start)
        return None

    def _apply(self, work: Work, result: Pass) -> float:
        rate = self.learner.apply(self.recovery.cap)
        if result.reading.finite:
            keep = 5 * self.config.collapse_steps
            self._history(work).add(result.reading, len(work), work.constant_loss(), keep)
            self.recovery.after_step(rate)
            if self.acts:
                self.controls.add_opening(self.steps, work, result.reading)
        return rate

    def _weigh_trend(self, work: Work, alarm: Alarm) -> None:
        history, now = self._history(work), self.learner.now()
        replay = self._replay(work, now)
        evidence, reading = replay.of_trend(alarm), replay.run(work).reading
        self.learner.rewind(now)
        if policy.verdict(evidence) == "bad_state":
            case = self._open(work, evidence, reading)
            case.incident.note(best_level=history.best_level)
            if self.acts:
                self._roll_back(case, evidence)
                return
            self.ledger.close(case, "none")
        history.accept_level()

    def _scan(self, work: Work) -> bool:
        """Whether the state is finite. If it is not, it is rolled back."""
        evidence = Evidence("nonfinite", poisoned=self.snapshots.poisoned())
        if evidence.poisoned and self.acts:
            self._roll_back(self._open(work, evidence), evidence)
        elif evidence.poisoned and not self.ledger.muted:
            self.ledger.close(self._open(work, evidence), "none")
            self.ledger.muted = True
        return not evidence.poisoned

    def _review(self, work: Work, suspects: list[dict[str, Any]]) -> bool:
        """Judge opening batches again, now with controls. Returns whether it rolled back."""
        now, spoilt = self.learner.now(), False
        for entry in suspects:
            suspect, reading = work.recall(entry["kept"]), Reading(*entry["reading"])
            with self.snapshots.visiting(self.snapshots.initial):
                controls = self.controls.for_opener(entry, work)
                start = self.learner.now()
                replay = Replay(self.learner, self.snapshots, History(), suspect, controls, start)
                evidence = replay.of_opener(reading)
                if policy.verdict(evidence) == "kept":
                    continue
                operation = None if reading.finite else replay.operation(suspect)
                self.learner.rewind(start)
                case = self._open(suspect, evidence, reading, operation, step=entry["step"])
            if not evidence.culprits:
                self.ledger.close(case, "replay", dropped=True)
                continue
            spoilt |= reading.finite
            case.incident.note(rolled_back_to=0 if reading.finite else None)
            self._set_aside(case)
        self.learner.rewind(now)
        self.controls.after_review(spoilt)
        if spoilt:
            self.snapshots.proven = {}
            self._restore()
        return spoilt

    def _withhold(self, case: Case, reading: Reading) -> None:
        """With no control, a bad batch and a bad model look alike. The next batches will tell."""
        self.controls.add_opening(self.steps, case.work, reading)
        log.warning("Step %d is not finite. It is skipped, and will be judged later.", self.steps)
        if len(self.controls.opening) > self.config.recoveries:
            case.incident.verdict, case.incident.samples = "bad_state", []
            case.incident.note(no_controls=True)
            self._give_up(case, f"none of the first {self.steps} batches was finite")

    def _set_aside(self, case: Case) -> None:
        if reason := self.ledger.set_aside(case):
            self._give_up(case, reason)

    def _roll_back(self, case: Case, evidence: Evidence) -> None:
        if self.recovery.spent >= self.config.recoveries:
            self._give_up(case, f"{self.recovery.spent} rollbacks did not cure it")
        if evidence.start_passes:
            self.snapshots.proven = {}
        capped = self.recovery.after_rollback(evidence, from_start=not self.snapshots.proven)
        self._restore()
        cap = self.recovery.cap if capped else None
        self.ledger.close(case, "rollback", rolled_back_to=self.snapshots.safe["step"], cap=cap)

    def _give_up(self, case: Case, reason: str) -> None:
        self._restore()
        raise GaveUp(self.ledger.close(case, "give_up", reason=reason))

    def _restore(self) -> None:
        snapshot = self.snapshots.safe
        self.snapshots.restore(snapshot)
        self.snapshots.pending = {}
        self.histories = {head: History.of(state) for head, state in snapshot["histories"].items()}

    def _history(self, work: Work) -> History:
        if work.head not in self.histories:
            self.histories[work.head] = History(harmed=self.recovery.cap is not None)
        return self.histories[work.head]

    def _history_states(self) -> dict[str, Any]:
        return {head: asdict(history) for head, history in self.histories.items()}

    def _replay(self, work: Work, start: Moment) -> Replay:
        controls = self.controls.like(work)
        return Replay(self.learner, self.snapshots, self._history(work), work, controls, start)

    def _open(
        self,
        work: Work,
        evidence: Evidence,
        reading: Reading | None = None,
        operation: str | None = None,
        step: int | None = None,
    ) -> Case:
        case = self.ledger.open(step or self.steps, work, evidence, reading, operation)
        history = self._history(work)
        case.incident.note(level=history.level if history.steps and not step else None)
        return case

    def state_dict(self) -> dict[str, Any]:
        return {
            "steps": self.steps,
            "plain_path": self.plain_path,
            "fits": self.learner.fits,
            "recovery": asdict(self.recovery),
            "histories": self._history_states(),
            "ledger": self.ledger.state_dict(),
            "controls": self.controls.state_dict(),
            "snapshots": self.snapshots.state_dict(),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.steps, self.plain_path = state["steps"], state["plain_path"]
        self.learner.fits = state["fits"]
        self.recovery = policy.Recovery(**state["recovery"])
        self.histories = {head: History.of(kept) for head, kept in state["histories"].items()}
        self.ledger.load_state_dict(state["ledger"])
        self.controls.load_state_dict(state["controls"])
        self.snapshots.load_state_dict(state["snapshots"])
