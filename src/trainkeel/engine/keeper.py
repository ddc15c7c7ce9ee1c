"""A run's files while it lives: the lock, checkpoints, models, logs, status and report.

Only the leading rank touches them, so the ranks need share no disk.
"""

import logging
import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass
from importlib import import_module
from pathlib import Path
from typing import Any, Literal

from trainkeel.base import tensorfile
from trainkeel.base.errors import GaveUp, InputError
from trainkeel.base.ranks import Ranks
from trainkeel.base.remote import is_url
from trainkeel.engine import process
from trainkeel.engine.checkpoints import Checkpoints
from trainkeel.engine.config import EngineConfig
from trainkeel.engine.mirror import Mirror, local_folder
from trainkeel.engine.review import review_text, versions_text
from trainkeel.engine.run_folder import BEST, LAST, REPORT, VERSIONS, RunFolder
from trainkeel.engine.state import State
from trainkeel.engine.task import Task
from trainkeel.tracking.tracker import Tracker

log = logging.getLogger("trainkeel")

#: Seconds to wait for the last upload. torchrun kills its workers 30 s after a signal.
_UPLOAD_PATIENCE, _HURRIED_PATIENCE = 600.0, 15.0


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


def folder_of(out: str | os.PathLike[str], lcurve: str | None = None) -> RunFolder:
    """The local folder of a run, brought up to date if the run is in remote storage."""
    if is_url(os.fspath(out)):
        Mirror(_local(out), os.fspath(out)).pull()
    return RunFolder(_local(out), lcurve)


def _local(out: str | os.PathLike[str]) -> Path:
    return local_folder(os.fspath(out)) if is_url(os.fspath(out)) else Path(out)


class Keeper:
    state: State

    def __init__(self, out: str | os.PathLike[str], config: EngineConfig, ranks: Ranks) -> None:
        self.config, self.ranks = config, ranks
        self.folder = RunFolder(_local(out), config.log.lcurve, writes=ranks.leads)
        self.checkpoints = Checkpoints(self.folder.path / "checkpoints", config.checkpoint)
        #: None on the other ranks.
        self.tracker: Tracker | None = None
        self._identity: Mapping[str, Any] = {}
        self._held = ExitStack()
        self._mirror = None
        self._patience = _UPLOAD_PATIENCE
        if ranks.leads and is_url(os.fspath(out)):
            keep = config.checkpoint.keep
            self._mirror = Mirror(self.folder.path, os.fspath(out), lambda: self._patience, keep)

    @contextmanager
    def holding(self) -> Iterator[None]:
        with self._held:
            self.ranks.lead(self._hold)
            yield

    def _hold(self) -> None:
        if self._mirror:
            self._mirror.pull()
        self._held.enter_context(self.folder.locked())
        if self._mirror:
            self._held.enter_context(self._mirror)

    def earlier_ending(self) -> Outcome | None:
        """torchrun takes any exit but 0 for a crash. A run that ended on purpose stays ended."""
        status, launch = self.ranks.lead(lambda: (self.folder.status(), process.launch()))
        before = status.get("launch") or {}
        if not launch or before.get("agent") != launch["agent"]:
            return None
        meant = status["state"] in ("stopped", "gave_up")
        if not (meant and before["restarts"] < launch["restarts"]):
            return None
        if status["state"] == "gave_up":
            raise GaveUp(status["reason"])
        status["out"] = self.folder.path
        return Outcome(**{key: status[key] for key in Outcome.__dataclass_fields__})

    def newest(self) -> dict[str, Any] | None:
        """The checkpoint to resume from."""
        return self.ranks.lead(self._newest)

    def _newest(self) -> dict[str, Any] | None:
        saved, path = self.checkpoints.newest(), self.folder.path
        if not saved and ((path / BEST).exists() or (path / LAST).exists()):
            raise InputError(
                f"{path} holds a model but no checkpoint to resume from. Choose another --out; "
                "--init can start from that model."
            )
        return saved

    def start(
        self,
        state: State,
        identity: Mapping[str, Any],
        saved: Mapping[str, Any] | None,
        validates: bool,
    ) -> None:
        self.state, self._identity = state, identity
        self.checkpoints.last = state.step if saved else None
        if self.ranks.leads:
            self.checkpoints.go_on_from(self.checkpoints.last)
            self.status("running", "")  # first, as it is what marks the folder as ours
            versions = {VERSIONS: versions_text(identity["platform"])}
            self.folder.write_config(identity["settings"], {**state.task.files, **versions})
            tracker = Tracker(
                self.folder.path,
                self.config.log,
                start_step=state.step,
                total_steps=identity["total_steps"],
                elapsed=saved["elapsed"] if saved else 0.0,
                terms=list(state.task.weights(1.0) or ()),
                validates=validates,
            )
            self.tracker = self._held.enter_context(tracker)
        if not self.save():
            raise InputError(
                f"cannot save a checkpoint in {self.folder.path}. Choose another --out."
            )
        if self._mirror:
            self._mirror.poke()

    def record(self, split: str, values: Mapping[str, Any]) -> None:
        if self.tracker:
            self.tracker.record(self.state.step, split, values)

    def save(self) -> bool:
        state = self.state
        if self.checkpoints.last == state.step:
            return True
        if state.step and state.guard._state.snapshots.poisoned():
            return False  # never saved; the guard meets it in the next step
        contents = state.state_dict()
        if saved := self.ranks.lead(lambda: self._write(contents)):
            self.checkpoints.last = state.step
        return saved

    def _write(self, contents: dict[str, Any]) -> bool:
        assert self.tracker is not None
        self.tracker.sync()
        about = {"identity": self._identity, "elapsed": self.tracker.elapsed}
        saved = self.checkpoints.save(self.state.step, contents | about)
        if saved:
            if self.state.step:
                self.state.write_models()
            self.status("running", "")
        return saved

    def status(self, word: Any, reason: str) -> Outcome:
        state, best = self.state, self.state.best.model
        outcome = Outcome(
            word,
            reason,
            state.step,
            best.get("step"),
            best.get("metrics", {}),
            len(state.guard.incidents),
            self.folder.path,
        )
        where = {"out": str(outcome.out), "launch": process.launch()}
        self.folder.write_status(asdict(outcome) | where)
        if word in ("stopped", "failed"):
            self._patience = _HURRIED_PATIENCE
        if self._mirror and self.tracker:
            self._mirror.poke()
        if word != "running" and self.ranks.leads:
            self._report(hurried=word in ("stopped", "failed"))
        return outcome

    def _report(self, hurried: bool) -> None:
        """The mirror's last upload follows. In a hurry, the model is not run."""
        state, path = self.state, self.folder.path
        has_review = type(state.task)._review is not Task._review
        if has_review and not hurried and (path / BEST).exists():
            with _harmless("the predictions for the report"):
                best, aside = (
                    tensorfile.load("model", path / BEST),
                    state.guard._state.ledger.quarantine,
                )
                self.folder.write_review(review_text(state.task, best, state.samples, aside))
        with _harmless("the report"):
            # By name: the report draws atoms and tracks, so it sits above the engine.
            import_module("trainkeel.report.page").write_report([path], path / REPORT, hurried)


@contextmanager
def _harmless(what: str) -> Iterator[None]:
    """The run has ended and its status is written. Nothing may change that, not even Ctrl-C."""
    try:
        yield
    except (Exception, KeyboardInterrupt) as error:
        log.warning("Could not write %s: %s: %s", what, type(error).__name__, error)
