"""Structures as the tensors that a potential works on."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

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

    def with_pairs(self, keep: Tensor) -> "Graph":
        return self._replace(
            centre=self.centre[keep], neighbour=self.neighbour[keep], vectors=self.vectors[keep]
        )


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
    return Graph(*map(torch.tensor, arrays))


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
