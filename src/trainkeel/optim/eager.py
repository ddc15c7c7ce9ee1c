"""Optimizers that leave PyTorch's compiler unloaded.

PyTorch wraps an optimizer's methods to keep its compiler out of them, and the wrapper imports that
compiler: a third of a run's start-up. `Trainer` never compiles an update, so it needs no wrapper.
"""

from functools import cache
from inspect import unwrap
from typing import TypeVar

import torch
from torch.optim import Optimizer

Kind = TypeVar("Kind", bound=type[Optimizer])

_WRAPPED = ("add_param_group", "load_state_dict", "state_dict", "zero_grad")


@cache
def eager(kind: Kind) -> Kind:
    """A subclass with the bare methods. Hooks still run, as PyTorch adds them to each class."""
    methods = {name: unwrap(getattr(kind, name)) for name in _WRAPPED}
    methods["step"] = torch.no_grad()(unwrap(kind.step))
    return type(kind.__name__, (kind,), methods)  # type: ignore[return-value]
