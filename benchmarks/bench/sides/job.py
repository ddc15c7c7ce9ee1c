"""What a side is asked to do, and the events that it reports.

The scripts beside this one run in their own environments, in a folder that holds `job.json`.
Each imports its framework as a user's script would, trains, and appends to `events.jsonl`.
"""

import json
import math
import resource
import sys
import time
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path

import numpy as np


class Done(Exception):
    """Takes a side out of a trainer that would go on to validate and save."""


class Job:
    def __init__(self) -> None:
        job = json.loads(Path("job.json").read_text())
        self.model: str = job["model"]
        self.seed: int = job["seed"]
        self.steps: int = job["steps"]
        self.profiled_steps: int = job["profiled_steps"]  # after those, and only by us
        self.batch_size: int = job["batch_size"]
        self.config: str | None = job["config"]  # an input.json or a params.json
        self.data: str | None = job["data"]
        self.arguments: list[str] = job["arguments"]  # of `trainkeel train`, or of `dp`
        self.train: list[dict] = job["train"]  # structures, as plain records
        self.valid: list[dict] = job["valid"]
        self.batches: list[list[int]] = job["batches"]  # indices into `train`, for each step
        self.metric: str | None = job["metric"]  # in a run for accuracy
        self.validate_every: int | None = job["validate_every"]
        self.predictions: int = job["predictions"]
        self.step = 0
        self._validating = 0.0  # seconds, which are not counted against a peer
        self._events = Path("events.jsonl").open("w", buffering=1)  # noqa: SIM115

    def report(self, event: str, **values: object) -> None:
        print(json.dumps({"event": event, "time": time.time(), **values}), file=self._events)

    def end_step(self, loss: float | None = None) -> None:
        self.step += 1
        if loss is not None and not math.isfinite(loss):
            sys.exit(f"The loss is {loss} at step {self.step}, so the times mean nothing.")
        self.report("step", cpu=time.process_time())

    @property
    def to_predict(self) -> list[dict]:
        return [self.train[i] for i in self.batches[0]]

    @property
    def is_done(self) -> bool:
        return self.step == self.steps

    def validate(self, error: Callable[[], float]) -> None:
        """Measure the error if this step is one that validates."""
        if self.validate_every and (self.step % self.validate_every == 0 or self.is_done):
            start = time.time()
            self.report(
                "valid", time=start - self._validating, step=self.step, error=float(error())
            )
            self._validating += time.time() - start

    def trained(self, parameters: int, *packages: str) -> None:
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        self.report(
            "trained",
            peak_bytes=peak * (1 if sys.platform == "darwin" else 1024),
            parameters=int(parameters),
            versions={name: version(name) for name in packages},
        )

    def time_predictions(self, predict: Callable[[], object]) -> None:
        """`predict` takes one batch from structures or bases in memory to the model's outputs."""
        for turn in range(-1, self.predictions) if self.predictions else ():
            start = time.perf_counter()
            predict()
            if turn >= 0:  # the first call may trace
                self.report("prediction", seconds=time.perf_counter() - start)


def as_pymatgen(records: list[dict]) -> list:
    from pymatgen.core import Structure

    return [
        Structure(r["cell"], r["symbols"], r["positions"], coords_are_cartesian=True)
        for r in records
    ]


def random_bases(job: Job) -> np.ndarray:
    """One batch of codes from 0 to 3."""
    length = json.loads(Path(job.config).read_text())["model"]["seq_length"]
    return np.random.default_rng(0).integers(4, size=(job.batch_size, length), dtype=np.uint8)
