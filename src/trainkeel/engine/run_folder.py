"""The folder that a run writes to, and its lock."""

import errno
import fcntl
import logging
import math
import os
import socket
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
from urllib.parse import quote

from trainkeel.base import formats, tensorfile
from trainkeel.base.documents import strict_json
from trainkeel.base.errors import InputError
from trainkeel.base.files import write_whole
from trainkeel.base.migrations import stamp
from trainkeel.tracking.steps import STEPS

log = logging.getLogger("trainkeel")

BEST, LAST = "best.safetensors", "last.safetensors"
PARTS = "split-used.json"
GIVEN = "given.json"
REPORT = "report.html"
#: What only the report reads.
FINDINGS, REVIEW, VERSIONS = "findings.json", "review.json", "versions.json"
_OURS = (
    BEST,
    LAST,
    PARTS,
    GIVEN,
    FINDINGS,
    REVIEW,
    VERSIONS,
    "config.yaml",
    "metrics.jsonl",
    "status.json",
    STEPS,
    "checkpoints",
    "tensorboard",
)


def best_file(head: str) -> str:
    return f"best-{quote(head, safe='')}.safetensors" if head else BEST


class RunFolder:
    def __init__(
        self, path: str | os.PathLike[str], lcurve: str | None = None, writes: bool = True
    ) -> None:
        self.path = Path(path)
        #: False on every rank but the leader.
        self.writes = writes
        self._names = (*_OURS, lcurve) if lcurve else _OURS
        self._lock = self.path / "lock"

    def ensure_free(self) -> None:
        """Refuse early, before any data is read, what `locked` would refuse."""
        self._refuse_foreign_files()
        if self._lock.exists() and self.status():
            with self.locked():
                pass

    def _refuse_foreign_files(self) -> None:
        if self.path.exists() and not self.path.is_dir():
            raise InputError(f"{self.path} is a file. Give --out a folder.")
        taken = [name for name in self._names if (self.path / name).exists()]
        if taken and not self.status() and not self._has_checkpoint():
            raise InputError(
                f"{self.path} holds a {taken[0]} that no trainkeel run wrote. Choose another --out."
            )

    @contextmanager
    def locked(self) -> Iterator[None]:
        """The system drops the lock when its process dies, so it is never stale."""
        self._refuse_foreign_files()
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            descriptor = os.open(self._lock, os.O_RDWR | os.O_CREAT, 0o666)
        except OSError as error:
            raise InputError(
                f"cannot write to {self.path}: {error.strerror}. Choose another --out."
            ) from None
        try:
            self._acquire(descriptor)
            yield
        finally:
            os.close(descriptor)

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

    def status(self) -> dict[str, Any]:
        """What `status.json` holds, or nothing if it is not ours."""
        path = self.path / "status.json"
        with suppress(OSError):
            if formats.is_run_file(path.read_bytes()):
                return formats.read_status(path)
        return {}

    def settings_so_far(self) -> dict[str, Any]:
        """Of a run that has a checkpoint to resume from. Else nothing."""
        with suppress(InputError):
            if self._has_checkpoint():
                return formats.read_settings(self.path / "config.yaml")
        return {}

    def given_so_far(self) -> dict[str, Any] | None:
        """The settings that the user gave when the run began, or None if that is not known."""
        with suppress(OSError, ValueError):
            return formats.read_given(self.path / GIVEN)["settings"]
        return None

    def write_config(self, settings: Mapping[str, Any], beside: Mapping[str, str]) -> bool:
        """Write the settings and the texts beside them. Returns whether all were written."""
        text = formats.settings_text(settings)
        texts = {"config.yaml": text, **beside}.items()
        kept = [self._write(name, content) for name, content in texts]
        return all(kept)

    def write_status(self, status: Mapping[str, Any]) -> None:
        self._write("status.json", strict_json({**stamp("run"), **status}) + "\n")

    def write_model(self, name: str, model: Mapping[str, Any]) -> bool:
        return not self.writes or self._write(name, tensorfile.dumps("model", model))

    def write_finished(self, step: int, models: Mapping[str, Mapping[str, Any]]) -> None:
        """Keep the model files, by name, with which the run ended at this step."""
        folder = self.path / f"finished-{step}"
        try:
            folder.mkdir(exist_ok=True)
            for name, model in models.items():
                write_whole(folder / name, tensorfile.dumps("model", model))
        except OSError as error:
            raise InputError(
                f"cannot keep the finished model in {folder}: {error.strerror}. Make room, so that "
                "extending the run does not lose it."
            ) from None

    def write_review(self, text: str) -> None:
        self._write(REVIEW, text)

    def score_of(self, name: str) -> float:
        """Of a best model on disk, which after a kill can be newer than the checkpoint."""
        with suppress(InputError):
            score = formats.read_model(self.path / name)["score"]
            return math.inf if score is None else score
        return math.inf

    def _write(self, name: str, content: bytes | str) -> bool:
        try:
            if self.writes:
                write_whole(self.path / name, content)
        except OSError as error:
            log.warning("Could not write %s: %s.", self.path / name, error.strerror)
            return False
        return True
