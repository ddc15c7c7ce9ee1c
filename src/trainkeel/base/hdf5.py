"""Opening HDF5 files."""

import io
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import h5py


def open_hdf5(path: Path | str, mode: str = "r") -> h5py.File:
    """Open a file without HDF5's lock, which many Lustre and NFS mounts refuse.

    We need none: a file that we write gets its name only once it is whole.
    """
    try:
        return h5py.File(path, mode, locking=False)
    except OSError as error:
        if "locking flag" not in str(error):
            raise
        # The calling program has the file open with a lock, and HDF5 wants one way for both.
        return h5py.File(path, mode)


@contextmanager
def writing_hdf5(path: Path) -> Iterator[tuple[h5py.File, Callable[[], None]]]:
    """Create a file. The function raises any failed write, as the end of the context does."""
    with _DeferredErrorFile(path, "w+") as raw, h5py.File(raw, "w") as file:
        yield file, raw.check
    raw.check()


class _DeferredErrorFile(io.FileIO):
    """A file that hides a failed write from HDF5, which can crash after one. `check` raises it."""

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
