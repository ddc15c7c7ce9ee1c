"""Text as people save it: with any byte-order mark, in any usual encoding, with any line ending."""

import io
import json
from collections.abc import Iterator
from typing import IO

_STRAYS = str.maketrans({"\ufeff": None, "\x1a": None, "\u2212": "-", "\u00a0": " "})


def decoded_lines(file: IO[bytes], longest: int = -1) -> Iterator[str]:
    """The lines of a file that can seek, each with its ending as a newline.

    A line of more than `longest` characters comes in pieces.
    """
    encoding = json.detect_encoding(file.read(4))  # by byte-order mark, or by where nulls are
    file.seek(0)
    errors = "surrogateescape" if encoding.startswith("utf-8") else "replace"
    with io.TextIOWrapper(file, encoding, errors) as text:
        while line := text.readline(longest):
            yield line if line.isascii() and "\x1a" not in line else _mend(line)


def _mend(line: str) -> str:
    try:
        line.encode()
    except UnicodeEncodeError:  # not UTF-8, so from an older Windows program
        line = line.encode(errors="surrogateescape").decode("cp1252", "replace")
    # On every line, because `cat` leaves byte-order marks in the middle of a file.
    return line.translate(_STRAYS)
