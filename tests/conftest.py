import os
from pathlib import Path

# Tests run side by side, and their subprocesses inherit this.
os.environ["OMP_NUM_THREADS"] = "1"

import pytest
import torch
from hypothesis import settings

pytest.register_assert_rewrite("any_loop")

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=50, database=None)
settings.load_profile("seeded")

SHARED = Path(__file__).resolve().parents[2] / "shared"
END_TO_END = [Path(__file__).parent / name for name in ("cli", "commands", "integrations")]


def pytest_itemcollected(item):
    """Count as slow the tests that run whole commands, and those on real data or a long run."""
    has_slow_fixture = "shared" in item.fixturenames or "alloy_run" in item.fixturenames
    if has_slow_fixture or any(item.path.is_relative_to(folder) for folder in END_TO_END):
        item.add_marker(pytest.mark.slow)


@pytest.fixture(autouse=True)
def _seeded():
    """Or a test's random tensors would depend on the tests that its worker ran before it."""
    torch.default_generator.manual_seed(0)


@pytest.fixture(scope="session", autouse=True)
def _own_cache(tmp_path_factory):
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def shared():
    """The folder of real data and reference numbers beside the checkout."""
    if not (SHARED / "reference").is_dir():
        reason = "needs the reference data in ../shared"
        if os.environ.get("CI") == "true":
            pytest.fail(reason)
        pytest.skip(reason)
    return SHARED


@pytest.fixture(scope="session")
def alloy_file(tmp_path_factory):
    from support import write_alloys

    return write_alloys(tmp_path_factory.mktemp("data") / "alloys.extxyz")


@pytest.fixture(scope="session")
def alloy_run(alloy_file, tmp_path_factory):
    """The folder of a finished run of a tiny DeepPot. Tests only read it."""
    from support import TINY

    import trainkeel

    out = tmp_path_factory.mktemp("run")
    return trainkeel.train(data=alloy_file, steps=300, settings=TINY, out=out).out
