"""Samples that are known to be healthy, to compare suspects with."""

from collections.abc import Mapping
from typing import Any

from trainkeel.guard.history import History, Reading
from trainkeel.guard.work import Work

COUNT = 8
#: Samples in each control: enough for batch norm, and few enough to keep and to replay.
SIZE = 4
#: After the opening steps, a control is replaced this often.
EVERY = 8


class Controls:
    def __init__(self) -> None:
        self._kept: dict[str, list[Any]] = {}
        #: The first batches came with nothing to compare them to, and are judged again later.
        self.opening: list[dict[str, Any]] = []
        self.opening_over = False

    def add(self, step: int, work: Work) -> None:
        """Offer a batch that raised no alarm."""
        kept = self._kept.setdefault(work.head, [])
        if len(kept) < COUNT or step % EVERY == 0:
            excerpt = work.take(range(min(SIZE, len(work)))) if work.divisible else work
            kept[:] = [*kept[1 - COUNT :], excerpt.keep()]

    def add_opening(self, step: int, work: Work, reading: Reading) -> None:
        if not self.opening_over:
            self.opening.append({"step": step, "kept": work.keep(), "reading": tuple(reading)})

    @property
    def review_is_due(self) -> bool:
        finite = [Reading(*entry["reading"]).finite for entry in self.opening]
        return sum(finite) >= COUNT or (any(finite) and not all(finite))

    def doubtful_openers(self, history: History) -> list[dict[str, Any]]:
        """Those that were withheld, and at the end of the opening those that stand out."""
        readings = [Reading(*entry["reading"]) for entry in self.opening]
        complete = sum(reading.finite for reading in readings) >= COUNT
        return [
            entry
            for entry, reading in zip(self.opening, readings, strict=True)
            if not reading.finite or (complete and history.times(reading.loss, history.level) > 100)
        ]

    def for_opener(self, entry: dict[str, Any], work: Work) -> list[Work]:
        others = [e for e in self.opening if e is not entry and Reading(*e["reading"]).finite]
        controls = [work, *(work.recall(other["kept"]) for other in others)]
        return controls + work.peers(COUNT - len(controls))

    def after_review(self, restarted: bool) -> None:
        self.opening = [entry for entry in self.opening if Reading(*entry["reading"]).finite]
        self.opening_over |= len(self.opening) >= COUNT
        if restarted or self.opening_over:
            self.opening = []
        if restarted:
            self._kept.clear()

    def like(self, work: Work) -> list[Work]:
        """Controls for `work`, with none of its own samples."""
        own = set(work.ids or ())
        recalled = [work.recall(kept) for kept in self._kept.get(work.head, [])]
        controls = [control for control in recalled if own.isdisjoint(control.ids or ())]
        # A loop that sees the same samples at every step has no others.
        return controls + work.peers(COUNT - len(controls)) or recalled

    def state_dict(self) -> dict[str, Any]:
        kept = {head: list(batches) for head, batches in self._kept.items()}
        return {"kept": kept, "opening": list(self.opening), "opening_over": self.opening_over}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._kept = {head: list(batches) for head, batches in state["kept"].items()}
        self.opening, self.opening_over = list(state["opening"]), state["opening_over"]
