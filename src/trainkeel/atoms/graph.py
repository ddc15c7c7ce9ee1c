"""Structures as the tensors that a potential works on."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from trainkeel.atoms.folding import translations
from trainkeel.atoms.neighbours import Pairs
from trainkeel.atoms.structures import Frame
from trainkeel.base.errors import InputError


class Graph(NamedTuple):
    """Frames side by side. Energies depend on positions and cells only through `vectors`."""

    sizes: Tensor  # (frames,) atoms in each
    frame: Tensor  # (atoms,) the frame of each atom
    types: Tensor  # (atoms,) index into the model's elements
    centre: Tensor  # (pairs,) sorted
    neighbour: Tensor  # (pairs,)
    vectors: Tensor  # (pairs, 3) neighbour minus centre, in Å, float64
    short: Tensor | None = None  # the pairs that form angles, for a model that has any
    folded: "Folded | None" = None

    def with_pairs(self, keep: Tensor) -> "Graph":
        return self._replace(
            centre=self.centre[keep], neighbour=self.neighbour[keep], vectors=self.vectors[keep]
        )


class Folded(NamedTuple):
    """A graph with one atom and one pair of each kind, and the kind of each in the whole graph."""

    graph: Graph
    atoms: Tensor
    pairs: Tensor


def build_graph(
    frames: Sequence[Frame], elements: Sequence[str], neighbours: Callable[[Frame], Pairs]
) -> Graph:
    lists = [neighbours(frame) for frame in frames]
    sizes = np.array([len(frame) for frame in frames])
    starts = np.cumsum(sizes) - sizes
    arrays = (
        sizes,
        np.repeat(np.arange(len(frames)), sizes),
        element_indices(frames, elements),
        np.concatenate([pairs.centre + start for pairs, start in zip(lists, starts, strict=True)]),
        np.concatenate([p.neighbour + start for p, start in zip(lists, starts, strict=True)]),
        np.concatenate([p.vectors(frame) for p, frame in zip(lists, frames, strict=True)]),
    )
    # Copied into torch's own aligned memory: the last bits of a BLAS result depend on alignment.
    return Graph._make([*map(torch.tensor, arrays), None, None])


def fold(
    graph: Graph, frames: Sequence[Frame], neighbours: Callable[[Frame], Pairs]
) -> Folded | None:
    """With each perfect supercell cut down to its primitive cell; None if there is none."""
    lists = [neighbours(frame) for frame in frames]
    found = [translations(frame, pairs) for frame, pairs in zip(frames, lists, strict=True)]
    if not any(found):
        return None
    parts, starts = [], np.zeros(4, dtype=np.int64)
    for frame, pairs, kinds in zip(frames, lists, found, strict=True):
        sizes = len(frame), len(pairs.centre)
        own = kinds or [np.arange(size) for size in 2 * sizes]
        parts.append([array + start for array, start in zip(own, starts, strict=True)])
        starts = starts + np.array([len(own[2]), len(own[3]), *sizes])
    of_atom, of_pair, atoms, kept = (
        torch.tensor(np.concatenate(a)) for a in zip(*parts, strict=True)
    )
    ends = of_atom[graph.centre[kept]], of_atom[graph.neighbour[kept]]
    small = Graph(graph.sizes, graph.frame[atoms], graph.types[atoms], *ends, graph.vectors[kept])
    return Folded(small, of_atom, of_pair)


def element_indices(frames: Sequence[Frame], elements: Sequence[str]) -> np.ndarray:
    """(atoms,): each atom's place in `elements`."""
    place = {name: k for k, name in enumerate(elements)}
    symbols = (name for frame in frames for name in frame.symbols.tolist())
    try:
        return np.fromiter(map(place.__getitem__, symbols), np.int64)
    except KeyError as error:
        name = error.args[0]
        origin = next(frame.origin for frame in frames if name in frame.symbols)
        raise InputError(
            f"{origin} has the element {name}, but the model knows only {', '.join(elements)}. "
            "Use a model that was trained with it."
        ) from None


def sum_by(values: Tensor, index: Tensor, count: int) -> Tensor:
    """Add the rows of `values` into `count` rows."""
    return values.new_zeros(count, *values.shape[1:]).index_add_(0, index, values)
