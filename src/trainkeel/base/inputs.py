"""The files that a command reads, which none of its outputs may replace.

Readers note them here, since only they know what a pattern, a table or a model's name leads to.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path

_noted: ContextVar[set[Path] | None] = ContextVar("inputs", default=None)


def note(*paths: Path) -> None:
    """Say that these files are read. A folder stands for a data set or a model that fills it."""
    if (noted := _noted.get()) is not None:
        noted.update(paths)


@contextmanager
def collecting() -> Iterator[set[Path]]:
    """Give a set that fills with what is noted meanwhile."""
    noted: set[Path] = set()
    token = _noted.set(noted)
    try:
        yield noted
    finally:
        _noted.reset(token)
