import fcntl

import h5py
import pytest

from trainkeel.base.hdf5 import open_hdf5


@pytest.fixture
def path(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["x"] = 3
    return tmp_path / "a.h5"


def test_a_file_opens_where_no_lock_can_be_had(path):
    with path.open("rb") as holder:
        fcntl.flock(holder, fcntl.LOCK_EX)
        with open_hdf5(path) as file:
            assert file["x"][()] == 3


def test_a_file_that_the_caller_has_open_opens_too(path):
    with h5py.File(path), open_hdf5(path) as file:
        assert file["x"][()] == 3
