"""Regions whose coverage is not to be trusted, treated as Baskerville's hound_data does."""

from collections import defaultdict
from pathlib import Path

import numpy as np

from trainkeel.base.errors import InputError
from trainkeel.base.words import listing
from trainkeel.genome.data_config import FastaKeys
from trainkeel.genome.readers.bed import read_bed
from trainkeel.genome.readers.cache import key_of
from trainkeel.genome.readers.fasta import Genome
from trainkeel.genome.windows import Interval

#: A blacklisted region is widened by so many bases on each side.
_MARGIN = 20
#: A bin is unmappable from this share of its bases on.
_UNMAPPABLE_BIN = 0.1


class Regions:
    """The union of a BED file's rows."""

    def __init__(self, path: Path, genome: Genome, margin: int = 0) -> None:
        bed, rows = read_bed(path), defaultdict(list)
        if bed.errors:
            raise InputError(f"{path}, {bed.errors[0].message}")
        for name, start, end in (region.interval for region in bed.regions):
            if known := genome.spelling(name):
                rows[known].append((start - margin, end + margin))
        if not rows:
            names = listing(dict.fromkeys(region.interval.chromosome for region in bed.regions))
            raise InputError(
                f"{path} has rows on {names:.200}, and {genome.file} has none of those."
            )
        self.digest = key_of(sorted((name, sorted(own)) for name, own in rows.items()))
        self._ends = {name: np.array(own).T for name, own in rows.items()}

    def cover(self, interval: Interval) -> np.ndarray:
        """Tell for each base of an interval whether it is in any row."""
        starts, ends = self._ends.get(interval.chromosome, np.zeros((2, 0), int))
        near = (starts < interval.end) & (ends > interval.start)
        is_in = np.zeros(interval.length, bool)
        for start, end in zip(starts[near], ends[near], strict=True):
            is_in[max(start - interval.start, 0) : end - interval.start] = True
        return is_in


class Masks:
    """A source's blacklist and unmappable regions. It may have neither."""

    def __init__(self, keys: FastaKeys, genome: Genome) -> None:
        blacklist = Regions(Path(keys.blacklist), genome, _MARGIN) if keys.blacklist else None
        unmappable = Regions(Path(keys.unmappable), genome) if keys.unmappable else None
        self._blacklist, self._unmappable = blacklist, unmappable
        self._quantile = 0.5 if keys.unmappable_clip is None else keys.unmappable_clip
        #: What the targets depend on, which is nothing if there are no regions.
        self.digests = [("blacklist", blacklist.digest)] if blacklist else []
        self.digests += [(str(self._quantile), unmappable.digest)] if unmappable else []

    def blacklisted(self, interval: Interval) -> np.ndarray | None:
        """Mark the bases that are on the blacklist, if any are."""
        return (
            is_in if self._blacklist and (is_in := self._blacklist.cover(interval)).any() else None
        )

    def unmappable(self, interval: Interval, bins: int) -> np.ndarray:
        """Mark the bins that are unmappable."""
        if not self._unmappable:
            return np.zeros(bins, bool)
        return self._unmappable.cover(interval).reshape(bins, -1).mean(axis=1) >= _UNMAPPABLE_BIN

    def clipped(self, targets: np.ndarray, interval: Interval) -> np.ndarray:
        """Lower the unmappable bins of (bins, tracks) to a quantile of each track, in place."""
        if (is_in := self.unmappable(interval, len(targets))).any():
            with np.errstate(invalid="ignore"):  # an infinite bin is for the check to report
                limits = np.quantile(targets.astype(np.float32), self._quantile, axis=0)
            targets[is_in] = np.fmin(targets[is_in], limits)
        return targets
