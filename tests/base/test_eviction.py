"""The bound on a cache's size, and what it must never cost."""

import ctypes
import os
import shutil
import subprocess
import sys
from pathlib import Path

import fsspec
import pytest
from support import Regression

import trainkeel
from trainkeel.base import eviction
from trainkeel.base.errors import InputError
from trainkeel.base.storage import fetch
from trainkeel.commands.lineage import saved
from trainkeel.kernels.building import build_library

HOLDER = """
import pathlib, sys
from trainkeel.base.eviction import hold
hold(pathlib.Path(sys.argv[1]), pathlib.Path(sys.argv[1], "a"))
print(flush=True)
input()
"""


@pytest.fixture
def cache(tmp_path, monkeypatch):
    """With room for two of `use`'s entries."""
    eviction.release()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv(eviction.SIZE_VARIABLE, "2.5e-6")
    return tmp_path / "trainkeel"


def use(cache, *names):
    """What a command does, and the entries that are there after it."""
    for tag in cache.glob(".tags/*"):
        os.utime(tag, (earlier := tag.stat().st_mtime - 10, earlier))
    for name in names:
        eviction.hold(cache, cache / name)
        (cache / name).write_bytes(bytes(1000))
    eviction.release()
    return "".join(sorted(path.name for path in cache.glob("?")))


def test_what_was_used_longest_ago_goes_first(cache):
    assert [use(cache, name) for name in "abac"] == ["a", "ab", "ab", "ac"]


def test_a_run_makes_room_before_it_trains(cache, tmp_path):
    use(cache, "a", "b")
    eviction.hold(cache, cache / "c")
    (cache / "c").write_bytes(bytes(1000))
    trainkeel.Trainer(Regression(), {"train": {"steps": 1}}, out=tmp_path / "run").run()
    assert len(list(cache.glob("[ab]"))) == 1
    assert (cache / "c").exists()


def test_a_set_above_the_limit_outlasts_its_own_runs(cache):
    assert [use(cache, *names) for names in ("abcd", "a")] == ["abcd", "abcd"]


def test_files_that_we_did_not_make_stay(cache):
    use(cache, "a")
    (cache / "z").write_bytes(bytes(9000))
    next(cache.glob(".tags/*")).write_text('["z", "", ""]')  # a damaged tag
    assert "z" in use(cache, "b", "c", "d")


def test_a_live_process_keeps_its_entry_and_a_killed_one_does_not(cache):
    use(cache, "a")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", HOLDER, cache], **pipes) as job:
        job.stdout.readline()
        assert use(cache, "b", "c") == "abc"
        job.kill()
    assert use(cache, "b", "c") == "bc"
    assert not list(cache.glob(".leases/*"))


def test_a_job_on_another_node_keeps_its_entry_though_its_lock_does_not_show(cache):
    use(cache, "a")
    (cache / ".leases" / "elsewhere-1").write_text(next(cache.glob(".tags/*")).name)
    assert use(cache, "b", "c") == "abc"


def test_a_limit_that_is_no_number_is_refused(cache, monkeypatch):
    monkeypatch.setenv(eviction.SIZE_VARIABLE, "50G")
    with pytest.raises(InputError, match="TRAINKEEL_CACHE_GB is '50G'"):
        use(cache, "a")


@pytest.fixture
def source(tmp_path):
    (path := tmp_path / "answer.c").write_text("int answer(void) { return N; }")
    return path


def test_fetched_files_kernels_and_starts_count_too(cache, source, alloy_run):
    fsspec.filesystem("memory").pipe("/eviction/data.xyz", bytes(1000))
    files = [fetch("memory://eviction/data.xyz"), saved(trainkeel.load(alloy_run))]
    build_library(source, N=1)
    files += cache.glob("kernels/*.so")
    eviction.release()
    assert all(map(os.path.exists, files))
    use(cache, "a", "b", "c")
    assert not any(map(os.path.exists, files))


@pytest.mark.parametrize("harm", [lambda b: b[: len(b) // 3], lambda b: b[:-9] + b"x" * 9])
def test_a_damaged_kernel_is_built_again(cache, source, monkeypatch, harm):
    with monkeypatch.context() as patch:
        patch.setattr(ctypes, "CDLL", str)  # or this process would have the file mapped
        if not build_library(source, N=7):
            pytest.skip("needs a C compiler")
    (kernel,) = cache.glob("kernels/*.so")
    kernel.write_bytes(damaged := harm(kernel.read_bytes()))
    assert build_library(source, N=7).answer() == 7
    assert kernel.read_bytes() != damaged


def test_clearing_the_cache_under_a_process_leaks_no_descriptor(tmp_path):
    counts = []
    for _ in range(3):
        eviction.hold(tmp_path / "cache", tmp_path / "cache/entry")
        shutil.rmtree(tmp_path / "cache")
        counts.append(len(list(Path("/dev/fd").iterdir())))
    assert counts[0] == counts[2]
