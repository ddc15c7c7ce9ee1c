"""FASTA files, plain or bgzip, read in place by an index of ours that lives in the cache.

The index lists pieces of the file and the bases before each. So lines may have any lengths, which
a .fai cannot describe, and a stale .fai can do no harm.
"""

import gzip
import re
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

import numpy as np

from trainkeel.base.errors import InputError
from trainkeel.base.limits import READ_ERRORS
from trainkeel.base.text import is_ascii, open_text
from trainkeel.genome.readers.cache import Add, Cache, Pack, key_of, read_at, reading
from trainkeel.genome.readers.chromosomes import spelling
from trainkeel.genome.readers.watched import WatchedFile
from trainkeel.genome.window_stats import N
from trainkeel.genome.windows import Interval

_BLOCK = 2**16
_BGZIP = re.compile(rb"\x1f\x8b\x08\x04.{6}\x06\x00BC\x02\x00(..)", re.DOTALL)
_BGZIP_HEADER = 18
#: This many bytes show compression or a byte-order mark.
_MARK = 4
_LINE_END = re.compile(rb"[\r\n]")
_BLANKS = b" \t\r\n\x1a"
_INVALID = 255
_LETTERS = {"A": 0, "C": 1, "G": 2, "T": 3, "U": 3} | dict.fromkeys("NRYSWKMBDHVX-.", N)
_CODES = bytes(_LETTERS.get(chr(b).upper(), _INVALID) if b < 128 else _INVALID for b in range(256))
_BY_CODE = np.frombuffer(b"ACGTN", np.uint8)


class Genome:
    """A FASTA file that can be read at any position.

    Attributes:
        sizes: The length of each chromosome, in the file's order.
        starts: The number of bases in the file before each chromosome.
    """

    def __init__(self, path: Path, cache: Cache) -> None:
        self.path, self.file, self.source = path, str(path), WatchedFile(path, cache)
        self.digest = self.source.content
        with reading(path):
            self.is_bgzip = bool(_BGZIP.match(read_at(path, 0, _BGZIP_HEADER)))
            # bgzip ends a file with an empty block, and a block with the size of its text.
            if self.is_bgzip and read_at(path, path.stat().st_size - 4, 4) != bytes(4):
                raise InputError(f"{path} is truncated: it lacks bgzip's end mark. Copy it again.")
        #: The text of a file that cannot be read from the middle: ordinary gzip, or not ASCII.
        self.copy: Pack | None = None
        head = next((text for _, _, text in self._blocks()), b"")
        if not is_ascii(head[:_MARK]):
            edition = self.source.edition("copy")
            self.copy = cache.pack(key_of("text", self.digest), self._copy_blocks, edition)
        key = key_of("index" if self.copy is None else "text index", self.digest)
        pack = cache.pack(key, self._build_index, self.source.edition("index"))
        # A row for each piece: its block's offset and size, its start and stop in the block.
        self.pieces = np.frombuffer(pack[0], "<i8").reshape(-1, 4)
        self.bases_before = np.frombuffer(pack[1], "<i8")
        self.starts: dict[str, int] = {name: start for name, start, _ in pack.notes}
        self.sizes: dict[str, int] = {name: size for name, _, size in pack.notes}

    def spelling(self, name: str) -> str | None:
        """Give a chromosome's name here, with or without `chr`, if there is such a chromosome."""
        return spelling(name, self.sizes)

    def letters(self, interval: Interval) -> str:
        """Read an interval as text, in upper case."""
        return _BY_CODE[self.read(interval)].tobytes().decode()

    def read(self, interval: Interval) -> np.ndarray:
        """Read an interval as base codes, with N wherever it is past an end of its chromosome."""
        name, start, end = interval
        bases = np.full(end - start, N, np.uint8)
        low, high, shift = max(start, 0), min(end, self.sizes[name]), self.starts[name]
        if low < high:
            bases[low - start : high - start] = self._between(shift + low, shift + high)
        return bases

    def _between(self, start: int, end: int) -> np.ndarray:
        first, last = np.searchsorted(self.bases_before, [start, end - 1], "right") - 1
        with self._unchanged():
            codes = b"".join(
                self._block(offset, size)[low:high].translate(_CODES, _BLANKS)
                for offset, size, low, high in self.pieces[first : last + 1].tolist()
            )
        return np.frombuffer(codes, np.uint8, end - start, start - int(self.bases_before[first]))

    def _unchanged(self) -> AbstractContextManager[None]:
        """Watch the file during a read, unless the bases come from a copy in the cache."""
        return self.source.unchanged() if self.copy is None else nullcontext()

    def _block(self, offset: int, size: int) -> bytes:
        """Read a block's text. In a copy, a block's offset is its number."""
        if self.copy is not None:
            return self.copy[offset]
        return self._text(read_at(self.path, offset, size))

    def _copy_blocks(self, add: Add) -> None:
        with self.source.unchanged(), open_text(self.path) as file:
            while block := file.read(_BLOCK):
                add(block.encode())

    def _text(self, block: bytes) -> bytes:
        try:
            # If a damaged size takes in the next blocks, zlib would drop their bases.
            return gzip.decompress(block) if self.is_bgzip else block
        except READ_ERRORS:
            raise InputError(f"{self.file} is truncated or damaged. Copy it again.") from None

    def _blocks(self) -> Iterator[tuple[int, int, bytes]]:
        if self.copy is not None:
            yield from ((number, 0, self.copy[number]) for number in range(len(self.copy)))
            return
        with reading(self.path), self.path.open("rb") as file:
            while block := file.read(_BGZIP_HEADER if self.is_bgzip else _BLOCK):
                if self.is_bgzip and (header := _BGZIP.match(block)):
                    block += file.read(max(int.from_bytes(header[1], "little") + 1 - len(block), 0))
                yield file.tell() - len(block), len(block), self._text(block)

    def _build_index(self, add: Add) -> list[tuple[str, int, int]]:
        indexer = _Indexer(self.file)
        with self._unchanged():
            for offset, size, text in self._blocks():
                indexer.feed(offset, size, text)
        indexer.feed(0, 0, b"\n")  # This ends a header on the last line.
        if not indexer.total:
            raise InputError(f"{self.file} holds no bases. Give a FASTA file of DNA.")
        add(np.array(indexer.pieces, "<i8").tobytes())
        add(np.array(indexer.bases_before, "<i8").tobytes())
        ends = [*indexer.starts.values(), indexer.total][1:]
        return [(n, s, end - s) for (n, s), end in zip(indexer.starts.items(), ends, strict=True)]


class _Indexer:
    """Follows headers and bases through blocks that may end anywhere."""

    def __init__(self, file: str) -> None:
        self.file, self.total = file, 0
        self.header: bytes | None = None  # It is None outside a header.
        self.starts: dict[str, int] = {}
        self.pieces: list[tuple[int, int, int, int]] = []
        self.bases_before: list[int] = []

    def feed(self, offset: int, size: int, text: bytes) -> None:
        """Take the text of the next block, which has this offset and size in the file."""
        at = 0
        while at < len(text):
            if self.header is not None:
                end = _LINE_END.search(text, at)
                stop = end.start() if end else len(text)
                self.header = (self.header + text[at:stop])[:_BLOCK]
                if end:
                    self._begin_record(self.header)
            else:
                mark = text.find(b">", at)
                stop = len(text) if mark < 0 else mark
                if count := self._count_bases(text[at:stop]):
                    self.pieces.append((offset, size, at, stop))
                    self.bases_before.append(self.total)
                    self.total += count
                self.header = None if mark < 0 else b""
            at = stop + 1

    def _begin_record(self, header: bytes) -> None:
        if b"\0" in header:  # a stretch that was never written, which may have held bases
            raise InputError(f"{self.file} has null bytes in a record's name. Copy it again.")
        name = "".join(header.decode(errors="replace").split()[:1])
        if not name or name in self.starts:
            problem = f"two records named {name!r:.60}" if name else "a record with no name"
            raise InputError(f"{self.file} has {problem}. Give each a name of its own after '>'.")
        self.starts[name], self.header = self.total, None

    def _count_bases(self, text: bytes) -> int:
        codes = text.translate(_CODES, _BLANKS)
        if codes and not self.starts:
            raise InputError(
                f"{self.file} is not a FASTA file: it starts with {text[:30]!r}, not with '>name'."
            )
        if (at := codes.find(_INVALID)) >= 0:
            name, letter = next(reversed(self.starts)), chr(text.translate(None, _BLANKS)[at])
            raise InputError(
                f"{self.file} has {letter!a} at {name:.60}:{self.total + at - self.starts[name]}, "
                "which is no base or IUPAC code. Remove it, or replace it with N."
            )
        return len(codes)
