"""A `DataLoader` that tells which samples it gave, so that any batch can be named and cut."""

from collections import deque
from collections.abc import Iterator, Sequence, Sized
from copy import copy
from typing import Any

from torch.utils.data import DataLoader, IterableDataset, Subset


class TellingLoader(DataLoader):
    """Draws the same batches, and the same random numbers, as the loader that it is made of."""

    #: The indices of the batch that was given last.
    latest: list[Any]
    batch_sampler: Any

    @classmethod
    def of(cls, loader: Any) -> Any:
        """A telling copy. A loader whose batches cannot be matched with indices stays as it is."""
        if not (
            type(loader).__iter__ is DataLoader.__iter__
            and not isinstance(loader.dataset, IterableDataset)
            and isinstance(loader.batch_sampler, Sized)  # or Lightning reads one batch ahead
            and loader.in_order
        ):
            return loader
        twin = copy(loader)
        twin.__class__ = type(type(loader).__name__, (cls, type(loader)), {})
        vars(twin).update(batch_sampler=_Tap(loader.batch_sampler), _iterator=None)
        return twin

    def __iter__(self) -> Any:
        batches: Any = super().__iter__()
        # On the iterator, as persistent workers use a single one for every epoch.
        batches.drawn = self.batch_sampler.drawn
        return self._telling(batches)

    def _telling(self, batches: Any) -> Iterator[Any]:
        for batch in batches:
            self.latest = batches.drawn.popleft()
            yield batch

    def fetch(self, indices: Sequence[Any]) -> Any:
        if several := getattr(self.dataset, "__getitems__", None):
            return self.collate_fn(several(list(indices)))
        return self.collate_fn([self.dataset[i] for i in indices])

    def ids(self, indices: Sequence[Any]) -> list[Any]:
        """Indices in the whole data set, also where the loader has one part of a split."""
        dataset = self.dataset
        while isinstance(dataset, Subset):
            indices, dataset = [dataset.indices[i] for i in indices], dataset.dataset
        return list(indices)


class _Tap:
    """A batch sampler that notes what it draws. Workers may be several batches ahead."""

    def __init__(self, inner: Any) -> None:
        self.inner = inner
        self.drawn: deque[list[Any]] = deque()

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "inner"), name)

    def __len__(self) -> int:
        return len(self.inner)

    def __iter__(self) -> Iterator[Any]:
        drawn = self.drawn = deque()

        def noted(indices: Any) -> Any:
            drawn.append([i.item() if hasattr(i, "item") else i for i in indices])
            return indices

        return map(noted, self.inner)
