"""Finds the operation whose NaN or Inf reached the loss or the gradients.

Every non-finite result inherits the blame of its inputs. So a harmless infinity, such as an
attention mask's, is not blamed just for coming first.
"""

import linecache
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from trainkeel.base.tensorfile import named_tensors

_PLUMBING = (str(Path(torch.__file__).parent), str(Path(__file__).parent), "<")


@dataclass(frozen=True)
class Site:
    """Where the model's own code asked for an operation."""

    module: str | None = None
    file: str | None = None
    line: int = 0

    def __str__(self) -> str:
        module = f" in module {self.module}" if self.module else ""
        if self.file is None:
            return module
        code = linecache.getline(self.file, self.line).strip()
        return f"{module} at {self.file}:{self.line}" + (f" (`{code}`)" if code else "")


class Trace(TorchDispatchMode):
    """Watches one pass. Slow, and so used only after an alarm."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        #: The operation, its place and its pass, once a pass has failed.
        self.operation: str | None = None
        #: The first to give a NaN at all, for a pass that raised before it had a loss.
        self.first_nan: str | None = None
        self._names = {
            id(module): f"{name} ({type(module).__name__})" if name else type(module).__name__
            for name, module in model.named_modules()
        }
        self._blame: dict[int, tuple[int, str]] = {}  # by address of storage: (order, text)
        self._sites: dict[int, Site] = {}  # by sequence number of autograd node
        self._count = 0
        self._in_backward = False
        self._saw_force_pass = False

    def start_backward(self, loss: Tensor) -> None:
        self._conclude([loss])
        self._in_backward = True

    def end_backward(self, gradients: Iterable[Tensor | None]) -> None:
        self._conclude([g for g in gradients if g is not None])
        self._in_backward = False

    def _conclude(self, tensors: list[Tensor]) -> None:
        blamed = [self._blame.get(_address(t)) for t in tensors if _fault(t)]
        if self.operation is None and any(blamed):
            self.operation = min(filter(None, blamed))[1]

    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        name = func.overloadpacket.__name__
        # Before the call, which may overwrite its inputs.
        tainted = [t for _, t in named_tensors([args, kwargs]) if _fault(t)]
        result = func(*args, **(kwargs or {}))

        node = torch._C._current_autograd_node()
        self._saw_force_pass |= node is not None and not self._in_backward
        # A derivative belongs to the line whose derivative it is.
        site = self._sites.get(node._sequence_nr()) if node is not None else None
        site = site or self._site()
        self._sites.setdefault(torch._C._autograd._get_sequence_nr() - 1, site)
        if "empty" in name:  # memory that nothing has written yet
            return result

        self._count += 1
        for _, tensor in named_tensors(result):
            if not (fault := _fault(tensor)):
                continue
            inherited = [self._blame.get(_address(t)) for t in tainted]
            # Code that the dispatcher cannot see, such as NumPy, hands its result over like this.
            foreign = name == "lift_fresh" and (node is not None or site.module is not None)
            if any(inherited) and not foreign:
                blame = min(filter(None, inherited))
            elif foreign or not (tainted and _only_moves(func, name)):
                what = "code outside PyTorch" if foreign else name
                what += "" if node is None else f" (for {node.name()})"
                deed = f"was handed {fault}" if tainted and not foreign else f"made {fault}"
                blame = self._count, f"{what}{site} {deed} in the {self._pass(node)}"
            else:
                self._blame.pop(_address(tensor), None)
                continue
            self._blame[_address(tensor)] = blame
            if fault == "NaN":
                self.first_nan = self.first_nan or blame[1]
        return result

    def _pass(self, node: Any) -> str:
        if self._in_backward:
            return "second backward pass" if self._saw_force_pass else "backward pass"
        return "forward pass" if node is None else "force pass"

    def _site(self) -> Site:
        module, file, line = None, None, 0
        frame: FrameType | None = sys._getframe()
        while frame is not None and not (module and file):
            code = frame.f_code
            if file is None and not code.co_filename.startswith(_PLUMBING):
                file, line = code.co_filename, frame.f_lineno
            if module is None and code.co_varnames[:1] == ("self",):
                module = self._names.get(id(frame.f_locals.get("self")))
            frame = frame.f_back
        return Site(module, file, line)


def _only_moves(func: Any, name: str) -> bool:
    """Of a value that came in bad, the first real use says more than a copy or a view."""
    movers = ("_to_copy", "clone", "cat", "stack", "index", "lift_fresh", "copy_", "_unsafe_view")
    return func.is_view or name in movers


def _fault(tensor: Tensor) -> str | None:
    floating = tensor.is_floating_point() or tensor.is_complex()
    # Autograd's zero tensors have no memory, and reading one from here crashes the process.
    readable = tensor.layout == torch.strided and not (tensor._is_zerotensor() or tensor.is_meta)
    if not (floating and readable) or tensor.isfinite().all():
        return None
    return "NaN" if tensor.isnan().any() else "Inf"


def _address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()
