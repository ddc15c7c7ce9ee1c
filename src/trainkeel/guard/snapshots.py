"""A copy of the training state, and putting it back in place."""

import math
import tempfile
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor
from torch.nn.utils import get_total_norm

from trainkeel.base import foreach
from trainkeel.base.errors import InputError
from trainkeel.base.settings import Tree
from trainkeel.base.tensorfile import cpu_copy, map_tensors, named_tensors
from trainkeel.guard.buffers import BufferValues
from trainkeel.guard.runner import StepRunner
from trainkeel.guard.thresholds import EXPLODED

#: Plain data: `step`, and the lists `weights`, `buffers`, `moments` (for each parameter of the
#: optimizers), `groups` and `shared` (for each optimizer), and `extra` by name. A constant weight
#: is None.
Snapshot = Tree
_AVERAGES = {"exp_avg", "exp_avg_sq"}


class Stateful(Protocol):
    def state_dict(self) -> Any: ...
    def load_state_dict(self, state: Any, /) -> Any: ...


class Scan(NamedTuple):
    """The names of the tensors that are not finite, and of those that have leapt in size."""

    nonfinite: list[str]
    exploded: list[str]


class Snapshots:
    """Keeps the last state that is known to be sound.

    Args:
        memory_bytes: A larger copy goes to a file in `folder`.
        compact: Keep Adam's moments in bfloat16, which is as much as an estimate needs.
    """

    def __init__(
        self,
        runner: StepRunner,
        extra: Mapping[str, Stateful],
        memory_bytes: int,
        folder: Path | None,
        compact: bool = False,
    ) -> None:
        self.runner, self.memory_bytes, self.folder = runner, memory_bytes, folder
        self.extra = {**extra, **({"scaler": runner.scaler} if runner.scaler else {})}
        self.compact = compact
        #: Empty before the first step.
        self.sound: Snapshot = {}
        #: The tensors that are meant to hold infinities, as attention masks are.
        self.exempt: list[str] = []
        #: The names of the weights that the loop never changes, and that so need no copy.
        self.constants: Collection[str] = ()

    def weights(self) -> dict[str, Tensor]:
        """Give the model's parameters, and then any others that an optimizer moves."""
        weights: dict[str, Tensor] = dict(self.runner.model.named_parameters())
        known = set(weights.values())
        others = (weight for weight in self.runner.parameters if weight not in known)
        return weights | {f"outside the model {i}": weight for i, weight in enumerate(others)}

    def start(self, step: int) -> None:
        """Take the snapshot of a model that is new to the guard."""
        if any(map(torch.nn.parameter.is_lazy, self.runner.model.parameters())):
            raise InputError("The model has lazy layers. Run it once before the first Guard.step.")
        self.sound, self.exempt = {}, []
        live = self._named(self._live())
        nonfinite = self.scan().nonfinite
        moments = [name for name in nonfinite if name.startswith("optimizer")]
        if names := [name for name in nonfinite if live[name].requires_grad]:
            raise InputError(
                f"The {names[0]} holds NaN or Inf before step {step + 1}, and there is no sound "
                "state to return to. Start from other weights."
            )
        self.exempt = [name for name in nonfinite if name not in moments]
        self.take(step)
        if moments:  # The weights are new and sound, so a rollback starts the optimizer afresh.
            self.sound["moments"] = []

    def take(self, step: int) -> None:
        """Replace the snapshot by the present state."""
        live, self.sound = self._live(), {}  # so that there are never two
        if self.compact:
            live["moments"] = _compacted(live["moments"])
        self.sound = {"step": step, **self.store(live)}

    def fits_model(self) -> bool:
        """Tell whether the model still has the tensors that the snapshot has."""
        saved, live = self.sound["weights"], self.weights().values()
        counts = len(live), len(self.runner.buffers.live())
        return counts == (len(saved), len(self.sound["buffers"])) and all(
            then is None or then.shape == now.shape for then, now in zip(saved, live, strict=True)
        )

    def scan(self) -> Scan:
        """Look at the weights, the buffers, the optimizers' state and the extra state."""
        live = {n: t for n, t in self._named(self._live()).items() if n not in self.exempt}
        sizes = dict(zip(live, _largest(list(live.values())), strict=True))
        nonfinite = [name for name, size in sizes.items() if not math.isfinite(size)]
        large = [name for name, size in sizes.items() if EXPLODED < size < math.inf]
        then = self._named(self.sound) if large and self.sound else {}
        exploded = [n for n in large if n in then and sizes[n] > EXPLODED * _largest([then[n]])[0]]
        of_ranks = zip(*self.runner.ranks.gather((nonfinite, exploded)), strict=True)
        return Scan(*(list(dict.fromkeys(chain(*names))) for names in of_ranks))

    def growth(self) -> float:
        """Give the norm of the trained weights, over that which they have in the snapshot."""
        pairs = zip(self.weights().values(), self.sound["weights"], strict=True)
        trained = [(live.detach(), saved) for live, saved in pairs if live.requires_grad]
        now, then = (float(get_total_norm([pair[i] for pair in trained])) for i in (0, 1))
        return now / then if then else 1.0

    @torch.no_grad()
    def restore(self, snapshot: Snapshot) -> None:
        """Restore it in place, so that whatever holds the model or an optimizer goes on working."""
        runner = self.runner
        # A schedule-free optimizer has other weights in the model while it is in `eval` mode.
        modes: dict[Any, bool] = {
            optimizer: optimizer.param_groups[0]["train_mode"]
            for optimizer in runner.optimizers
            if "train_mode" in optimizer.param_groups[0]
        }
        self._set_weights(snapshot["weights"])
        runner.buffers.set(self.buffers_of(snapshot, chain(*self.scan())))
        saved = iter(snapshot["moments"])
        for optimizer, shared in zip(runner.optimizers, snapshot["shared"], strict=True):
            weights = [weight for group in optimizer.param_groups for weight in group["params"]]
            # A parameter has no moments yet if its group has joined since.
            state = {weight: next(saved, {}) for weight in weights} | shared
            state = {key: value for key, value in state.items() if key in shared or value}
            _refill(optimizer.state, state, weights[0].device)
        for group, earlier in zip(runner.groups, snapshot["groups"], strict=False):
            for key in runner.group_state & (group.keys() - earlier.keys()):
                del group[key]
            group |= cpu_copy({key: earlier[key] for key in runner.group_state & earlier.keys()})
        for optimizer, is_training in modes.items():
            (optimizer.train if is_training else optimizer.eval)()
        for name, part in self.extra.items():
            part.load_state_dict(cpu_copy(snapshot["extra"][name]))

    def buffers_of(self, snapshot: Snapshot, broken: Iterable[str] = ()) -> BufferValues:
        """Give the buffers that training changes and the `broken` ones. Others are the user's."""
        names = self.runner.buffers.changing | {name.removeprefix("buffer ") for name in broken}
        pairs = zip(self.runner.buffers.live(), snapshot["buffers"], strict=True)
        return {name: value for name, value in pairs if name in names}

    @contextmanager
    def visiting(self, choose: Callable[[str, Tensor, Tensor], Tensor]) -> Iterator[None]:
        """Give each weight for a while what `choose` makes of its name, itself and its snapshot."""
        weights = self.weights()
        present = self.store({"weights": self._changing()})["weights"]
        pairs = zip(weights.items(), self.sound["weights"], strict=True)
        try:
            self._set_weights(
                None if name in self.constants else choose(f"weight {name}", live, saved)
                for (name, live), saved in pairs
            )
            yield
        finally:
            self._set_weights(present)

    @contextmanager
    def parked(self) -> Iterator[None]:
        """Put the whole present state back afterwards, whatever is done to it meanwhile."""
        present = self.store(self._live())
        try:
            yield
        finally:
            self.restore(present)

    def store(self, tree: Tree) -> Tree:
        """Copy a tree to the CPU. Past the budget it is a mapped file, which can be paged out."""
        tensors = [tensor for _, tensor in named_tensors(tree)]
        copy = cpu_copy(tree)
        is_dense = all(tensor.layout == torch.strided for tensor in tensors)
        if not is_dense or sum(tensor.nbytes for tensor in tensors) <= self.memory_bytes:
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

    @torch.no_grad()
    def _set_weights(self, values: Iterable[Tensor | None]) -> None:
        for live, value in zip(self.weights().values(), values, strict=True):
            if value is not None:
                live.copy_(value)

    def _changing(self) -> list[Tensor | None]:
        return [None if name in self.constants else w for name, w in self.weights().items()]

    def _live(self) -> Snapshot:
        """Give the present state in a snapshot's form, with no copy."""
        runner, moments, shared = self.runner, [], []
        for optimizer in runner.optimizers:
            state, groups = optimizer.state, optimizer.param_groups
            moments += [state.get(weight, {}) for group in groups for weight in group["params"]]
            shared.append({key: value for key, value in state.items() if isinstance(key, str)})
        return {
            "weights": self._changing(),
            "buffers": list(runner.buffers.live().values()),
            "moments": moments,
            "shared": shared,
            "groups": [_numbers_of(group) for group in runner.groups],
            "extra": {name: part.state_dict() for name, part in self.extra.items()},
        }

    def _named(self, snapshot: Snapshot) -> dict[str, Tensor]:
        """Give a snapshot's real-valued tensors, by names that a user can read."""
        names = {weight: name for name, weight in self.weights().items()}
        buffers = zip(self.runner.buffers.live(), snapshot["buffers"], strict=True)
        weights = zip(names.values(), snapshot["weights"], strict=True)
        named = {f"weight {name}": weight for name, weight in weights if weight is not None}
        named |= {f"buffer {name}": buffer for name, buffer in buffers if buffer is not None}
        for weight, moments in zip(self.runner.parameters, snapshot["moments"], strict=False):
            named |= {f"optimizer's {k} of {names[weight]}": t for k, t in named_tensors(moments)}
        named |= {f"state {name}": tensor for name, tensor in named_tensors(snapshot["extra"])}
        return {name: t for name, t in named.items() if t.is_floating_point() or t.is_complex()}


def _numbers_of(group: Mapping[str, object]) -> Tree:
    return {key: v for key, v in group.items() if v is None or isinstance(v, int | float | Tensor)}


def _compacted(moments: list[Tree]) -> list[Tree]:
    compact = [dict(own) for own in moments]
    places = [(own, key) for own in compact for key in own.keys() & _AVERAGES]
    halves = foreach.clones([own[key] for own, key in places], torch.bfloat16)
    for (own, key), half in zip(places, halves, strict=True):
        own[key] = half
    return compact


def _refill(live: dict, saved: Mapping, device: torch.device) -> None:
    """Make a dict of an optimizer's state equal to `saved`, and keep the tensors that it has."""
    for key in live.keys() - saved.keys():
        del live[key]
    for key, value in saved.items():
        present = live.get(key)
        if isinstance(key, Tensor):  # a parameter, whose value is the dict of its moments
            _refill(live.setdefault(key, {}), value, key.device)
        elif isinstance(present, Tensor) and present.shape == getattr(value, "shape", None):
            present.copy_(value)
        else:  # Optimizers keep their counts of steps on the CPU.
            live[key] = map_tensors(lambda t: t.to(device if t.ndim else "cpu", copy=True), value)


def _largest(tensors: Collection[Tensor]) -> list[float]:
    """Give each tensor's largest magnitude, which is NaN if any number is, in one host read."""
    numbers = []
    for tensor in map(Tensor.detach, tensors):
        is_dense = tensor.layout == torch.strided
        values = tensor if is_dense else tensor.to_sparse().coalesce().values()
        values = torch.view_as_real(values) if values.is_complex() else values
        if not values.numel():
            values = values.new_zeros(())
        elif values.is_cpu and values.numel() > 2**12:  # there `aminmax` is several times faster
            values = torch.stack(values.aminmax())
        numbers.append(values)
    return foreach.norms(numbers, math.inf).tolist() if numbers else []
