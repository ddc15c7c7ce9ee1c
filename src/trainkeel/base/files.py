"""Writes that survive a kill or a power cut: the old file or the new one, never a part."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

PARTIAL = ".partial"


@contextmanager
def replacing(path: Path, partial: Path | None = None) -> Iterator[Path]:
    """A file to write, which takes the place of `path` if all goes well, and else is removed."""
    partial = partial or path.with_name(path.name + PARTIAL)
    try:
        yield partial
        partial.replace(path)
    except BaseException:
        with suppress(OSError):
            partial.unlink()
        raise


@contextmanager
def writing(path: Path, partial: Path | None = None) -> Iterator[BinaryIO]:
    """Like `replacing`, with the file open. It is on the disk before it gets its name."""
    with replacing(path, partial) as unfinished, unfinished.open("wb") as file:
        yield file
        file.flush()
        os.fsync(file.fileno())


def write_whole(path: Path, content: bytes | str) -> None:
    with writing(path) as file:
        file.write(content.encode(errors="replace") if isinstance(content, str) else content)
    sync_folder(path.parent)


def sync_folder(folder: Path) -> None:
    """Make the names in a folder durable. Some network file systems cannot, and need not."""
    with suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def as_text(cell: str) -> str:
    """A user's text for a table, where a spreadsheet would run it if it began like a formula."""
    is_formula = cell.startswith(("=", "+", "-", "@", "\t", "\r")) and not cell[1:].isdecimal()
    return f"'{cell}" if is_formula else cell
