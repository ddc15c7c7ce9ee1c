"""Numbers and names as they stand in a message."""

import re
from collections.abc import Iterable

#: Of our own models' metrics, by the first word of their name.
UNITS = {"energy": "eV/atom", "force": "eV/Å", "virial": "eV/atom", "stress": "eV/Å³"}


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def listing(things: Iterable[object], most: int = 5) -> str:
    names = [str(thing) for thing in things]
    return ", ".join(names[:most]) + (f" and {len(names) - most:,} more" if names[most:] else "")


def natural(name: str) -> list[str | int]:
    """A sort key that puts train-2 before train-10."""
    parts = re.split(r"([0-9]{1,18})", name)  # `int` refuses thousands of digits
    return [int(part) if place % 2 else part for place, part in enumerate(parts)]
