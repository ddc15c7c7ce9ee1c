"""The files of a live run: its lock, checkpoints, models, logs and status.

Only the main rank touches them, so the ranks need not share a disk.
"""

import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Literal

from torch import Tensor, nn

from trainkeel.base import formats, launch
from trainkeel.base.errors import InputError
from trainkeel.base.group_errors import Groups
from trainkeel.base.ranks import Ranks
from trainkeel.base.remote import is_url
from trainkeel.base.settings import Tree, flatten
from trainkeel.engine.checkpoints import Checkpoints
from trainkeel.engine.config import EngineConfig
from trainkeel.engine.freezing import store_frozen, with_frozen, without_frozen
from trainkeel.engine.mirror import Mirror, local_folder
from trainkeel.engine.report_data import versions_text
from trainkeel.engine.run_folder import BEST, CONFIG, LAST, RunFolder
from trainkeel.engine.state import State
from trainkeel.guard.supervisor import StepResult
from trainkeel.tracking.listener import Listener
from trainkeel.tracking.tracker import Tracker

Stage = Literal["running", "done", "stopped", "gave_up", "failed"]
#: The endings after which the process may soon be killed.
URGENT = ("stopped", "failed")
#: Seconds to wait for the last upload. The short one is for a store that is failing, if it denies
#: access or the ending is urgent.
_UPLOAD_PATIENCE, _SHORT_PATIENCE = 600.0, 15.0


@dataclass(frozen=True)
class Outcome:
    """How a run ended. `status.json` holds the same."""

    state: Stage
    reason: str
    step: int
    best_step: int | None
    #: The best model's validation metrics.
    metrics: dict[str, float]
    incidents: int
    out: Path
    #: The best model's errors for each group of the data, in its `train` and its `valid` part.
    groups: Groups = field(default_factory=dict)


class RunWriter:
    """Writes a run's folder, and mirrors it if `out` is a URL. Call `opened`, then `start`."""

    state: State

    def __init__(
        self, out: str | os.PathLike[str], config: EngineConfig, ranks: Ranks, listener: Listener
    ) -> None:
        self._config, self.ranks, self._listener = config, ranks, listener
        self.folder = RunFolder(local_folder(out), config.log.lcurve, writes=ranks.is_main)
        self.checkpoints = Checkpoints(self.folder.path / "checkpoints", config.checkpoint)
        self._resources = ExitStack()
        self._is_urgent = False
        # Only the main rank has a tracker and a mirror.
        self._tracker: Tracker | None = None
        self._mirror: Mirror | None = None
        #: The checksum of the file of frozen weights, if checkpoints refer to one.
        self._frozen: str | None = None
        if ranks.is_main and is_url(url := os.fspath(out)):
            self._mirror = Mirror(self.folder.path, url, self._patience, config.checkpoint.keep)

    @contextmanager
    def opened(self, is_pulled: bool) -> Iterator[None]:
        """Lock the folder. A run at a URL is pulled first, unless it has just been."""

        def lock() -> None:
            if self._mirror:
                if not is_pulled or self._mirror.is_outdated():
                    self._mirror.pull()
                self._mirror.require_rights()
            self._resources.enter_context(self.folder.locked())
            if self._mirror:
                self._resources.enter_context(self._mirror)

        with self._resources:
            self.ranks.on_main(lock)
            yield

    def close(self) -> str | None:
        """Close the logs and wait for the last upload. If that failed, say what is missing.

        All ranks wait, because torchrun ends the others as soon as one exits with a status but 0.
        """

        def close() -> str | None:
            self._resources.close()
            mirror = self._mirror
            return mirror.what_is_left() if mirror and not mirror.complete else None

        return self.ranks.on_main(close)

    def _patience(self) -> float:
        mirror = self._mirror
        is_futile = mirror and mirror.is_failing and (self._is_urgent or mirror.is_refused)
        return _SHORT_PATIENCE if is_futile else _UPLOAD_PATIENCE

    def newest_checkpoint(self) -> Tree | None:
        """Read the checkpoint to resume from, or return None if the run can start afresh."""
        if saved := self.checkpoints.newest():
            return with_frozen(saved, self.folder)
        path = self.folder.path
        # A fine-tune that was taken for a resume has not loaded its starting model.
        if self._config.train.init and self.folder.stored_settings():
            raise InputError(
                f"{path} has no whole checkpoint to resume from. Choose another --out."
            )
        if (path / BEST).exists() or (path / LAST).exists():
            raise InputError(
                f"{path} holds a model but no checkpoint to resume from. Choose another --out; "
                "--init can start from that model."
            )
        return None

    def start(
        self, state: State, identity: Tree, saved: Tree | None, files: Mapping[str, str]
    ) -> None:
        """Write the status, the config, these `files` and a checkpoint, and open the logs."""
        self.state, self._identity = state, identity
        self.checkpoints.last = state.step if saved else None
        has_files = self.ranks.on_main(lambda: self._start_on_main(saved, files))
        # A resume and a test rely on the config and the split, so no run begins without them.
        if not ((has_files or saved) and self.save()):
            raise InputError(
                f"cannot save a checkpoint in {self.folder.path}. Choose another --out."
            )
        if self._mirror:
            self._mirror.poke()

    def _start_on_main(self, saved: Tree | None, files: Mapping[str, str]) -> bool:
        state, folder = self.state, self.folder
        # The status comes first, or the other files would look like someone else's.
        self.write_status("running", "")
        if not folder.holds_a_run():
            raise InputError(f"cannot write to {folder.path}. Make room, or change --out.")
        self.checkpoints.remove_unusable()
        texts = {CONFIG: formats.settings_text(self._identity["settings"]), **files}
        texts[formats.VERSIONS] = versions_text(self._identity["platform"])
        written = [folder.write(name, text) for name, text in texts.items()]
        self._frozen = saved.get("frozen") if saved else None
        if state.task.frozen_weights and not self._frozen:
            self._frozen = store_frozen(state.task.model, state.task.frozen_weights, folder)
        tracker = Tracker(
            folder.path,
            self._config.log,
            start_step=state.step,
            total_steps=state.plan.steps,
            elapsed=saved["elapsed"] if saved else 0.0,
            terms=list(state.task.weights(1.0) or ()),
            validates=bool(state.plan.valid_batches),
            settings=dict(flatten(self._identity["settings"])),
        )
        self._tracker = self._resources.enter_context(tracker)
        return all(written)

    @property
    def elapsed(self) -> float:
        """The seconds of training, over all starts of the run. Only the main rank knows them."""
        assert self._tracker is not None
        return self._tracker.elapsed

    def follow_folder(self) -> Path:
        """Give the folder's path. If it has been moved, checkpoints and models now go there."""
        if self.folder.is_displaced:
            self.folder.follow()
            self.checkpoints.folder = self.folder.path / "checkpoints"
        return self.folder.path

    def record(self, split: str, values: Mapping[str, float]) -> None:
        """Log metrics at the present step."""
        if self._tracker and (entry := self._tracker.record(self.state.step, split, values)):
            self._listener.add(entry)

    def log_step(self, result: StepResult) -> None:
        """Log the step that was just taken, and whatever else is due. All ranks must call this."""
        state, config, tracker = self.state, self._config.log, self._tracker
        if tracker:
            tracker.note_step(state.step, result.loss, result.grad_norm, result.lr)
        if state.step % config.every == 0 or state.step == 1 or state.is_done:
            latest = {"lr": result.lr, "grad_norm": result.grad_norm, "samples": state.samples}
            self.record("train", state.pop_train_metrics() | latest)
        if tracker:
            every = config.histograms_every
            if every and (state.step % every == 0 or state.is_done):
                tracker.histograms(state.step, _weights_and_gradients(state.task.model))
            tracker.advance(state.step)

    def save(self) -> bool:
        """Save a checkpoint and the models, and return whether this step now has a checkpoint."""
        state = self.state
        if self.checkpoints.last == state.step:
            return True
        if state.is_nonfinite():
            return False  # the guard meets it in the next step
        contents = state.state_dict()
        if is_saved := self.ranks.on_main(lambda: self._save_on_main(contents)):
            self.checkpoints.last = state.step
        return is_saved

    def _save_on_main(self, contents: Tree) -> bool:
        assert self._tracker is not None
        self._tracker.sync()
        contents = contents | {"identity": self._identity, "elapsed": self.elapsed}
        if self._frozen:
            contents = without_frozen(contents, self.state.task.frozen_weights, self._frozen)
        if not self.checkpoints.save(self.state.step, contents):
            return False
        if self.state.step:
            self.state.write_models()
        self.write_status("running", "")
        return True

    def write_status(self, stage: Stage, reason: str, groups: Groups | None = None) -> Outcome:
        """Write `status.json`, and return what it says."""
        state, best = self.state, self.state.best.model
        outcome = Outcome(
            stage,
            reason,
            state.step,
            best.get("step"),
            best.get("metrics", {}),
            len(state.guard.log.incidents),
            self.folder.path,
            groups or {},
        )
        where = {"out": str(outcome.out), "launch": launch.current()}
        self.folder.write_status(asdict(outcome) | where)
        self._is_urgent = stage in URGENT
        if self._tracker:
            self._tracker.note_stage(stage, self._is_urgent)
        if self._mirror and self._tracker:  # nothing is uploaded until the run has started
            self._mirror.poke()
        return outcome


def _weights_and_gradients(model: nn.Module) -> list[tuple[str, Tensor]]:
    weights = list(model.named_parameters())
    tensors = [(f"weights/{name}", weight.detach()) for name, weight in weights]
    return tensors + [(f"gradients/{name}", w.grad) for name, w in weights if w.grad is not None]
