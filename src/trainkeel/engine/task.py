"""A `Task` holds the science: the model, its data, its losses and its metrics."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import default_collate

from trainkeel.base.errors import InputError
from trainkeel.base.group_errors import Groups
from trainkeel.engine.config import TrainConfig
from trainkeel.engine.sampler import Sampler, in_order
from trainkeel.guard.work import Diagnosis


class Tally(NamedTuple):
    """A term of any shape that belongs to a whole batch. It is added up, and never divided."""

    sums: Tensor


class Task:
    """Subclass it and write `loss`. `train` and `valid` are anything with a length and an index.

    A loss is a set of named terms. Each is a sum for each sample, and `counts` says what the sum
    over a batch is divided by. That is why a batch can be cut anywhere, for accumulation or for
    blame, with no change to the gradient, even with masks and samples of different sizes.
    """

    def __init__(self, model: nn.Module, train: Any, valid: Any = None) -> None:
        self.model = model
        self.train = train
        self.valid = () if valid is None else valid

    def loss(self, batch: Any) -> Mapping[str, Tensor]:
        """For each term, a tensor with one sum for each sample of the batch."""
        raise NotImplementedError

    def collate(self, samples: Sequence[Any]) -> Any:
        """Tensors in dicts, lists and tuples. `Trainer` moves them to the device."""
        return default_collate(list(samples))

    def counts(self, samples: Sequence[Any]) -> Mapping[str, float]:
        """Each term's denominator, from the labels alone. By default, the number of samples."""
        return {}

    def weights(self, rate: float) -> Mapping[str, float] | None:
        """The weight of each term, with the learning rate at `rate` times its base value.

        A term that is left out is only measured. By default every term has weight 1.
        """
        return None

    def metrics(self, means: Mapping[str, float]) -> Mapping[str, float]:
        """What is logged, from each term's mean."""
        return means

    def constant_loss(self, samples: Sequence[Any]) -> Mapping[str, float] | None:
        """Each term's sum for a model that ignores its input. With it, a collapse is noticed."""
        return None

    def origin(self, index: int) -> tuple[str | None, int]:
        """The file and the index in it that a training sample came from."""
        return None, index

    # What follows serves trainkeel's own tasks. It is not public, and may change.

    #: Whether the task has a fast path that it may use at present.
    fast = False
    #: Whether `loss` may need autograd during validation too, as a force does.
    may_differentiate = True
    #: The type in which the model's products are taken, under mixed precision.
    autocast: torch.dtype | None = None
    #: Texts to keep in the run folder, by file name.
    files: Mapping[str, str] = {}

    @property
    def is_linear(self) -> bool:
        """Whether the loss grows as a label's error does, and not as its square."""
        return False

    def leaves(self) -> list[Tensor] | None:
        """What to differentiate by, if the loss has other leaves whose gradients would be waste."""
        return None

    def sampler(self, config: TrainConfig) -> Sampler:
        return Sampler([(range(len(self.train)), _batch_size(config))], config.seed)

    def valid_batches(self, config: TrainConfig) -> list[list[int]]:
        return in_order([(range(len(self.valid)), _batch_size(config))])

    def cost(self, index: int) -> float:
        """Of a training sample, in any unit, for sharing a batch evenly between the ranks."""
        return 1

    def head_of(self, index: int) -> tuple[str, range]:
        """The head that a training sample is for, and all of its samples. A batch has one head."""
        return "", range(len(self.train))

    def scores(self, metrics: Mapping[str, float]) -> Mapping[str, float]:
        """From validation metrics, what picks the best model (""), and any head's. Low is good."""
        return {"": metrics.get("loss", math.nan)}

    def plan(self, config: TrainConfig, epochs: float) -> None:
        """Told before the first step, and on a resume, how long the whole run is."""

    def piece_size(self, samples: Sequence[Any]) -> int | None:
        """How many of a batch's samples are best taken at a time."""
        return None

    def before_step(self, done: int) -> None:
        """Upkeep that depends on the weights, after `done` steps."""

    def is_doubtful(self, samples: Sequence[Any]) -> bool:
        """Asked at every step, so it must cost next to nothing."""
        return False

    def diagnose(self, sample: Any) -> Diagnosis | None:
        """Only what makes a sample certainly faulty."""
        return None

    def describe(self) -> dict[str, Any]:
        """JSON from which the model can be built again. It is stored with the weights."""
        return {}

    def for_replay(self) -> dict[str, Any]:
        """What an incident's bundle needs beside `describe`, to build the task again."""
        return {}

    def pack(self, samples: Sequence[Any]) -> Any:
        """Samples as tensors and JSON, for an incident's bundle."""
        return self.collate(samples)

    def _review(self, data: Any, usable: np.ndarray, most: int) -> dict[str, Any]:
        """For the report: predictions for about `most` of the `usable` indices of `data`.

        One rank calls it alone, so it must make no collective call. See `engine/review.py`.
        """
        raise NotImplementedError

    def _errors_by_group(self, usable: np.ndarray, most: int) -> Groups:
        """As `_review`: on about `most` of the `usable` training samples, and as many others."""
        return {}

    def fingerprint(self) -> dict[str, str]:
        """Names for the data, each with a text that changes when that data does."""
        return {
            "training data": f"{len(self.train)} samples",
            "validation data": f"{len(self.valid)} samples",
        }

    def checksums(self) -> dict[str, str]:
        """For each file of the data, a hash of all its content. A resume must find the same."""
        return {}

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        pass

    @contextmanager
    def plain(self) -> Iterator[None]:
        before, self.fast, self.autocast = (self.fast, self.autocast), False, None
        try:
            yield
        finally:
            self.fast, self.autocast = before


def _batch_size(config: TrainConfig) -> int:
    if config.batch_size == "auto":
        return 32
    if not isinstance(config.batch_size, int):
        raise InputError(f"train.batch_size is {config.batch_size!r}. This task takes a number.")
    return config.batch_size
