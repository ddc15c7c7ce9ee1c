"""Sums over windows that compare each track with the model's, in place and out of place."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from trainkeel.engine.audit import Deadline
from trainkeel.engine.loader import Dataset, read
from trainkeel.genome import metrics
from trainkeel.genome.model import TrackModel
from trainkeel.genome.tracks import Tracks
from trainkeel.genome.windows import Window

#: A track is compared with the model's, moved by up to so many bins either way.
MAX_LAG = 4
#: So many windows give each r to about two digits. In any others only the chromosome is looked at.
_WINDOWS_FOR_R = 256
_BATCH_BASES = 2**16


class Tallies:
    """One head's sums.

    Attributes:
        by_lag: The `moments` of each track against the model's, moved by so many bins.
        crossed: The same against the model's other strand.
        signature: Sums of each track's values that only a copy of it shares, (2, tracks).
        by_chromosome: The number of windows, and the sums of the labels and of the predictions.
    """

    def __init__(self, tracks: Tracks) -> None:
        self.tracks, self.windows_for_r = tracks, 0
        self.by_lag: dict[int, Tensor] = defaultdict(lambda: torch.zeros((), dtype=torch.float64))
        self.crossed = self.signature = torch.zeros((), dtype=torch.float64)
        self.by_chromosome: dict[str, np.ndarray] = defaultdict(lambda: np.zeros((3, len(tracks))))

    def add(self, windows: Sequence[Window], predicted: Tensor, is_for_r: bool) -> None:
        """Add a batch, whose predictions are (batch, bins, tracks)."""
        labels = torch.from_numpy(np.array([window.targets for window in windows]))
        labels = labels.to(predicted.device).float().nan_to_num(posinf=0, neginf=0)
        totals = torch.stack([labels.sum(dim=1), predicted.sum(dim=1)], dim=1).numpy(force=True)
        for window, own in zip(windows, totals, strict=True):
            if window.interval:
                self.by_chromosome[window.interval.chromosome] += [np.ones_like(own[0]), *own]
        if not is_for_r or self.windows_for_r >= _WINDOWS_FOR_R:
            return
        self.windows_for_r += len(windows)
        reach = min(MAX_LAG, labels.shape[1] // 8)
        inner = labels[:, reach : labels.shape[1] - reach]
        for lag in range(-reach, reach + 1):
            moved = predicted[:, reach - lag : labels.shape[1] - reach - lag]
            self.by_lag[lag] = self.by_lag[lag] + metrics.moments(moved, inner).cpu()
        pairs = list(self.tracks.strand_pair or range(len(self.tracks)))
        self.crossed = self.crossed + metrics.moments(predicted[..., pairs], labels).cpu()
        positions = torch.arange(1.0, labels.shape[1] + 1, device=labels.device)[:, None].sqrt()
        sums = [(labels * positions).double().sum(dim=(0, 1)), labels.double().square().sum((0, 1))]
        self.signature = self.signature + torch.stack(sums).cpu()


class Sweep(NamedTuple):
    """Some windows of one head, and the model that is to predict them."""

    model: TrackModel
    head: int
    windows: Dataset[Window]
    #: Whether they count for the correlations. Windows that were learnt by heart would flatter.
    is_for_r: bool
    tallies: Tallies


def sweeps_of(
    model: TrackModel, head: int, train: Dataset[Window], unseen: Dataset[Window], tallies: Tallies
) -> list[Sweep]:
    """Take the correlations from the unseen windows, or from the others if there are none."""
    parts = (unseen, True), (train, not len(unseen))
    return [Sweep(model, head, windows, is_for_r, tallies) for windows, is_for_r in parts]


@torch.no_grad()
def run(sweeps: Iterable[Sweep], deadline: Deadline) -> None:
    """Predict every window once, and add it to its tallies."""
    batches = []
    for sweep in sweeps:
        count = -(-len(sweep.windows) // max(1, _BATCH_BASES // sweep.model.config.seq_length))
        # Each batch is spread over the genome, since only the first ones may count for r.
        batches += [(sweep, range(first, len(sweep.windows), count)) for first in range(count)]
    for (model, head, data, is_for_r, tallies), indices in deadline.paced(batches):
        windows = [read(data, i) for i in indices]
        bases = torch.from_numpy(np.array([window.bases for window in windows]))
        model.fast = True
        tallies.add(windows, model(bases.to(next(model.parameters()).device), head), is_for_r)
