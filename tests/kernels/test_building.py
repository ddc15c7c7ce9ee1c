import logging
import shutil
from pathlib import Path

import pytest

from trainkeel.kernels import building
from trainkeel.kernels.building import build_library

pytestmark = pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")


@pytest.mark.parametrize("compiler", ["no-such-compiler", "false", 'cc "'])
def test_without_a_compiler_it_says_so_once(compiler, monkeypatch, caplog):
    monkeypatch.setenv("CC", compiler)
    building._say_once.cache_clear()
    with caplog.at_level(logging.INFO, "trainkeel"):
        for name in ("layers.c", "products.c"):
            assert build_library(Path(building.__file__).with_name(name)) is None
    assert caplog.text.count("Install a C compiler") == 1


def test_the_cache_follows_the_source_and_is_never_needed(tmp_path, monkeypatch):
    source, cache = tmp_path / "answer.c", tmp_path / "cache"
    monkeypatch.setenv("XDG_CACHE_HOME", str(cache))
    for text, number, expected in (("N", 1, 1), ("N", 2, 2), ("N + 1", 2, 3), ("N", 1, 1)):
        source.write_text(f"int answer(void) {{ return {text}; }}")
        assert build_library(source, N=number).answer() == expected
    assert len(list(cache.rglob("*.so"))) == 3
    monkeypatch.setenv("XDG_CACHE_HOME", str(source))  # a file, so nothing can be kept there
    assert build_library(source, N=7).answer() == 7


def test_the_cache_follows_a_header_too(tmp_path):
    (source := tmp_path / "answer.c").write_text('#include "own.h"\nint answer(void) { return N; }')
    for number in (1, 2):
        (tmp_path / "own.h").write_text(f"#define N {number}")
        assert build_library(source).answer() == number
