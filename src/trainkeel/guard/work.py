"""A batch together with the way to its loss: all that the guard knows about a model's data."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from trainkeel.base.errors import InputError
from trainkeel.base.findings import Origin
from trainkeel.base.tensorfile import map_tensors, named_tensors


class Loss(NamedTuple):
    value: Tensor  # what is differentiated
    watched: Tensor  # the same with weights that do not change with the step
    outputs: Any = None


class Diagnosis(NamedTuple):
    """What is plainly wrong with a sample."""

    text: str
    atoms: Sequence[int] = ()


class Work(ABC):
    #: One for each sample, if they have any. Quarantine remembers a sample by its id.
    ids: Sequence[Any] | None
    #: The number of samples in the whole data set, if that is known.
    population: int | None = None
    #: Batches of one head share a history.
    head = ""
    divisible = True
    has_fast_path = False
    #: Whether a diagnosis convicts a sample even though its loss is finite.
    certain_diagnosis = False

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def loss(self, positions: Sequence[int] | None = None) -> Loss:
        """The batch's loss, or the part of it that these samples make."""

    @abstractmethod
    def take(self, positions: Sequence[int]) -> "Work":
        """Some of the samples, as a batch of their own."""

    @abstractmethod
    def keep(self) -> Any:
        """Plain data from which `recall` makes this batch again."""

    @abstractmethod
    def recall(self, kept: Any) -> "Work":
        """A kept batch, under the present loss."""

    @abstractmethod
    def origin(self, position: int) -> Origin: ...

    @abstractmethod
    def diagnose(self, position: int) -> Diagnosis | None: ...

    @abstractmethod
    def contents(self) -> dict[str, Any]:
        """What an incident's bundle needs to stand alone."""

    def peers(self, count: int) -> list["Work"]:
        """Other samples of the set, to serve as controls before any step has proved healthy."""
        return []

    def is_doubtful(self) -> bool:
        """Whether the inputs alone are so far out of range that the step deserves a replay."""
        return False

    def constant_loss(self) -> float | None:
        """The watched loss of a model that ignores its input."""
        return None

    def plain(self) -> AbstractContextManager:
        """While this is open, no fast path is used."""
        return nullcontext()


@dataclass
class UserWork(Work):
    """A batch from anyone's loop. `loss_fn` gives the mean over the samples it is handed."""

    loss_fn: Callable[[Any], Any]
    batch: Any
    ids: Sequence[Any] | None
    size: int
    select: Callable[[Any, list[int]], Any] | None
    divisible: bool = True
    #: Where each sample stood in the batch that the user gave.
    places: Sequence[int] | None = None

    @classmethod
    def of(
        cls,
        loss_fn: Callable[[Any], Any],
        batch: Any,
        ids: Any,
        select: Callable[[Any, list[int]], Any] | None,
        coupled: bool,
    ) -> "UserWork":
        if ids is not None:
            ids = _plain(ids)
            ids = list(ids) if isinstance(ids, tuple) else [ids]
        # A batch whose first axes disagree, as a graph's do, cannot be cut without `select`.
        lengths = set(_lengths(batch))
        rows = lengths.pop() if len(lengths) == 1 else None
        if ids is not None:
            size = len(ids)
        elif rows is not None:
            size = rows
        else:
            sized = hasattr(batch, "__len__") and not isinstance(batch, Mapping | tuple)
            size = len(batch) if select and sized else 1
        if select is None and rows == size:
            select = cut
        if not size:
            raise InputError("Guard.step got an empty batch. Leave it out, or give it samples.")
        return cls(loss_fn, batch, ids, size, select, select is not None and not coupled)

    def __len__(self) -> int:
        return self.size

    def loss(self, positions: Sequence[int] | None = None) -> Loss:
        part = self if positions is None else self.take(positions)
        result = self.loss_fn(part.batch)
        value, outputs = result, None
        if isinstance(result, tuple) and result:
            value, outputs = result[0], result[1] if len(result) == 2 else result[1:]
        if not isinstance(value, Tensor) or value.numel() != 1:
            found = tuple(value.shape) if isinstance(value, Tensor) else type(value).__name__
            raise InputError(
                f"loss_fn returned {found}. Return the mean loss as a tensor of one number, "
                "or a tuple that starts with it."
            )
        value = value.reshape(()) if part is self else value.reshape(()) * (len(part) / len(self))
        return Loss(value, value, map_tensors(Tensor.detach, outputs))

    def take(self, positions: Sequence[int]) -> "UserWork":
        if len(positions) == self.size:
            return self
        assert self.select is not None
        return replace(
            self,
            batch=self.select(self.batch, list(positions)),
            ids=None if self.ids is None else [self.ids[i] for i in positions],
            size=len(positions),
            places=[self.places[i] for i in positions] if self.places else positions,
        )

    def keep(self) -> Any:
        # Cloned, because a loader may fill the same tensors again.
        batch = map_tensors(lambda tensor: tensor.detach().clone(), self.batch)
        return {"batch": batch, "ids": self.ids, "size": self.size, "divisible": self.divisible}

    def recall(self, kept: Any) -> "UserWork":
        devices = [tensor.device for _, tensor in named_tensors(self.batch)]
        batch = kept["batch"]
        if len(set(devices)) == 1:
            batch = map_tensors(lambda tensor: tensor.to(devices[0]), batch)
        return replace(self, **{**kept, "batch": batch}, select=self.select or cut, places=None)

    def origin(self, position: int) -> Origin:
        if self.ids is not None:
            return Origin(None, self.ids[position])
        return Origin(None, self.places[position] if self.places else position)

    def diagnose(self, position: int) -> Diagnosis | None:
        sample = self.take([position]) if self.select else self
        for name, tensor in named_tensors(sample.batch, "batch"):
            if tensor.layout == torch.strided and not tensor.isfinite().all():
                return Diagnosis(f"{name} holds {'NaN' if tensor.isnan().any() else 'Inf'}")
        return None

    def contents(self) -> dict[str, Any]:
        return {"batch": self.batch, "ids": self.ids}


def cut(batch: Any, positions: list[int]) -> Any:
    """Index the first axis of everything that has one."""
    if isinstance(batch, Tensor | np.ndarray):
        return batch[positions] if batch.ndim else batch
    if _is_column(batch):
        return [batch[i] for i in positions] if batch else batch
    if isinstance(batch, Mapping):
        return type(batch)({key: cut(value, positions) for key, value in batch.items()})  # type: ignore[call-arg]
    if isinstance(batch, list | tuple):
        items = [cut(item, positions) for item in batch]
        return type(batch)(*items) if hasattr(batch, "_fields") else type(batch)(items)
    return batch


def _is_column(node: Any) -> bool:
    """A list of names or numbers, one for each sample, as PyTorch's collation leaves strings."""
    return isinstance(node, list | tuple) and all(isinstance(x, str | int | float) for x in node)


def _lengths(node: Any) -> list[int | None]:
    """The first axis of each part of a batch. None is a part that `cut` does not understand."""
    if isinstance(node, Tensor | np.ndarray):
        return [len(node)] if node.ndim else []
    if _is_column(node):
        return [len(node)] if node else []
    if isinstance(node, Mapping | list | tuple):
        parts = node.values() if isinstance(node, Mapping) else node
        return [length for part in parts for length in _lengths(part)]
    return [] if node is None or isinstance(node, str | int | float) else [None]


def _plain(value: Any) -> Any:
    """Ids as JSON can hold them and a set can too: numbers, text, and tuples of those."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, list | tuple | range):
        return tuple(_plain(item) for item in value)
    return value if isinstance(value, str | int | float) else str(value)
