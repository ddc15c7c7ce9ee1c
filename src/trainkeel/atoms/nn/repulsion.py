"""The repulsive core: where atoms are more crowded than in training, ZBL takes over from the net.

V is the screened nuclear repulsion of Ziegler, Biersack and Littmark, brought to zero at the
cutoff. An atom's crowding is measured in two ways, by the sum of its pairs' V and by their 4-norm,
which is about the largest. Each has a switch s, which falls from 1 to 0 past the most that an atom
of that element had in training:

    E_i = s E_i(net) + (1 - s) ½ Σ_j V(r_ij),    s = s(sum) s(4-norm)

A term that is only added would not do, as a net's energy can fall faster than V rises.
"""

import math
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from ase import units
from ase.data import atomic_numbers, covalent_radii
from torch import Tensor, nn

from trainkeel.atoms.graph import Graph, build_graph
from trainkeel.atoms.neighbours import NeighbourCache
from trainkeel.atoms.segments import Segments
from trainkeel.atoms.structures import Structures
from trainkeel.atoms.structures.columns import blocks_of
from trainkeel.engine.sampler import spread

#: The sum and the 4-norm of an atom's V, in eV, by element.
Limits = Mapping[str, Sequence[float]]

#: The screening function's terms, as a weight and a rate.
_SCREENING = ((0.18175, 3.19980), (0.50986, 0.94229), (0.28022, 0.40290), (0.02817, 0.20162))
_SCREENING_LENGTH = 0.46850  # Å
#: A switch starts and ends at these multiples of its limit. The first is some 5% closer.
_START, _END = 1.5, 4.0
#: With no data, an atom may have a few neighbours at this share of the covalent distance.
_UNTRAINED_SHARE, _UNTRAINED_NEIGHBOURS = 0.6, 4
#: Of a larger set, about this many frames of each of three kinds are measured.
_FRAMES = 2000


class Core(nn.Module):
    """The core for these elements. It has nothing to learn, and nothing to store."""

    numbers: Tensor
    limits: Tensor

    def __init__(self, elements: Sequence[str], cutoff: float, limits: Limits) -> None:
        super().__init__()
        self.cutoff, self.is_on = cutoff, True
        rows = [limits.get(name) or _untrained_limits(name) for name in elements]
        numbers = [atomic_numbers[name] for name in elements]
        for name, values in (("numbers", numbers), ("limits", rows)):
            self.register_buffer(name, torch.tensor(values, dtype=torch.float64), persistent=False)

    def crowding(self, graph: Graph) -> Tensor:
        """Give the sum and the 4-norm of each atom's V, (n_atoms, 2), in eV."""
        numbers, lengths = self.numbers[graph.types], graph.vectors.norm(dim=1)
        pairs = zbl(numbers[graph.centre], numbers[graph.neighbour], lengths)
        pairs = pairs * _switch(2 * lengths / self.cutoff - 1)
        centres = Segments(graph.centre, len(numbers), is_sorted=True)
        sums = centres.sum(torch.stack([pairs, pairs.square().square()], dim=1)) + 1e-40
        return torch.stack([sums[:, 0], sums[:, 1] ** 0.25], dim=1)

    @torch.no_grad()
    def acts_on(self, graph: Graph) -> bool:
        """Tell whether any atom is crowded enough for the core to count."""
        return self.is_on and bool((self.crowding(graph) > _START * self.limits[graph.types]).any())

    def blend(self, energies: Tensor, graph: Graph) -> Tensor:
        """Give each atom's energy, from the net's."""
        crowding = self.crowding(graph)
        past = torch.log(crowding / (_START * self.limits[graph.types])) / math.log(_END / _START)
        share = _switch(past).prod(dim=1)
        return share * energies + (1 - share) * crowding[:, 0] / 2


def zbl(first: Tensor, second: Tensor, distance: Tensor) -> Tensor:
    """Give the repulsion in eV of two atoms with these atomic numbers, at a distance in Å."""
    x = distance * (first**0.23 + second**0.23) / _SCREENING_LENGTH
    screening = sum(weight * torch.exp(-rate * x) for weight, rate in _SCREENING)
    return units.Hartree * units.Bohr * first * second / distance * screening


def measure_limits(data: Structures, neighbours: NeighbourCache) -> dict[str, list[float]]:
    """Find the most crowding of each element that has a neighbour anywhere, to three digits."""
    elements = data.elements.tolist()
    sample, core = _most_crowded(data, neighbours), Core(elements, neighbours.cutoff, {})
    most = np.zeros((len(elements), 2))
    for block in blocks_of(sample.sizes, 2**10):
        graph = build_graph(
            [sample[i] for i in range(block.start, block.stop)], elements, neighbours
        )
        np.maximum.at(most, graph.types.numpy(), core.crowding(graph).nan_to_num(0, 0).numpy())
    rows = zip(elements, most.tolist(), strict=True)
    return {name: [float(f"{v:.3g}") for v in row] for name, row in rows if row[0] > 1e-3}


def _most_crowded(data: Structures, neighbours: NeighbourCache) -> Structures:
    """Take for each element the frames with the closest pairs, the densest, and an even sample."""
    pairs, closest = neighbours.measure(data)
    count, chosen = max(_FRAMES // len(data.elements), 50), set[int]()
    for has_element in (data.composition() > 0).T:
        rows = np.flatnonzero(has_element)
        chosen.update(spread(rows, count))
        for key in (closest, -pairs / data.sizes):
            chosen.update(rows[key[rows].argsort(kind="stable")[:count]])
    return data.subset(sorted(chosen))


def _untrained_limits(name: str) -> list[float]:
    number = atomic_numbers[name]
    values = torch.tensor([number, number, _UNTRAINED_SHARE * 2 * covalent_radii[number]])
    pair = float(zbl(*values))
    return [_UNTRAINED_NEIGHBOURS * pair, _UNTRAINED_NEIGHBOURS**0.25 * pair]


def _switch(x: Tensor) -> Tensor:
    """Fall from 1 at x = 0 to 0 at x = 1, with two continuous derivatives."""
    x = x.clamp(0, 1)
    return 1 - x**3 * (10 - x * (15 - 6 * x))
