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
from trainkeel.genome.profiles import Profile
from trainkeel.genome.tracks import Tracks

#: The fingerprint of every window that is mostly N. Two gaps are alike, and no leak.
GAP = 0


class Geometry(NamedTuple):
    """A window of `seq_length` bases has `bins` bins of `pool_width` bases around its centre."""

    seq_length: int
    bins: int
    pool_width: int

    @property
    def span(self) -> int:
        return self.bins * self.pool_width


class Interval(NamedTuple):
    """Zero-based and half-open, as in a BED file."""

    chromosome: str
    start: int
    end: int

    def __str__(self) -> str:
        return f"{self.chromosome}:{self.start}-{self.end}"

    @property
    def length(self) -> int:
        return self.end - self.start

    def resized(self, length: int) -> "Interval":
        """About the same centre. It may reach past the ends of the chromosome."""
        start = self.start + self.length // 2 - length // 2
        return Interval(self.chromosome, start, start + length)


@dataclass(frozen=True, eq=False)
class Window:
    origin: Origin
    interval: Interval | None
    """What the targets cover. The bases reach further on both sides if the model crops."""
    bases: np.ndarray
    """(seq_length,) uint8: A 0, C 1, G 2, T 3, N 4."""
    targets: np.ndarray | None
    """(bins, tracks) float16."""


class Store(ABC):
    """The windows that one file defines, by their index in it. Threads may share it."""

    file: str
    seq_length: int
    digest: str
    """Of all that decides what is read, and of no path or time."""
    sizes: Mapping[str, int] = {}
    """The length of each chromosome, if known."""
    checksums: Mapping[str, str] = {}
    """Of the whole files that it reads, by their paths."""

    @abstractmethod
    def interval(self, index: int) -> Interval | None: ...

    @abstractmethod
    def read(self, index: int) -> tuple[np.ndarray, np.ndarray | None]:
        """The bases and the targets."""

    @abstractmethod
    def first_bases(self, index: int, count: int) -> np.ndarray:
        """The start of the bases, at little cost."""

    @abstractmethod
    def profile(self, index: int) -> Profile: ...

    def identity(self, index: int) -> tuple[bytes, int]:
        """Give the part of the profile that depends on the bases alone."""
        return self.profile(index)[:2]

    def fingerprint(self, index: int, profile: Profile | None = None) -> int:
        """Give the fingerprint of the bases. A profile that is at hand saves reading them."""
        if index not in self._fingerprints:
            digest, unknown = profile[:2] if profile else self.identity(index)
            number = int.from_bytes(digest[:8], "little", signed=True)
            self._fingerprints[index] = GAP if 2 * unknown > self.seq_length else number
        return self._fingerprints[index]

    @cached_property
    def _fingerprints(self) -> dict[int, int]:
        return {}


class Windows:
    """One split. It holds only where its windows are, and reads each when asked."""

    def __init__(self, places: Iterable[tuple[Store, int]]) -> None:
        self.places = list(places)

    @staticmethod
    def joined(parts: Iterable["Windows"]) -> "Windows":
        return Windows(place for part in parts for place in part.places)

    def __len__(self) -> int:
        return len(self.places)

    def __getitem__(self, i: int) -> Window:
        store, index = self.places[i]
        return Window(self.origin(i), store.interval(index), *store.read(index))

    def __iter__(self) -> Iterator[Window]:
        return (self[i] for i in range(len(self)))

    def origin(self, i: int) -> Origin:
        store, index = self.places[i]
        return Origin(store.file, index)

    def interval(self, i: int) -> Interval | None:
        store, index = self.places[i]
        return store.interval(index)

    def profile(self, i: int) -> Profile:
        store, index = self.places[i]
        profile = store.profile(index)
        store.fingerprint(index, profile)  # so that the search for leaks reads nothing again
        return profile

    def first_bases(self, i: int, count: int) -> np.ndarray:
        store, index = self.places[i]
        return store.first_bases(index, min(int(count), store.seq_length))

    def fingerprints(self) -> np.ndarray:
        """Of each window's bases: (windows,) int64."""
        return np.array([store.fingerprint(index) for store, index in self.places], np.int64)

    def where(self, chosen: Iterable[bool]) -> "Windows":
        return Windows(compress(self.places, chosen))

    def without(self, origins: Iterable[Origin]) -> "Windows":
        unwanted = set(origins)
        return Windows(p for i, p in enumerate(self.places) if self.origin(i) not in unwanted)

    def checksums(self) -> dict[str, str]:
        stores = dict.fromkeys(store for store, _ in self.places)
        return {file: content for store in stores for file, content in store.checksums.items()}

    def digest(self) -> str:
        """A fingerprint of the content and its order, the same wherever the files are."""
        digest = hashlib.sha256()
        for store, index in self.places:
            digest.update(f"{store.digest}[{index}]".encode())
        return digest.hexdigest()


@dataclass(frozen=True, eq=False)
class Dataset:
    """The data of one head."""

    name: str
    seq_length: int
    bins: int
    pool_width: int
    tracks: Tracks
    splits: tuple[str, ...]
    findings: list[Finding]
    """What was met in reading. A split is read when first asked for, and may add to these."""
    reader: Callable[[str], Windows]
    chromosomes: Mapping[str, int] = field(default_factory=dict)
    """Those of the FASTA that the windows are cut from. A folder has none."""
    _opened: dict[str, Windows] = field(default_factory=dict, init=False)

    @property
    def geometry(self) -> Geometry:
        return Geometry(self.seq_length, self.bins, self.pool_width)

    def split(self, names: str | Sequence[str]) -> Windows:
        """These splits, joined. A window that cannot be read is not in it, but in `findings`."""
        wanted = [names] if isinstance(names, str) else list(dict.fromkeys(names))
        for name in wanted:
            if name not in self.splits:
                raise InputError(
                    f"{self.name} has no split '{name}'. Choose from: {listing(self.splits, 20)}."
                )
            if name not in self._opened:
                self._opened[name] = self.reader(name)
        return Windows.joined(self._opened[name] for name in wanted)

    def aside(self, names: Sequence[str]) -> Windows:
        """What can be read of splits that are only looked at. Their faults are not reported."""
        count = len(self.findings)
        windows = Windows.joined(self.reader(name) for name in names if name in self.splits)
        del self.findings[count:]
        return windows


class Sample(NamedTuple):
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
        head, own = self.locate(i)
        return Sample(head, self.parts[head][own])

    def locate(self, i: int) -> tuple[int, int]:
        head = bisect_right(self._starts, i) - 1
        return head, i - self._starts[head]
