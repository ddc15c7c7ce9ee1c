"""What every model has, whatever it predicts."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Generic, TypeVar

from torch import nn

from trainkeel.base.errors import InputError
from trainkeel.base.record import Record
from trainkeel.base.settings import Tree
from trainkeel.registry.sections import ModelSection


class Model(nn.Module):
    """A network that can be built again from its `config`, and so be saved and loaded.

    Attributes:
        config: Its `model` section, with nothing left to the data.
        record: What it knows of the data that it was trained on.
    """

    def __init__(self, config: ModelSection) -> None:
        super().__init__()
        self.config = config
        self.record = Record()

    def select(self, head: str) -> "Model":
        """Return the model that `MODEL#HEAD` names: this one, with only that head."""
        raise InputError(f"this {self.config.name} model has no heads to choose. Remove #{head}.")

    def require_one_head(self, source: str) -> None:
        """Refuse a model of which `select` has to choose a head, for a use that takes only one."""

    def has_hooks(self) -> bool:
        """Tell whether a part has a forward hook, as pruning adds. Fast paths would pass it by."""
        parts = (part for part in self.modules() if part is not self)
        return any(part._forward_pre_hooks or part._forward_hooks for part in parts)


M = TypeVar("M", bound=Model, covariant=True)


@dataclass(frozen=True)
class Loaded(Generic[M]):
    """A model, with what else its file says."""

    model: M
    #: The file, or an empty path for a model that was given in memory.
    path: Path = field(default_factory=Path)
    #: The `loss` section of the run that trained it.
    loss: Tree = field(default_factory=dict)
    #: On its run's validation data. None for an upstream program's model.
    metrics: Mapping[str, float] | None = None
    #: Whether it was named by its run folder, which may hold a better model for one head.
    from_run: bool = False
    #: Whether `--head` has been applied already, so that the model has only that head.
    is_one_head: bool = False


#: Models that predict together. One alone has no spread.
Committee = Sequence[Loaded[M]]
