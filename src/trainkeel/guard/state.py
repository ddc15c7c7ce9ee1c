"""What the guard remembers between steps, and the actions that it can take."""

from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any, NoReturn

from trainkeel.base import formats
from trainkeel.base.errors import GaveUp
from trainkeel.base.migrations import stamp
from trainkeel.guard.config import GuardConfig
from trainkeel.guard.controls import Controls
from trainkeel.guard.history import History
from trainkeel.guard.learner import Learner
from trainkeel.guard.ledger import Case, Ledger
from trainkeel.guard.policy import Evidence, Recovery
from trainkeel.guard.snapshots import Snapshots, Stateful
from trainkeel.guard.work import is_whole


class GuardState:
    def __init__(
        self, learner: Learner, config: GuardConfig, extra: Mapping[str, Stateful], out: Path | None
    ) -> None:
        self.learner = learner
        self.config = config
        self.acts = config.enabled and not config.watch_only
        self.ledger = Ledger(learner, config, out)
        self.snapshots = Snapshots(learner, extra, config.snapshot_memory_mb * 2**20, out)
        self.controls = Controls()
        self.recovery = Recovery()
        self.histories: dict[str, History] = {}
        self.steps = 0
        #: The fast path has failed, and stays off.
        self.plain_path = False
        #: The first batches, until they have been judged again. Then None.
        self.opening: list[dict[str, Any]] | None = []

    def history(self, head: str) -> History:
        if head not in self.histories:
            self.histories[head] = History(harmed=self.recovery.cap is not None)
        return self.histories[head]

    def take_snapshot(self, step: int) -> None:
        """The one before it is proven, if the run has stayed healthy since."""
        histories = list(self.histories.values())
        # A head that is seldom seen cannot speak against the others.
        telling = [history for history in histories if history.is_settled] or histories
        if self.snapshots.pending and all(history.is_healthy for history in telling):
            self.snapshots.proven = self.snapshots.pending
            self.recovery.after_proof(self.learner.rate)
        self.snapshots.pending = self.snapshots.take(step, self._history_states())

    def set_aside(self, case: Case) -> None:
        if reason := self.ledger.set_aside(case):
            self.give_up(case, reason)

    def roll_back(self, case: Case, evidence: Evidence) -> None:
        if self.recovery.spent >= self.config.recoveries:
            spent = f"{self.recovery.spent} rollbacks did not cure it"
            self.give_up(case, f"{spent}, and guard.recoveries allows no more")
        if evidence.start_passes:
            self.snapshots.proven = {}
        capped = self.recovery.after_rollback(evidence, from_start=not self.snapshots.proven)
        self.restore()
        cap = self.recovery.cap if capped else None
        self.ledger.close(case, "rollback", rolled_back_to=self.snapshots.safe["step"], cap=cap)

    def give_up(self, case: Case, reason: str) -> NoReturn:
        self.restore()
        raise GaveUp(self.ledger.close(case, "give_up", reason=reason))

    def restore(self) -> None:
        snapshot = self.snapshots.safe
        self.snapshots.restore(snapshot)
        self.snapshots.pending = {}
        self.histories = {head: History.of(state) for head, state in snapshot["histories"].items()}

    def _history_states(self) -> dict[str, Any]:
        return {head: asdict(history) for head, history in self.histories.items()}

    def state_dict(self) -> dict[str, Any]:
        opening = [entry for entry in self.opening or () if is_whole(entry["kept"])]
        return {
            **stamp("guard"),
            "steps": self.steps,
            "plain_path": self.plain_path,
            "fits": self.learner.fits,
            "opening": None if self.opening is None else opening,
            "recovery": asdict(self.recovery),
            "histories": self._history_states(),
            "ledger": self.ledger.state_dict(),
            "controls": self.controls.state_dict(),
            "snapshots": self.snapshots.state_dict(),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        state = formats.read_guard_state(state)
        self.steps, self.plain_path = state["steps"], state["plain_path"]
        self.learner.fits = state["fits"]
        self.opening = None if state["opening"] is None else list(state["opening"])
        self.recovery = Recovery(**state["recovery"])
        self.histories = {head: History.of(kept) for head, kept in state["histories"].items()}
        self.ledger.load_state_dict(state["ledger"])
        self.controls.load_state_dict(state["controls"])
        self.snapshots.load_state_dict(state["snapshots"])
