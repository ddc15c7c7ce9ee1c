"""Writes that survive a kill or a power cut: the old file or the new one, never a part."""

import csv
import hashlib
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from trainkeel.base.holding import require_held

PARTIAL = ".partial"


@contextmanager
def replacing(path: Path, partial: Path | None = None) -> Iterator[Path]:
    """Give a path to write, which replaces `path` if all goes well and is removed if not."""
    partial = partial or path.with_name(path.name + PARTIAL)
    require_held(path)
    try:
        partial.unlink(missing_ok=True)  # a link by this name would lead the write elsewhere
        yield partial
        partial.replace(path)
    except BaseException:
        with suppress(OSError):
            partial.unlink()
        raise


@contextmanager
def writing(path: Path, partial: Path | None = None) -> Iterator[BinaryIO]:
    """Do as `replacing` does, but give an open file, and flush it to the disk at the end."""
    with replacing(path, partial) as unfinished, unfinished.open("xb") as file:
        yield file
        file.flush()
        os.fsync(file.fileno())


#: A number with its sign, or a sign alone, as for a strand.
_SIGNED = re.compile(r"[-+](?:[\d.,]++(?:[eE][-+]?\d++)?)?")


def atomic_write(path: Path, content: bytes | str) -> None:
    """Write a whole file, so that a crash leaves either the old content or the new."""
    with writing(path) as file:
        file.write(content.encode(errors="replace") if isinstance(content, str) else content)
    sync_folder(path.parent)


def remove_own(folder: Path, patterns: Iterable[str]) -> None:
    """Remove these files in order, and then the folder, unless someone has put more in it."""
    with suppress(OSError):
        for pattern in (*patterns, f"*{PARTIAL}"):
            for file in folder.glob(pattern):
                require_held(file)
                file.unlink()
        require_held(folder)
        folder.rmdir()


def file_checksum(path: Path) -> str:
    """Compute a file's SHA-256, in hexadecimal."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def sync_file(path: Path) -> None:
    """Flush a file that has been written and closed to the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def sync_folder(folder: Path) -> None:
    """Make the names in a folder durable. Some network file systems cannot, and need not."""
    with suppress(OSError):
        sync_file(folder)


def write_table(path: Path, rows: Iterable[Iterable[object]], escapes: bool = True) -> None:
    """Write rows with commas if the name ends in `.csv`, and else with tabs.

    Without `escapes`, text stays exactly as it is, for a table that we are to read again.
    """
    with path.open("w", newline="", encoding="utf-8", errors="replace") as file:
        separator = "," if path.suffix.lower() == ".csv" else "\t"
        csv.writer(file, delimiter=separator, lineterminator="\n").writerows(
            [as_text(cell) if escapes and isinstance(cell, str) else cell for cell in row]
            for row in rows
        )


def as_text(cell: str) -> str:
    """Escape a user's text that a spreadsheet would take for a formula."""
    is_formula = cell.startswith(("=", "+", "-", "@", "\t", "\r")) and not _SIGNED.fullmatch(cell)
    return f"'{cell}" if is_formula else cell
