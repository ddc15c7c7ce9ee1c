"""A Baskerville data folder: statistics.json, targets.txt, sequences.bed and the records.

Those are in tfrecords/, or from the PyTorch version of Baskerville, in examples/.
"""

import glob
import os
from collections.abc import Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

from pydantic import BaseModel, Field, NonNegativeInt, PositiveInt, RootModel

from trainkeel.base import inputs
from trainkeel.base.console import log
from trainkeel.base.documents import read_document
from trainkeel.base.errors import InputError
from trainkeel.base.findings import Finding, Origin
from trainkeel.base.limits import MAX_TRACKS
from trainkeel.base.settings import parse
from trainkeel.base.sniffing import STATISTICS, has_zarr_examples
from trainkeel.base.words import counted, listing, natural
from trainkeel.genome.codes import finding
from trainkeel.genome.readers.bed import Region, read_bed
from trainkeel.genome.readers.cache import Cache
from trainkeel.genome.readers.shards import Layout, Shard
from trainkeel.genome.readers.subsets import choose_tracks
from trainkeel.genome.readers.table import read_table
from trainkeel.genome.readers.track_columns import weighed
from trainkeel.genome.readers.zarr_shards import ZarrShard
from trainkeel.genome.tracks import Tracks
from trainkeel.genome.windows import Dataset, Geometry, Windows

#: The limit on decoding threads. Each holds a few copies of one record.
_DECODERS = 8
#: To decode more than this takes long enough to tell the user.
_SLOW_BYTES = 2**28


class _Statistics(BaseModel):
    seq_length: PositiveInt
    target_length: PositiveInt
    num_targets: int = Field(gt=0, le=MAX_TRACKS)
    pool_width: PositiveInt
    seq_1hot: bool = False  # Despite its name, true means base codes.
    seq_depth: int = Field(4, ge=4, le=5)


class Folder:
    """Reads a folder's metadata at once, and the records of a split when it is asked for.

    Attributes:
        all_tracks: Every track in the records.
        tracks: Those that are read, which are the ones in the table `subset` if there is one.
    """

    def __init__(self, path: Path, subset: Path | None, cache: Cache) -> None:
        inputs.note(path)
        self.path, self.subset, self.cache = path, subset, cache
        self.findings: list[Finding] = []
        self.statistics = str(path / STATISTICS)
        document = read_document(path / STATISTICS)
        stated = parse(_Statistics, document, self.statistics)
        counts = {key: value for key, value in document.items() if key.endswith("_seqs")}
        counts = parse(RootModel[dict[str, NonNegativeInt]], counts, self.statistics).root
        self.counts: dict[str, int] = {k.removesuffix("_seqs"): n for k, n in counts.items()}
        if not self.counts:
            raise InputError(f"{self.statistics} counts no split. Add train_seqs, for example.")
        self.geometry = Geometry(stated.seq_length, stated.target_length, stated.pool_width)
        depth = 1 if stated.seq_1hot else stated.seq_depth
        self.layout = Layout(stated.seq_length, depth, stated.target_length, stated.num_targets)
        self.is_zarr = has_zarr_examples(path) and not (path / "tfrecords").is_dir()
        self.regions = self._regions()
        self.columns: list[int] | None = None
        self.tracks = self.all_tracks = self._all_tracks()
        if subset:
            self.columns, self.tracks, findings = choose_tracks(subset, self.all_tracks)
            self.findings += findings

    def dataset(self, completed: Tracks | None, allowed: Collection[str]) -> Dataset:
        """Make the data set. Of `completed`, which has a model's record, it takes the pairs."""
        tracks = replace(self.tracks, strand_pair=(completed or self.tracks).strand_pair)
        name, splits = str(self.subset or self.path), tuple(self.counts)
        tracks, findings = weighed(tracks, name, allowed)
        self.findings += findings
        return Dataset(name, self.geometry, tracks, splits, self.findings, self._open_split)

    def _all_tracks(self) -> Tracks:
        path, count = self.path / "targets.txt", self.layout.tracks
        if not path.exists():
            message = "it is missing, so tracks have no names or strand pairs. Put it back."
            self.findings.append(finding("tracks-unnamed", message, str(path)))
            return Tracks.unnamed(count)
        table = read_table(path)
        if len(table.tracks) != count:
            message = (
                f"it lists {counted(len(table.tracks), 'track')}, but num_targets in {STATISTICS} "
                f"is {count:,}. Use the table that the records were made from; to read only some "
                "tracks, put their table beside it and give that as the data."
            )
            self.findings.append(finding("track-count", message, str(path)))
            return Tracks.unnamed(count)
        self.findings += table.findings
        return table.tracks

    def _regions(self) -> list[Region] | None:
        path = self.path / "sequences.bed"
        if not path.exists():
            return None
        try:
            bed = read_bed(path)
            if not bed.errors:
                return bed.regions
            problem = f"{path}, {bed.errors[0].message}"
        except InputError as error:
            problem = str(error)
        message = f"{problem} Without it, overlaps between the splits cannot be found."
        self.findings.append(finding("intervals-unmatched", message))
        return None

    def _open_split(self, name: str) -> Windows:
        files = list(self.path.glob(self._pattern(glob.escape(name))))
        shards = self._decode(sorted(files, key=lambda file: natural(file.name)))
        complete = sum(map(len, shards)) == self.counts[name]
        if complete:
            self._assign_intervals(name, shards)
        else:
            message = self._count_message(name, shards)
            self.findings.append(finding("record-count", message, self.statistics))
        for shard in shards:
            self.findings += _corrupt_records(shard, complete)
        return Windows((s, i) for s in shards for i in range(len(s)) if i not in s.faults)

    def _pattern(self, split: str) -> str:
        if not self.is_zarr:
            return f"tfrecords/{split}-*.tfr"
        return "examples/train*.zarr" if split == "train" else f"examples/{split}.zarr"

    def _decode(self, files: list[Path]) -> list[Shard]:
        kind = ZarrShard if self.is_zarr else Shard
        parts = (part for file in files for part in (file, *file.rglob("*")))
        if (size := sum(part.stat().st_size for part in parts if part.is_file())) > _SLOW_BYTES:
            log.info(
                f"Opening {size / 1e9:,.1f} GB of records in {self.path}. "
                f"The first time, they are decoded into {self.cache.folder}."
            )
        with ThreadPoolExecutor(min(os.cpu_count() or 1, _DECODERS)) as pool:
            return list(pool.map(lambda f: kind(f, self.layout, self.columns, self.cache), files))

    def _count_message(self, name: str, shards: list[Shard]) -> str:
        each = (f"{Path(s.file).name} {len(s):,}" for s in sorted(shards, key=len))
        held = counted(sum(map(len, shards)), "readable record")
        return (
            f"{name}_seqs is {self.counts[name]:,}, but {self._pattern(name)} hold {held} "
            f"({listing(each) or 'no such file'}). Restore the files, or correct the count."
        )

    def _assign_intervals(self, name: str, shards: list[Shard]) -> None:
        if self.regions is None:
            return
        # Basenji's older folders list the whole sequence, and not only the part with targets.
        found = [r.interval.resized(self.geometry.span) for r in self.regions if r.cell(0) == name]
        if len(found) != self.counts[name]:
            message = (
                f"it has {counted(len(found), 'row')} of '{name}' for {self.counts[name]:,} "
                "records, so overlaps between the splits cannot be found. Use the file that the "
                "records were made from."
            )
            bed = str(self.path / "sequences.bed")
            self.findings.append(finding("intervals-unmatched", message, bed))
            return
        for shard in shards:
            shard.intervals, found = found[: len(shard)], found[len(shard) :]


def _corrupt_records(shard: Shard, complete: bool) -> Iterator[Finding]:
    advice = "Copy the file again, or make it again."
    for index, reason in shard.faults.items():
        where = f" ({interval})" if (interval := shard.interval(index)) else ""
        message = f"record {index}{where} cannot be used: {reason}. {advice}"
        yield finding("record-corrupt", message, Origin(shard.file, index))
    if shard.broken:
        # With every record accounted for there is no sample to leave out: the file is at fault.
        place = shard.file if complete else Origin(shard.file, len(shard))
        message = f"reading stops at record {len(shard)}: {shard.broken}. {advice}"
        yield finding("record-corrupt", message, place)
