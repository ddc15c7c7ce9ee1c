"""Text as people save it: compressed, with any byte-order mark, with any line ending."""

import io
import json
import re
from collections.abc import Iterator
from pathlib import Path

from ase.io.formats import open_with_compression

from trainkeel.atoms.readers.ledger import brief
from trainkeel.base.errors import InputError

_FORTRAN_EXPONENT = re.compile(r"(?<![\w.])([-+]?\d+\.\d*)[dD](?=[-+]?\d+\b)")
_STRAYS = str.maketrans({"\ufeff": None, "\x1a": None, "\u2212": "-", "\u00a0": " "})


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
        encoding = json.detect_encoding(file.read(4))  # by byte-order mark, or by where nulls are
        file.seek(0)
        errors = "surrogateescape" if encoding.startswith("utf-8") else "replace"
        for line in io.TextIOWrapper(file, encoding, errors):
            yield line if line.isascii() and "\x1a" not in line else _mend(line)


def _mend(line: str) -> str:
    try:
        line.encode()
    except UnicodeEncodeError:  # not UTF-8, so from an older Windows program
        line = line.encode(errors="surrogateescape").decode("cp1252", "replace")
    # On every line, because `cat` leaves byte-order marks in the middle of a file.
    return line.translate(_STRAYS)


def plain_exponents(text: str) -> str:
    """Fortran's 1.0D-03 as 1.0e-03."""
    return _FORTRAN_EXPONENT.sub(r"\1e", text) if "D" in text or "d" in text else text
