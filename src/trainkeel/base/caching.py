"""What the caches on disk share: their place, their names and their locks."""

import fcntl
import hashlib
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

CLOCK_TICK = 2.0  # seconds, on the coarsest file systems


def cache_folder(given: str | Path | None = None) -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "trainkeel")
    return Path(given or default).expanduser().absolute()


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
