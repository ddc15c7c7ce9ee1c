"""A user's file that is opened again for each window, and so could change under a run."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from trainkeel.base.caching import has_settled
from trainkeel.base.errors import InputError
from trainkeel.base.eviction import Edition
from trainkeel.base.files import file_checksum
from trainkeel.genome.readers.cache import Cache, key_of, reading


class WatchedFile:
    """A file with the hash of its `content`, which the cache keeps until the file is touched."""

    def __init__(self, path: Path, cache: Cache) -> None:
        self.path, self._cache, self._lock = path, cache, threading.Lock()
        self._stamp = self._current_stamp()
        self.content = self._hash(self._stamp)

    def edition(self, use: str) -> Edition:
        """Label a cache entry that is of no use once the file has changed."""
        return Edition(key_of(use, str(self.path.resolve())), self.content)

    @contextmanager
    def unchanged(self) -> Iterator[None]:
        """Refuse a read if the file has changed. That also explains any error in the read."""
        try:
            yield
        except Exception:
            self._require_same()
            raise
        self._require_same()

    def _require_same(self) -> None:
        with self._lock:
            # A `touch`, a `chmod` or a fresh copy changes the stamp alone, and does no harm.
            if (stamp := self._current_stamp()) != self._stamp:
                if self._hash(stamp) != self.content:
                    raise InputError(
                        f"{self.path} has changed since this command began to read it. Put the "
                        "earlier file back to go on, or start anew with the present one."
                    ) from None
                self._stamp = stamp

    def _current_stamp(self) -> tuple[int, ...]:
        with reading(self.path):
            status = self.path.stat()
        return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns

    def _checksum(self) -> str:
        return file_checksum(self.path)

    def _hash(self, stamp: tuple[int, ...]) -> str:
        key = key_of("content", str(self.path.resolve()))
        match self._cache.read_note(key):
            case [list(known), str(content)] if tuple(known) == stamp:
                return content
        settled = has_settled(stamp[-1] / 1e9, time.time())
        with reading(self.path):
            content = self._checksum()
        if settled:
            self._cache.write_note(key, [stamp, content])
        return content
