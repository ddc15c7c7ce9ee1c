"""The settings of the training loop."""

import re
from typing import Annotated, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from trainkeel.base.redaction import redacted_tree
from trainkeel.base.settings import Names, Section, Tree
from trainkeel.guard.config import GuardConfig
from trainkeel.optim.config import OptimizerConfig, ScheduleConfig
from trainkeel.tracking.config import LogConfig

_UNITS = {"d": 86400, "h": 3600, "m": 60, "s": 1}


def _seconds(value: object) -> object:
    """Read a time such as `1h30m`, or SLURM's `1-23:50:00`, as seconds."""
    if not isinstance(value, str):
        return value
    text = value.strip().lower()
    if clock := re.fullmatch(r"(?:(\d+)-)?(\d+):(\d\d):(\d\d)", text):
        return sum(int(n or 0) * s for n, s in zip(clock.groups(), _UNITS.values(), strict=True))
    if re.fullmatch(r"(\d+(\.\d+)?[dhms] ?)+|\d+(\.\d+)?", text):
        parts = re.findall(r"([\d.]+)([dhms]?)", text)
        return sum(float(number) * _UNITS[unit or "s"] for number, unit in parts)
    raise ValueError(f"{value!r} is not a time; write it as 90s, 45m, 1h30m or 23:50:00")


def _batch_size(value: object) -> object:
    if isinstance(value, str) and value.strip().isdecimal():
        return int(value)
    rule = r"auto|(atoms|edges|auto|max|filter|mixed):[1-9]\d{0,11}"
    if isinstance(value, str) and not re.fullmatch(rule, value):
        raise ValueError(f"{value!r} is not a batch size; give a number, auto, atoms:N or edges:N")
    return value


Seconds = Annotated[PositiveFloat, BeforeValidator(_seconds)]
BatchSize = Annotated[PositiveInt | list[PositiveInt] | str, BeforeValidator(_batch_size)]


class TrainConfig(Section):
    """The `train` section: a run's length, its batches and how it computes."""

    steps: PositiveInt | None = None
    """The length of the run in batches. Without this or `epochs`, it is 10,000."""
    epochs: PositiveFloat | None = None
    """The length of the run in passes over the data."""
    batch_size: BatchSize = "auto"
    """The number of samples in an update, over all ranks. It may also be `atoms:N`, `edges:N` or
    one of DeePMD-kit's rules."""
    batches_joined: PositiveInt | Literal["ranks"] = 1
    """Join this many batches in one update. `ranks` means the number of ranks at the run's first
    start."""
    scale_lr: Literal["none", "sqrt", "linear"] = "none"
    """With `batches_joined: ranks`, multiply the learning rates by this function of that number."""
    accumulate: PositiveInt = 1
    """Cut each batch into this many pieces, to save memory. The gradient is the same."""
    seed: NonNegativeInt = 0
    """The seed of the initial weights, the order of the data and dropout."""
    init: str | None = None
    """A model to start from, for fine-tuning."""
    freeze: Names = Field([])
    """The parts of the model that are not trained, by name, such as `embedding` or `blocks.0`."""
    ema: float | None = Field(None, gt=0, lt=1)
    """The decay of a moving average of the weights. The average is what is validated and saved."""
    validate_every: PositiveInt | Literal["epoch"] | None = None
    """The steps between validations, or `epoch`. The default is the fewest whole epochs that make
    at least 100 steps."""
    valid_batches: PositiveInt | None = None
    """Validate on this many batches, always the same ones, spread over the set. By default all
    are used."""
    patience: PositiveInt | None = None
    """Stop after this many validations in a row with no new best."""
    min_steps: NonNegativeInt = 0
    """`patience` does not stop the run before this step."""
    min_epochs: float = Field(0, ge=0)
    """`patience` does not stop the run before this many epochs."""
    max_time: Seconds | None = None
    """Save and exit with status 75 after this long, such as `23h50m`."""
    device: str = "auto"
    """Any device that PyTorch knows, such as `cuda:1` (`--device`). `auto` is a CUDA GPU if there
    is one, and otherwise the CPU."""
    tf32: bool = False
    """Let an NVIDIA GPU round float32 to TF32 in products and convolutions. That is faster, but
    keeps only three digits."""
    threads: PositiveInt | None = None
    """The number of CPU threads. By default PyTorch chooses, following `OMP_NUM_THREADS`."""
    workers: NonNegativeInt = 0
    """The number of threads that read samples ahead of the step. They change no result."""
    deterministic: bool = True
    """Use deterministic algorithms. Without them a GPU can be faster, but runs are not exact."""
    mixed_precision: Literal["bfloat16", "float16"] | None = None
    """Run the model's matrix products in half precision. `float16` also scales the loss."""
    fast_path: bool = True
    """Use the model's fast path. The plain one is slower, and is its reference."""
    compile: bool | None = None
    """Compile the model, if it supports that. By default this is done if the run is long enough
    to gain from it."""

    @model_validator(mode="after")
    def _one_length(self) -> Self:
        if self.steps and self.epochs:
            raise ValueError(f"steps ({self.steps}) and epochs ({self.epochs:g}) are both set")
        return self


class CheckpointConfig(Section):
    """The `checkpoint` section."""

    every: PositiveInt = 1000
    """The number of steps between checkpoints."""
    every_time: Seconds | None = 900
    """Also save when this long has passed since the last checkpoint."""
    keep: int = Field(3, ge=2)
    """How many checkpoints to keep. The minimum is two, in case the newest is damaged."""


def rate_factor(law: str, ranks: int) -> float:
    """Give the factor on the learning rates for a value of `train.scale_lr`."""
    return {"none": 1, "sqrt": ranks**0.5, "linear": ranks}[law]


class EngineConfig(Section):
    """All that `Trainer` needs beside the task."""

    train: TrainConfig = TrainConfig()
    optimizer: OptimizerConfig = OptimizerConfig()
    schedule: ScheduleConfig = ScheduleConfig()
    guard: GuardConfig = GuardConfig()
    checkpoint: CheckpointConfig = CheckpointConfig()
    log: LogConfig = LogConfig()

    def stored(self) -> Tree:
        """Give the settings as a run keeps them. People share runs, so URLs lose their secrets."""
        return redacted_tree(self.model_dump(mode="json"))

    def for_ranks(self, count: int) -> Self:
        """Resolve `batches_joined: ranks`, so that a resume on other ranks is the same run."""
        if self.train.batches_joined != "ranks":
            return self
        factor = rate_factor(self.train.scale_lr, count)
        rates = {key: getattr(self.schedule, key) for key in ("final_lr", "max_lr")}
        changes = {
            "train": {"batches_joined": count, "scale_lr": "none"},
            "optimizer": {"lr": self.optimizer.lr * factor},
            "schedule": {key: rate * factor for key, rate in rates.items() if rate},
        }
        sections = {name: getattr(self, name).model_copy(update=c) for name, c in changes.items()}
        return self.model_copy(update=sections)
