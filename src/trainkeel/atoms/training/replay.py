"""Fine-tuning a potential with some older data in each batch, so that it forgets less."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from trainkeel.atoms.structures import Frame, Structures
from trainkeel.atoms.training import losses, report_data
from trainkeel.atoms.training.potential_task import PotentialTask
from trainkeel.base.migrations import stamp
from trainkeel.base.settings import Tree
from trainkeel.base.words import OLD
from trainkeel.engine.config import TrainConfig
from trainkeel.engine.figures import ReportData
from trainkeel.engine.sampler import MixedSampler, Sampler, packed
from trainkeel.engine.task import Tally

_VALID_ATOMS = 256  # in a batch


@dataclass(frozen=True)
class Replay:
    """The older frames that a run trains on, and those on which it measures what is forgotten.

    A run keeps them in its folder, as a resume has no starting model to label them again.
    """

    train: Structures = field(default_factory=partial(Structures, ()))
    valid: Structures = field(default_factory=partial(Structures, ()))

    def text(self) -> str:
        """Write the text of `replay.json`, which holds every number exactly."""
        parts = {part: [frame.to_dict() for frame in frames] for part, frames in vars(self).items()}
        return json.dumps(stamp("replay") | parts, default=np.ndarray.tolist) + "\n"

    @classmethod
    def of(cls, content: Tree) -> Self:
        """Rebuild it from the content of that file."""
        return cls(*(Structures(map(Frame.from_dict, content[p])) for p in ("train", "valid")))


class ReplayTask(PotentialTask):
    """Adds older frames to each batch and to the validation.

    The loss covers both kinds, so the best model is the best at both. The errors are of the new
    frames, and those of the old ones have names that start with `old_`.
    """

    def __init__(self, replay: Replay, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._replay = replay
        self._old = {frame.origin for frame in replay.train + replay.valid}
        self.train, self.valid = self.train + replay.train, self.valid + replay.valid

    def _sampler(self, config: TrainConfig) -> Sampler:
        sampler, share = super()._sampler(config), self._data.replay.share
        if not self._replay.train:
            return sampler
        old = range(len(self.train) - len(self._replay.train), len(self.train))
        size = np.mean([len(sampler[step]) for step in range(min(sampler.epoch, 100))])
        return MixedSampler(sampler, old, float(size) * share / (1 - share), config.seed)

    def _valid_batches(self, config: TrainConfig) -> list[list[int]]:
        old = np.arange(len(self.valid) - len(self._replay.valid), len(self.valid))
        return super()._valid_batches(config) + packed(old, self.valid.sizes, _VALID_ATOMS)

    def collate(self, samples: Sequence[Frame]) -> tuple[Any, Tensor]:  # type: ignore[override]
        is_old = torch.tensor([frame.origin in self._old for frame in samples])
        return super().collate(samples), is_old

    def loss(self, batch: tuple[Any, Tensor]) -> dict[str, Tensor | Tally]:  # type: ignore[override]
        sums, is_old = super().loss(batch[0]), batch[1]
        for name, term in list(sums.items()):
            if name not in losses.TERMS and isinstance(term, Tensor):
                sums[name], sums[OLD + name] = term.where(~is_old, 0), term.where(is_old, 0)
        return sums

    def counts(self, samples: Sequence[Frame]) -> dict[str, float]:
        new = losses.counts([frame for frame in samples if frame.origin not in self._old])
        old = losses.counts([frame for frame in samples if frame.origin in self._old])
        terms = {name: new[name] + old[name] for name in losses.TERMS}
        return new | {OLD + name: count for name, count in old.items()} | terms

    def metrics(self, means: Mapping[str, float]) -> dict[str, float]:
        old = {name.removeprefix(OLD): v for name, v in means.items() if name.startswith(OLD)}
        return losses.metrics(means) | {OLD + name: v for name, v in losses.metrics(old).items()}

    def report_data(self, trained: np.ndarray, max_samples: int) -> ReportData:
        """Show only the new frames, which would look unfitted beside the model's own labels."""
        train, valid = self._splits["training"].frames, self._splits.get("validation")
        held_out = valid.frames if valid else train.subset([])
        trained = trained[trained < len(train)]
        return report_data.build(self.model, train, trained, held_out, self._loss, max_samples)
