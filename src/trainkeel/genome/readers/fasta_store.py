"""Windows that are cut from a genome, and from its coverage files, as they are asked for."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from itertools import islice

import numpy as np

from trainkeel.genome.data_config import FastaKeys
from trainkeel.genome.readers.bed import Bed
from trainkeel.genome.readers.cache import Add, Cache, Pack, key_of
from trainkeel.genome.readers.coverage import Coverage
from trainkeel.genome.readers.fasta import Genome
from trainkeel.genome.readers.headings import distinct
from trainkeel.genome.readers.masks import Masks
from trainkeel.genome.window_stats import N, WindowStats, fingerprint_bases
from trainkeel.genome.windows import Geometry, Interval, Store, Windows

#: Statistics are cached for this many windows at a time, so an interrupted check keeps its work.
_WINDOWS_IN_A_PACK = 256


class FastaStore(Store):
    """Windows at `intervals`, whose keys are rows of a BED file or numbers of tiles.

    A track that is None has a weight of 0, and reads as zeros.
    """

    def __init__(
        self,
        file: str,
        intervals: Mapping[int, Interval],
        geometry: Geometry,
        genome: Genome,
        tracks: Sequence[Coverage | None],
        cache: Cache,
        bed: Bed | None = None,
        masks: Masks | None = None,
    ) -> None:
        self.file, self.intervals, self.geometry = file, intervals, geometry
        self.genome, self.tracks, self.cache, self.sizes = genome, tracks, cache, genome.sizes
        self.seq_length = geometry.seq_length
        self._masks = masks or Masks(FastaKeys(), genome)
        sources = [genome.digest, *(t and t.digest for t in tracks), *self._masks.digests]
        self.digest = key_of(sources, *geometry, list(intervals.items()))
        files = [genome.source, *(track.source for track in tracks if track)]
        self.checksums = {str(file.path): file.content for file in files}
        self._contents = key_of([file.content for file in files])
        self._packs: dict[int, Pack] = {}
        if bed:
            _, starts, ends = zip(*(region.interval for region in bed.regions), strict=True)
            own = bed.columns()
            headings = distinct(["start", "end", *own])
            rows = [region.row for region in bed.regions]
            columns = (dict(zip(rows, c, strict=True)) for c in (starts, ends, *own.values()))
            self.bed_columns = dict(zip(headings, columns, strict=True))

    def windows(self) -> Windows:
        """List all of its windows."""
        return Windows((self, index) for index in self.intervals)

    def interval(self, index: int) -> Interval:
        return self.intervals[index]

    def read(self, index: int) -> tuple[np.ndarray, np.ndarray | None]:
        return self._bases(index), (self._targets(index) if self.tracks else None)

    def _bases(self, index: int) -> np.ndarray:
        return self.first_bases(index, self.seq_length)

    def first_bases(self, index: int, count: int) -> np.ndarray:
        name, start, _ = self.intervals[index].resized(self.seq_length)
        return self.genome.read(Interval(name, start, start + count))

    def summarise_bases(self, index: int) -> tuple[bytes, int]:
        return fingerprint_bases(self._bases(index))  # `stats` would read every coverage file.

    def _targets(self, index: int) -> np.ndarray:
        interval, bins = self.intervals[index], self.geometry.bins
        zeros, blacklisted = np.zeros(bins, np.float16), self._masks.blacklisted(interval)
        each = [t.read(interval, bins, blacklisted) if t else zeros for t in self.tracks]
        return self._masks.clipped(np.stack(each, axis=1), interval)

    def stats(self, index: int) -> WindowStats:
        group, member = divmod(self._ranks[index], _WINDOWS_IN_A_PACK)
        if group not in self._packs:
            key = key_of("statistics", self.digest, self._contents, group)
            self._packs[group] = self.cache.pack(key, lambda add: self._fill_pack(group, add))
        return WindowStats.from_bytes(self._packs[group][member])

    def _fill_pack(self, group: int, add: Add) -> None:
        start = group * _WINDOWS_IN_A_PACK
        for index in islice(self.intervals, start, start + _WINDOWS_IN_A_PACK):
            add(WindowStats.of(self._bases(index), self._targets(index)).to_bytes())

    @cached_property
    def _ranks(self) -> dict[int, int]:
        return {index: rank for rank, index in enumerate(self.intervals)}


def mostly_unknown(genome: Genome, intervals: Sequence[Interval], cache: Cache) -> list[bool]:
    """Tell for each interval whether more than half of its bases are N."""

    def fill(add: Add) -> list[bool]:
        return [bool(2 * (genome.read(i) == N).sum() > i.length) for i in intervals]

    return cache.pack(key_of("unknown", genome.digest, intervals), fill).notes
