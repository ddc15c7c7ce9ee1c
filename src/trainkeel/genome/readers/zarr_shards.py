"""One split of a data folder from Baskerville's PyTorch version, such as examples/fold0.zarr.

It is a zarr group with the arrays `sequence`, (windows, bases) of codes, and `target`, (windows,
tracks, bins). Like a .tfr file, it is decoded once into the cache.
"""

import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from trainkeel.base.console import log
from trainkeel.base.errors import InputError
from trainkeel.base.extras import import_extra
from trainkeel.base.files import file_checksum
from trainkeel.base.wire import Malformed
from trainkeel.genome.readers.cache import Cache, key_of, reading
from trainkeel.genome.readers.shards import Decoded, Layout, Shard, to_codes
from trainkeel.genome.readers.watched import WatchedFile

#: What zarr and its codecs raise on damaged metadata or a damaged chunk.
_DAMAGE = (OSError, RuntimeError, LookupError, TypeError, ValueError, zlib.error)


class _WatchedFolder(WatchedFile):
    """A folder, whose content is that of all the files in it."""

    def _current_stamp(self) -> tuple[int, ...]:
        with reading(self.path):
            statuses = [file.stat() for file in self._files()]
        sizes, times = (s.st_size for s in statuses), [s.st_ctime_ns for s in statuses]
        return len(statuses), sum(sizes), sum(times), max(times, default=0)

    def _checksum(self) -> str:
        sums = [(f.relative_to(self.path).as_posix(), file_checksum(f)) for f in self._files()]
        return key_of(sums)

    def _files(self) -> list[Path]:
        return sorted(path for path in self.path.rglob("*") if path.is_file())


class ZarrShard(Shard):
    """The windows of one zarr group."""

    watcher = _WatchedFolder

    def __init__(self, path: Path, layout: Layout, columns: list[int] | None, cache: Cache) -> None:
        if (path / "gene_target").is_dir():
            log.warning("%s also has targets for whole genes, which are not read.", path)
        super().__init__(path, layout, columns, cache)

    @staticmethod
    def records(path: Path, layout: Layout) -> Iterator[Decoded]:
        sequences, targets = _arrays(path, layout)
        for index in range(sequences.shape[0]):
            try:
                bases, values = sequences[index], targets[index]
                # zarr reads a chunk that is not there as zeros, which is all A.
                if not bases.any():
                    raise Malformed("its bases were never written")
                yield to_codes(bases[:, None]), np.ascontiguousarray(values.T, "<f2")
            except Malformed as error:
                yield error
            except _DAMAGE as error:
                yield Malformed(f"a chunk of it is damaged ({error!s:.80})")


def _arrays(path: Path, layout: Layout) -> tuple[Any, Any]:
    """Open the two arrays, and hold them against statistics.json."""
    zarr = import_extra("zarr", "zarr", str(path))
    try:
        group = zarr.open_group(path, mode="r")
        sequences, targets = group["sequence"], group["target"]
        count, found = sequences.shape[0], [(a.shape, a.dtype.name) for a in (sequences, targets)]
    except (AttributeError, *_DAMAGE) as error:
        raise InputError(
            f"{path} is not a zarr group with the arrays sequence and target "
            f"({type(error).__name__}: {error!s:.100}). Copy it again, or make it again."
        ) from None
    wanted = {
        "sequence": ((count, layout.seq_length), "uint8"),
        "target": ((count, layout.tracks, layout.bins), "float16"),
    }
    for (name, (shape, dtype)), actual in zip(wanted.items(), found, strict=True):
        if actual != (shape, dtype):
            raise InputError(
                f"{path}: {name} is {actual[0]} of {actual[1]}, but by statistics.json it is "
                f"{shape} of {dtype}. Use the statistics.json that was written with it."
            )
    if count and not targets.nchunks_initialized:
        raise InputError(f"{path} has no chunk of its targets. Copy it again, or make it again.")
    return sequences, targets
