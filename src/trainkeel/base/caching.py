"""What the caches on disk share: their place, their names, their seals and their locks."""

import atexit
import fcntl
import hashlib
import json
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any

from trainkeel.base.paths import expanded

CLOCK_TICK = 2.0  # seconds, on the coarsest file systems


def cache_folder(given: str | Path | None = None) -> Path:
    if given:
        return expanded(given).absolute()
    if not (base := os.environ.get("XDG_CACHE_HOME")):
        usable = any(os.access(expanded(name), os.W_OK) for name in ("~/.cache", "~"))
        base = "~/.cache" if usable else temporary_home()
    return expanded(base).absolute() / "trainkeel"


@cache
def temporary_home() -> str:
    """For a user who has none, as in a container. It is private, and goes with the process."""
    folder = tempfile.mkdtemp(prefix="trainkeel-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return folder


def sealed(value: object) -> str:
    """As JSON, under a line by which `unsealed` notices damage."""
    text = json.dumps(value)
    return f"{digest(text)}\n{text}"


def unsealed(path: Path) -> Any:
    seal, _, text = path.read_text("latin-1").partition("\n")
    if not text.isascii() or seal != digest(text):
        raise ValueError(f"{path.name} has changed")
    return json.loads(text)


def digest(text: str) -> str:
    return hashlib.sha256(os.fsencode(text)).hexdigest()[:20]


def has_settled(changed: float, now: float) -> bool:
    """A second change within one tick of the clock would leave a file's times as they are."""
    return now - changed > CLOCK_TICK


@contextmanager
def one_at_a_time(lock: Path) -> Iterator[None]:
    """Waits for any other process that holds the lock. A kill drops it."""
    lock.parent.mkdir(parents=True, exist_ok=True)
    with lock.open("a") as file:
        with suppress(OSError):  # some network file systems have no locks
            fcntl.flock(file, fcntl.LOCK_EX)
        yield
