"""Opening HDF5 files."""

from pathlib import Path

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
