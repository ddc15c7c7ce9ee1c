"""The incidents so far, and the samples in quarantine."""

import math
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from trainkeel.base.console import log
from trainkeel.base.settings import Tree
from trainkeel.guard import messages
from trainkeel.guard.batch import GuardedBatch
from trainkeel.guard.buffers import random_state
from trainkeel.guard.config import GuardConfig
from trainkeel.guard.incidents import Action, Incident, IncidentFolder
from trainkeel.guard.runner import StepRunner
from trainkeel.guard.thresholds import LONGEST_OUTAGE


class IncidentLog:
    def __init__(self, runner: StepRunner, config: GuardConfig, out: Path | None) -> None:
        self.runner, self.config = runner, config
        self.folder = None if out is None else IncidentFolder(out, config.bundle_disk_mb * 2**20)
        self.incidents: list[Incident] = []
        #: Ids. Samples that have none are there by a hash, which only serves to count each once.
        self.quarantine: set[Any] = set()
        self.dropped_in_a_row = 0
        self.seen = 0
        #: When only watching, a broken state is reported once and not at every later step.
        self.is_muted = False

    @property
    def tries_to_repeat(self) -> int:
        """How often a non-finite step must fail again. After one flaky fault, far more often."""
        return 12 if any(incident.verdict == "transient" for incident in self.incidents) else 3

    @property
    def tries_to_trace(self) -> int:
        """A flaky fault that has come back gets a few long hunts for its operation."""
        flaky = [i.operation for i in self.incidents if i.verdict == "transient"]
        return 30 if 0 < len(flaky) <= 5 and not any(flaky) else 1

    def admit(self, batch: GuardedBatch) -> GuardedBatch | None:
        """Count a new batch, and give what is left of it without quarantined samples."""
        self.seen += len(batch)
        return self.without_quarantined(batch)

    def without_quarantined(self, batch: GuardedBatch) -> GuardedBatch | None:
        if not self.quarantine or batch.ids is None or self.quarantine.isdisjoint(batch.ids):
            return batch
        rest = [i for i, name in enumerate(batch.ids) if name not in self.quarantine]
        return batch.take(rest) if rest and batch.divisible else None

    def set_aside(
        self, batch: GuardedBatch, culprits: list[int], exempt: Iterable[Any] = ()
    ) -> str | None:
        """Quarantine the culprits, or with none count a dropped batch.

        Args:
            exempt: The samples that do not count towards `guard.quarantine`.

        Returns:
            The reason to give up instead, if that would pass a limit.
        """
        if not culprits:
            self.dropped_in_a_row += 1
            is_endless = self.dropped_in_a_row > LONGEST_OUTAGE
            return f"{self.dropped_in_a_row} batches in a row are bad" if is_endless else None
        aside = self.quarantine | {batch.identity(i) for i in culprits}
        # If the size of the set is unknown, the share is of the samples seen so far.
        cap = math.ceil(self.config.quarantine * (batch.population or self.seen))
        cap = max(cap, 8) if cap and batch.population is None else cap
        if (count := len(aside.difference(exempt))) > cap:
            return f"{count} samples are bad, and guard.quarantine allows {cap}"
        self.quarantine = aside
        return None

    def record(
        self, incident: Incident, batch: GuardedBatch, action: Action, **details: object
    ) -> str:
        """Record an incident and return its headline.

        Call it before acting, while the model is as it was when the step began.
        """
        incident.action = action
        incident.note(**details)
        headline = messages.headline(incident)
        # A watched sample is never set aside, and one report of it is enough.
        is_watched = action == "none" and batch.ids is not None and bool(incident.samples)
        if is_watched and any(incident.samples == other.samples for other in self.incidents):
            return headline
        self.incidents.append(incident)
        # The main rank needs the samples of the others, which have no folder.
        contents = batch.contents() if self.folder or self.runner.ranks.size > 1 else {}
        if self.folder:
            model = self.runner.model
            state = {"weights": model.state_dict(), "random": random_state(model)}
            bundle = state | {"guard": self.config.model_dump()} | contents
            self.folder.write(len(self.incidents), incident, bundle)
        if action != "give_up":
            log.warning("%s", headline)
        return headline

    def state_dict(self) -> Tree:
        return {
            "incidents": [incident.to_dict() for incident in self.incidents],
            "quarantine": sorted(self.quarantine, key=repr),
            "counts": (self.dropped_in_a_row, self.seen, self.is_muted),
        }

    def load_state_dict(self, state: Tree) -> None:
        self.incidents[:] = [Incident.from_dict(record) for record in state["incidents"]]
        self.quarantine = set(state["quarantine"])
        self.dropped_in_a_row, self.seen, self.is_muted = state["counts"]
        if self.folder:
            self.folder.truncate(len(self.incidents))
