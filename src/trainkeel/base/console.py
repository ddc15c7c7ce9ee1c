"""Messages for the person at the terminal. They go to standard error."""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = "warning: " if record.levelno >= logging.WARNING else ""
        # Looked up each time, as a progress bar swaps it. A closed pipe must not end a run.
        with suppress(OSError, ValueError):
            print(prefix + record.getMessage(), file=sys.stderr, flush=True)


@contextmanager
def speaking() -> Iterator[None]:
    """Show our messages for a while, unless the program has set up logging itself."""
    logger = logging.getLogger("trainkeel")
    if logger.hasHandlers():
        yield
        return
    handler, level = _Handler(), logger.level
    logger.addHandler(handler)
    logger.setLevel(level or logging.INFO)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
