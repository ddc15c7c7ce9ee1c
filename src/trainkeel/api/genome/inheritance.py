"""The settings that a fine-tune takes over from the model that it starts from."""

from typing import Any

from trainkeel.base.record import Record


def inherited(record: Record) -> dict[str, Any]:
    """Give none. How data is read belongs to a head, which is only known from the data's tracks."""
    return {}
