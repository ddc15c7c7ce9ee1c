"""The guard's verdicts where no step can be replayed: the next batches serve as controls."""

import logging
import math
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

from torch import nn

from trainkeel.guard import policy
from trainkeel.guard.config import GuardConfig
from trainkeel.guard.controls import COUNT
from trainkeel.guard.history import LEVEL, Alarm, History, Reading
from trainkeel.guard.learner import Learner
from trainkeel.guard.ledger import Case
from trainkeel.guard.policy import Evidence
from trainkeel.guard.state import GuardState
from trainkeel.guard.user_work import NO_WORK
from trainkeel.integrations.keras.variables import Copy, Variables, put_back

log = logging.getLogger("trainkeel")


class Step(NamedTuple):
    number: int
    place: str
    loss: float
    samples: int
    rate: float
    #: Whether the update left the variables finite.
    sound: bool

    @property
    def reading(self) -> Reading:
        """Keras shows a callback no gradient."""
        return Reading(self.loss, 0.0 if self.sound else math.nan)

    @property
    def alarm(self) -> Alarm:
        return "spike" if self.reading.finite else "nonfinite"


class _NoLearner(Learner):
    """Keras does the learning. To the guard, its variables are extra state."""

    rate = 0.0

    def __init__(self) -> None:
        optimizer: Any = SimpleNamespace(param_groups=[], state={})
        super().__init__(nn.Module(), optimizer)


class Judge:
    def __init__(self, variables: Variables, config: GuardConfig, out: Path | None) -> None:
        self.variables, self.config, self.learner = variables, config, _NoLearner()
        self.state = GuardState(self.learner, config, {"variable": variables}, out)
        self.state.ledger.start()
        self.state.snapshots.start()
        #: Steps in a row that were undone, and whose cause is not yet known.
        self._held: list[Step] = []
        #: The diverged variables, while the next batches try the proven ones.
        self._aside: Copy = []

    @property
    def history(self) -> History:
        return self.state.history("")

    def begin(self, scheduled_rate: float) -> None:
        state, history, done = self.state, self.history, self.state.steps
        state.steps += 1
        self.learner.rate = scheduled_rate
        if self._held or self._aside or state.ledger.muted:
            return
        alarm = history.trend(self.config.collapse_steps)
        warming = scheduled_rate > state.recovery.highest_used and not history.harmed
        if alarm == "collapse" and not warming:
            self._blame_state(Evidence(alarm))
        elif alarm == "divergence" and _nearly_all_worse(history):
            if state.acts:
                self._aside = self.variables.copy()
                state.snapshots.restore(state.snapshots.safe)
            else:
                self._blame_state(Evidence(alarm, controls_fail=True))
        elif done and done % self.config.snapshot_every == 0:
            state.take_snapshot(done)

    def admits(self, step: Step) -> bool:
        """Whether the step stands. If not, undo it and then call `hold`."""
        if self.state.ledger.muted:
            return True
        if self._aside or self._is_suspect(step):
            if self.state.acts:
                return False
            self.state.ledger.close(self._open_batch(step, None), "none")
            self.state.ledger.muted = not step.sound
            return True
        if self._held and policy.look_ill([step.reading], self.history, "spike"):
            return False
        self._blame_batches(step.loss)
        self.history.add(step.reading, step.samples, None, 5 * self.config.collapse_steps)
        self.state.recovery.after_step(step.rate)
        return True

    def hold(self, step: Step) -> None:
        self._held.append(step)
        if len(self._held) == COUNT:
            self._settle()

    def finish(self) -> None:
        """At the end of a `fit`, when no further batch will tell."""
        if self._aside or sum(step.reading.finite for step in self._held) > 1:
            self._settle()
        self._blame_batches(None)

    def _is_suspect(self, step: Step) -> bool:
        history = self.history
        if not (step.reading.finite and history.is_spike(step.reading)):
            return not step.reading.finite
        worst = Reading(history.lift(step.loss) * step.samples, 0.0)  # if one sample made it all
        usual, untrained = Reading(history.level, 0.0), Reading(history.first, 0.0)
        return policy.is_extreme(worst, [usual], history) and policy.is_beyond_hard(
            worst, untrained, history
        )

    def _settle(self) -> None:
        history, held, aside = self.history, self._held, self._aside
        self._held, self._aside = [], []
        loss = policy.typical([step.reading for step in held]).loss if held else history.best_level
        if not aside:
            before = min(history.first, history.level) if history.steps else None
            evidence = Evidence(held[0].alarm, controls_fail=True)
            evidence.control_loss, evidence.control_loss_before = loss, before
            self._blame_state(evidence, held[0])
            return
        put_back(aside)
        if history.times(history.level, loss) > 2:
            evidence = Evidence("divergence", controls_fail=True)
            evidence.control_loss, evidence.control_loss_before = history.level, loss
            self._blame_state(evidence)
        else:
            message = "Step %d: the loss has risen on earlier weights too. %d batches were skipped."
            log.warning(message, self.state.steps, len(held))
            history.accept_level()

    def _blame_state(self, evidence: Evidence, step: Step | None = None) -> None:
        case = self._open(evidence, step)
        case.incident.note(best_level=None if step else self.history.best_level)
        if self.state.acts:
            self.state.roll_back(case, evidence)
        else:
            self.state.ledger.close(case, "none")
            self.history.accept_level()

    def _blame_batches(self, control_loss: float | None) -> None:
        held, self._held = self._held, []
        for step in held:
            self.state.ledger.close(self._open_batch(step, control_loss), "drop_batch")

    def _open_batch(self, step: Step, control_loss: float | None) -> Case:
        evidence = Evidence(step.alarm, culprits=[0], whole_batch=True, control_loss=control_loss)
        case = self._open(evidence, step)
        case.incident.note(place=step.place)
        return case

    def _open(self, evidence: Evidence, step: Step | None) -> Case:
        number = step.number if step else self.state.steps
        case = self.state.ledger.open(number, NO_WORK, evidence, None, None)
        case.incident.note(level=self.history.level if self.history.steps else None)
        if step:
            spoilt = math.isfinite(step.loss) and not step.sound
            case.incident.note(loss=step.loss, spoilt_update=spoilt)
        if case.bundle:
            case.bundle["weights"] = self.variables.state_dict()
        return case


def _nearly_all_worse(history: History) -> bool:
    """Trying the snapshot costs batches, so a lucky first loss or a few hard ones must not do."""
    low = sorted(history.losses[-LEVEL // 2 :])[1]  # as many as it takes to move the level
    return history.times(low, history.best_level) > 3
