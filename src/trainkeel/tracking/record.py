"""One record, in plain values that every logger can take."""

import math
from dataclasses import dataclass
from typing import Any

Value = int | float | str | None


@dataclass(frozen=True)
class Record:
    step: int
    split: str
    time: float
    """Seconds of training, over resumes."""
    values: dict[str, Value]

    @property
    def numbers(self) -> dict[str, float]:
        return {name: v for name, v in self.values.items() if isinstance(v, int | float)}


def plain(value: Any) -> Value:
    """One number or text as a Python value. Anything else raises."""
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
