"""Progress on standard error: a bar on a terminal, and plain lines anywhere else."""

import logging
import sys
from time import monotonic

from rich.console import Console
from rich.progress import BarColumn, TextColumn
from rich.progress import Progress as Bar

from trainkeel.tracking.record import Record

log = logging.getLogger("trainkeel")

#: Left to the files, so that a line stays short.
_UNSHOWN = ("objective", "samples", "peak_memory_mb")


class Progress:
    name = "the progress display"

    def __init__(self, start_step: int, total_steps: int) -> None:
        self._start_step = start_step
        self._total = total_steps
        self._began = monotonic()
        self._losses: dict[str, str] = {}
        self._bar: Bar | None = None

    def open(self) -> None:
        if sys.stderr is None or not sys.stderr.isatty():
            return
        console = Console(file=sys.stderr, soft_wrap=True)
        if not console.is_interactive:
            return
        self._bar = Bar(
            TextColumn("step {task.completed:,}/{task.total:,}"),
            BarColumn(bar_width=None),
            TextColumn("{task.description}", markup=False),
            console=console,
            auto_refresh=False,  # no thread, whose failure nobody could catch
            redirect_stdout=False,
            redirect_stderr=True,  # so that messages appear above the bar
        )
        self._task = self._bar.add_task("", total=self._total, completed=self._start_step)
        self._bar.start()
        console.show_cursor()  # or kill -9 would leave the terminal without one

    def draw(self, step: int) -> None:
        if self._bar is not None:
            text = "  ".join([*self._losses.values(), *self._time_left(step)])
            self._bar.update(self._task, completed=step, description=text, refresh=True)

    def add(self, record: Record) -> None:
        numbers = record.numbers
        if self._bar is None:
            shown = [f"{name} {v:.4g}" for name, v in numbers.items() if name not in _UNSHOWN]
            head = f"step {record.step:,}/{self._total:,} {record.split}:"
            log.info("  ".join([head, *shown, *self._time_left(record.step)]))
        elif "loss" in numbers:
            self._losses[record.split] = f"{record.split} {numbers['loss']:.4g}"

    def close(self) -> None:
        bar, self._bar = self._bar, None
        if bar is not None:
            bar.stop()

    def _time_left(self, step: int) -> list[str]:
        if step <= self._start_step:
            return []
        pace = (monotonic() - self._began) / (step - self._start_step)
        minutes, seconds = divmod(round(pace * max(0, self._total - step)), 60)
        return [f"{minutes // 60}:{minutes % 60:02d}:{seconds:02d} left"]
