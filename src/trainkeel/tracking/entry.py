"""The metrics of one step, as plain values that every log can take."""

import math
from dataclasses import dataclass
from typing import Any

Value = int | float | str | None


@dataclass(frozen=True)
class Entry:
    """The training or the validation metrics at one step."""

    step: int
    split: str
    #: Seconds of training, over all starts of the run.
    time: float
    values: dict[str, Value]

    @property
    def numbers(self) -> dict[str, float]:
        """The values that are numbers."""
        return {name: v for name, v in self.values.items() if isinstance(v, int | float)}

    def as_record(self) -> dict[str, Value]:
        """Give the line of `metrics.jsonl`, with None for each number that is not finite."""
        line: dict[str, Value] = {
            "step": self.step,
            "split": self.split,
            "time": round(self.time, 6),
        }
        for name, value in self.values.items():
            is_finite = not isinstance(value, float) or math.isfinite(value)
            line.setdefault(name, value if is_finite else None)
        return line


def as_value(value: Any) -> Value:
    """Convert one number or text to a Python value. Anything else raises an exception."""
    if hasattr(value, "item"):
        value = value.item()
    if value is None or isinstance(value, str):
        return value
    if isinstance(value, int) and abs(value) < 2**63:
        return value
    try:
        return float(value)
    except OverflowError:
        return math.inf if value > 0 else -math.inf
