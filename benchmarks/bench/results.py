"""What one trial reported, stored as a file, and its figures."""

import json
import math
import statistics
from dataclasses import asdict, dataclass, field
from itertools import pairwise
from pathlib import Path

from .works import Trial


@dataclass
class Result:
    steps: int = 0
    warm_up: int = 0
    batch_size: int = 0
    #: As `sides/job.py` writes them, with times in seconds from the start of the process.
    events: list[dict] = field(default_factory=list)
    machine: str | None = None
    failure: str | None = None

    def of(self, event: str) -> list[dict]:
        return [each for each in self.events if each["event"] == event]

    def step_seconds(self, clock: str = "time") -> list[float]:
        ends = self.of("step")[self.warm_up - 1 : self.steps]
        return [after[clock] - before[clock] for before, after in pairwise(ends)]

    @property
    def median(self) -> float:
        return statistics.median(self.step_seconds())

    @property
    def mean(self) -> float:
        return statistics.mean(self.step_seconds())

    @property
    def prediction_seconds(self) -> float:
        return statistics.median(each["seconds"] for each in self.of("prediction"))

    @property
    def best_error(self) -> float:
        return min(each["error"] for each in self.of("valid"))

    def seconds_to(self, error: float) -> float:
        """Until the first validation with no more than this error, or infinity."""
        reached = (each["time"] for each in self.of("valid") if each["error"] <= error)
        return next(reached, math.inf)


class Results:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def place(self, trial: Trial, suffix: str = "") -> Path:
        """With no suffix, the folder in which the side runs."""
        return self.folder / f"{trial}{suffix}"

    def save(self, trial: Trial, result: Result) -> None:
        partial = self.place(trial, ".partial")
        partial.write_text(json.dumps(asdict(result)))
        partial.replace(self.place(trial, ".json"))

    def find(self, trial: Trial) -> Result | None:
        path = self.place(trial, ".json")
        return Result(**json.loads(path.read_text())) if path.exists() else None

    def sound(self, trial: Trial) -> Result | None:
        result = self.find(trial)
        return None if result is None or result.failure else result
