"""Writing predictions to HDF5 or bigWig."""

import errno
import re
import sys
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache
from itertools import groupby, pairwise
from pathlib import Path
from typing import IO

import h5py
import numpy as np

from trainkeel.base.errors import InputError
from trainkeel.base.hdf5 import writing_hdf5
from trainkeel.genome.readers.coverage import import_pybigtools
from trainkeel.genome.readers.headings import distinct
from trainkeel.genome.tracks import Tracks
from trainkeel.genome.windows import Geometry, Interval, Windows

VERSION = 1
_HDF5, _BIGWIG = (".h5", ".hdf5"), (".bw", ".bigwig")
_DATASETS = {"prediction": "preds", "prediction_std": "preds_std"}
_SIGNATURE = (0x888FFC26).to_bytes(4, sys.byteorder)


def write_tracks(
    files: Sequence[Path],
    windows: Windows,
    tracks: Tracks,
    geometry: Geometry,
    predictions: Iterable[Mapping[str, np.ndarray]],
) -> None:
    """Write predictions in the format that the files' suffix names.

    Args:
        files: One path for each of `output_files`.
        predictions: For each window in order, its `prediction` and any spread, as (bins, tracks).
            Only one is held at a time. A bigWig has no room for the spread.
    """
    # With too few predictions, the rest would read as zeros.
    rows = (row for _, row in zip(windows.entries, predictions, strict=True))
    if files[0].suffix.lower() in _HDF5:
        _write_hdf5(files[0], windows, tracks, geometry, rows)
    else:
        _write_bigwigs(files, windows, geometry, (row["prediction"].astype("f4") for row in rows))


def output_files(path: Path, tracks: Tracks) -> list[Path]:
    """Name the files to write. Several tracks for `out.bw` each get an `out.IDENTIFIER.bw`."""
    if path.suffix.lower() not in _HDF5 + _BIGWIG:
        raise InputError(f"{path} names no format. End it in {', '.join(_HDF5 + _BIGWIG)}.")
    if path.suffix.lower() in _HDF5 or len(tracks) == 1:
        return [path]
    names = [re.sub(r"[^\w+.-]", "_", name, flags=re.ASCII)[:100] for name in tracks.identifiers]
    if len({name.lower() for name in names}) < len(names):
        names = [f"{number}.{name}" for number, name in zip(tracks.index, names, strict=True)]
    return [path.with_name(f"{path.stem}.{name}{path.suffix}") for name in names]


def _write_hdf5(
    path: Path,
    windows: Windows,
    tracks: Tracks,
    geometry: Geometry,
    rows: Iterable[Mapping[str, np.ndarray]],
) -> None:
    """Write HDF5, with Baskerville's names for `preds`, `chrom`, `start` and `end`."""
    text = h5py.string_dtype()
    with writing_hdf5(path) as (file, check):
        file.attrs.update(
            version=VERSION, seq_length=geometry.seq_length, pool_width=geometry.pool_width
        )
        file["identifier"] = np.array(tracks.identifiers, text)
        file["description"] = np.array(tracks.descriptions, text)
        if intervals := _intervals(windows):
            names, file["start"], file["end"] = zip(*intervals, strict=True)
            file["chrom"] = np.array(names, text)
        _write_columns(file, "targets", tracks.extras)
        _write_columns(file, "bed", windows.bed_columns())
        if "bed/name" in file:
            file["name"] = file["bed/name"]
        shape = len(windows), geometry.bins, len(tracks)
        dataset = cache(lambda name: file.create_dataset(_DATASETS[name], shape, "f4"))
        for window, row in enumerate(rows):
            for name, values in row.items():
                dataset(name)[window] = values
            check()


def _write_columns(file: h5py.File, name: str, columns: Mapping[str, Sequence[str | int]]) -> None:
    """Write the columns of a user's table into a group, if there are any."""
    if not columns:
        return
    group = file.create_group(name, track_order=True)
    # HDF5 would take a slash, or a lone dot, for part of a path.
    headings = distinct(re.sub(r"/|^\.$", "_", heading) for heading in columns)
    for heading, cells in zip(headings, columns.values(), strict=True):
        group[heading] = np.array(cells, h5py.string_dtype() if isinstance(cells[0], str) else int)


def _intervals(windows: Windows) -> list[Interval] | None:
    """List the windows' intervals, or return None if any window has none."""
    intervals = [at for i in range(len(windows)) if (at := windows.interval(i))]
    return intervals if len(intervals) == len(windows) else None


def _write_bigwigs(
    files: Sequence[Path], windows: Windows, geometry: Geometry, rows: Iterable[np.ndarray]
) -> None:
    """Write a bigWig for each track. Each has to be written sorted, and in one go."""
    library = import_pybigtools()
    if not (intervals := _intervals(windows)):
        raise InputError(
            "a bigWig needs each window's interval, which a folder has in its sequences.bed. "
            "Restore that file, or write HDF5 (.h5)."
        )
    # Where a chromosome's length is not known, it ends with its last window.
    store, _ = windows.entries[0]
    sizes = {at.chromosome: at.end for at in sorted(intervals)} | dict(store.sizes)
    with tempfile.TemporaryFile(dir=files[0].parent) as scratch:
        spool = _Spool(scratch, intervals, geometry)
        spool.fill(rows)
        for track, file in enumerate(files):
            try:
                with _plain_name(file) as alias:
                    library.open(alias, "w").write(sizes, spool.runs(track, sizes))
            except BaseException as error:
                if type(error).__name__ != "PanicException":  # That class cannot be imported.
                    raise
            _require_complete(file)


@contextmanager
def _plain_name(bigwig: Path) -> Iterator[str]:
    """Give a link to a file, as pybigtools refuses `.BW` and any name that is not UTF-8."""
    with tempfile.TemporaryDirectory() as folder:
        link = Path(folder, "track.bw")
        link.symlink_to(bigwig.absolute())
        yield str(link)


def _require_complete(bigwig: Path) -> None:
    """Look for the signatures that pybigtools writes last, as a full disk may raise no error."""
    with bigwig.open("rb") as file:
        head = file.read(len(_SIGNATURE))
        file.seek(max(bigwig.stat().st_size - len(_SIGNATURE), 0))
        if not head == file.read() == _SIGNATURE:
            raise OSError(errno.EIO, "it was cut short", str(bigwig))


class _Spool:
    """Keeps all predictions in a temporary file, and reads them back a track at a time."""

    def __init__(self, file: IO[bytes], intervals: Sequence[Interval], geometry: Geometry) -> None:
        self.file, self.geometry, self.n_tracks = file, geometry, 0
        self.placed = sorted((at, window) for window, at in enumerate(intervals))

    def fill(self, rows: Iterable[np.ndarray]) -> None:
        for row in rows:
            self.n_tracks = row.shape[1]
            self.file.write(row.T.tobytes())

    def _get(self, window: int, track: int) -> np.ndarray:
        size = 4 * self.geometry.bins
        self.file.seek(size * (window * self.n_tracks + track))
        return np.frombuffer(self.file.read(size), np.float32)

    def runs(self, track: int, sizes: Mapping[str, int]) -> Iterator[tuple[str, int, int, float]]:
        """Yield a track's values as sorted, disjoint intervals, and average any overlaps."""
        span = self.geometry.span
        for name, group in groupby(self.placed, lambda item: item[0].chromosome):
            waiting = [(at.start, window) for at, window in group][::-1]
            ends = {min(max(s + step, 0), sizes[name]) for s, _ in waiting for step in (0, span)}
            active: list[tuple[int, np.ndarray]] = []
            for low, high in pairwise(sorted(ends)):
                while waiting and waiting[-1][0] <= low:
                    start, window = waiting.pop()
                    active.append((start, self._get(window, track)))
                active = [(start, bins) for start, bins in active if start + span > low]
                if active:
                    yield from ((name, *run) for run in self._means(active, low, high))

    def _means(
        self, active: list[tuple[int, np.ndarray]], low: int, high: int
    ) -> Iterator[tuple[int, int, float]]:
        """Average windows that all cover `low` to `high`. Their bins need not line up."""
        width = self.geometry.pool_width
        cuts = [np.arange(low + (start - low) % width, high, width) for start, _ in active]
        edges = np.unique(np.concatenate([*cuts, [low, high]]))
        means = np.mean([bins[(edges[:-1] - start) // width] for start, bins in active], axis=0)
        return zip(edges[:-1].tolist(), edges[1:].tolist(), means.tolist(), strict=True)
