"""The best model so far, and the patience to wait for a better one."""

import math
from collections.abc import Mapping
from typing import Any

from trainkeel.base.tensorfile import cpu_copy
from trainkeel.engine.run_folder import BEST, RunFolder
from trainkeel.engine.task import Task


class Best:
    def __init__(self, task: Task, folder: RunFolder) -> None:
        self.task = task
        self.folder = folder
        #: What the model file holds. It is in the checkpoint too, so a lost file comes back.
        self.model: dict[str, Any] = {}
        self.validations_since = 0
        self._score_on_disk = math.inf

    @property
    def score(self) -> float:
        return self.model.get("score", math.inf)

    def offer(self, step: int, metrics: Mapping[str, float]) -> None:
        """The task's model, as it is now, has these validation metrics."""
        self.validations_since += 1
        if math.isfinite(score := metrics.get("loss", math.nan)) and score < self.score:
            self.model = model_file(self.task, step, metrics)
            self.validations_since = 0
            self.write()

    def write(self) -> bool:
        """Whether the best model is on disk. A worse one never replaces it."""
        if self.score < self._score_on_disk and self.folder.write_model(BEST, self.model):
            self._score_on_disk = self.score
        return self._score_on_disk <= self.score

    def state_dict(self) -> dict[str, Any]:
        return {"model": self.model, "validations_since": self.validations_since}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.model, self.validations_since = state["model"], state["validations_since"]
        self._score_on_disk = self.folder.best_score()
        self.write()


def model_file(task: Task, step: int, metrics: Mapping[str, float]) -> dict[str, Any]:
    return {
        **task.describe(),
        "step": step,
        "score": metrics.get("loss"),
        "metrics": {name: float(value) for name, value in metrics.items()},
        "weights": cpu_copy(task.model.state_dict()),
    }
