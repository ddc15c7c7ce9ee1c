"""DeepPot-SE for inference: the spline of training, fitted once to weights that no longer change.

Its grid follows from the model alone. So a result never depends on the structures that came
before it, and the forces stay the exact gradient of one smooth energy.
"""

import math
from copy import deepcopy
from typing import NamedTuple, Self

import torch
from torch import Tensor

from trainkeel.atoms.graph import Graph
from trainkeel.base import foreach
from trainkeel.families.deeppot.fast.basis import ORDER
from trainkeel.families.deeppot.fast.fitting import Folded, fold
from trainkeel.families.deeppot.fast.layout import Team
from trainkeel.families.deeppot.fast.spline import INTERVALS, Spline
from trainkeel.families.deeppot.network import DeepPotNetwork


class Accuracy(NamedTuple):
    """The error aimed at, and the most allowed, in an embedding's slope relative to its largest."""

    target: float
    limit: float


FOR_DYNAMICS = Accuracy(1e-8, 1e-6)
#: A file holds forces to eight decimals, which the table's error must stay well below.
FOR_FILES = Accuracy(1e-10, 1e-9)
#: To tabulate one pair of elements takes as long as the plain path does for this many pairs.
_PAIRS_FOR_A_NET = 1000
#: T outgrows the plain path's tensors unless an atom has this many neighbours for each element.
_PAIRS_FOR_AN_ELEMENT = 4
#: A table starts at this share of the smallest distance in training.
_SHARE_OF_CLOSEST = 0.7
#: Where it starts if that distance is unknown, in Å.
_DEFAULT_SHORTEST = 0.6


class Table(Spline):
    """A spline with fixed coefficients.

    They are fitted to `precise`, the model in float64, as a spline through the rounding noise of
    float32 would be rough.
    """

    def __init__(
        self, model: DeepPotNetwork, precise: DeepPotNetwork, shortest: float, intervals: int
    ) -> None:
        super().__init__(precise, shortest, intervals)
        elements = range(len(model.elements))
        solver, nodes = self.basis.solver, self.basis.nodes
        coefficients = [solver @ self.embeddings([t], nodes)[0] for t in elements]
        self.error = max(self._slope_error(t, coefficients[t]) for t in elements)
        self.coefficients = (torch.stack(coefficients) / model.slots).to(self.dtype)
        self.model = model
        self._folds: dict[int, Folded | None] = {}

    def tables(self, centres: list[int]) -> Tensor:
        return torch.stack([self.coefficients[t] for t in centres])

    def _folded(self, team: Team, table: Tensor) -> Folded | None:
        """Fold each element once, for all the atoms that are to come."""
        if (element := team.elements[0]) not in self._folds:
            with torch.no_grad():
                self._folds[element] = fold(self.model, element, table, self.negligible, math.inf)
        return self._folds[element]

    def _slope_error(self, centre: int, coefficients: Tensor) -> float:
        """Compare the spline's slope with the net's between the nodes, by central differences."""
        middles, step = (self.basis.nodes[1:] + self.basis.nodes[:-1]) / 2, 1e-4
        s = torch.cat([middles + step, middles - step])
        spline = torch.sub(*(self.basis.design(s) @ coefficients).chunk(2, dim=1))
        net = torch.sub(*self.embeddings([centre], s)[0].chunk(2, dim=1))
        largest = net.abs().amax((1, 2))
        return float(((spline - net).abs().amax((1, 2)) / largest).where(largest > 0, 0).max())


class TableOnDemand:
    """A fast function that turns to a table once a call has given it enough work to repay one."""

    def __init__(self, model: DeepPotNetwork) -> None:
        self.model, self._pairs_so_far = model, 0
        self._table: Table | None = None
        #: Copies of what went into the table. Empty if none has been tried.
        self._made_from: list[Tensor] = []

    def restart(self) -> Self:
        """Count anew, so that equal calls get equal results, but keep a table that still holds."""
        self._pairs_so_far = 0
        if not all(map(_is_same, _tabulated(self.model), self._made_from)):
            self._table, self._made_from = None, []
        return self

    def __call__(self, graph: Graph) -> tuple[Tensor, Tensor] | None:
        pairs, count = len(graph.centre), len(self.model.elements)
        if pairs < _PAIRS_FOR_AN_ELEMENT * count * len(graph.types):
            return None
        self._pairs_so_far += pairs
        if self._pairs_so_far < _PAIRS_FOR_A_NET * count**2:
            return None
        if not self._made_from:
            self._table = tabulate(self.model, FOR_FILES)
            self._made_from = foreach.clones(_tabulated(self.model))
        return self._table(graph) if self._table else None


def _is_same(a: Tensor, b: Tensor) -> bool:
    return (a.dtype, a.device) == (b.dtype, b.device) and torch.equal(a, b)


def _tabulated(model: DeepPotNetwork) -> list[Tensor]:
    """List what goes into a table and its folds. The other weights are read at each use."""
    first_layers = [net.layers[0].weight for net in model.fitting]
    embeddings = [weight for net in model.embedding for weight in net.parameters()]
    return [*embeddings, *first_layers, model.mean, model.deviation, model.closest]


@torch.no_grad()
def tabulate(model: DeepPotNetwork, accuracy: Accuracy = FOR_DYNAMICS) -> Table | None:
    """Build the coarsest table that meets the target error, or else the finest.

    Returns None if even that is too inaccurate, as it is for `relu`.
    """
    shortest = min(_SHARE_OF_CLOSEST * float(model.closest) or _DEFAULT_SHORTEST, model.cutoff / 2)
    is_precise = model.config.embedding.precision == "float64"
    precise = model if is_precise else deepcopy(model).double()
    table = Table(model, precise, shortest, INTERVALS[0])
    while table.error > accuracy.target and table.basis.intervals < INTERVALS[-1]:
        # The error falls no faster than this, so the grids in between need not be tried.
        needed = table.basis.intervals * (table.error / accuracy.target) ** (1 / ORDER)
        intervals = next((n for n in INTERVALS if n > needed), INTERVALS[-1])
        table = Table(model, precise, shortest, intervals)
    return table if table.error <= accuracy.limit else None
