"""Text as people save it: compressed, with any byte-order mark, with any line ending."""

import re
from collections.abc import Iterator
from pathlib import Path

from ase.io.formats import open_with_compression

from trainkeel.atoms.readers.ledger import brief
from trainkeel.base.errors import InputError
from trainkeel.base.text import decoded_lines

_FORTRAN_EXPONENT = re.compile(r"(?<![\w.])([-+]?\d+\.\d*)[dD](?=[-+]?\d+\b)")


def lines_of(path: Path) -> Iterator[str]:
    """Stripped lines, blank ones included. A final newline gives a last, empty line."""
    line = ""
    for line in _decoded(path):
        yield line.strip()
    if line.endswith("\n"):
        yield ""


def text_of(path: Path) -> str:
    try:
        return "".join(_decoded(path))
    except Exception as error:  # each decompressor has exceptions of its own
        reason = brief(getattr(error, "strerror", None) or error)
        raise InputError(f"{path} cannot be read: {reason}. Check it, or copy it again.") from None


def _decoded(path: Path) -> Iterator[str]:
    with open_with_compression(str(path), "rb") as file:
        yield from decoded_lines(file)


def plain_exponents(text: str) -> str:
    """Fortran's 1.0D-03 as 1.0e-03."""
    return _FORTRAN_EXPONENT.sub(r"\1e", text) if "D" in text or "d" in text else text
