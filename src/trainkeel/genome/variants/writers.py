"""Writing a job's scores: in the HDF5 layouts of `hound_snp` and `borzoi_sed`, or as a table."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import h5py
import numpy as np

from trainkeel.base.console import log
from trainkeel.base.errors import InputError
from trainkeel.base.files import write_table
from trainkeel.base.hdf5 import writing_hdf5
from trainkeel.genome.readers.coverage import FLOAT16_MAX
from trainkeel.genome.tracks import Tracks
from trainkeel.genome.variants.blocks import Block, Listing
from trainkeel.genome.variants.progress import Progress
from trainkeel.genome.variants.statistics import STATISTICS

#: The names of `Variant`'s fields in a file.
_FIELDS = {
    "snp": "id",
    "chr": "chromosome",
    "pos": "position",
    "ref_allele": "ref",
    "alt_allele": "alt",
}
#: Scores are stored in tiles of this shape, so that they can be read by variant and by track.
_TILE = 512, 16
#: Baskerville's, with finer steps in the tails.
_PERCENTILES = np.r_[np.arange(1, 100) / 1000, np.arange(10, 90) / 100, np.arange(900, 1000) / 1000]


@dataclass(frozen=True)
class Results:
    """All blocks of a job that is done."""

    progress: Progress
    statistics: Sequence[str]
    #: The tracks that name the columns.
    tracks: Tracks
    has_genes: bool

    def blocks(self) -> Iterator[Block]:
        return self.progress.blocks((len(self.statistics), len(self.tracks)))


def writer_for(out: Path) -> Callable[[Path, Results], None]:
    """Choose the writer by a file's suffix."""
    writers = {".h5": _write_hdf5, ".hdf5": _write_hdf5, ".tsv": _write_rows, ".csv": _write_rows}
    if not (writer := writers.get(out.suffix.lower())):
        raise InputError(f"--out is {out}. Give a name that ends in {', '.join(writers)}.")
    return writer


def write_left_out(path: Path, listings: Iterable[Listing]) -> None:
    """Write a table of the alleles that have no score."""

    def rows() -> Iterator[Sequence[object]]:
        yield "line", "snp", "reason"
        yield from (item[:3] for listing in listings for item in listing.left_out)

    write_table(path, rows())


def _write_rows(path: Path, results: Results) -> None:
    def rows() -> Iterator[Sequence[object]]:
        yield [*_FIELDS, *["gene"] * results.has_genes, "target_id", *results.statistics]
        for listing, scores in results.blocks():
            for (index, gene), own in zip(listing.rows, scores, strict=True):
                names = [getattr(listing.variants[index], field) for field in _FIELDS.values()]
                names += [gene] * results.has_genes
                by_track = zip(results.tracks.identifiers, own.T, strict=True)
                yield from ([*names, track, *values] for track, values in by_track)

    write_table(path, rows())


def _write_hdf5(path: Path, results: Results) -> None:
    with writing_hdf5(path) as (file, check):
        file["target_ids"], file["target_labels"] = (
            np.array([text.encode() for text in texts], "S")
            for texts in (results.tracks.identifiers, results.tracks.descriptions)
        )
        count = _write_names(file, results)
        for name in results.statistics:
            shape, kind = (
                (count, len(results.tracks)),
                "f4" if STATISTICS[name].needs_float32 else "f2",
            )
            tile = tuple(map(min, shape, _TILE)) if count else None
            file.create_dataset(name, shape, kind, chunks=tile)
        start, clipped = 0, set()
        for scores in _in_tiles(block.scores for block in results.blocks()):
            for number, name in enumerate(results.statistics):
                values, dataset = scores[:, number], file[name]
                if dataset.dtype == np.float16 and np.abs(values).max() > FLOAT16_MAX:
                    values = values.clip(-FLOAT16_MAX, FLOAT16_MAX)
                    clipped.add(name)
                dataset[start : start + len(scores)] = values
            start += len(scores)
            check()
        if clipped:
            log.warning("Some of %s is cut to float16's limit. A .tsv has it whole.", min(clipped))
        if not results.has_genes:
            file["percentiles"] = _PERCENTILES
            for name in results.statistics:
                file[f"{name}_pct"] = _percentiles(file[name])


def _write_names(file: h5py.File, results: Results) -> int:
    """Write what names the variants and the rows, and give the number of rows."""

    def columns() -> Iterator[dict[str, np.ndarray]]:
        earlier = 0
        for variants, rows, _, _ in results.progress.listings():
            own = {name: [getattr(v, field) for v in variants] for name, field in _FIELDS.items()}
            if results.has_genes:
                own |= {"si": [earlier + index for index, _ in rows], "gene": [g for _, g in rows]}
            earlier += len(variants)
            yield {name: _as_array(name, cells) for name, cells in own.items()}

    lengths: dict[str, int] = {}
    kinds: dict[str, np.dtype] = {}
    for block in columns():  # Texts have a fixed width, which takes a first pass to find.
        for name, cells in block.items():
            lengths[name] = lengths.get(name, 0) + len(cells)
            kinds[name] = np.promote_types(kinds.get(name, cells.dtype), cells.dtype)
    for name, kind in kinds.items():
        dataset = file.create_dataset(
            name, (lengths[name],), kind, compression="gzip" if lengths[name] else None
        )
        start = 0
        for cells in _in_tiles(block[name] for block in columns()):
            dataset[start : start + len(cells)] = cells.astype(kind)
            start += len(cells)
    return lengths["gene" if results.has_genes else "snp"]


def _as_array(name: str, cells: Sequence) -> np.ndarray:
    if kind := {"pos": np.uint32, "si": np.int64}.get(name):
        return np.array(cells, kind)
    return np.array([cell.encode(errors="replace") for cell in cells], "S")


def _in_tiles(arrays: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
    """Join arrays until they are as long as a tile, as shorter writes would each rewrite one."""
    waiting: list[np.ndarray] = []
    for array in filter(len, arrays):
        waiting.append(array)
        if sum(map(len, waiting)) >= _TILE[0]:
            yield np.concatenate(waiting)
            waiting = []
    if waiting:
        yield np.concatenate(waiting)


def _percentiles(scores: h5py.Dataset) -> np.ndarray:
    """Compute each track's percentiles, (tracks, percentiles), with only a few tracks in memory."""
    step = _TILE[1]
    columns = (scores[:, start : start + step] for start in range(0, scores.shape[1], step))
    each = [np.quantile(own.astype(np.float32), _PERCENTILES, axis=0).T for own in columns]
    return np.concatenate(each).astype(scores.dtype)
