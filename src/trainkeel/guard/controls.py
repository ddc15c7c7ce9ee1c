"""Samples that are known to be healthy, to compare suspects with."""

from collections.abc import Mapping
from typing import Any

from trainkeel.guard.work import Work, is_whole

COUNT = 8
#: Samples in each control: enough for batch norm, and few enough to keep and to replay.
SIZE = 4
#: Once there are enough, one is replaced this often; and the whole batch that is kept, this often.
EVERY, WHOLE_EVERY = 8, 64


def excerpt(work: Work) -> Work:
    return work.take(range(min(SIZE, len(work)))) if work.divisible else work


class Controls:
    def __init__(self) -> None:
        self._kept: dict[str, list[Any]] = {}
        #: One batch at full size, for an operation that fails only on large shapes.
        self._whole: dict[str, Any] = {}

    def add(self, step: int, work: Work) -> None:
        """Offer a batch that raised no alarm."""
        kept = self._kept.setdefault(work.head, [])
        if len(kept) < COUNT or step % EVERY == 0:
            kept[:] = [*kept[1 - COUNT :], excerpt(work).keep()]
        if work.head not in self._whole or step % WHOLE_EVERY == 0:
            self._whole[work.head] = work.keep()

    def like(self, work: Work) -> list[Work]:
        """Controls for `work`, with none of its own samples."""
        own = set(work.ids or ())
        recalled = [work.recall(kept) for kept in self._kept.get(work.head, [])]
        controls = [control for control in recalled if own.isdisjoint(control.ids or ())]
        # A loop that sees the same samples at every step has no others.
        return controls + work.peers(COUNT - len(controls)) or recalled

    def whole_like(self, work: Work) -> Work | None:
        return work.recall(self._whole[work.head]) if work.head in self._whole else None

    def state_dict(self) -> dict[str, Any]:
        kept = {head: list(filter(is_whole, batches)) for head, batches in self._kept.items()}
        whole = {head: batch for head, batch in self._whole.items() if is_whole(batch)}
        return {"kept": kept, "whole": whole}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._kept = {head: list(batches) for head, batches in state["kept"].items()}
        self._whole = dict(state["whole"])
