"""Text as people save it: compressed, with any byte-order mark, with any line ending."""

import re
from collections.abc import Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from typing import IO

from ase.io.formats import get_compression

from trainkeel.atoms.readers.ledger import brief
from trainkeel.base.errors import InputError
from trainkeel.base.limits import MAX_LINE, TOO_MUCH, PastLimit, unpacked
from trainkeel.base.text import decoded_lines

_FORTRAN_EXPONENT = re.compile(r"(?<![\w.])([-+]?\d+\.\d*)[dD](?=[-+]?\d+\b)")


def opened(path: Path) -> AbstractContextManager[IO[bytes]]:
    """Decompressed, if its suffix says so."""
    return unpacked(path, get_compression(path.name)[1])


def lines_of(path: Path) -> Iterator[str]:
    """Stripped lines, blank ones included. A final newline gives a last, empty line."""
    line = ""
    with opened(path) as file:
        for number, line in enumerate(decoded_lines(file, MAX_LINE + 1), 1):
            if len(line) > MAX_LINE:
                raise PastLimit(
                    f"{path}, line {number:,} has over {MAX_LINE:,} characters, which is the "
                    "limit. Check that it is the right file."
                )
            yield line.strip()
    if line.endswith("\n"):
        yield ""


def text_of(path: Path) -> str:
    try:
        with opened(path) as file:
            return "".join(decoded_lines(file))
    except TOO_MUCH:
        raise
    except Exception as error:  # each decompressor has exceptions of its own
        reason = brief(getattr(error, "strerror", None) or error)
        raise InputError(f"{path} cannot be read: {reason}. Check it, or copy it again.") from None


def plain_exponents(text: str) -> str:
    """Fortran's 1.0D-03 as 1.0e-03."""
    return _FORTRAN_EXPONENT.sub(r"\1e", text) if "D" in text or "d" in text else text
