"""One file of records, decoded once into the cache so that any record can be read alone."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from trainkeel.base.wire import Malformed
from trainkeel.genome.readers import tfrecord
from trainkeel.genome.readers.cache import Add, Cache, key_of
from trainkeel.genome.readers.watched import WatchedFile
from trainkeel.genome.window_stats import N, WindowStats
from trainkeel.genome.windows import Interval, Store


class Layout(NamedTuple):
    """What statistics.json says that a record holds."""

    seq_length: int
    depth: int
    """The columns of a one-hot sequence, or 1 for base codes."""
    bins: int
    tracks: int


#: A window's bases and its targets, or the reason that it cannot be used.
Decoded = tuple[np.ndarray, np.ndarray] | Malformed


class Shard(Store):
    """The windows of a .tfr file. Its pack has two blobs for each: the data, and its statistics."""

    watcher = WatchedFile

    def __init__(self, path: Path, layout: Layout, columns: list[int] | None, cache: Cache) -> None:
        source = self.watcher(path, cache)
        key = key_of("records", source.content, *layout)

        def fill(add: Add) -> dict[str, object]:
            with source.unchanged():
                return _decode(self.records(path, layout), add)

        self.pack = cache.pack(key, fill, source.edition("records"))
        self.file, self.layout, self.digest = str(path), layout, key_of(key, columns)
        self.seq_length, self.checksums = layout.seq_length, {self.file: source.content}
        self.columns = slice(None) if columns is None else columns
        self.intervals: Sequence[Interval] = ()
        self.faults: dict[int, str] = dict(self.pack.notes["faults"])
        """The reason that each unreadable record cannot be read."""
        self.broken: str | None = self.pack.notes["broken"]
        """The reason that reading stopped early, or None if it reached the end of the file."""

    @staticmethod
    def records(path: Path, layout: Layout) -> Iterator[Decoded]:
        """Read the file's records in turn, and raise `Malformed` where that cannot go on."""
        for payload in tfrecord.read_records(path):
            try:
                yield _parse_example(payload, layout)
            except Malformed as error:
                yield error

    def __len__(self) -> int:
        return len(self.pack) // 2

    def interval(self, index: int) -> Interval | None:
        return self.intervals[index] if self.intervals else None

    def read(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        blob, length = self.pack[2 * index], self.layout.seq_length
        targets = np.frombuffer(blob, "<f2", offset=length).reshape(self.layout.bins, -1)
        # They are copied, as torch wants memory that it may write to.
        return np.frombuffer(blob, np.uint8, length).copy(), targets[:, self.columns].copy()

    def first_bases(self, index: int, count: int) -> np.ndarray:
        return np.frombuffer(self.pack.read(2 * index, count), np.uint8)

    def stats(self, index: int) -> WindowStats:
        fingerprint, unknown, *by_track = WindowStats.from_bytes(self.pack[2 * index + 1])
        return WindowStats(fingerprint, unknown, *(values[self.columns] for values in by_track))


def _decode(records: Iterator[Decoded], add: Add) -> dict[str, object]:
    """Add each record's blobs to the pack, and return notes on what could not be read."""
    faults, broken = [], None
    try:
        for index, record in enumerate(records):
            if isinstance(record, Malformed):
                faults.append((index, str(record)))
                add(b"")
                add(b"")
            else:
                bases, targets = record
                add(b"".join([bases.data, targets.data]))
                add(WindowStats.of(bases, targets).to_bytes())
    except Malformed as error:
        broken = str(error)
    return {"faults": faults, "broken": broken}


def _parse_example(payload: bytes | None, layout: Layout) -> tuple[np.ndarray, np.ndarray]:
    if payload is None:
        raise Malformed("it fails its checksum")
    found = tfrecord.features(payload)
    length, depth, bins, tracks = layout
    coding = "seq_1hot true" if depth == 1 else f"seq_depth {depth} without seq_1hot"
    for name, size, reason in (
        ("sequence", length * depth, f"seq_length {length:,} and {coding}"),
        ("target", 2 * bins * tracks, f"target_length {bins:,} and num_targets {tracks:,}"),
    ):
        if name not in found:
            raise Malformed(f"it has no '{name}' of bytes, only {sorted(found)}")
        if len(found[name]) != size:
            raise Malformed(
                f"its {name} has {len(found[name]):,} bytes, but {reason} "
                f"in statistics.json make {size:,}"
            )
    sequence = np.frombuffer(found["sequence"], np.uint8).reshape(length, depth)
    return to_codes(sequence), np.frombuffer(found["target"], "<f2").reshape(bins, tracks)


def to_codes(sequence: np.ndarray) -> np.ndarray:
    """Turn a stored sequence, with one column of codes or several one-hot ones, into codes."""
    if sequence.shape[1] == 1:
        codes, wrong = sequence[:, 0], sequence[:, 0] > N
    else:
        ones = sequence.sum(1)
        codes, wrong = np.where(ones, sequence.argmax(1), N).astype(np.uint8), ones > 1
    if wrong.any():
        at = int(wrong.argmax())
        raise Malformed(f"base {at:,} is stored as {sequence[at].tolist()}, not A, C, G, T or N")
    return codes
