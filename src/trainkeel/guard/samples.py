"""The record of each training sample: how it has fared, and whether it is turned down.

A task sums up each visit of a sample in a few numbers, its marks. Now and then it turns them into
a score for each label. The record knows nothing of what either means.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from trainkeel.base.ranks import Ranks
from trainkeel.base.settings import Tree
from trainkeel.guard.thresholds import FIRST_VISITS, RESIDUAL_WEIGHT, SUSPECT, TURNED_DOWN


class SampleRecord:
    """Marks, scores and weights, by the index of the sample. It stays empty in a user's loop."""

    def __init__(self) -> None:
        self.visits = np.zeros(0, np.int32)
        #: (n_samples, n_marks): over the last few visits, and over all of them.
        self._recent = self._mean = np.zeros((0, 0), np.float32)
        #: (n_samples, n_labels), from the last judgement.
        self._scores = np.zeros((0, 0), np.float32)
        #: The weight of each label, for the samples in which any is below 1.
        self.turned_down: dict[int, list[float]] = {}
        #: This rank's visits that are still on the device, each with its step.
        self._pending: list[tuple[int, Sequence[int], Tensor]] = []

    def note(self, step: int, ids: Sequence[int], marks: Tensor) -> None:
        """Note a visit of these samples, without waiting for the device."""
        self._pending.append((step, ids, marks))

    def settle(self, ranks: Ranks, n_samples: int) -> None:
        """Enter all ranks' visits in order, so that it does not matter when this is called."""
        pending, self._pending = self._pending, []
        own = []
        if pending:
            rows = torch.cat([marks for _, _, marks in pending]).numpy(force=True)
            pieces = np.split(rows, np.cumsum([len(ids) for _, ids, _ in pending])[:-1])
            own = [(step, ids, m) for (step, ids, _), m in zip(pending, pieces, strict=True)]
        visits = [visit for part in ranks.gather(own) for visit in part]
        if visits and not len(self.visits):
            self.visits = np.zeros(n_samples, np.int32)
            self._recent, self._mean = np.zeros((2, n_samples, visits[0][2].shape[1]), np.float32)
        with np.errstate(all="ignore"):
            for _, ids, marks in sorted(visits, key=lambda visit: visit[0]):
                self.visits[ids] += 1
                count = self.visits[ids, None]
                self._recent[ids] += (marks - self._recent[ids]) / count.clip(max=2)
                self._mean[ids] += (marks - self._mean[ids]) / count

    def marks(self) -> tuple[np.ndarray, np.ndarray]:
        """Give the recent marks and the mean ones. They are NaN until a few visits."""
        is_seen = self.visits[:, None] >= FIRST_VISITS
        return np.where(is_seen, self._recent, np.nan), np.where(is_seen, self._mean, np.nan)

    def judge(self, scores: np.ndarray) -> list[int]:
        """Turn down each label that is far out twice in a row, until it is no suspect any more.

        Returns:
            The samples that were not turned down before.
        """
        before = self._scores if self._scores.size else np.zeros_like(scores)
        self._scores = scores = scores.astype(np.float32)
        is_down = np.minimum(before, scores) >= TURNED_DOWN
        for index, weights in self.turned_down.items():
            is_down[index] |= (np.array(weights) < 1) & (scores[index] >= SUSPECT)
        # A squared loss grows as the square of the error, and so does a score.
        each = np.where(is_down, RESIDUAL_WEIGHT / np.square(scores.clip(SUSPECT, 1e6)), 1)
        known = self.turned_down.keys()
        self.turned_down = {i: each[i].tolist() for i in np.flatnonzero(is_down.any(1)).tolist()}
        return sorted(self.turned_down.keys() - known)

    def forget_visits(self) -> None:
        """Start anew after a rollback, as the marks are of weights that went wrong."""
        self._pending.clear()
        self.visits[:] = self._recent[:] = self._mean[:] = self._scores[:] = 0

    def state_dict(self) -> Tree:
        """Give what has been settled."""
        if not len(self.visits):
            return {}
        arrays = {"visits": self.visits, "recent": self._recent, "mean": self._mean}
        return arrays | {"scores": self._scores, "turned_down": list(self.turned_down.items())}

    def load_state_dict(self, state: Tree) -> None:
        if state:
            arrays = (np.array(state[key]) for key in ("visits", "recent", "mean", "scores"))
            self.visits, self._recent, self._mean, self._scores = arrays
            self.turned_down = dict(state["turned_down"])
