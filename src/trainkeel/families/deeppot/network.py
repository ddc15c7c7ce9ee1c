"""DeepPot-SE (`se_e2_a`), after Zhang et al., NeurIPS 31, 4436 (2018).

For an atom i and a neighbour j at the vector r_ij, of length r:

    s_ij = w(r) / r                  w falls smoothly from 1 at `smooth_from` to 0 at the cutoff
    R_ij = s_ij (1, r_ij / r)        a row of the environment matrix, (4,), then standardised
    G_ij = embedding(R_ij[0])        (M,)
    A_i  = Σ_j R_ij ⊗ G_ij / N       the moments, (4, M)
    D_i  = A_iᵀ A_i[:, :axis]        the descriptor, (M, axis), which no rotation changes
    E_i  = fitting(D_i)              in eV

As in DeePMD-kit, an atom has N = sum(sel) slots for its neighbours. The sum covers the empty slots
too, each as a neighbour at the cutoff. There is a fitting net for each element, and an embedding
net for each element of the neighbour, or for each pair of elements.
"""

from collections.abc import Iterable, Sequence
from typing import cast

import torch
from torch import Tensor, nn

from trainkeel.atoms.graph import Graph, sum_by
from trainkeel.atoms.nn.model import Neighbours
from trainkeel.atoms.nn.potential import Potential
from trainkeel.atoms.structures import Frame
from trainkeel.base.console import log
from trainkeel.base.errors import InputError
from trainkeel.base.settings import Tree, parse
from trainkeel.families.deeppot.config import DeepPotConfig
from trainkeel.families.deeppot.residual import Layer, Net


class DeepPotNetwork(Potential):
    """The plain form of the model. `DeepPot` adds its fast forms and its fits to the data."""

    config: DeepPotConfig
    embedding: Sequence[Net]
    fitting: Sequence[Net]
    mean: Tensor  # (n_elements, 4) of R, by the centre's element
    deviation: Tensor  # (n_elements, 4) the standard deviation of R
    #: The smallest distance in all its training data, in Å, or 0 if unknown. A table of the
    #: embedding must cover it, whether trainkeel or DeePMD-kit makes that.
    closest: Tensor
    sel: Tensor  # (n_elements,) the slots for neighbours of each element
    sees: Tensor  # (n_elements, n_elements) false for the pairs of elements that are excluded
    hops = 1
    readout_parts = ("fitting",)
    anchors_by_constant = True

    def __init__(self, config: DeepPotConfig | Tree) -> None:
        config = parse(DeepPotConfig, config, "model")
        if config.elements is None or isinstance(config.sel, str):
            raise InputError("DeepPot needs `elements` and a list for `sel`; it sees no data.")
        super().__init__(config)
        self.slots = sum(config.sel)
        self._has_warned = False

        count = len(self.elements)
        self.embedding = _module_list(
            Net(1, config.embedding) for _ in range(count if config.one_side else count**2)
        )
        width = config.embedding.layers[-1] * config.axis
        few_skips = config.variant == "tensorflow"
        self.fitting = _module_list(
            Net(width, config.fitting, output=True, few_skips=few_skips) for _ in range(count)
        )
        sees = torch.ones(count, count, dtype=torch.bool)
        for a, b in config.exclude:
            sees[a, b] = sees[b, a] = False
        self.register_buffer("mean", torch.zeros(count, 4, dtype=torch.float64))
        self.register_buffer("deviation", torch.ones(count, 4, dtype=torch.float64))
        self.register_buffer("closest", torch.zeros((), dtype=torch.float64))
        self.register_buffer("sel", torch.tensor(config.sel), persistent=False)
        self.register_buffer("sees", sees, persistent=False)

    @property
    def cuts_neighbours(self) -> bool:
        """Whether `sel` is a limit, as it is in DeePMD-kit.

        A model that is known to have been trained on whole neighbourhoods keeps them whole. Its
        count of empty slots then goes below zero, which continues its energy smoothly.
        """
        return self.record.version is None or "sel-small" in self.record.allowed

    def graph(self, frames: Sequence[Frame], neighbours: Neighbours | None = None) -> Graph:
        """Build the graph. If the model `cuts_neighbours`, the nearest ones get the slots."""
        graph = super().graph(frames, neighbours)
        if not self.cuts_neighbours:
            return graph
        sel = torch.tensor(self.config.sel)
        needed = self.neighbour_counts(graph).amax(dim=0)
        if (needed <= sel).all():
            return graph
        if not self._has_warned:
            self._has_warned = True
            log.warning(
                f"The model's sel is {self.config.sel}, but a structure needs {needed.tolist()} "
                f"for {', '.join(self.elements)}. The farthest neighbours are dropped, so the "
                "energy can jump. This warning appears only once."
            )
        graph = graph.select_pairs(graph.vectors.norm(dim=1).argsort(stable=True))
        if self.config.variant == "pytorch":
            graph = graph.select_pairs(_rank(graph.centre) < self.slots)
        graph = graph.select_pairs(_rank(self._groups(graph)) < sel[graph.types[graph.neighbour]])
        return graph.select_pairs(graph.centre.argsort(stable=True))

    def atomic_energies(self, graph: Graph) -> Tensor:
        centre, neighbour = graph.types[graph.centre], graph.types[graph.neighbour]
        rows = (self._raw_rows(graph) - self.mean[centre]) / self.deviation[centre]
        rows = rows * self.sees[centre, neighbour, None]
        # Pad only to as many slots as some atom fills. A row of zeros adds nothing to the moments.
        counts = self.neighbour_counts(graph)
        widths = counts.amax(dim=0)
        slot = (widths.cumsum(0) - widths)[neighbour] + _rank(self._groups(graph))
        padded = rows.new_zeros(len(graph.types), int(widths.sum()), 4)
        padded = padded.index_put((graph.centre, slot), rows)
        empty = self.empty_slots(graph.types, counts)

        energies = rows.new_zeros(len(graph.types))
        for t, atoms in _atoms_by_element(graph).items():
            empty_row = -self.mean[t] / self.deviation[t]
            moments = []
            for u, block in enumerate(padded[atoms].split(widths.tolist(), dim=1)):
                # An empty slot counts as a neighbour at the cutoff: one more row stands for all.
                block = torch.cat([block, empty_row.expand(len(atoms), 1, 4)], dim=1)
                embedded = self.embedding_net(t, u)(block[..., :1])
                weights = torch.ones_like(block[..., :1])
                weights[:, -1, 0] = empty[atoms, u]
                moments.append((block * weights).to(embedded.dtype).mT @ embedded)
            energy = self.fit(t, torch.stack(moments).sum(dim=0) / self.slots)
            energies = energies.index_put((atoms,), energy.double())
        return energies

    def state_for(self, rows: Sequence[int]) -> dict[str, Tensor]:
        count = len(self.elements)
        pairs = rows if self.config.one_side else [t + count * u for u in rows for t in rows]
        nets = nn.ModuleDict(
            {
                "embedding": nn.ModuleList(self.embedding[pair] for pair in pairs),
                "fitting": nn.ModuleList(self.fitting[row] for row in rows),
            }
        )
        tables = {"offsets": self.offsets, "mean": self.mean, "deviation": self.deviation}
        state = {name: table[list(rows)] for name, table in tables.items()}
        return state | {"closest": self.closest} | nets.state_dict()

    def embedding_net(self, centre: int, neighbour: int) -> Net:
        """Return the net of this pair of elements. It maps R[0], (..., 1), to G, (..., M)."""
        pair = centre + len(self.elements) * neighbour
        return self.embedding[neighbour if self.config.one_side else pair]

    def descriptors(self, moments: Tensor) -> Tensor:
        """Compute D, (n_atoms, M * axis), from the moments, (n_atoms, 4, M)."""
        moments = moments.to(getattr(torch, self.config.fitting.precision))
        return (moments.mT @ moments[..., : self.config.axis]).flatten(1)

    def fit(self, element: int, moments: Tensor) -> Tensor:
        """Compute one element's energies, (n_atoms,) in eV, from the moments, (n_atoms, 4, M)."""
        return self.fitting[element](self.descriptors(moments))[:, 0]

    def switch(self, distances: Tensor) -> tuple[Tensor, Tensor]:
        """Return w(r) and dw/dr, for distances in Å."""
        width = self.cutoff - self.config.smooth_from
        u = ((distances - self.config.smooth_from) / width).clamp(0, 1)
        return 1 + u**3 * (u * (15 - 6 * u) - 10), (u * (1 - u)) ** 2 * (-30 / width)

    def neighbour_counts(self, graph: Graph) -> Tensor:
        """Count each atom's neighbours of each element, (n_atoms, n_elements)."""
        shape = len(graph.types), len(self.elements)
        return torch.bincount(self._groups(graph), minlength=shape[0] * shape[1]).view(shape)

    def empty_slots(self, types: Tensor, counts: Tensor) -> Tensor:
        """Count the slots that these `neighbour_counts` leave empty, (n_atoms, n_elements)."""
        empty = self.sel - counts
        return empty * self.sees[types] if self.config.variant == "tensorflow" else empty

    def fitting_layer(self, element: int, depth: int) -> Layer:
        """Return a layer of an element's fitting net. The output layer has the depth -1."""
        return self.fitting[element].layers[depth]

    def fitting_inputs(self, graphs: Iterable[Graph], depth: int) -> dict[int, Tensor]:
        """Collect the inputs of `fitting_layer` for each element in the graphs, (n_atoms, k)."""
        found: dict[int, list[Tensor]] = {}
        elements = {self.fitting_layer(t, depth): t for t in range(len(self.elements))}

        def collect(layer: Layer, inputs: tuple[Tensor, ...]) -> None:
            found.setdefault(elements[layer], []).append(inputs[0])

        hooks = [layer.register_forward_pre_hook(collect) for layer in elements]
        for graph in graphs:
            self.atomic_energies(graph)
        for hook in hooks:
            hook.remove()
        return {element: torch.cat(parts) for element, parts in found.items()}

    @torch.no_grad()
    def fit_statistics(self, graphs: Iterable[Graph]) -> None:
        """Set `mean` and `deviation` from all slots of all atoms, an empty one counting as zero."""
        count = len(self.elements)
        sums = torch.zeros(count, 2, 4, dtype=torch.float64)
        slots = torch.zeros(count, dtype=torch.float64)
        for graph in graphs:
            centre = graph.types[graph.centre]
            rows = self._raw_rows(graph) * self.sees[centre, graph.types[graph.neighbour], None]
            sums += sum_by(torch.stack([rows, rows**2], dim=1), centre, count)
            slots += torch.bincount(graph.types, minlength=count) * self.slots
        sums[..., 1:] = sums[..., 1:].mean(dim=-1, keepdim=True)  # the three directions are pooled
        mean, square = (sums / slots.clamp(min=1)[:, None, None]).unbind(dim=1)
        self.deviation[:] = (square - mean**2).clamp(min=0.01**2).sqrt()
        self.deviation[slots == 0] = 0.1
        self.mean[:, 0] = mean[:, 0] if self.config.centre_inputs else 0

    def _raw_rows(self, graph: Graph) -> Tensor:
        """Compute R before it is standardised, (n_pairs, 4), in 1/Å."""
        distances = graph.vectors.norm(dim=1, keepdim=True)
        inverse = 1 / (distances + self.config.protection)
        weight, _ = self.switch(distances)
        return weight * torch.cat([inverse, graph.vectors * inverse**2], dim=1)

    def _groups(self, graph: Graph) -> Tensor:
        """Label the pairs, (n_pairs,), by their centre and the element of their neighbour."""
        return graph.centre * len(self.elements) + graph.types[graph.neighbour]


def _module_list(nets: Iterable[Net]) -> Sequence[Net]:
    """Make a `ModuleList` whose items keep their type."""
    return cast(Sequence[Net], nn.ModuleList(nets))


def _atoms_by_element(graph: Graph) -> dict[int, Tensor]:
    """Return the indices of the atoms of each element in the graph, in order of element."""
    groups = graph.types.argsort(stable=True).split(torch.bincount(graph.types).tolist())
    return {element: atoms for element, atoms in enumerate(groups) if len(atoms)}


def _rank(groups: Tensor) -> Tensor:
    """Count, for each entry, the earlier ones that have the same value."""
    ordered, order = groups.sort(stable=True)
    positions = torch.arange(len(groups), device=groups.device)
    ranks = positions - torch.searchsorted(ordered, ordered)
    return torch.empty_like(ranks).index_put((order,), ranks)
