"""Arguments as Python's own numbers, which neither overflow nor round to float32."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from trainkeel.base.errors import InputError, suggest


def whole(name: str, value: Any, least: int = 0) -> int:
    """Any integer. A whole float passes too, as torch's optimizers count their steps in one."""
    number = _unwrap(value)
    if isinstance(number, float) and number.is_integer():
        number = int(number)
    if isinstance(number, bool) or not isinstance(number, int) or number < least:
        raise InputError(f"{name} is {value!r:.60}. It should be an integer, {least} or more.")
    return number


def count(name: str, value: Any) -> int:
    return whole(name, value, least=1)


def span(name: str, value: Any) -> float:
    """A number of steps that need not be whole, as half an epoch may not be."""
    number = positive(name, value)
    return count(name, value) if number.is_integer() else number


def rate(name: str, value: Any) -> float:
    return _real(name, value, lambda x: 0 <= x < math.inf, "a finite number, 0 or more")


def positive(name: str, value: Any) -> float:
    return _real(name, value, lambda x: 0 < x < math.inf, "a finite number above 0")


def share(name: str, value: Any) -> float:
    return _real(name, value, lambda x: 0 < x <= 1, "a number above 0 and at most 1")


def check_choice(name: str, value: object, known: Sequence[str]) -> None:
    if value not in known:
        raise InputError(f"{name} is {value!r:.60}. {suggest(str(value), known)}")


def convert(instance: object, **kinds: Callable[[str, Any], Any]) -> None:
    """Check and replace the named fields of a dataclass, which may be frozen."""
    for name, kind in kinds.items():
        value = kind(f"{type(instance).__name__}: {name}", getattr(instance, name))
        object.__setattr__(instance, name, value)


def _real(name: str, value: Any, fits: Callable[[float], bool], wanted: str) -> float:
    number = _unwrap(value)
    if isinstance(number, bool) or not isinstance(number, int | float) or not fits(number):
        raise InputError(f"{name} is {value!r:.60}. It should be {wanted}.")
    return float(number)


def _unwrap(value: Any) -> Any:
    one_element = hasattr(value, "item") and math.prod(value.shape) == 1
    return value.item() if one_element else value
