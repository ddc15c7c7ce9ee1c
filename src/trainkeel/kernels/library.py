"""Calling loops in C on tensors. Each has a twin in PyTorch, for whatever it cannot take."""

import ctypes
from array import array
from collections.abc import Callable, Sequence
from functools import cached_property, wraps
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor

from trainkeel.kernels.building import build_library

#: The floats in the widest vector that a kernel may use.
GROUP = 16
NO_DERIVATIVE = "the fast path has no such derivative. Turn off the model's `shortcuts` or `fast`"

#: In C each is a pointer or a 64-bit integer. None is a null pointer.
Field = Tensor | array | int | None
T = TypeVar("T")


def is_traced() -> bool:
    """Tell whether a tracer, the guard's or the compiler's, is looking at each operation."""
    return torch._C._len_torch_dispatch_stack() > 0


def struct(fields: Sequence[Field]) -> array:
    """Pack a struct. The caller keeps alive what it points to."""
    return array("q", map(_word, fields))


def _word(field: Field) -> int:
    if field is None or isinstance(field, int):
        return field or 0
    return field.buffer_info()[0] if isinstance(field, array) else field.data_ptr()


class Library:
    """A C file, which is built with these macros when it is first needed."""

    def __init__(self, source: Path, dtype: torch.dtype = torch.float32, **macros: int) -> None:
        self._source, self._dtype, self._macros = source, dtype, macros

    def can_take(self, x: Tensor) -> bool:
        """Tell whether the loops can compute with `x`. A tracer would not see inside them."""
        is_mixed = self._dtype is torch.float32 and torch.is_autocast_enabled("cpu")
        is_plain = x.is_cpu and x.dtype is self._dtype and not is_mixed and not is_traced()
        return is_plain and self._built is not None

    def run(self, name: str, *arguments: Field | Sequence[Field]) -> int:
        """Call a function, and give its integer if it has one. A list or tuple goes as a struct.

        The loops see only where a tensor starts, so it must be contiguous unless they are told.
        """
        packed: list[Any] = [struct(a) if isinstance(a, list | tuple) else a for a in arguments]
        function = getattr(self._built, name)
        function.restype = ctypes.c_int64
        return function(*(ctypes.c_int64(_word(argument)) for argument in packed))

    @cached_property
    def _built(self) -> ctypes.CDLL | None:
        return build_library(self._source, BYTES=self._dtype.itemsize, **self._macros)


def last_derivative(backward: Callable[..., T]) -> Callable[..., T]:
    """Mark a `backward` that has no derivative of its own, and refuse a pass that wants one.

    With PyTorch's `once_differentiable`, `autograd.grad` leaves such terms out in silence.
    """

    @wraps(backward)
    def checked(*arguments: Any) -> T:
        if torch.is_grad_enabled():
            raise NotImplementedError(NO_DERIVATIVE)
        return backward(*arguments)

    return checked


def wanted_gradients(ctx: Any) -> list[bool]:
    """Tell for each tensor input of an operation whether this backward pass will use its gradient.

    `needs_input_grad` cannot tell that the pass for the forces has no use for those by the weights.
    """
    return [node is not None and _will_run(node) for node, _ in ctx.next_functions]


def frees_graph() -> bool:
    """Tell whether this backward pass is the last, so that an operation can drop what it kept."""
    return not torch._C._autograd._get_current_graph_task_keep_graph()


def _will_run(node: Any) -> bool:
    try:
        return torch._C._will_engine_execute_node(node)
    except RuntimeError:  # it refuses just those leaves that `autograd.grad` was asked for
        return True
