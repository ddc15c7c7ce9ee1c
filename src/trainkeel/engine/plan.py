"""What a config comes to for one task: its batches, its length and its schedule."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache, partial
from typing import Any

from trainkeel.base.errors import InputError
from trainkeel.engine.config import EngineConfig
from trainkeel.engine.sampler import JoinedSampler, Sampler, balance_batch, spread
from trainkeel.guard.thresholds import PATIENCE
from trainkeel.optim.build import build_schedule

DEFAULT_STEPS = 10_000
#: In fewer steps a model learns too little for a second opinion on a label.
_FEWEST_STEPS_TO_WEIGH = 20


class Plan:
    """The batches of a run, when it validates and when it ends. `Task.plan` makes one.

    Args:
        config: The run's settings.
        sampler: The training batches.
        valid_batches: Every validation batch, as indices into the data.
        heads: The training samples of each head, if the model has any. A batch has one head.
        cost: Gives a training sample's cost in any unit, to balance a batch over the ranks.
        piece_size: Gives how many of a batch's samples are fastest in one pass, or None for all.
        monitor: For the run's best model, named "", and for any head's, the validation metrics
            and their factors whose sum it minimizes. By default it is the loss.
    """

    def __init__(
        self,
        config: EngineConfig,
        sampler: Sampler,
        valid_batches: Sequence[list[int]],
        *,
        heads: Mapping[str, range] = {},
        cost: Callable[[int], float] = lambda index: 1,
        piece_size: Callable[[Sequence[Any]], int | None] = lambda samples: None,
        monitor: Mapping[str, Mapping[str, float]] = {"": {"loss": 1}},
    ) -> None:
        train = config.train
        assert isinstance(train.batches_joined, int)
        if train.batches_joined > 1:
            if sum(len(samples) > 0 for samples in heads.values()) > 1:
                raise InputError("train.batches_joined would mix the heads. Raise the batch size.")
            sampler = JoinedSampler(sampler, train.batches_joined)
        if not valid_batches and (train.patience or config.schedule.name == "plateau"):
            raise InputError(
                "train.patience and the plateau schedule need validation data. Give --valid, or "
                "set train.patience=null and schedule.name=cosine."
            )
        self.config, self.sampler = config, sampler
        self.valid_batches = spread(valid_batches, train.valid_batches)
        self.heads, self.piece_size, self._monitor = heads, piece_size, monitor
        #: `balance_batch` for a tuple of ids and a world size. The loader and the step both ask.
        self.shares = lru_cache(maxsize=16)(partial(balance_batch, cost=cost))

        epoch = sampler.epoch
        self.steps = train.steps or math.ceil((train.epochs or 0) * epoch) or DEFAULT_STEPS
        self.epochs = self.steps / epoch
        every = train.validate_every or epoch * math.ceil(100 / epoch)
        self.validate_every = epoch if every == "epoch" else every
        self.schedule = build_schedule(config.schedule, config.optimizer.lr, self.steps, epoch)
        # A rollback loses an interval and the patience, which must be a small part of a short run.
        self.guard_patience = min(PATIENCE, max(self.steps // 8, 16))
        self.snapshot_every = min(config.guard.snapshot_every, max(self.steps // 12, 10))
        self._min_steps = max(train.min_steps, train.min_epochs * epoch)
        self._patience = train.patience or math.inf

    def scores(self, metrics: Mapping[str, float]) -> dict[str, float]:
        """Score a validation, for the run and for each head that had samples. Low is good."""
        return {
            name: sum(factor * metrics.get(key, math.nan) for key, factor in factors.items())
            for name, factors in self._monitor.items()
            if not name or factors.keys() <= metrics.keys()
        }

    def weighs_labels_at(self, step: int) -> bool:
        """Tell whether the labels are weighed after this step: each epoch, and ever more seldom."""
        rounds, rest = divmod(step, max(self.sampler.epoch, _FEWEST_STEPS_TO_WEIGH))
        return not rest and rounds % 2 ** (rounds // 16).bit_length() == 0

    def is_done(self, step: int, validations_since_best: int) -> bool:
        """Tell whether the run has taken all its steps, or has run out of patience."""
        stops_early = validations_since_best >= self._patience and step >= self._min_steps
        return step >= self.steps or stops_early
