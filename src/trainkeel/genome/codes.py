"""Every finding about genome data, with its severity. docs/genome-data.md lists them."""

from collections.abc import Iterable
from typing import Literal

from trainkeel.base.findings import Finding, Origin

CODES: dict[str, Literal["error", "warning"]] = {
    "record-corrupt": "error",
    "record-count": "error",
    "track-count": "error",
    "strand-pair": "error",
    "chromosome-absent": "error",
    "interval-past-end": "error",
    "target-not-finite": "error",
    "target-negative": "error",
    "target-above-one": "error",
    "shape-mismatch": "error",
    "split-empty": "error",
    "tracks-unnamed": "warning",
    "strand-pair-inferred": "warning",
    "intervals-unmatched": "warning",
    "interval-length": "warning",
    "chromosome-length": "warning",
    "tiles-left-out": "warning",
    "target-saturated": "warning",
    "track-constant": "warning",
    "bases-unknown": "warning",
    "split-overlap": "warning",
    "split-leak": "warning",
}


def finding(code: str, message: str, place: Origin | str | None = None) -> Finding:
    """`place` is a sample, a file, or None for the whole set."""
    if isinstance(place, Origin):
        return Finding(code, CODES[code], message, place.file, place.index)
    return Finding(code, CODES[code], message, place)


def listing(things: Iterable[object], most: int = 5) -> str:
    names = [str(thing) for thing in things]
    return ", ".join(names[:most]) + (f" and {len(names) - most:,} more" if names[most:] else "")


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
