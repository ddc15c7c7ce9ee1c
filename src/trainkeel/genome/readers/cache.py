"""What is slow to work out from the user's files, kept on disk under a hash of their content."""

import hashlib
import json
import secrets
import struct
import time
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

from trainkeel.base import inputs
from trainkeel.base.caching import cache_folder, has_settled
from trainkeel.base.errors import InputError
from trainkeel.base.files import PARTIAL, writing

VERSION = 1
_FOOTER = struct.Struct("<Q")
_ABANDONED = 24 * 3600
_DEFLATE_HEADER = 1024  # more bytes than a block's code tables take

Add = Callable[[bytes | memoryview], None]


def key_of(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Blames the user's file for a failed read, which the cache would take for its own."""
    inputs.note(path)
    try:
        yield
    except OSError as error:
        raise InputError(
            f"{path} cannot be read: {error.strerror or error}. Check the path and the file."
        ) from None


def read_at(path: Path, offset: int, size: int) -> bytes:
    """Opened each time: threads share no position, and thousands of files hold no descriptor."""
    with path.open("rb") as file:
        file.seek(offset)
        return file.read(size)


class Pack:
    """A cache file: compressed blobs by number, then JSON with their offsets and some notes."""

    def __init__(self, path: Path) -> None:
        self.path = path
        end = path.stat().st_size - _FOOTER.size
        (start,) = _FOOTER.unpack(read_at(path, end, _FOOTER.size))
        if start > end:
            raise ValueError("the footer is damaged")
        self.offsets, self.notes = json.loads(zlib.decompress(read_at(path, start, end - start)))

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __getitem__(self, number: int) -> bytes:
        return self.read(number)

    def read(self, number: int, size: int | None = None) -> bytes:
        """A blob, or only its first `size` bytes."""
        start, end = self.offsets[number : number + 2]
        try:
            if size is None:
                return zlib.decompress(read_at(self.path, start, end - start))
            packed = read_at(self.path, start, min(end - start, 2 * size + _DEFLATE_HEADER))
            return zlib.decompressobj().decompress(packed, size)
        except (zlib.error, FileNotFoundError):
            with suppress(OSError):
                self.path.unlink()
            raise InputError(
                f"the cache file {self.path} is damaged or was deleted. "
                "Run the command again to rebuild it."
            ) from None


class Cache:
    def __init__(self, folder: str | Path | None = None) -> None:
        self.folder = cache_folder(folder) / f"genome-v{VERSION}"

    def content(self, path: Path) -> str:
        """A hash of the whole file, remembered for as long as the file is not touched."""
        with reading(path):
            stat = path.stat()
        stamp = (str(path.resolve()), stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)
        memo = self.folder / f"{key_of(*stamp)}.hash"
        with suppress(OSError):
            return memo.read_text()
        settled = has_settled(stat.st_ctime, time.time())
        with reading(path), path.open("rb") as file:
            digest = hashlib.file_digest(file, "sha256").hexdigest()
        if settled:
            with suppress(InputError), self.writing(memo) as out:  # it only saves time
                out.write(digest.encode())
        return digest

    def pack(self, key: str, fill: Callable[[Add], Any]) -> Pack:
        """The pack under `key`. If there is none, `fill` adds the blobs and returns the notes."""
        path = self.folder / f"{key}.pack"
        with suppress(OSError, ValueError, zlib.error, struct.error):
            return Pack(path)
        with self.writing(path) as file:
            offsets = [0]

            def add(blob: bytes | memoryview) -> None:
                offsets.append(offsets[-1] + file.write(zlib.compress(blob, 1)))

            notes = fill(add)
            file.write(zlib.compress(json.dumps([offsets, notes]).encode()))
            file.write(_FOOTER.pack(offsets[-1]))
        return Pack(path)

    @contextmanager
    def writing(self, path: Path) -> Iterator[BinaryIO]:
        """Two runs may write one entry at once: each has its own partial file, and both agree."""
        partial = self.folder / "writing" / f"{secrets.token_hex(8)}{PARTIAL}"
        try:
            partial.parent.mkdir(parents=True, exist_ok=True)
            _sweep(partial.parent)
            with writing(path, partial) as file:
                yield file
        except OSError as error:
            raise InputError(
                f"the cache {self.folder.parent} cannot be written: {error.strerror}. Make room "
                "there, or set data.cache or XDG_CACHE_HOME to a writable folder with room."
            ) from None


def _sweep(folder: Path) -> None:
    """Remove what killed runs left."""
    for partial in folder.glob(f"*{PARTIAL}"):
        with suppress(OSError):
            if time.time() - partial.stat().st_mtime > _ABANDONED:
                partial.unlink()
