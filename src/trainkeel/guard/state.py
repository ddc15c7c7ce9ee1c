"""What the guard remembers between steps."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from copy import deepcopy
from dataclasses import asdict, dataclass, field
from itertools import chain
from pathlib import Path
from typing import Self

from trainkeel.base import formats
from trainkeel.base.migrations import stamp
from trainkeel.base.settings import Tree
from trainkeel.guard.batch import GuardedBatch
from trainkeel.guard.buffers import as_plain
from trainkeel.guard.cap import Recovery, Trial
from trainkeel.guard.config import GuardConfig
from trainkeel.guard.edits import Edits
from trainkeel.guard.history import LEVEL, History, Progress, StepStats, Suspect
from trainkeel.guard.incident_log import IncidentLog
from trainkeel.guard.kept import KeptBatch, KeptBatches, with_latest
from trainkeel.guard.policy import Watch
from trainkeel.guard.runner import StepRunner
from trainkeel.guard.samples import SampleRecord
from trainkeel.guard.snapshots import Snapshots, Stateful
from trainkeel.guard.thresholds import PATIENCE


@dataclass
class Head:
    """What is known about the batches of one task."""

    history: History = field(default_factory=History)
    progress: Progress = field(default_factory=Progress)
    kept: KeptBatches = field(default_factory=KeptBatches)
    watch: Watch | None = None
    #: The last step that it had, and whether its first steps have yet to be judged.
    step: int = 0
    is_opening: bool = True

    def open_anew(self) -> None:
        """Forget the recent steps, which no longer tell what is usual."""
        self.history.forget_steps()
        self.progress.ratios, self.progress.flat_since, self.kept.recent = [], None, []
        self.watch, self.is_opening = None, True

    def has_shown_health(self, must_fall: bool, must_not_rise: bool) -> bool:
        """Tell whether its steps vouch for the present weights."""
        history = self.history
        if self.is_opening or history.dead_steps or not self.progress.is_learning:
            return False
        has_risen = history.baseline is not None and history.level["loss"] > history.baseline
        return not (must_not_rise and has_risen) and (not must_fall or history.has_fallen())

    def close_watch(self, next_look: int) -> None:
        """Take the run as it is now for normal. A plateau is left alone until step `next_look`."""
        if self.watch and self.watch.is_serious:
            self.history.start_baseline()
        if self.watch and self.watch.is_flat:
            self.progress.flat_since = next_look
        self.watch = None

    def to_dict(self) -> Tree:
        parts = {name: getattr(self, name) for name in ("history", "progress", "watch")}
        plain = {name: part and asdict(part) for name, part in parts.items()}
        return vars(self) | plain | {"kept": self.kept.to_dict()}

    @classmethod
    def from_dict(cls, stored: Tree) -> Self:
        history = History(**deepcopy(stored["history"]))
        history.suspects = {name: Suspect(**s) for name, s in stored["history"]["suspects"].items()}
        watch = Watch(**stored["watch"]) if stored["watch"] else None
        if watch and watch.trial:
            watch.trial = Trial(**stored["watch"]["trial"])
        progress, kept = Progress(**stored["progress"]), KeptBatches.from_dict(stored["kept"])
        return cls(history, progress, kept, watch, stored["step"], stored["is_opening"])


class GuardState:
    """The guard's memory: the snapshot, what is usual for each head, the cap and the incidents.

    Args:
        extra: Other objects to roll back with the model.
        out: The folder for incidents and large snapshots.
        is_own_loop: The loop is `Trainer`'s, which replaces no weights and saves often.
    """

    def __init__(
        self,
        runner: StepRunner,
        config: GuardConfig,
        extra: Mapping[str, Stateful],
        out: Path | None,
        is_own_loop: bool = False,
    ) -> None:
        self.runner, self.config = runner, config
        self.acts = config.enabled and not config.watch_only
        self.log = IncidentLog(runner, config, out)
        self.samples = SampleRecord()
        memory = config.snapshot_memory_mb * 2**20
        self.snapshots = Snapshots(runner, extra, memory, out, compact=is_own_loop)
        self.edits = None if is_own_loop else Edits(runner)
        #: The steps in which a bump may heal. A loop that knows that it is short may lower it.
        self.patience = PATIENCE
        #: Called after each return to the snapshot.
        self.on_restore: Callable[[], object] = lambda: None
        self.recovery = Recovery()
        self.heads: dict[str, Head] = defaultdict(Head)
        self.steps = self.next_snapshot = 0
        #: Whether the fast path has failed, and so stays off.
        self.plain_path = False

    def recall(self, batch: GuardedBatch, kept: list[KeptBatch]) -> list[GuardedBatch]:
        """Make kept batches again, under the loss of `batch` and without quarantined samples."""
        batches = (self.log.without_quarantined(batch.recall(one.content)) for one in kept)
        return list(filter(None, batches))

    def is_uneventful(self, batch: GuardedBatch, stats: StepStats) -> bool:
        """Tell cheaply that a step raises no alarm and that nothing is due, as is true of most."""
        head = self.heads[batch.head]
        history, kept = head.history, head.kept
        is_busy = head.is_opening or head.watch or history.suspects or kept.recent or kept.withheld
        is_due = self.steps > self.next_snapshot or history.steps == LEVEL
        if is_busy or is_due or kept.needs_anchor(self.snapshots.sound["step"]):
            return False
        is_odd = history.has_risen() or history.is_dead or head.progress.flat_since is not None
        return history.is_ordinary(stats) and not (
            is_odd or self.recovery.has_leapt or batch.is_doubtful()
        )

    def keep(self, batch: GuardedBatch, stats: StepStats, random: Tree) -> None:
        """Keep a batch that has passed from this random state, if an experiment may need it."""
        head = self.heads[batch.head]
        kept, is_recent = head.kept, head.is_opening or head.watch
        is_anchor = kept.needs_anchor(self.snapshots.sound["step"])
        one = KeptBatch(self.steps, stats, batch.keep() if is_recent or is_anchor else None)
        kept.recent = with_latest(kept.recent, one) if is_recent else []
        if is_anchor:
            kept.anchor = [one._replace(random=self.runner.ranks.gather(as_plain(random)))]

    def is_replaced(self) -> bool:
        """Tell whether the user has changed the model since the last update, and not broken it."""
        if not self.edits:
            return False
        has_new_layout, has_new_values = self.edits.has_new_layout(), self.edits.has_new_values()
        flags = zip(*self.runner.ranks.gather((has_new_layout, has_new_values)), strict=True)
        has_new_layout, has_new_values = map(any, flags)
        if has_new_layout or not has_new_values:
            return has_new_layout
        if not self.snapshots.fits_model():  # a state was loaded into another model
            return True
        return not any(name.startswith("weight") for name in chain(*self.snapshots.scan()))

    def start(self, done: int) -> None:
        """Begin with the weights as they are after `done` steps, and never go back beyond them."""
        if not done and self.log.folder:
            self.log.folder.set_aside()
        self.runner.find_tensors()
        self.snapshots.start(done)
        if self.edits:
            self.edits.has_new_layout()
            self.edits.forget()
        self._after_snapshot()
        self.recovery.sound_rate = 0.0
        self.runner.sound_rates = self.runner.sound_rates or self.runner.rates
        for head in self.heads.values():
            head.watch = head.history.baseline = None

    @property
    def is_snapshot_due(self) -> bool:
        """Whether it is time for a snapshot, and no head that is in use still needs the last."""
        if self.steps <= self.next_snapshot:
            return False
        recently = self.steps - max(self.config.snapshot_every, PATIENCE)
        in_use = [head for head in self.heads.values() if head.step >= recently]
        if any(head.watch for head in in_use):
            return False
        # A net can die while its loss stays where it began, and then only its start is sound.
        is_first = not self.snapshots.sound["step"] and self.steps <= 2 * self.config.snapshot_every
        # Under a rising rate small setbacks add up, and the snapshot must not follow them down.
        is_rising = self.recovery.is_rising
        longest = self.config.collapse_steps * (5 if is_rising else 1)
        is_late = self.steps >= self.next_snapshot + longest
        return is_late or all(head.has_shown_health(is_first, is_rising) for head in in_use)

    def take_snapshot(self) -> None:
        """Take the state before the present step as sound."""
        self.snapshots.take(self.steps - 1)
        self._after_snapshot()
        self.runner.buffers.watch_all()
        if self.recovery.cap is None:
            self.runner.sound_rates = self.runner.rates
        for head in self.heads.values():
            head.close_watch(self.steps)
            head.history.after_snapshot()

    def _after_snapshot(self) -> None:
        self.next_snapshot = self.snapshots.sound["step"] + self.config.snapshot_every
        self.recovery.after_snapshot()

    def restore(self) -> None:
        """Return to the snapshot."""
        self.snapshots.restore(self.snapshots.sound)
        self.next_snapshot, self.recovery.healthy_steps = self.steps + self.config.snapshot_every, 0
        for head in self.heads.values():
            head.open_anew()
        self.samples.forget_visits()
        if self.edits:
            self.edits.forget()
        self.on_restore()

    def state_dict(self) -> Tree:
        runner = self.runner
        return {
            **stamp("guard"),
            "steps": self.steps,
            "next_snapshot": self.next_snapshot,
            "plain_path": self.plain_path,
            "fits": runner.fits,
            "sound_rates": runner.sound_rates,
            "group_state": sorted(runner.group_state),
            "changing_buffers": sorted(runner.buffers.changing),
            "probes": self.edits.probes if self.edits else [],
            "recovery": asdict(self.recovery),
            "heads": {name: head.to_dict() for name, head in self.heads.items()},
            "log": self.log.state_dict(),
            "samples": self.samples.state_dict(),
            "snapshot": self.snapshots.sound,
            "exempt": self.snapshots.exempt,
        }

    def load_state_dict(self, stored: Mapping[str, object]) -> None:
        state, runner = formats.read_guard_state(stored), self.runner
        self.steps, self.next_snapshot = state["steps"], state["next_snapshot"]
        self.plain_path, runner.fits = state["plain_path"], state["fits"]
        runner.sound_rates = list(state["sound_rates"])
        runner.group_state |= set(state["group_state"])
        runner.buffers.changing |= set(state["changing_buffers"])
        if self.edits:
            self.edits = Edits(runner, state["probes"])
        self.recovery = Recovery(**deepcopy(state["recovery"]))
        self.heads.clear()
        self.heads.update({name: Head.from_dict(head) for name, head in state["heads"].items()})
        self.log.load_state_dict(state["log"])
        self.samples.load_state_dict(state["samples"])
        self.snapshots.sound = self.snapshots.store(state["snapshot"])
        self.snapshots.exempt = list(state["exempt"])
