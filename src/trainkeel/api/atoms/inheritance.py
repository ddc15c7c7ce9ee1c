"""The settings that a fine-tune takes over from the model that it starts from."""

from dataclasses import replace
from typing import Any

from trainkeel.base.findings import Finding
from trainkeel.base.record import Record


def inherited(record: Record) -> dict[str, Any]:
    """Give how the start's data was read and split, by dotted key. A value may be a section."""
    return {f"data.{key}": value for key, value in record.data.items()}


def with_cure(finding: Finding, record: Record) -> Finding:
    """If new data lacks an inherited key that the model can do without, offer to drop it."""
    optional = record.data.get("keys", {}).keys() - {"targets", "state", "fidelity"}
    for key in (f"data.keys.{name}" for name in optional):
        if finding.code == "missing-key" and f"({key})" in finding.message:
            return replace(finding, cure={key: None})
    return finding
