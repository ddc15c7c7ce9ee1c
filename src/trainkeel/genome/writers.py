"""Predictions to HDF5 or bigWig, a batch at a time."""

import errno
import io
import re
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from itertools import groupby, pairwise
from pathlib import Path
from typing import IO, Any

import h5py
import numpy as np

from trainkeel.base.errors import InputError
from trainkeel.base.paths import ascii_name
from trainkeel.genome.readers.coverage import bigtools
from trainkeel.genome.tracks import Tracks
from trainkeel.genome.windows import Geometry, Interval, Windows

VERSION = 1
_HDF5, _BIGWIG = (".h5", ".hdf5"), (".bw", ".bigwig")
_SIGNATURE = (0x888FFC26).to_bytes(4, sys.byteorder)

Write = Callable[[np.ndarray], None]
"""Takes (windows, bins, tracks) for the next windows in order."""


def open_writer(
    files: Sequence[Path], windows: Windows, tracks: Tracks, geometry: Geometry
) -> AbstractContextManager[Write]:
    """The writer for the files' suffix. There is one file for each of `output_files`."""
    if files[0].suffix.lower() in _HDF5:
        return hdf5_writer(files[0], windows, tracks, geometry)
    return bigwig_writer(files, windows, geometry)


def output_files(path: Path, tracks: Tracks) -> list[Path]:
    """`out.h5` itself. For `out.bw` and several tracks, `out.IDENTIFIER.bw` for each."""
    if path.suffix.lower() not in _HDF5 + _BIGWIG:
        raise InputError(f"{path} names no format. End it in {', '.join(_HDF5 + _BIGWIG)}.")
    if path.suffix.lower() in _HDF5 or len(tracks) == 1:
        return [path]
    names = [re.sub(r"[^\w+.-]", "_", name, flags=re.ASCII)[:100] for name in tracks.identifiers]
    if len({name.lower() for name in names}) < len(names):
        names = [f"{number}.{name}" for number, name in zip(tracks.index, names, strict=True)]
    return [path.with_name(f"{path.stem}.{name}{path.suffix}") for name in names]


class _Deferring(io.FileIO):
    """Keeps a failed write from HDF5, which can crash after one, until `check` raises it."""

    _error: OSError | None = None

    def write(self, content: Any) -> int:
        rest = memoryview(content).cast("B")
        try:
            while rest and not self._error:
                rest = rest[super().write(rest) :]
        except OSError as error:
            self._error = error
        return memoryview(content).nbytes

    def truncate(self, size: int | None = None) -> int:
        try:
            return super().truncate(size)
        except OSError as error:
            self._error = error
            return 0

    def check(self) -> None:
        if self._error:
            raise self._error


@contextmanager
def _in_order(count: int, put: Callable[[int, np.ndarray], None]) -> Iterator[Write]:
    done = 0

    def write(predictions: np.ndarray) -> None:
        nonlocal done
        for prediction in np.asarray(predictions, np.float32):
            put(done, prediction)
            done += 1

    yield write
    if done != count:  # the rest would read as zeros
        raise RuntimeError(f"{done} predictions were written for {count} windows")


@contextmanager
def hdf5_writer(
    path: Path, windows: Windows, tracks: Tracks, geometry: Geometry
) -> Iterator[Write]:
    """`preds`, `chrom`, `start` and `end` have the names that Baskerville's scripts use."""
    text = h5py.string_dtype()
    with _Deferring(path, "w+") as raw, h5py.File(raw, "w") as file:
        file.attrs.update(
            version=VERSION, seq_length=geometry.seq_length, pool_width=geometry.pool_width
        )
        file["identifier"] = np.array(tracks.identifiers, text)
        file["description"] = np.array(tracks.descriptions, text)
        if intervals := _intervals(windows):
            names, file["start"], file["end"] = zip(*intervals, strict=True)
            file["chrom"] = np.array(names, text)
        values = file.create_dataset("preds", (len(windows), geometry.bins, len(tracks)), "f4")

        def put(window: int, prediction: np.ndarray) -> None:
            values[window] = prediction
            raw.check()

        with _in_order(len(windows), put) as write:
            yield write
    raw.check()


def _intervals(windows: Windows) -> list[Interval] | None:
    intervals = [at for i in range(len(windows)) if (at := windows.interval(i))]
    return intervals if len(intervals) == len(windows) else None


@contextmanager
def bigwig_writer(files: Sequence[Path], windows: Windows, geometry: Geometry) -> Iterator[Write]:
    """A bigWig is written sorted and in one go, so the predictions wait in a temporary file."""
    library = bigtools()
    if not (intervals := _intervals(windows)):
        raise InputError(
            "a bigWig needs each window's interval, which a folder has in its sequences.bed. "
            "Restore that file, or write HDF5 (.h5)."
        )
    sizes = _sizes(windows, intervals)
    with tempfile.TemporaryFile(dir=files[0].parent) as waiting:
        spool = _Spool(waiting, intervals, geometry)
        with _in_order(len(windows), spool.put) as write:
            yield write
        for track, file in enumerate(files):
            try:
                with ascii_name(file) as alias:
                    library.open(str(alias), "w").write(sizes, spool.runs(track, sizes))
            except BaseException as error:
                if type(error).__name__ != "PanicException":  # Rust's, which cannot be imported
                    raise
            _require_whole(file)


def _require_whole(bigwig: Path) -> None:
    """On a full disk pybigtools panics, or returns as if all were well. It signs both ends last."""
    with bigwig.open("rb") as file:
        head = file.read(len(_SIGNATURE))
        file.seek(max(bigwig.stat().st_size - len(_SIGNATURE), 0))
        if not head == file.read() == _SIGNATURE:
            raise OSError(errno.EIO, "it was cut short", str(bigwig))


def _sizes(windows: Windows, intervals: Sequence[Interval]) -> dict[str, int]:
    reach = {at.chromosome: at.end for at in sorted(intervals)}
    return reach | dict(windows.places[0][0].sizes)


class _Spool:
    def __init__(self, file: IO[bytes], intervals: Sequence[Interval], geometry: Geometry) -> None:
        self.file, self.geometry = file, geometry
        self.placed = sorted((at, window) for window, at in enumerate(intervals))
        self.count = 0  # of tracks

    def put(self, window: int, prediction: np.ndarray) -> None:
        self.count = prediction.shape[1]
        self.file.write(prediction.T.tobytes())

    def _get(self, window: int, track: int) -> np.ndarray:
        size = 4 * self.geometry.bins
        self.file.seek(size * (window * self.count + track))
        return np.frombuffer(self.file.read(size), np.float32)

    def runs(self, track: int, sizes: Mapping[str, int]) -> Iterator[tuple[str, int, int, float]]:
        """Sorted and disjoint, within the chromosomes. Where windows overlap, their mean."""
        span = self.geometry.span
        for name, group in groupby(self.placed, lambda item: item[0].chromosome):
            waiting = [(at.start, window) for at, window in group][::-1]
            ends = {min(max(s + step, 0), sizes[name]) for s, _ in waiting for step in (0, span)}
            active: list[tuple[int, np.ndarray]] = []
            for low, high in pairwise(sorted(ends)):
                while waiting and waiting[-1][0] <= low:
                    start, window = waiting.pop()
                    active.append((start, self._get(window, track)))
                if active := [(start, bins) for start, bins in active if start + span > low]:
                    yield from ((name, *run) for run in self._means(active, low, high))

    def _means(
        self, active: list[tuple[int, np.ndarray]], low: int, high: int
    ) -> Iterator[tuple[int, int, float]]:
        """From `low` to `high`, which every active window covers. Their bins need not line up."""
        width = self.geometry.pool_width
        cuts = [np.arange(low + (start - low) % width, high, width) for start, _ in active]
        edges = np.unique(np.concatenate([*cuts, [low, high]]))
        means = np.mean([bins[(edges[:-1] - start) // width] for start, bins in active], axis=0)
        return zip(edges[:-1].tolist(), edges[1:].tolist(), means.tolist(), strict=True)
