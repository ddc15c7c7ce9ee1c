"""Checkpoints. One counts once its checksummed manifest, which is written last, exists."""

import hashlib
import json
import logging
import shutil
import time
from pathlib import Path
from typing import Any

from trainkeel.base import tensorfile
from trainkeel.base.errors import InputError
from trainkeel.base.files import sync_folder, write_whole

log = logging.getLogger("trainkeel")

STATE, MANIFEST = "state.safetensors", "manifest.json"
_PAUSES = (0.0, 0.2, 1.0)  # before each attempt to write, in seconds


class Checkpoints:
    def __init__(self, folder: Path, keep: int) -> None:
        self.folder = folder
        self.keep = keep

    def save(self, step: int, state: dict[str, Any]) -> bool:
        """Whether it was saved. A failure is said aloud, and leaves the earlier ones whole."""
        content = tensorfile.dumps("checkpoint", state)
        manifest = {**tensorfile.stamp("checkpoint"), "step": step, "bytes": len(content)}
        manifest["sha256"] = hashlib.sha256(content).hexdigest()
        folder = self.folder / f"step-{step:010d}"
        for pause in _PAUSES:
            time.sleep(pause)
            try:
                folder.mkdir(parents=True, exist_ok=True)
                write_whole(folder / STATE, content)
                write_whole(folder / MANIFEST, json.dumps(manifest) + "\n")
                sync_folder(self.folder)
            except OSError as error:
                reason = error.strerror
                if not (folder / MANIFEST).exists():
                    _remove(folder)
            else:
                for old in self._written()[: -self.keep]:
                    _remove(old)
                return True
        log.warning("Could not save %s: %s. The earlier checkpoints stand.", folder, reason)
        return False

    def newest(self) -> dict[str, Any] | None:
        """The newest whole state. Damaged ones are passed over aloud."""
        written = self._written()
        for folder in reversed(written):
            if fault := _fault(folder):
                log.warning("Passing over the damaged checkpoint %s: %s.", folder, fault)
            else:
                return tensorfile.load("checkpoint", folder / STATE)
        if written:
            raise InputError(
                f"every checkpoint in {self.folder} is damaged. Restore one, or start a new run "
                "in another folder; --init can take this run's best model."
            )
        return None

    def discard_after(self, step: int) -> None:
        """Damaged and half-written ones must not push whole ones out."""
        for folder in self.folder.glob("step-*"):
            if folder.name > f"step-{step:010d}" or not (folder / MANIFEST).exists():
                _remove(folder)

    def _written(self) -> list[Path]:
        return sorted(manifest.parent for manifest in self.folder.glob(f"step-*/{MANIFEST}"))


def _fault(folder: Path) -> str | None:
    try:
        manifest = json.loads((folder / MANIFEST).read_bytes())
        if (size := (folder / STATE).stat().st_size) != manifest["bytes"]:
            return f"{STATE} has {size:,} bytes, not {manifest['bytes']}"
        with (folder / STATE).open("rb") as file:
            if hashlib.file_digest(file, "sha256").hexdigest() != manifest["sha256"]:
                return "its checksum does not match"
    except (FileNotFoundError, ValueError, KeyError, TypeError):
        return f"{STATE} is missing, or {MANIFEST} is not a manifest"
    except OSError as error:
        # Not damage: going back would throw away a checkpoint that may be whole.
        raise InputError(f"cannot read {folder}: {error.strerror}. Try again.") from None
    return None


def _remove(folder: Path) -> None:
    """The manifest goes first, so that a kill in between leaves nothing that counts."""
    try:
        (folder / MANIFEST).unlink(missing_ok=True)
    except OSError:
        return
    shutil.rmtree(folder, ignore_errors=True)
