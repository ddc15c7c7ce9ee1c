"""Trains scientific models in PyTorch, and keeps the training alive."""

from typing import TYPE_CHECKING

from trainkeel.base.lazy import lazy_getattr
from trainkeel.base.version import __version__ as __version__

if TYPE_CHECKING:
    from trainkeel.base.errors import GaveUp as GaveUp
    from trainkeel.base.errors import InputError as InputError
    from trainkeel.commands.auditing import audit as audit
    from trainkeel.commands.checking import check as check
    from trainkeel.commands.probing import probe as probe
    from trainkeel.commands.scoring import predict as predict
    from trainkeel.commands.scoring import test as test
    from trainkeel.commands.training import train as train
    from trainkeel.engine.task import Task as Task
    from trainkeel.engine.trainer import Trainer as Trainer
    from trainkeel.guard.guard import Guard as Guard
    from trainkeel.registry.models import load as load
    from trainkeel.registry.spec import ModelSpec as ModelSpec

_PATHS = {
    "GaveUp": "trainkeel.base.errors:GaveUp",
    "Guard": "trainkeel.guard.guard:Guard",
    "InputError": "trainkeel.base.errors:InputError",
    "ModelSpec": "trainkeel.registry.spec:ModelSpec",
    "Task": "trainkeel.engine.task:Task",
    "Trainer": "trainkeel.engine.trainer:Trainer",
    "atoms": "trainkeel.atoms:",
    "audit": "trainkeel.commands.auditing:audit",
    "check": "trainkeel.commands.checking:check",
    "load": "trainkeel.registry.models:load",
    "optim": "trainkeel.optim:",
    "predict": "trainkeel.commands.scoring:predict",
    "probe": "trainkeel.commands.probing:probe",
    "test": "trainkeel.commands.scoring:test",
    "train": "trainkeel.commands.training:train",
}
__all__ = [name for name in _PATHS if name not in ("atoms", "optim")]
__getattr__ = lazy_getattr(__name__, _PATHS)


def __dir__() -> list[str]:
    return list(_PATHS)
