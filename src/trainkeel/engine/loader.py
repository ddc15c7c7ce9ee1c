"""Reading samples, ahead of the step if asked. Workers change no result."""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any, Self

from trainkeel.base.retries import with_retries

_AHEAD = 2  # batches


def read(data: Any, index: int) -> Any:
    return with_retries(partial(data.__getitem__, index))


class Samples(Sequence[Any]):
    """A batch's samples, each read when first needed: a rank needs few of the others'."""

    def __init__(self, data: Any, ids: Sequence[int], known: Mapping[int, Any] = {}) -> None:
        self._data, self._ids, self.known = data, ids, dict(known)

    def __len__(self) -> int:
        return len(self._ids)

    def __getitem__(self, position: Any) -> Any:
        if (index := self._ids[position]) not in self.known:
            self.known[index] = read(self._data, index)
        return self.known[index]


class Loader:
    """`loader[n]` is the samples of the n-th of `count` batches. Workers are threads."""

    def __init__(
        self,
        data: Any,
        batches: Callable[[int], Sequence[int]] | Sequence[Sequence[int]],
        count: int,
        workers: int,
    ) -> None:
        self._data, self._count, self._workers = data, count, workers
        self.ids = batches if callable(batches) else batches.__getitem__
        self._pool: ThreadPoolExecutor | None = None
        self._coming: dict[int, list[Future]] = {}

    def __getitem__(self, number: int) -> list[Any]:
        if self._pool is None:
            return [read(self._data, i) for i in self.ids(number)]
        for n in range(number, min(number + _AHEAD + 1, self._count)):
            if n not in self._coming:
                self._coming[n] = [self._pool.submit(read, self._data, i) for i in self.ids(n)]
        return [future.result() for future in self._coming.pop(number)]

    def __enter__(self) -> Self:
        if self._workers:
            self._pool, self._coming = ThreadPoolExecutor(self._workers, "trainkeel-loader"), {}
        return self

    def __exit__(self, *_: object) -> None:
        if self._pool:
            self._pool.shutdown(cancel_futures=True)
