"""DeepPot-SE as trainkeel trains it: the network, with its fits to the data and its fast forms."""

from collections.abc import Sequence
from typing import Self

from trainkeel.atoms.graph import Graph
from trainkeel.atoms.neighbours import NeighbourCache
from trainkeel.atoms.nn.fast_path import FastFunction, FastPath
from trainkeel.atoms.nn.model import Neighbours
from trainkeel.atoms.structures import Frame, Structures
from trainkeel.families.deeppot import initialisation, resizing
from trainkeel.families.deeppot.fast.adaptive import AdaptiveSpline
from trainkeel.families.deeppot.fast.layout import arrange
from trainkeel.families.deeppot.fast.table import TableOnDemand, tabulate
from trainkeel.families.deeppot.network import DeepPotNetwork


class DeepPot(DeepPotNetwork):
    """The DeepPot-SE potential, with random weights.

    Args:
        config: The `model` section. It sees no data, so give `elements` and a list for `sel`.

    Example:
        >>> DeepPot({"elements": ["O", "H"], "sel": [46, 92]}).cutoff
        6.0
    """

    _table: TableOnDemand | None = None

    def __getstate__(self) -> dict[str, object]:
        return super().__getstate__() | {"_table": None}  # a copy has no need of it

    def graph(self, frames: Sequence[Frame], neighbours: Neighbours | None = None) -> Graph:
        """Build the graph, with all that the spline would otherwise have to ask the device for."""
        graph = super().graph(frames, neighbours)
        return arrange(graph, self.neighbour_counts(graph), together=not self.offsets.is_cpu)

    def initialise(self, train: Structures, neighbours: NeighbourCache, seed: int) -> None:
        initialisation.fit_to_data(self, train, neighbours, seed)

    def adapt(self, start: Self, sample: Structures, neighbours: NeighbourCache) -> None:
        resizing.match_start(self, start, sample, neighbours)

    def anchor(self, sample: Structures) -> None:
        initialisation.fit_binding_energies(self, sample)

    def record_ranges(self, train: Structures, neighbours: NeighbourCache) -> None:
        initialisation.record_closest(self, train, neighbours)

    def fast_path(self, train: Structures, neighbours: NeighbourCache) -> FastPath:
        return AdaptiveSpline(self, train, neighbours)

    def for_prediction(self) -> FastFunction:
        self._table = self._table or TableOnDemand(self)
        return self._table.restart()

    def for_inference(self) -> tuple[Self, FastFunction | None]:
        copy = self.with_plain_offsets()  # a copy, so that the table cannot go stale
        return copy, tabulate(copy)
