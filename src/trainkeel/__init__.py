"""Trains scientific models in PyTorch, and keeps the training alive."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from trainkeel.api.checking import check
    from trainkeel.api.models import load
    from trainkeel.api.scoring import predict, test
    from trainkeel.api.training import train
    from trainkeel.base.errors import GaveUp, InputError
    from trainkeel.engine.task import Task
    from trainkeel.engine.trainer import Trainer
    from trainkeel.guard.guard import Guard

__version__ = "0.1.0"
__all__ = [
    "GaveUp",
    "Guard",
    "InputError",
    "Task",
    "Trainer",
    "check",
    "load",
    "predict",
    "test",
    "train",
]

# Loaded on first use, so that `trainkeel --help` does not wait for torch.
_HOMES = {
    "GaveUp": "base.errors",
    "Guard": "guard.guard",
    "InputError": "base.errors",
    "Task": "engine.task",
    "Trainer": "engine.trainer",
    "check": "api.checking",
    "load": "api.models",
    "predict": "api.scoring",
    "test": "api.scoring",
    "train": "api.training",
}


def __getattr__(name: str) -> Any:
    if name in ("atoms", "optim"):
        return import_module(f"{__name__}.{name}")
    if name in _HOMES:
        return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "atoms", "optim"]
