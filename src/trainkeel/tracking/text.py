"""The logs with a line for each entry: `metrics.jsonl` and DeePMD-kit's learning curve."""

import json
import math
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from trainkeel.tracking.entry import Entry
from trainkeel.tracking.journal import Journal, rewind_lines

#: For each loss term, its column in the learning curve and the metric that fills it.
_COLUMNS = {
    "energy": ("rmse_e", "energy_rmse"),
    "forces": ("rmse_f", "force_rmse"),
    "virial": ("rmse_v", "virial_rmse"),
}


class MetricsFile(Journal):
    """Writes `metrics.jsonl`, which is first cut back to `start_step`."""

    def __init__(self, path: Path, start_step: int) -> None:
        super().__init__(path, rewind=lambda: self._resume(start_step))
        #: The sample count and the time of the last training entry before the resume.
        self.last_count: tuple[float, float] = (0, 0.0)

    def add(self, entry: Entry) -> None:
        """Queue a line."""
        self.append(json.dumps(entry.as_record(), allow_nan=False).encode() + b"\n")

    def _resume(self, step: int) -> None:
        lines = rewind_lines(self.path, step, lambda line: json.loads(line)["step"])
        for line in reversed(lines):
            match json.loads(line):
                case {"split": "train", "samples": int(samples), "time": float(time)}:
                    self.last_count = (samples, time)
                    return


class LearningCurve(Journal):
    """Writes a learning curve in the format of DeePMD-kit's `lcurve.out`."""

    def __init__(self, path: Path, start_step: int, terms: Sequence[str], validates: bool) -> None:
        weighted = [column for term, column in _COLUMNS.items() if term in terms]
        self._columns = {"rmse": "objective", **dict(weighted)}
        self._sides = ("val", "trn") if validates else ("trn",)
        self._valid: Entry | None = None
        names = self._cells(lambda column, side: f"{column}_{side}".rjust(11))
        header = f"# step {names}   {'lr':8}\n# nan: no label, or no validation at that step\n"
        super().__init__(path, header.encode(), partial(rewind_lines, path, start_step, _step_of))

    def add(self, entry: Entry) -> None:
        """Queue a row for a training entry, with the validation of the same step."""
        if entry.split == "valid":
            self._valid = entry
        if entry.split != "train":
            return
        valid = self._valid.numbers if self._valid and self._valid.step == entry.step else {}
        sides = {"val": valid, "trn": entry.numbers}
        cells = self._cells(lambda column, side: f"{self._error(column, sides[side]):11.2e}")
        lr = entry.numbers.get("lr", math.nan)
        self.append(f"{entry.step:7d}{cells}   {lr:8.1e}\n".encode())

    def _cells(self, cell: Callable[[str, str], str]) -> str:
        return "".join(
            "   " + " ".join(cell(column, side) for side in self._sides) for column in self._columns
        )

    def _error(self, column: str, numbers: dict[str, float]) -> float:
        value = numbers.get(self._columns[column], math.nan)
        if column != "rmse":
            return value
        return math.sqrt(value) if value >= 0 else math.nan


def _step_of(line: bytes) -> int:
    row = line.decode("utf-8-sig").strip()
    return 0 if row.startswith("#") else int(row.partition(" ")[0])
