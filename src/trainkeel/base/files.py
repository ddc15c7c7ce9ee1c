"""Writes that survive a kill or a power cut: the old file or the new one, never a part."""

import os
from contextlib import suppress
from pathlib import Path

PARTIAL = ".partial"


def write_whole(path: Path, content: bytes | str) -> None:
    partial = path.with_name(path.name + PARTIAL)
    try:
        with partial.open("wb") as file:
            file.write(content.encode(errors="replace") if isinstance(content, str) else content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError:
        with suppress(OSError):
            partial.unlink()
        raise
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
