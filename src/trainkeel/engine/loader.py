"""Reading samples ahead of the step. The order is the sampler's, so workers change no result."""

from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Self

from trainkeel.engine.sampler import Sampler

_AHEAD = 2  # batches


class Loader:
    """`loader[n]` is the samples of the n-th of `count` batches. Workers are threads."""

    def __init__(
        self, data: Any, batches: Sampler | Sequence[Sequence[int]], count: int, workers: int
    ) -> None:
        self._data, self._batches, self._count = data, batches, count
        self._workers = workers
        self._pool: ThreadPoolExecutor | None = None
        self._coming: dict[int, list[Future]] = {}

    def __getitem__(self, number: int) -> list[Any]:
        if self._pool is None:
            return [self._data[i] for i in self._batches[number]]
        for n in range(number, min(number + _AHEAD + 1, self._count)):
            if n not in self._coming:
                read = self._data.__getitem__
                self._coming[n] = [self._pool.submit(read, i) for i in self._batches[n]]
        return [future.result() for future in self._coming.pop(number)]

    def __enter__(self) -> Self:
        if self._workers:
            self._pool, self._coming = ThreadPoolExecutor(self._workers, "trainkeel-loader"), {}
        return self

    def __exit__(self, *_: object) -> None:
        if self._pool:
            self._pool.shutdown(cancel_futures=True)
