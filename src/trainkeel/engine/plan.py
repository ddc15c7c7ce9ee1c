"""What a config comes to for one task: its batches, its length and its schedule."""

import math

from trainkeel.base.errors import InputError
from trainkeel.engine.config import EngineConfig
from trainkeel.engine.sampler import JoinedSampler, spread
from trainkeel.engine.task import Task
from trainkeel.optim.build import build_schedule

DEFAULT_STEPS = 10_000


class Plan:
    def __init__(self, task: Task, config: EngineConfig) -> None:
        train = config.train
        if not len(task.train):
            raise InputError("the task has no training samples.")
        self.sampler = task.sampler(train)
        assert isinstance(train.batches_joined, int)
        if train.batches_joined > 1:
            if len(task.head_of(0)[1]) < len(task.train):
                raise InputError("train.batches_joined would mix the heads. Raise the batch size.")
            self.sampler = JoinedSampler(self.sampler, train.batches_joined)
        self.valid_batches = spread(task.valid_batches(train), train.valid_batches)
        if not self.valid_batches and (train.patience or config.schedule.name == "plateau"):
            raise InputError("train.patience and the plateau schedule need validation data.")
        epoch = self.sampler.epoch
        self.steps = train.steps or math.ceil((train.epochs or 0) * epoch) or DEFAULT_STEPS
        every = train.validate_every or epoch * math.ceil(100 / epoch)
        self.validate_every = epoch if every == "epoch" else every
        self.schedule = build_schedule(config.schedule, config.optimizer.lr, self.steps, epoch)
        # A rollback loses up to two intervals, which must stay a small part of a short run.
        self.snapshot_every = min(config.guard.snapshot_every, max(self.steps // 12, 10))
        self._min_steps = max(train.min_steps, train.min_epochs * epoch)
        self._patience = train.patience or math.inf

    def is_done(self, step: int, validations_since_best: int) -> bool:
        impatient = validations_since_best >= self._patience and step >= self._min_steps
        return step >= self.steps or impatient
