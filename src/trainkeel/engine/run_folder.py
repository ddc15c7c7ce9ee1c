"""The folder that a run writes to, and its lock."""

import errno
import fcntl
import math
import os
import re
import socket
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from fnmatch import fnmatchcase
from pathlib import Path
from urllib.parse import quote

from trainkeel.base import formats, holding, tensorfile
from trainkeel.base.console import log
from trainkeel.base.documents import strict_json
from trainkeel.base.errors import GaveUp, InputError
from trainkeel.base.files import atomic_write
from trainkeel.base.formats import AUDIT, FINDINGS, REVIEW, VERSIONS
from trainkeel.base.migrations import stamp
from trainkeel.base.settings import Tree, lookup
from trainkeel.base.version import __version__
from trainkeel.tracking.services import TRACKERS
from trainkeel.tracking.steps import STEPS

BEST, LAST = "best.safetensors", "last.safetensors"
FROZEN = "frozen.safetensors"
PARTS = "split-used.json"
GIVEN = "given.json"
REPLAY = "replay.json"
REPORT = "report.html"
CONFIG, STATUS, LOCK = "config.yaml", "status.json", "lock"
#: Patterns for all that a run may write, replace or remove in its folder, beside its `log.lcurve`.
_RUN_FILES = (
    BEST, LAST, FROZEN, "best-*.safetensors", "finished-[0-9]*", "checkpoints", "incidents",
    CONFIG, GIVEN, PARTS, REPLAY, STATUS, LOCK, "STOP",
    "metrics.jsonl", STEPS, "tensorboard", REPORT, AUDIT, FINDINGS, REVIEW, VERSIONS, TRACKERS,
)  # fmt: skip
_LOCK_TEXT = re.compile(rb"(process \d+ on .*\n)?")


def run_that_owns(path: Path) -> Path | None:
    """Find the folder of the run that keeps, or would keep, one of its own files at this path."""
    for folder, entry in zip(path.parents, [path, *path.parents], strict=False):
        run = RunFolder(folder)
        if run.holds_a_run() and run.owns(entry.name):
            return folder
    return None


def _is_run_file(name: str) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in _RUN_FILES)


def _is_empty(entry: Path) -> bool:
    """Tell whether an entry has no content, as after a start that met a full disk."""
    if entry.is_symlink():
        return False
    if entry.is_dir():
        return all(map(_is_empty, entry.iterdir()))
    if entry.name == LOCK:
        with entry.open("rb") as file:
            return bool(_LOCK_TEXT.fullmatch(file.read(512)))
    return not entry.stat().st_size


def best_file(head: str) -> str:
    """Name the file of a head's best model, or with "" that of the run's."""
    return f"best-{quote(head, safe='')}.safetensors" if head else BEST


class RunFolder:
    """The folder of a run, which need not exist yet.

    Args:
        path: Where it is on this machine.
        lcurve: The name of the learning curve that the run is going to write, if any.
        writes: False on every rank but the main one, where writing then does nothing.
    """

    def __init__(
        self, path: str | os.PathLike[str], lcurve: str | None = None, writes: bool = True
    ) -> None:
        self.path = Path(path)
        self._lcurve, self._writes = lcurve, writes
        self._lock = self.path / LOCK
        self._locked_path: Path | None = None

    def holds_a_run(self) -> bool:
        """Tell whether the folder has a run's status or one of its checkpoints."""
        return bool(self.status()) or self._has_checkpoint()

    def owns(self, name: str) -> bool:
        """Tell whether the run that is here keeps an entry of this name."""
        if _is_run_file(name):
            return True
        with suppress(InputError):
            return bool(name == lookup(formats.read_settings(self.path / CONFIG), "log.lcurve"))
        return False

    def ensure_free(self) -> None:
        """Refuse early, before any data is read, what `locked` would refuse."""
        self._refuse_foreign_files()
        if self._lock.exists() and self.status():
            with self.locked():
                pass

    def _refuse_foreign_files(self) -> None:
        if self.path.exists() and not self.path.is_dir():
            raise InputError(f"{self.path} is a file. Give --out a folder.")
        if run := run_that_owns(Path(os.path.realpath(self.path))):
            raise InputError(f"{self.path} belongs to the run in {run}. Choose another --out.")
        if not self.path.exists():
            return
        is_run = self.holds_a_run()
        for entry in sorted(self.path.iterdir()):
            if entry.name == self._lcurve:  # its name may change on a resume
                is_taken = not (is_run and self.owns(entry.name))
            else:
                is_taken = not is_run and _is_run_file(entry.name)
            if is_taken and not _is_empty(entry):
                raise InputError(
                    f"{self.path} holds a {entry.name} that no trainkeel run wrote. Choose "
                    "another --out."
                )

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Create and lock the folder. The system drops a dead process's lock, so none is stale."""
        self._refuse_foreign_files()
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            descriptor = os.open(self._lock, os.O_RDWR | os.O_CREAT, 0o666)
        except OSError as error:
            raise InputError(
                f"cannot write to {self.path}: {error.strerror}. Choose another --out."
            ) from None
        path = self._locked_path = self.path
        try:
            self._acquire(descriptor)
            holding.hold(path)
            yield
        finally:
            holding.release(path)
            os.close(descriptor)

    @property
    def is_displaced(self) -> bool:
        """Whether the folder that this process locked is no longer at its path."""
        return self.path == self._locked_path and not holding.is_in_place(self.path)

    def follow(self) -> None:
        """Go on where a displaced folder is now, or give up if it has been removed."""
        if (place := holding.whereabouts(self.path)) is None:
            raise GaveUp(f"{self.path} was removed while the run was alive.")
        self.path = place

    def _acquire(self, descriptor: int) -> None:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno in (errno.EAGAIN, errno.EACCES):
                holder = os.read(descriptor, 200).decode(errors="replace").strip()
                raise InputError(
                    f"{self.path} is in use by another run ({holder or 'just starting'}). "
                    "Wait for it, or choose another --out."
                ) from None
            log.warning("%s cannot be locked (%s). Start only one run in it.", self.path, error)
        with suppress(OSError):
            os.ftruncate(descriptor, 0)
            os.write(descriptor, f"process {os.getpid()} on {socket.gethostname()}\n".encode())

    def _has_checkpoint(self) -> bool:
        return any(self.path.glob("checkpoints/step-*/manifest.json"))

    def status(self) -> Tree:
        """Read `status.json`, or give nothing if no run wrote it."""
        path = self.path / STATUS
        with suppress(OSError):
            if formats.is_run_file(path.read_bytes()):
                return formats.read_json("run", path)
        return {}

    def stored_settings(self) -> Tree:
        """Read the settings of a run that has a checkpoint to resume from, or give nothing."""
        with suppress(InputError):
            if self._has_checkpoint():
                return formats.read_settings(self.path / CONFIG)
        return {}

    def given_settings(self) -> Tree | None:
        """Read the settings that the user gave when the run began, if they are known."""
        with suppress(OSError, ValueError):
            return formats.read_given(self.path / GIVEN)["settings"]
        return None

    def earlier_version(self) -> str | None:
        """Give the version of trainkeel that last trained here, if it is not this one."""
        with suppress(OSError, ValueError):
            version = formats.read_json("versions", self.path / VERSIONS).get("trainkeel")
            return version if version != __version__ else None
        return None

    def write_status(self, status: Tree) -> None:
        """Write `status.json`."""
        self.write(STATUS, strict_json({**stamp("run"), **status}) + "\n")

    def write_model(self, name: str, model: Tree) -> bool:
        """Write a model file, and return whether that worked."""
        return not self._writes or self.write(name, tensorfile.dumps("model", model))

    def write_finished(self, step: int, models: Mapping[str, Tree]) -> None:
        """Keep the model files, by name, with which the run ended at this step."""
        folder = self.path / f"finished-{step}"
        try:
            holding.require_held(folder)
            folder.mkdir(exist_ok=True)
            for name, model in models.items():
                atomic_write(folder / name, tensorfile.dumps("model", model))
        except OSError as error:
            raise InputError(
                f"cannot keep the finished model in {folder}: {error.strerror}. Make room, so that "
                "extending the run does not lose it."
            ) from None

    def score_of(self, name: str) -> float:
        """Read the score of a model file, which after a kill can be newer than the checkpoint."""
        with suppress(InputError):
            score = formats.read_model(self.path / name)["score"]
            return math.inf if score is None else score
        return math.inf

    def write(self, name: str, content: bytes | str) -> bool:
        """Write a file atomically, and return whether that worked. A failure is a warning."""
        try:
            if self._writes:
                atomic_write(self.path / name, content)
        except OSError as error:
            log.warning("Could not write %s: %s.", self.path / name, error.strerror)
            return False
        return True
