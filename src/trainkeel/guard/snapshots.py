"""Copies of the training state, and putting one back in place."""

import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from copy import deepcopy
from itertools import chain
from pathlib import Path
from typing import Any, Protocol

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from trainkeel.base.errors import InputError
from trainkeel.base.tensorfile import cpu_copy, map_tensors, named_tensors
from trainkeel.guard.learner import Learner

#: Plain data: `step`, `weights`, `buffers`, `moments`, `extra` and `histories`.
Snapshot = dict[str, Any]
#: No training makes a tensor this many times larger, from one snapshot to the next.
_LEAP = 1e3


class Stateful(Protocol):
    def state_dict(self) -> Any: ...
    def load_state_dict(self, state: Any, /) -> Any: ...


class Snapshots:
    """The initial state, the newest proven one, and one that is waiting to be proven."""

    def __init__(
        self,
        learner: Learner,
        extra: Mapping[str, Stateful],
        memory_bytes: int,
        folder: Path | None,
    ) -> None:
        self.learner = learner
        self.extra = {**extra, **({"scaler": learner.scaler} if learner.scaler else {})}
        self.memory_bytes = memory_bytes
        self.folder = folder
        self.initial: Snapshot = {}
        self.proven: Snapshot = {}
        self.pending: Snapshot = {}
        #: Tensors that are meant to hold infinities, as attention masks are.
        self._exempt: set[str] = set()

    @property
    def safe(self) -> Snapshot:
        return self.proven or self.initial

    def start(self) -> None:
        """Take the initial snapshot, the last resort."""
        if any(map(torch.nn.parameter.is_lazy, self.learner.model.parameters())):
            raise InputError("The model has lazy layers. Run it once before the first Guard.step.")
        self._exempt = {
            name
            for name, tensor in self._tensors()
            if not tensor.requires_grad and not _is_finite(tensor)
        }
        if names := self.poisoned():
            raise InputError(
                f"The {names[0]} holds NaN or Inf before the first step, so there is no sound "
                "state to return to. Start from other weights."
            )
        self.initial = self.take(0, {})

    def poisoned(self) -> list[str]:
        """The weights, buffers, moments and extra state that are not finite."""
        own = [n for n, t in self._tensors() if n not in self._exempt and not _is_finite(t)]
        return self._on_any_rank(own)

    def swollen(self) -> tuple[list[str], Snapshot]:
        """The tensors that have leapt since the last snapshot, and the model with that undone.

        If several weights have, the updates did it, and none is named.
        """
        last, weights = self.pending or self.safe, self._weights()
        buffers = zip(self.learner.buffers, self.learner.now().buffers, strict=True)
        live = {"weights": weights.items(), "buffers": buffers}
        pairs = {
            kind: {f"{kind[:-1]} {n}": (a, b) for (n, a), b in zip(named, last[kind], strict=False)}
            for kind, named in live.items()
        }
        own = [name for kind in pairs.values() for name, pair in kind.items() if _leapt(*pair)]
        names = self._on_any_rank(own)
        if len(pairs["weights"].keys() & names) > 1:
            return [], {}
        return names, {
            kind: [then if name in names else now for name, (now, then) in named.items()]
            for kind, named in pairs.items()
        }

    def _on_any_rank(self, names: list[str]) -> list[str]:
        return list(dict.fromkeys(chain(*self.learner.ranks.gather(names))))

    def take(self, step: int, histories: Mapping[str, Any]) -> Snapshot:
        optimizer = self.learner.optimizer
        tree = {
            "weights": list(self._weights().values()),
            "buffers": self.learner.now().buffers,
            "moments": [optimizer.state.get(p, {}) for p in self.learner.parameters],
            "extra": {name: part.state_dict() for name, part in self.extra.items()},
        }
        return {"step": step, "histories": deepcopy(histories), **self._store(tree)}

    @torch.no_grad()
    def restore(self, snapshot: Snapshot) -> None:
        """In place, so that whatever holds the model or the optimizer goes on working."""
        self._set_model(snapshot)
        state = self.learner.optimizer.state
        for parameter, saved in zip(self.learner.parameters, snapshot["moments"], strict=False):
            if not saved:
                state.pop(parameter, None)
            for key, value in saved.items():
                live = state[parameter].get(key)
                if isinstance(live, Tensor) and live.shape == value.shape:
                    live.copy_(value)
                else:
                    state[parameter][key] = _clone_to(value, parameter.device)
        for parameter in self.learner.parameters[len(snapshot["moments"]) :]:
            state.pop(parameter, None)  # its group joined the optimizer after the snapshot
        for name, part in self.extra.items():
            part.load_state_dict(cpu_copy(snapshot["extra"][name]))

    def faded(self) -> Snapshot:
        """The initial state with weights a tenth the size: a model that predicts almost nothing."""
        weights = zip(self._weights().values(), self.initial["weights"], strict=False)
        faded = [0.1 * saved if live.requires_grad else saved for live, saved in weights]
        return {"weights": faded, "buffers": self.initial["buffers"]}

    @contextmanager
    def visiting(self, snapshot: Snapshot) -> Iterator[None]:
        """The model has the snapshot's weights and buffers for a while."""
        weights = list(self._weights().values())
        present = self._store({"weights": weights, "buffers": self.learner.now().buffers})
        self._set_model(snapshot)
        try:
            yield
        finally:
            self._set_model(present)

    def state_dict(self) -> dict[str, Any]:
        kept = {"initial": self.initial, "proven": self.proven, "pending": self.pending}
        return {**kept, "exempt": sorted(self._exempt)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.initial, self.proven, self.pending = (
            self._store(state[name]) for name in ("initial", "proven", "pending")
        )
        self._exempt = set(state["exempt"])

    @torch.no_grad()
    def _set_model(self, snapshot: Snapshot) -> None:
        for live, saved in zip(self._weights().values(), snapshot["weights"], strict=False):
            live.copy_(saved)
        self.learner.set_buffers(snapshot["buffers"])

    def _weights(self) -> dict[str, Tensor]:
        """The model's parameters, then any others that the optimizer moves."""
        weights: dict[str, Tensor] = dict(self.learner.model.named_parameters())
        known = set(weights.values())
        others = (p for p in self.learner.parameters if p not in known)
        return weights | {f"outside the model {i}": p for i, p in enumerate(others)}

    def _tensors(self) -> Iterator[tuple[str, Tensor]]:
        weights = self._weights()
        yield from ((f"weight {name}", weight) for name, weight in weights.items())
        yield from ((f"buffer {name}", b) for name, b in self.learner.model.named_buffers())
        for name, weight in weights.items():
            for key, moment in named_tensors(self.learner.optimizer.state.get(weight, {})):
                yield f"optimizer's {key} of {name}", moment
        for name, part in self.extra.items():
            yield from named_tensors(part.state_dict(), f"state {name}")

    def _store(self, tree: Snapshot) -> Snapshot:
        """A copy on the CPU. Past the budget it is a mapped file, which the system can page out."""
        tensors = [tensor for _, tensor in named_tensors(tree)]
        copy = cpu_copy(tree)
        dense = all(tensor.layout == torch.strided for tensor in tensors)
        if not dense or sum(tensor.nbytes for tensor in tensors) <= self.memory_bytes:
            return copy
        # With no room on disk either, memory is still better than no snapshot.
        with (
            suppress(OSError, SafetensorError),
            tempfile.TemporaryDirectory(dir=self.folder) as tmp,
        ):
            path = Path(tmp, "snapshot")
            save_file(
                {str(i): t.contiguous() for i, (_, t) in enumerate(named_tensors(copy))}, path
            )
            mapped = load_file(path)  # the mapping outlives the file's name
            in_order = (mapped[str(i)] for i in range(len(mapped)))
            return map_tensors(lambda _: next(in_order), copy)
        return copy


def _is_finite(tensor: Tensor) -> bool:
    if not (tensor.is_floating_point() or tensor.is_complex()):
        return True
    values = tensor.detach().coalesce().values() if tensor.is_sparse else tensor.detach()
    # The sum is far cheaper, and can only err by overflowing.
    return bool(values.sum().isfinite()) or bool(values.isfinite().all())


def _leapt(now: Tensor | None, then: Tensor | None) -> bool:
    if now is None or then is None or now.is_sparse or not now.is_floating_point():
        return False
    size = _largest(now)
    return size > _LEAP and size > _LEAP * _largest(then)


def _largest(tensor: Tensor) -> float:
    return max(abs(float(end)) for end in tensor.detach().aminmax()) if tensor.numel() else 0.0


def _clone_to(tree: Any, device: torch.device) -> Any:
    return map_tensors(lambda tensor: tensor.to(device, copy=True), tree)
