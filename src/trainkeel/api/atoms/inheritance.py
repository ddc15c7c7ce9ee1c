"""The settings that a fine-tune takes over from the model that it starts from."""

from typing import Any

from trainkeel.base.record import Record


def inherited(record: Record) -> dict[str, Any]:
    """Give how the start's data was read and split, by dotted key. A value may be a section."""
    return {f"data.{key}": value for key, value in record.data.items()}
