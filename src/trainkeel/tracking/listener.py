"""The caller's own function, which gets each record and can stop the run."""

from collections.abc import Callable
from typing import Any

import numpy as np

from trainkeel.tracking.entry import Entry

#: Takes a line of `metrics.jsonl` as a dict. It stops the run by returning True, or by raising.
OnRecord = Callable[[dict[str, Any]], object]


class Listener:
    """Calls `on_record`. An exception waits until the run has stopped with a checkpoint."""

    def __init__(self, on_record: OnRecord | None) -> None:
        self._on_record = on_record
        self._error: Exception | None = None
        #: What has asked the run to stop, if anything has.
        self.stop_cause: str | None = None

    def add(self, entry: Entry) -> None:
        """Pass a record on, unless the function has already asked to stop."""
        if not self._on_record or self.stop_cause:
            return
        try:
            answer = self._on_record(entry.as_record())
        except Exception as error:
            self._error, self.stop_cause = error, f"{type(error).__name__} in on_record"
            return
        if answer is True or answer is np.True_:  # not a count, as a file's `write` returns
            self.stop_cause = "on_record"

    def raise_any(self) -> None:
        """Raise what the function raised."""
        if self._error:
            raise self._error
