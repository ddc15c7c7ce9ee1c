"""Progress on standard error: a bar on a terminal, and plain lines anywhere else."""

import logging
import sys
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from time import monotonic

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from trainkeel.base.console import log
from trainkeel.tracking.entry import Entry

#: Seconds between two drawings of a bar, and between two lines of a count that has no bar.
REDRAW, _NEW_LINE = 0.2, 15.0
#: These metrics are left to the files, so that a line stays short.
_NOT_SHOWN = ("objective", "samples", "peak_memory_mb")


class Bar:
    """A bar with a text on either side. It does nothing until it is opened on a terminal."""

    def __init__(self, total: int | None, transient: bool = False) -> None:
        console = Console(file=sys.stderr, soft_wrap=True)
        self._progress = Progress(
            TextColumn("{task.description}", markup=False),
            BarColumn(bar_width=None),
            TextColumn("{task.fields[right]}", markup=False),
            console=console,
            transient=transient,
            auto_refresh=False,  # no thread, whose failure nobody could catch
            redirect_stdout=False,  # standard error is redirected, so messages appear above the bar
        )
        self._task = self._progress.add_task("", total=total, right="")
        self.is_open = False

    def open(self) -> None:
        """Show the bar, if standard error is a terminal."""
        console = self._progress.console
        if sys.stderr is not None and sys.stderr.isatty() and console.is_interactive:
            self.is_open = True
            self._progress.start()
            console.show_cursor()  # or kill -9 would leave the terminal without one

    def draw(self, done: int, left: str, right: str = "") -> None:
        """Draw the bar again, if it is open."""
        self._progress.update(
            self._task, completed=done, description=left, right=right, refresh=self.is_open
        )

    def close(self) -> None:
        """Give the terminal back."""
        if self.is_open:
            self.is_open = False
            self._progress.stop()


class TrainingProgress:
    """Shows a run's step, its latest losses and the time that is left."""

    name = "the progress display"

    def __init__(self, start_step: int, total_steps: int) -> None:
        self.bar = Bar(total_steps)
        self._start_step, self._total = start_step, total_steps
        self._began = monotonic()
        self._losses: dict[str, str] = {}
        self.draw(start_step)

    def draw(self, step: int) -> None:
        """Move the bar to this step."""
        text = "  ".join([*self._losses.values(), *self._time_left(step)])
        self.bar.draw(step, f"step {step:,}/{self._total:,}", text)

    def add(self, entry: Entry) -> None:
        """Keep the entry's loss for the bar. Without a bar, log a line."""
        numbers = entry.numbers
        if not self.bar.is_open:
            shown = [f"{name} {v:.4g}" for name, v in numbers.items() if name not in _NOT_SHOWN]
            head = f"step {entry.step:,}/{self._total:,} {entry.split}:"
            log.info("  ".join([head, *shown, *self._time_left(entry.step)]))
        elif "loss" in numbers:
            self._losses[entry.split] = f"{entry.split} {numbers['loss']:.4g}"

    def _time_left(self, step: int) -> list[str]:
        if step <= self._start_step:
            return []
        return [_time_left(self._began, step - self._start_step, self._total - step)]


def _time_left(began: float, done: int, to_do: int) -> str:
    """Write how long the rest will take, at the pace since `began`."""
    minutes, seconds = divmod(round((monotonic() - began) / done * max(0, to_do)), 60)
    return f"{minutes // 60}:{minutes % 60:02d}:{seconds:02d} left"


@contextmanager
def counting(
    work: str,
    total: int | None = None,
    sums_up: bool = True,
    unit: str = "structures",
    done: int = 0,
) -> Iterator[Callable[[int], None]]:
    """Show how far some work is. Call the result with each number done.

    Args:
        sums_up: Whether to end with a line of the count, however quick the work was.
        done: How much an earlier start has done.
    """
    began = shown_at = monotonic()
    before = done
    of_total = f" of {total:,}" if total else ""

    def text() -> str:
        return f"{work}: {done:,}{of_total} {unit}"

    def advance(count: int) -> None:
        nonlocal done, shown_at
        done += count
        if monotonic() - shown_at > (REDRAW if bar.is_open else _NEW_LINE):
            shown_at = monotonic()
            left = _time_left(began, done - before, total - done) if total and count else ""
            bar.draw(done, text(), left)
            if not bar.is_open:
                log.info("%s so far%s.", text(), left and f", {left}")

    with closing(Bar(total, transient=True)) as bar:
        bar.draw(done, work)
        if log.isEnabledFor(logging.INFO):
            bar.open()
        yield advance
    if sums_up:
        log.info("%s.", text())
