"""A potential for several levels of theory, made of any one family's plain potentials."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from trainkeel.atoms.config import fidelity_number
from trainkeel.atoms.graph import Graph
from trainkeel.atoms.neighbours import NeighbourCache, Pairs
from trainkeel.atoms.nn.config import PotentialConfig
from trainkeel.atoms.nn.fast_path import FastFunction, FastPath
from trainkeel.atoms.nn.model import AtomicModel, Neighbours
from trainkeel.atoms.nn.potential import Potential
from trainkeel.atoms.structures import Frame, Structures
from trainkeel.base.errors import InputError
from trainkeel.base.settings import Tree, lookup
from trainkeel.base.tensorfile import TensorFields
from trainkeel.base.words import listing
from trainkeel.engine.config import TrainConfig
from trainkeel.engine.freezing import is_within

Outputs = dict[str, Tensor]


@dataclass(frozen=True, eq=False)
class Order(TensorFields):
    """Where each frame and each atom of a batch lies, once the batch is sorted by fidelity."""

    frames: Tensor
    atoms: Tensor


@dataclass(frozen=True, eq=False)
class GraphsByFidelity(TensorFields):
    """A batch, as one graph for each fidelity that it has."""

    graphs: dict[int, Graph]
    order: Order


class MultiFidelity(Potential):
    """Has a plain potential for each level of theory. They share all weights but the readouts.

    Each level also has its own offsets, and any other buffer. A batch is split by the frames'
    fidelities, so a family needs no code of its own for this.
    """

    def __init__(self, config: PotentialConfig, levels: Sequence[Potential]) -> None:
        AtomicModel.__init__(self, config)
        self._levels = list(levels)
        self.levels = nn.ModuleList(levels)
        first, *others = levels
        self.batch_atoms = first.batch_atoms
        weights = dict(first.named_parameters(remove_duplicate=False))
        shared = [n for n in weights if not any(is_within(n, p) for p in first.readout_parts)]
        if len(shared) == len(weights):
            raise InputError(
                f"{config.name} has no part named {listing(first.readout_parts)}, which each "
                "fidelity would have for itself. Name its last layers in `readout_parts`."
            )
        for level in others:
            for name in shared:
                owner, _, attribute = name.rpartition(".")
                setattr(level.get_submodule(owner), attribute, weights[name])

    @property
    def offsets(self) -> Tensor:  # type: ignore[override]
        """Those of the first level."""
        return self._levels[0].offsets

    @property
    def pairs_in_cache(self) -> int | None:  # type: ignore[override]
        return self._levels[0].pairs_in_cache

    def by_fidelity(self) -> Sequence[Potential]:
        return self._levels

    def select(self, head: str) -> Potential:
        number = fidelity_number(head, lookup(self.record.data, "keys.fidelity_names", []))
        if number is None or number not in self.trained_fidelities():
            raise InputError(f"the model has no trained fidelity {head!r:.40}. {self._choices()}")
        level = self._levels[number]
        level.record = self.record.at_fidelity(number)
        return level

    def require_one_head(self, source: str) -> None:
        raise InputError(f"{source} has fidelities, and this takes only one. {self._choices()}")

    def trained_fidelities(self) -> Sequence[int]:
        """List the levels that it has learnt, which is all of them unless its record knows."""
        known = self.record.trained_fidelities
        return range(len(self._levels)) if known is None else known

    def _choices(self) -> str:
        names = dict(enumerate(lookup(self.record.data, "keys.fidelity_names", [])))
        heads = listing((f"#{names.get(k, k)}" for k in self.trained_fidelities()), None)
        return f"Add one of these to its path: {heads}."

    def graph(  # type: ignore[override]
        self, frames: Sequence[Frame], neighbours: Neighbours | None = None
    ) -> GraphsByFidelity:
        parts, order = self._split(frames)
        graphs = {}
        for fidelity, own in parts.items():
            with self._level(fidelity) as level:
                graphs[fidelity] = level.graph(own, neighbours)
        return GraphsByFidelity(graphs, order)

    def forward(self, graph: GraphsByFidelity, virial: bool = True) -> Outputs:  # type: ignore[override]
        calls = {k: partial(self._levels[k], own, virial) for k, own in graph.graphs.items()}
        return self._join(calls, graph.order)

    def run(self, frames: Sequence[Frame], neighbours: Neighbours | None = None) -> Outputs:
        parts, order = self._split(frames)
        calls = {k: partial(self._levels[k].run, own, neighbours) for k, own in parts.items()}
        return self._join(calls, order.to(self.offsets.device))

    def _split(self, frames: Sequence[Frame]) -> tuple[dict[int, list[Frame]], Order]:
        fidelities = np.array([self.config.fidelity_of(frame) for frame in frames])
        parts = {
            k: [frames[i] for i in np.flatnonzero(fidelities == k).tolist()]
            for k in np.unique(fidelities).tolist()
        }
        of_atoms = fidelities.repeat([len(frame) for frame in frames])
        places = (keys.argsort(kind="stable").argsort() for keys in (fidelities, of_atoms))
        return parts, Order(*map(torch.tensor, places))

    def _join(self, calls: Mapping[int, Callable[[], Outputs]], order: Order) -> Outputs:
        """Make each level's call, and put the outputs back into the order of the batch."""
        parts = []
        for fidelity, call in calls.items():
            with self._level(fidelity):
                parts.append(call())
        return {
            name: torch.cat([part[name] for part in parts]).index_select(
                0, order.atoms if name in self.per_atom else order.frames
            )
            for name in parts[0]
        }

    @contextmanager
    def _level(self, fidelity: int) -> Iterator[Potential]:
        """Give one level, on the path that the whole model is on."""
        level, fast = self._levels[fidelity], self._fast_path
        with level.using(fast[fidelity] if isinstance(fast, _Each) else None, self.shortcuts):
            yield level

    def record_ranges(self, train: Structures, neighbours: NeighbourCache) -> None:
        for level in self._levels:
            level.record_ranges(train, neighbours)

    def cost(self, frame: Frame, pairs: Pairs) -> float:
        return self._levels[0].cost(frame, pairs)

    def fast_path(self, train: Structures, neighbours: NeighbourCache) -> FastPath:
        return _FastPaths([level.fast_path(train, neighbours) for level in self._levels])

    def for_prediction(self) -> FastFunction:
        return _Each(level.for_prediction() for level in self._levels)


class _Each(list[FastFunction | None]):
    """The fast function of each level, in the place of a whole model's."""

    def __call__(self, graph: Graph) -> None:
        """Leave any graph to the plain path, as only the levels have graphs."""


class _FastPaths(FastPath):
    """The fast path of each level."""

    def __init__(self, paths: Sequence[FastPath]) -> None:
        self._paths = paths

    @property
    def function(self) -> FastFunction:  # type: ignore[override]
        return _Each(path.function for path in self._paths)

    def plan(self, config: TrainConfig, samples: float) -> None:
        for path in self._paths:
            path.plan(config, samples / len(self._paths))

    def update(self, steps_done: int) -> None:
        for path in self._paths:
            path.update(steps_done)

    def state_dict(self) -> Tree:
        return {"levels": [path.state_dict() for path in self._paths]}

    def load_state_dict(self, state: Tree) -> None:
        for path, own in zip(self._paths, state["levels"], strict=True):
            path.load_state_dict(own)
