"""Stretches of DNA with their targets: one window, a split of them, and a data set."""

import hashlib
from abc import ABC, abstractmethod
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate, compress, pairwise
from typing import Any, NamedTuple

import numpy as np

from trainkeel.base.errors import InputError
from trainkeel.base.findings import Finding, Origin
from trainkeel.base.words import listing
from trainkeel.genome.tracks import Tracks
from trainkeel.genome.window_stats import WindowStats

#: The fingerprint of every window that is mostly N. Two such windows are not a leak.
GAP = 0


class Geometry(NamedTuple):
    """A window of `seq_length` bases has `bins` bins of `pool_width` bases around its centre."""

    seq_length: int
    bins: int
    pool_width: int

    @property
    def span(self) -> int:
        """The number of bases that the bins cover."""
        return self.bins * self.pool_width

    def covered(self, window: "Interval") -> "Interval":
        """Give the part of a window that its bins cover."""
        start = window.start + (self.seq_length - self.span) // 2
        return Interval(window.chromosome, start, start + self.span)


class Interval(NamedTuple):
    """A part of a chromosome. It is zero-based and half-open, as in a BED file."""

    chromosome: str
    start: int
    end: int

    def __str__(self) -> str:
        return f"{self.chromosome}:{self.start}-{self.end}"

    @property
    def region(self) -> str:
        """As a genome browser writes it: from 1, and with its last base."""
        return f"{self.chromosome}:{self.start + 1}-{self.end}"

    @property
    def length(self) -> int:
        """The number of bases."""
        return self.end - self.start

    def resized(self, length: int) -> "Interval":
        """Resize about the centre. The result may reach past the ends of the chromosome."""
        start = self.start + self.length // 2 - length // 2
        return Interval(self.chromosome, start, start + length)


@dataclass(frozen=True, eq=False)
class Window:
    """One sample: a sequence, and the coverage of its middle part."""

    origin: Origin
    interval: Interval | None
    """What the targets cover. The bases reach further on both sides if the model crops."""
    bases: np.ndarray
    """The codes, (seq_length,) uint8, with A 0, C 1, G 2, T 3 and N 4."""
    targets: np.ndarray | None
    """The coverage, (bins, tracks) float16. A window that is only predicted for has none."""


class Store(ABC):
    """The windows that one file defines, by their index in it. Threads may share it."""

    file: str
    seq_length: int
    digest: str
    """A hash of all that decides what is read. It covers no path and no time."""
    sizes: Mapping[str, int] = {}
    """The length of each chromosome, if known."""
    checksums: Mapping[str, str] = {}
    """The hash of each file that it reads, by its path."""
    bed_columns: Mapping[str, Mapping[int, str | int]] = {}
    """The columns of the BED file that places the windows, each with a cell for every index."""

    @abstractmethod
    def interval(self, index: int) -> Interval | None:
        """Give what a window's bins cover, if that is known."""

    @abstractmethod
    def read(self, index: int) -> tuple[np.ndarray, np.ndarray | None]:
        """Read a window's bases and targets."""

    @abstractmethod
    def first_bases(self, index: int, count: int) -> np.ndarray:
        """Read only the start of a window's bases, which costs little."""

    @abstractmethod
    def stats(self, index: int) -> WindowStats:
        """Give a window's statistics, from the cache if they are there."""

    def summarise_bases(self, index: int) -> tuple[bytes, int]:
        """Give the part of the statistics that depends on the bases alone."""
        return self.stats(index)[:2]

    def fingerprint(self, index: int, stats: WindowStats | None = None) -> int:
        """Give the fingerprint of the bases. Statistics that are at hand save reading them."""
        if index not in self._fingerprints:
            digest, unknown = stats[:2] if stats else self.summarise_bases(index)
            number = int.from_bytes(digest[:8], "little", signed=True)
            self._fingerprints[index] = GAP if 2 * unknown > self.seq_length else number
        return self._fingerprints[index]

    @cached_property
    def _fingerprints(self) -> dict[int, int]:
        return {}


class Windows:
    """A sequence of windows. It holds only their stores and indices, and reads each when asked."""

    def __init__(self, entries: Iterable[tuple[Store, int]]) -> None:
        self.entries = list(entries)

    @staticmethod
    def joined(parts: Iterable["Windows"]) -> "Windows":
        """Concatenate several sequences of windows."""
        return Windows(entry for part in parts for entry in part.entries)

    def __len__(self) -> int:
        return len(self.entries)

    def __getitem__(self, i: int) -> Window:
        store, index = self.entries[i]
        return Window(self.origin(i), store.interval(index), *store.read(index))

    def __iter__(self) -> Iterator[Window]:
        return (self[i] for i in range(len(self)))

    def origin(self, i: int) -> Origin:
        """Give a window's file and its index there, without reading it."""
        store, index = self.entries[i]
        return Origin(store.file, index)

    def interval(self, i: int) -> Interval | None:
        """Give what a window's bins cover, without reading it."""
        store, index = self.entries[i]
        return store.interval(index)

    def stats(self, i: int) -> WindowStats:
        """Give a window's statistics."""
        store, index = self.entries[i]
        stats = store.stats(index)
        store.fingerprint(index, stats)  # This saves the search for leaks a second read.
        return stats

    def first_bases(self, i: int, count: int) -> np.ndarray:
        """Read up to `count` bases from the start of a window."""
        store, index = self.entries[i]
        return store.first_bases(index, min(int(count), store.seq_length))

    def fingerprints(self) -> np.ndarray:
        """Give the fingerprint of each window's bases: (windows,) int64."""
        return np.array([store.fingerprint(index) for store, index in self.entries], np.int64)

    def bed_columns(self) -> dict[str, list[str | int]]:
        """Give each window's row of the BED file that places them all, column by column."""
        headings = self.entries[0][0].bed_columns if self.entries else ()
        return {h: [store.bed_columns[h][index] for store, index in self.entries] for h in headings}

    def where(self, chosen: Iterable[bool]) -> "Windows":
        """Select windows by a mask."""
        return Windows(compress(self.entries, chosen))

    def without(self, origins: Iterable[Origin]) -> "Windows":
        """Leave out the windows that have these origins."""
        unwanted = set(origins)
        return self.where(self.origin(i) not in unwanted for i in range(len(self)))

    def checksums(self) -> dict[str, str]:
        """Give the hash of each file that the windows are read from, by its path."""
        stores = dict.fromkeys(store for store, _ in self.entries)
        return {file: content for store in stores for file, content in store.checksums.items()}

    def digest(self) -> str:
        """Hash the content and its order. The result does not depend on where the files are."""
        digest = hashlib.sha256()
        for store, index in self.entries:
            digest.update(f"{store.digest}[{index}]".encode())
        return digest.hexdigest()


@dataclass(frozen=True, eq=False)
class Dataset:
    """The data of one head."""

    name: str
    geometry: Geometry
    tracks: Tracks
    splits: tuple[str, ...]
    findings: list[Finding]
    """What reading has found. A split is read when it is first asked for, and may add to these."""
    reader: Callable[[str], Windows]
    chromosomes: Mapping[str, int] = field(default_factory=dict)
    """The chromosomes' sizes in the FASTA that the windows are cut from. A folder has none."""
    splits_from: str | None = None
    """The column of a BED file that names the splits, in words, if there is one."""
    _opened: dict[str, Windows] = field(default_factory=dict, init=False)

    def split(self, names: str | Sequence[str]) -> Windows:
        """Open these splits, and join them. An unreadable window goes into `findings` instead."""
        wanted = [names] if isinstance(names, str) else list(dict.fromkeys(names))
        for name in wanted:
            if name not in self.splits:
                raise self._no_split(name)
            if name not in self._opened:
                self._opened[name] = self.reader(name)
        return Windows.joined(self._opened[name] for name in wanted)

    def _no_split(self, name: str) -> InputError:
        choices = f"has no split '{name}'. Choose from: {listing(self.splits, 20):.400}."
        if self.splits_from is None:
            return InputError(f"{self.name} {choices}")
        return InputError(
            f"{self.splits_from} {choices} Name those for training with data.train_split. If they "
            "are not splits, set data.valid_chromosomes, which takes their place."
        )

    def split_unchecked(self, names: Sequence[str]) -> Windows:
        """Open what can be read of some splits, and report none of their faults."""
        count = len(self.findings)
        windows = Windows.joined(self.reader(name) for name in names if name in self.splits)
        del self.findings[count:]
        return windows


class Sample(NamedTuple):
    """A window, and the head that it is for."""

    head: int
    window: Window


class Joined:
    """The windows of all heads, one head after another."""

    def __init__(self, parts: Sequence[Any]) -> None:
        self.parts = parts
        self._starts = [0, *accumulate(map(len, parts))]
        self.ranges = [range(*ends) for ends in pairwise(self._starts)]

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, i: int) -> Sample:
        head = bisect_right(self._starts, i) - 1
        return Sample(head, self.parts[head][i - self._starts[head]])
