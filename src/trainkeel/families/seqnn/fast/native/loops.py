"""The library that loops.c becomes."""

from collections.abc import Sequence
from pathlib import Path

from torch import Tensor

from trainkeel.kernels.library import GROUP, Field, Library

#: The number of bases that one table of the look-up covers, and the rows of such a table.
WORD = 4
WORDS = 5**WORD

_LIBRARY = Library(Path(__file__).with_suffix(".c"), GROUP=GROUP, WORD=WORD, WORDS=WORDS)


def run(name: str, *arguments: Field | Sequence[Field]) -> None:
    """Call one of the loops."""
    _LIBRARY.run(name, *arguments)


def can_take(x: Tensor) -> bool:
    """Tell whether the loops can compute with `x`."""
    return x.numel() > 0 and _LIBRARY.can_take(x)
