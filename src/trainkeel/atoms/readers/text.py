"""Text as people save it: compressed, with any byte-order mark, with any line ending."""

import codecs
import io
import re
from collections.abc import Iterator
from pathlib import Path

from ase.io.formats import open_with_compression

_FORTRAN_EXPONENT = re.compile(r"(?<![\w.])([-+]?\d+\.\d*)[dD](?=[-+]?\d+\b)")
_STRAYS = str.maketrans({"\ufeff": None, "\x1a": None, "\u2212": "-", "\u00a0": " "})


def lines_of(path: Path) -> Iterator[str]:
    """Stripped lines, blank ones included. A final newline gives a last, empty line."""
    with open_with_compression(str(path), "rb") as file:
        wide = file.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
        file.seek(0)
        encoding, errors = ("utf-16", "replace") if wide else ("utf-8", "surrogateescape")
        line = ""
        for line in io.TextIOWrapper(file, encoding, errors):
            yield (line if line.isascii() and "\x1a" not in line else _mend(line)).strip()
        if line.endswith("\n"):
            yield ""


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
