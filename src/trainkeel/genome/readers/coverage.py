"""One track's coverage file, pooled into bins with the arithmetic of Baskerville's hound_data."""

import hashlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from trainkeel.base.errors import InputError, suggest
from trainkeel.base.hdf5 import open_hdf5
from trainkeel.base.paths import expanded
from trainkeel.genome.readers.cache import Cache, key_of, read_at, reading
from trainkeel.genome.readers.table import Row
from trainkeel.genome.readers.watched import WatchedFile
from trainkeel.genome.tracks import Transform
from trainkeel.genome.windows import Interval

FLOAT16_MAX = 65504.0
#: Below this, float16 has fewer digits, and soon none.
_FLOAT16_MIN = 2.0**-14
_BIGWIG = (b"\x26\xfc\x8f\x88", b"\x88\x8f\xfc\x26")
_HDF5 = b"\x89HDF"
#: The number of bytes at each end of a file that go into its digest.
_SAMPLE = 2**16

#: For each sum_stat, the function that pools a bin and the power that then squashes it.
_STATISTICS: dict[str, tuple[Callable[..., np.ndarray], float | None]] = {
    "sum": (np.sum, None),
    "sum_sqrt": (np.sum, 0.5),
    "sum_exp75": (np.sum, 0.75),
    "mean": (np.mean, None),
    "avg": (np.mean, None),
    "mean_sqrt": (np.mean, 0.5),
    "avg_sqrt": (np.mean, 0.5),
    "median": (np.median, None),
    "max": (np.max, None),
    "peak": (lambda values, axis: np.clip(np.sqrt(4 * values.mean(axis)), 0, 1), None),
}


def power_of(statistic: str, old_transform: bool) -> float:
    """Give the power that squashes a bin. Any other name ends in `_sqrt`, or has none."""
    _, power = _STATISTICS.get(statistic, (None, 0.5 if "_sqrt" in statistic else None))
    return 0.75 if power and old_transform else power or 1.0


def import_pybigtools() -> ModuleType:
    """Import the optional library, or say how to install it."""
    try:
        import pybigtools
    except ImportError:
        raise InputError(
            'bigWig files need pybigtools. Run `pip install ".[genome]"` in the clone. '
            "It has wheels only up to Python 3.13."
        ) from None
    return pybigtools


@contextmanager
def _open_bigwig(library: ModuleType, path: Path) -> Iterator[Any]:
    """Open a bigWig from a file object, as pybigtools panics at a name that is not UTF-8."""
    with path.open("rb") as raw, library.open(raw) as file:
        yield file


class Coverage:
    """A bigWig, or HDF5 with an array for each chromosome (Basenji's .w5)."""

    def __init__(
        self, row: Row, known: Transform, folder: Path, old_transform: bool, cache: Cache
    ) -> None:
        """Open a row's file. `known` has the track's transform for the columns that it lacks."""
        filled = {k: str(v) for k, v in known.items() if v is not None and not row.text(k)}
        row = Row(row.place, row.cells | filled)
        self.path, self.old_transform = _locate(row, folder), old_transform
        self.statistic = row.text("sum_stat").lower() or "sum"
        if self.statistic not in _STATISTICS:
            hint = suggest(self.statistic, _STATISTICS).removesuffix(".")
            raise InputError(f"{row.place}: sum_stat is {self.statistic!r:.40}. {hint}")
        self.clip, self.clip_soft = row.number("clip"), row.number("clip_soft")
        scale = row.number("scale")
        self.scale = 1.0 if scale is None else scale
        if self.clip is not None and self.clip < 0:
            raise row.error(f"clip is {self.clip:g}. Give a positive limit, or leave it empty")
        with reading(self.path):
            size = self.path.stat().st_size
            head, tail = (read_at(self.path, at, _SAMPLE) for at in (0, max(size - _SAMPLE, 0)))
        self.is_bigwig = head.startswith(_BIGWIG)
        if not (self.is_bigwig or head.startswith(_HDF5)):
            raise row.error(f"{self.path} is neither bigWig nor HDF5. Convert it to bigWig")
        self.source = WatchedFile(self.path, cache)
        # Stored runs know a track by the two ends of its file. `source.content` covers the rest.
        content = hashlib.sha256(head + tail).hexdigest()
        settings = (self.statistic, self.scale, self.clip_soft, self.clip, old_transform)
        self.digest = key_of(size, content, *settings)

    @contextmanager
    def _open(self) -> Iterator[Any]:
        """Open the file for one read. Threads cannot share a reader, and there can be thousands."""
        opener = partial(_open_bigwig, import_pybigtools()) if self.is_bigwig else open_hdf5
        with self.source.unchanged():
            try:
                with opener(self.path) as file:
                    yield file
            except (KeyboardInterrupt, SystemExit, MemoryError):
                raise
            except BaseException as error:  # A panic in pybigtools is not an `Exception`.
                raise InputError(f"{self.path} cannot be read ({error}). Copy it again.") from None

    def sizes(self) -> dict[str, int]:
        """Give the length of each chromosome."""
        with self._open() as file:
            return file.chroms() if self.is_bigwig else {name: len(file[name]) for name in file}

    def read(
        self, interval: Interval, bins: int, blacklisted: np.ndarray | None = None
    ) -> np.ndarray:
        """Pool and transform the coverage of an interval: (bins,) float16.

        A bin is infinite if it depends on coverage that has overflowed in the file itself.
        """
        values = self._values(interval)
        if blacklisted is not None:
            usual = abs(np.median(values))
            values[blacklisted] = values[blacklisted].clip(-usual, usual)
        values = values.reshape(bins, -1)
        # What is not finite in the end is for the check to report.
        with np.errstate(all="ignore"):
            if self.is_bigwig:
                _round_as_baskerville(values)
            pooled = self._transform(values)
            is_unknown = np.zeros(bins, bool)
            if np.isinf(values).any():  # A clip may make the true value irrelevant.
                least = np.nan_to_num(values, posinf=FLOAT16_MAX, neginf=-FLOAT16_MAX)
                is_unknown = pooled != self._transform(least)
            pooled = np.where(is_unknown, np.inf, pooled.clip(-FLOAT16_MAX, FLOAT16_MAX))
            return pooled.astype(np.float16)

    def exceeds_float16(self, interval: Interval) -> bool:
        """Tell whether an interval has coverage that is too high or too low for float16."""
        return bool(_beyond_float16(self._values(interval)).any())

    def _values(self, interval: Interval) -> np.ndarray:
        """Read the coverage of each base as float32. It is infinite where it has overflowed."""
        name, start, end = interval
        with self._open() as file:
            stored = file.values(*interval, fillna=0) if self.is_bigwig else file[name][start:end]
        with np.errstate(over="ignore"):
            values = stored.astype(np.float32)
        if stored.dtype == np.float16:  # Basenji clips to this limit as it writes a .w5 file.
            values[np.abs(values) == FLOAT16_MAX] *= np.inf
        # Baskerville fills a gap with the window's median, which the gap makes NaN, and so 0.
        values[np.isnan(values)] = 0
        return values

    def _transform(self, coverage: np.ndarray) -> np.ndarray:
        old, (pool, power) = self.old_transform, _STATISTICS[self.statistic]
        values = pool(coverage if old else self.scale * coverage, axis=1)
        if power:
            values = values**0.75 if old else (1 + values) ** power - 1
        if (soft := self.clip_soft) is not None:
            lift = 0 if old else 1
            values = np.where(values > soft, soft - lift + np.sqrt(values - soft + lift), values)
        if self.clip is not None:
            values = values.clip(-self.clip, self.clip)
        return self.scale * values if old else values


def _round_as_baskerville(values: np.ndarray) -> None:
    """Round to float16 in place, but keep the values that are outside the range of that type."""
    beyond = _beyond_float16(values)
    kept = values[beyond]
    values[:] = values.astype(np.float16)
    values[beyond] = kept


def _beyond_float16(values: np.ndarray) -> np.ndarray:
    is_tiny = (values > -_FLOAT16_MIN) & (values < _FLOAT16_MIN) & (values != 0)
    return is_tiny | (values > FLOAT16_MAX) | (values < -FLOAT16_MAX)


def _locate(row: Row, folder: Path) -> Path:
    if not (name := row.text("file")):
        raise row.error("it names no file. Give the track's bigWig in the column `file`")
    for path in (folder / expanded(name), Path(name)):
        with reading(path):
            if path.is_file():
                return path
    raise row.error(f"{name} is not a file, beside the table or in the working folder. Correct it")
