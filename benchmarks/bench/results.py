"""What one side reported for one part of one work, stored as a file, and its figures."""

import json
import statistics
from dataclasses import asdict, dataclass, field
from itertools import pairwise
from pathlib import Path

from .works import Part, Side, Work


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
    def warm_up_seconds(self) -> float:
        return self.of("step")[self.warm_up - 1]["time"]

    def steps_within(self, seconds: float) -> int:
        """Of a longer run at this pace, start-up included."""
        return self.warm_up + int((seconds - self.warm_up_seconds) / self.median)

    def seconds_for(self, steps: int) -> float:
        return self.warm_up_seconds + (steps - self.warm_up) * self.median

    @property
    def best_error(self) -> float:
        return min(each["error"] for each in self.of("valid"))

    def seconds_to(self, error: float) -> float | None:
        return next((each["time"] for each in self.of("valid") if each["error"] <= error), None)


class Results:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def place(self, work: Work, part: Part, side: Side, suffix: str = "") -> Path:
        """With no suffix, the folder in which the side runs."""
        return self.folder / f"{work.name}.{part.name}.{side.name}{suffix}"

    def save(self, work: Work, part: Part, side: Side, result: Result) -> None:
        partial = self.place(work, part, side, ".partial")
        partial.write_text(json.dumps(asdict(result)))
        partial.replace(self.place(work, part, side, ".json"))

    def find(self, work: Work, part: Part, side: Side) -> Result | None:
        path = self.place(work, part, side, ".json")
        return Result(**json.loads(path.read_text())) if path.exists() else None

    def sound(self, work: Work, part: Part, side: Side) -> Result | None:
        result = self.find(work, part, side)
        return None if result is None or result.failure else result
