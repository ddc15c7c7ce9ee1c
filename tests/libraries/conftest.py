import pytest
from support import cells, written

from trainkeel.base.shield import shielded

with shielded():  # as the tests import these for themselves, and e3nn needs the shield
    import mace.calculators  # noqa: F401


@pytest.fixture(scope="session")
def nickel(tmp_path_factory):
    """A file of cells of nickel with some palladium."""
    return written(tmp_path_factory.mktemp("data") / "nickel.extxyz", cells(24))
