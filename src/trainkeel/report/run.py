"""A run folder's plain data. What is missing is empty, and what is damaged leaves a note."""

import json
import math
from array import array
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
from pydantic_core import from_json

from trainkeel.base import formats
from trainkeel.base.errors import InputError
from trainkeel.base.formats import FINDINGS, PROBE, REVIEW, VERSIONS
from trainkeel.base.redaction import redacted_tree
from trainkeel.base.settings import Tree, flatten
from trainkeel.base.text import open_text
from trainkeel.base.words import counted
from trainkeel.guard.incidents import RECORD, Incident
from trainkeel.tracking.steps import STEPS

#: The most of any one file that is read when a signal has come, and time is short.
HURRIED_BYTES = 16 * 2**20


class Curve(NamedTuple):
    """One logged quantity, as two arrays of (n_records,)."""

    steps: np.ndarray
    values: np.ndarray


class Run:
    """What a run's folder holds. If `hurried`, large files are only sampled."""

    def __init__(self, path: Path, hurried: bool = False) -> None:
        if not any((path / n).exists() for n in ("status.json", "metrics.jsonl", "incidents")):
            if inner := min(path.glob("*/status.json"), default=None):
                raise InputError(f"{path} is no run. Give those in it, such as {inner.parent}.")
            problem = "holds no run" if path.exists() else "does not exist"
            raise InputError(f"{path} {problem}. Give the folder that the run wrote to.")
        self.path, self.hurried = path, hurried
        self.notes: list[str] = []
        self.status = self._read("status.json", partial(formats.read_json, "run"))
        self.findings = self._read(FINDINGS, partial(formats.read_json, "findings"))
        self.review = self._read(REVIEW, partial(formats.read_json, "review"))
        self.versions = self._read(VERSIONS, partial(formats.read_json, "versions"))
        self.probe = self._read(str(PROBE), partial(formats.read_json, "probe"))
        settings = self._read("config.yaml", formats.read_settings)
        #: By dotted key, as text.
        self.settings = {key: _as_text(value) for key, value in flatten(settings)}
        #: By name, then by split.
        self.curves: dict[str, dict[str, Curve]] = {}
        #: The loss of each step's batch. A run of the first release has none.
        self.batch_loss: Curve | None = None
        #: By the name of their folder, in order.
        self.incidents: dict[str, Incident] = {}
        self._read("metrics.jsonl", self._read_curves)
        self._read(STEPS, self._read_steps)
        self._read_incidents()

    @contextmanager
    def noting(self, what: str) -> Iterator[None]:
        """Turn a failure to read `what` into a note, as the rest of the page is still useful."""
        try:
            yield
        except Exception as error:
            kind = "" if isinstance(error, InputError) else f"{type(error).__name__}: "
            cause = str(error).replace(f"{self.path}/", "")  # reports get passed around
            self.notes.append(f"Left out, as it cannot be read: {what} ({kind}{cause:.300}).")

    def last(self, name: str) -> float:
        """Give the largest value of a quantity that only grows, such as `step` or `time`."""
        curves = self.curves.get(name, {}).values()
        return max((float(np.nan_to_num(c.values, posinf=0).max()) for c in curves), default=0.0)

    def _read(self, name: str, read: Callable[[Path], Tree | None]) -> Tree:
        """Call `read` on a file of the run, unless it is absent."""
        if (self.path / name).exists():
            with self.noting(name):
                return read(self.path / name) or {}
        return {}

    def _read_incidents(self) -> None:
        names = (p.name for p in self.path.glob("incidents/*") if p.name.isdecimal())
        for name in sorted(names, key=int):
            with self.noting(f"incident {int(name)}"):
                record = formats.read_json("incident", self.path / "incidents" / name / RECORD)
                self.incidents[name] = Incident.from_dict(record | {"step": int(record["step"])})

    def _read_steps(self, path: Path) -> None:
        """Read the record of every step, which replaces the sparser log where it covers it."""
        rows = formats.read_steps(path)
        if not len(rows):
            return
        steps = rows["step"].astype(float)
        self.batch_loss = Curve(steps, rows["objective"].astype(float))
        for name in ("grad_norm", "lr"):
            splits = self.curves.setdefault(name, {})
            sparse = np.stack(splits.get("train", Curve(steps[:0], steps[:0])))
            before = sparse[:, sparse[0] < steps[0]]
            splits["train"] = Curve(*np.concatenate([before, [steps, rows[name]]], axis=1))

    def _read_curves(self, path: Path) -> None:
        every = math.ceil((path.stat().st_size + 1) / HURRIED_BYTES) if self.hurried else 1
        if every > 1:
            self.notes.append(
                f"To stop in time, only one record in {every} was read. "
                "`trainkeel report` reads them all."
            )
        with open_text(path) as file:
            tables, damaged = _tables(islice(file, 0, None, every))
        if damaged:
            self.notes.append(f"Left out of metrics.jsonl: {counted(damaged, 'damaged line')}.")
        parts = defaultdict(list)
        for (split, *names), numbers in tables.items():
            rows = np.frombuffer(numbers).reshape(-1, len(names))
            for column, name in enumerate(names):
                parts[name, split].append((rows[:, names.index("step")], rows[:, column]))
        for (name, split), pieces in parts.items():
            steps, values = pieces[0] if len(pieces) == 1 else np.concatenate(pieces, axis=1)
            if (np.diff(steps) < 0).any():
                order = steps.argsort(kind="stable")
                steps, values = steps[order], values[order]
            self.curves.setdefault(name, {})[split] = Curve(steps, values)


def _tables(lines: Iterator[str]) -> tuple[dict[tuple[str, ...], array], int]:
    """Gather records of the same split and names into one table, and count the bad lines."""
    tables: dict[tuple[str, ...], array] = defaultdict(lambda: array("d"))
    damaged = 0
    for line in lines:
        try:
            record = from_json(line)  # far quicker than json.loads
            key = (str(record.pop("split")), *record)
            if not 0 <= record["step"] < 2**53:
                raise ValueError
            try:
                tables[key].fromlist(list(record.values()))
            except TypeError:  # null, which stands for NaN or Inf, or text
                row = [v if isinstance(v, int | float) else math.nan for v in record.values()]
                tables[key].fromlist(row)
        except (ValueError, TypeError, LookupError, AttributeError, OverflowError, RecursionError):
            damaged += bool(line.strip())
    return {key: numbers for key, numbers in tables.items() if numbers}, damaged


def _as_text(value: object) -> str:
    """Format a setting. Reports get passed around, so a URL loses its password or signature."""
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_as_text, value))}]"
    if isinstance(value, dict):
        return f"{{{', '.join(f'{key}: {_as_text(item)}' for key, item in value.items())}}}"
    return redacted_tree(value) if isinstance(value, str) else json.dumps(value)
