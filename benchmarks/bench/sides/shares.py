"""What takes the time of our steps."""

import time
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch.autograd.profiler_util import FunctionEvent as Event

from trainkeel.kernels.library import Library

PRODUCTS, ELEMENTWISE, INDEXING = "PyTorch's products", "Elementwise", "Gather and scatter"
COPIES, COMPILED, OPTIMIZER = "Copies and views", "Our C loops", "Optimizer"
REST = "Python and autograd"

_PRODUCTS = ("mm", "mv", "dot", "linear", "matmul", "conv")
_INDEXING = ("index", "gather", "scatter", "embedding", "segment", "take", "repeat_interleave")
_COPIES = {
    *("copy", "clone", "contiguous", "to", "cat", "stack", "pad", "constant_pad_nd", "flip"),
    *("empty", "empty_like", "empty_strided", "new_empty", "zeros", "zeros_like", "new_zeros"),
    *("zero", "fill", "view", "view_as", "unsafe_view", "reshape", "flatten", "unflatten", "t"),
    *("transpose", "permute", "expand", "squeeze", "unsqueeze", "as_strided", "detach", "alias"),
    *("slice", "select", "narrow", "split", "split_with_sizes", "chunk", "unbind", "numpy_T", "mT"),
    *("slice_backward", "select_backward", "to_copy"),
}


class Profile:
    """Of `steps` whole steps. Its figures are for one."""

    def __init__(self, steps: int) -> None:
        self.steps = steps

    def start(self) -> None:
        plain = Library.run

        def run(*arguments: Any) -> int:  # the profiler cannot see into our C loops
            with torch.profiler.record_function(COMPILED):
                return plain(*arguments)

        Library.run = run
        self._profiler = torch.profiler.profile()
        self._profiler.start()
        self._started = time.perf_counter()

    def stop(self) -> None:
        self._wall = time.perf_counter() - self._started
        self._profiler.stop()

    def seconds(self) -> dict[str, float]:
        kinds = dict.fromkeys([COMPILED, PRODUCTS, ELEMENTWISE, INDEXING, COPIES, OPTIMIZER], 0.0)
        roots = (event for event in self._profiler.events() if event.cpu_parent is None)
        for kind, microseconds in _split(roots):
            kinds[kind] += microseconds / 1e6
        kinds[REST] = self._wall - sum(kinds.values())
        return {kind: seconds / self.steps for kind, seconds in kinds.items()}


def _split(events: Iterable[Event]) -> Iterator[tuple[str, float]]:
    """An operation counts whole, with those that it calls."""
    for event in events:
        if kind := _kind(event.name):
            yield kind, event.cpu_time_total
        else:
            yield from _split(event.cpu_children)


def _kind(event: str) -> str | None:
    if event == COMPILED:
        return COMPILED
    if event.startswith("Optimizer."):
        return OPTIMIZER
    if not event.startswith(("aten::", "mkldnn::")):
        return None
    name = event.partition("::")[2].strip("_")
    for kind, words in ((PRODUCTS, _PRODUCTS), (INDEXING, _INDEXING)):
        if any(word in name for word in words):
            return kind
    return COPIES if name in _COPIES else ELEMENTWISE
