"""Small tables as people save them: gzipped, in any encoding, with any line ending."""

import gzip
import io
import re
import zlib
from pathlib import Path

from trainkeel.base.errors import InputError
from trainkeel.base.text import decoded_lines
from trainkeel.genome.readers.cache import reading

MAX_BYTES = 256 * 2**20
GZIP = b"\x1f\x8b"


def read_text(path: Path) -> str:
    content = bytearray()
    with reading(path), path.open("rb") as file:
        try:
            stream = gzip.open(file) if file.peek(2).startswith(GZIP) else file  # noqa: SIM115
            while len(content) <= MAX_BYTES and (chunk := stream.read(2**16)):
                content += chunk
        except (EOFError, zlib.error) as error:
            raise InputError(f"{path} is a damaged gzip file ({error}). Copy it again.") from None
    if len(content) > MAX_BYTES:
        raise InputError(f"{path} is over {MAX_BYTES >> 20} MB, too large for a table.")
    text = "".join(decoded_lines(io.BytesIO(content)))
    if "\0" in text:
        raise InputError(f"{path} is not text. Save it as tab-separated text.")
    return text


def whole_number(text: str) -> int | None:
    """R writes 100000 as 1e+05, and pandas writes 3 as 3.0 in a column with a gap."""
    if not re.fullmatch(r"[0-9]{1,15}(\.[0-9]*)?([eE]\+?[0-9]{1,2})?", text):
        return None
    return int(number) if (number := float(text)).is_integer() and number < 1e15 else None
