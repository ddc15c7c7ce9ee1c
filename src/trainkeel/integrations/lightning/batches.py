"""Lightning's batches as the guard's work."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any

from torch import Tensor

from trainkeel.base.findings import Origin
from trainkeel.base.ranks import Ranks
from trainkeel.base.tensorfile import map_tensors
from trainkeel.guard.spread_work import Place, SpreadWork
from trainkeel.guard.user_work import Select, UserWork, cut, rows_of
from trainkeel.guard.work import Loss

#: The only key of a batch that stands for the data set's samples at these indices.
INDICES = "trainkeel.indices"


@dataclass
class Part(UserWork):
    """One batch of the loader. Unless it is plain rows, its indices stand in for it."""

    fetch: Any = None

    @classmethod
    def make(
        cls,
        loss_fn: Callable[[Any, int], Any],
        batch: Any,
        ids: Any,
        select: Select | None,
        indices: list[Any] | None,
        fetch: Callable[[list[Any]], Any],
    ) -> "Part":
        batch = map_tensors(lambda tensor: tensor, batch)  # `batch.pop("labels")` is common
        if indices and not select and not (is_plain(batch) and rows_of(batch) == len(indices)):
            batch = {INDICES: indices}
        part: Any = cls.of(loss_fn, batch, ids, select, False, "")  # type: ignore[arg-type]
        return replace(part, fetch=fetch, select=_pick if _stands_in(batch) else part.select)

    def real(self) -> Any:
        """The batch as `training_step` takes it."""
        if _stands_in(self.batch):
            return self.fetch(self.batch[INDICES])
        return map_tensors(lambda tensor: tensor, self.batch)

    def loss(self, positions: Sequence[int] | None = None) -> Loss:
        assert positions is None  # a window cuts its parts first
        value = self.loss_fn(self.real(), len(self))  # type: ignore[call-arg]
        return Loss(value, value)

    def recall(self, kept: Any) -> UserWork:
        part = super().recall(kept)
        return replace(part, select=_pick) if _stands_in(part.batch) else part

    def sample(self, position: int) -> Any:
        part: Any = self.take([position])
        return _opened(part.real())


@dataclass
class Window(SpreadWork):
    """All that makes one update: every accumulated batch of every rank."""

    population: int | None = None

    @classmethod
    def over(cls, ranks: Ranks, own: Sequence[Part], population: int | None) -> "Window":
        by_rank = ranks.gather([(len(part), part.ids, part.divisible) for part in own])
        in_order = [outline for turn in zip(*by_rank, strict=True) for outline in turn]
        sizes, ids, divisible = zip(*in_order, strict=True)
        places = [Place(n, i) for n, size in enumerate(sizes) for i in range(size)]
        names = None if None in ids else [name for some in ids for name in some]
        parts: dict[int, UserWork] = {n * ranks.size + ranks.rank: p for n, p in enumerate(own)}
        # No wrapper: a replay calls the module itself, which leaves DDP's reducer asleep.
        return cls(ranks, [], own[-1], parts, places, names, all(divisible), "", population)

    def pieces(self, positions: list[int], size: int) -> list[list[int]]:
        return [list(same) for _, same in groupby(positions, lambda i: self.places[i].part)]

    def origin(self, position: int) -> Origin:
        if self.ids is None and len(self.parts) * self.ranks.size == 1:
            return Origin(None, self.places[position].position)
        return super().origin(position)


def is_plain(node: Any) -> bool:
    """Whether `torch.load` takes it with `weights_only`."""
    if type(node) is dict:
        return all(map(is_plain, node.items()))
    if type(node) in (list, tuple):
        return all(map(is_plain, node))
    return node is None or type(node) in (Tensor, str, int, float, bool)


def _stands_in(batch: Any) -> bool:
    return type(batch) is dict and INDICES in batch


def _pick(batch: Any, positions: list[int]) -> Any:
    if _stands_in(batch):
        return {INDICES: [batch[INDICES][i] for i in positions]}
    return cut(batch, positions)


def _opened(node: Any) -> Any:
    """With the tensors of graphs in sight."""
    if isinstance(node, list | tuple):
        return [_opened(item) for item in node]
    if isinstance(node, Mapping):
        return {key: _opened(item) for key, item in node.items()}
    return node.to_dict() if hasattr(node, "to_dict") else node
