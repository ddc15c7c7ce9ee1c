"""Windows that are cut from a genome, and from its coverage files, as they are asked for."""

from collections.abc import Mapping, Sequence
from functools import cached_property

import numpy as np

from trainkeel.genome.profiles import N, Profile, identify
from trainkeel.genome.readers.cache import Add, Cache, Pack, key_of
from trainkeel.genome.readers.coverage import Coverage
from trainkeel.genome.readers.fasta import Genome
from trainkeel.genome.windows import Geometry, Interval, Store

_PROFILES_IN_A_PACK = 256  # so that an interrupted check keeps what it has done


class Stretches(Store):
    """`intervals` are by their row in the BED file, or by their number as tiles."""

    def __init__(
        self,
        file: str,
        intervals: Mapping[int, Interval],
        geometry: Geometry,
        genome: Genome,
        tracks: Sequence[Coverage],
        cache: Cache,
    ) -> None:
        self.file, self.intervals, self.geometry = file, intervals, geometry
        self.genome, self.tracks, self.cache, self.sizes = genome, tracks, cache, genome.sizes
        self.seq_length = geometry.seq_length
        sources = [genome.digest, *(track.digest for track in tracks)]
        self.digest = key_of(sources, *geometry, list(intervals.items()))
        files = [genome.source, *(track.source for track in tracks)]
        self.checksums = {str(file.path): file.content for file in files}
        self._contents = key_of([file.content for file in files])
        self._packs: dict[int, Pack] = {}

    def interval(self, index: int) -> Interval:
        return self.intervals[index]

    def read(self, index: int) -> tuple[np.ndarray, np.ndarray | None]:
        return self._bases(index), self._targets(index) if self.tracks else None

    def _bases(self, index: int) -> np.ndarray:
        return self.first_bases(index, self.seq_length)

    def first_bases(self, index: int, count: int) -> np.ndarray:
        name, start, _ = self.intervals[index].resized(self.seq_length)
        return self.genome.read(Interval(name, start, start + count))

    def identity(self, index: int) -> tuple[bytes, int]:
        return identify(self._bases(index))  # a profile would read every coverage file

    def _targets(self, index: int) -> np.ndarray:
        interval, bins = self.intervals[index], self.geometry.bins
        return np.stack([track.read(interval, bins) for track in self.tracks], axis=1)

    def profile(self, index: int) -> Profile:
        group, member = divmod(self._ranks[index], _PROFILES_IN_A_PACK)
        if group not in self._packs:
            key = key_of("profiles", self.digest, self._contents, group)
            self._packs[group] = self.cache.pack(key, lambda add: self._survey(group, add))
        return Profile.from_bytes(self._packs[group][member])

    def _survey(self, group: int, add: Add) -> None:
        for index in list(self.intervals)[group * _PROFILES_IN_A_PACK :][:_PROFILES_IN_A_PACK]:
            add(Profile.of(self._bases(index), self._targets(index)).to_bytes())

    @cached_property
    def _ranks(self) -> dict[int, int]:
        return {index: rank for rank, index in enumerate(self.intervals)}


def mostly_unknown(genome: Genome, intervals: Sequence[Interval], cache: Cache) -> list[bool]:
    def fill(add: Add) -> list[bool]:
        return [bool(2 * (genome.read(i) == N).sum() > i.length) for i in intervals]

    return cache.pack(key_of("unknown", genome.digest, intervals), fill).notes
