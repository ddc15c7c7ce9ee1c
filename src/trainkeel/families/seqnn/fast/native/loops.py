"""The library that loops.c becomes."""

from pathlib import Path

from torch import Tensor

from trainkeel.kernels.library import GROUP, Library

#: The number of bases that one table of the look-up covers, and the rows of such a table.
WORD = 4
WORDS = 5**WORD

_LIBRARY = Library(Path(__file__).with_suffix(".c"), GROUP=GROUP, WORD=WORD, WORDS=WORDS)
run = _LIBRARY.run


def can_take(x: Tensor) -> bool:
    """Tell whether the loops can compute with `x`."""
    return x.numel() > 0 and _LIBRARY.can_take(x)
