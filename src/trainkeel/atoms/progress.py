"""How far the work before step 1 is: a bar on a terminal, and plain lines anywhere else."""

import logging
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from time import monotonic

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

log = logging.getLogger("trainkeel")

_REDRAW, _NEW_LINE = 0.2, 15.0  # seconds


@contextmanager
def counting(work: str, total: int | None = None) -> Iterator[Callable[[int], None]]:
    """Gives a function to call with each number of structures done."""
    console = Console(file=sys.stderr)
    drawn = log.isEnabledFor(logging.INFO) and console.is_interactive
    bar = Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        console=console,
        auto_refresh=False,
        transient=True,
        redirect_stdout=False,
    )
    task, done, shown = bar.add_task(work, total=total), 0, monotonic()

    def text() -> str:
        return f"{work}: {done:,}{f' of {total:,}' if total else ''} structures"

    def advance(count: int) -> None:
        nonlocal done, shown
        done += count
        if monotonic() - shown > (_REDRAW if drawn else _NEW_LINE):
            shown = monotonic()
            bar.update(task, completed=done, description=text(), refresh=drawn)
            if not drawn:
                log.info("%s so far.", text())

    try:
        if drawn:
            bar.start()
            console.show_cursor()  # or kill -9 would leave the terminal without one
        yield advance
    finally:
        if drawn:
            bar.stop()
    log.info("%s.", text())
