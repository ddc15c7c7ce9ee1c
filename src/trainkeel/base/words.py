"""Numbers and names as they stand in a message."""

import re
from collections.abc import Iterable

#: Of our own models' metrics, by the first word of their name.
UNITS = {"energy": "eV/atom", "force": "eV/Å", "virial": "eV/atom", "stress": "eV/Å³"}
#: A fine-tune's metrics on the data that it replays have this before their names.
OLD = "old_"
_CONTROL_CODES = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]")


def printable(message: str) -> str:
    """Spell out the control codes that a message quotes from a file, as a terminal obeys them."""
    return _CONTROL_CODES.sub(lambda found: repr(found[0])[1:-1], message)


def counted(number: int, noun: str) -> str:
    """Write a number with its noun, such as "1 frame" or "1,200 frames"."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def listing(things: Iterable[object], most: int | None = 5) -> str:
    """Join the first few things with commas, and count the rest. With None, join all."""
    names = [str(thing) for thing in things]
    if most is None or len(names) <= most:
        return ", ".join(names)
    return f"{', '.join(names[:most])} and {len(names) - most:,} more"


def natural(name: str) -> list[str | int]:
    """Make a sort key that puts train-2 before train-10."""
    parts = re.split(r"([0-9]{1,18})", name)  # `int` refuses thousands of digits
    return [int(part) if place % 2 else part for place, part in enumerate(parts)]
