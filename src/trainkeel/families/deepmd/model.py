"""Any of DeePMD-kit's energy models, as a function of pair vectors."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trainkeel.atoms.checks.geometry import closest_distance
from trainkeel.atoms.graph import Graph, element_indices
from trainkeel.atoms.neighbours import NeighbourCache
from trainkeel.atoms.nn.model import Neighbours
from trainkeel.atoms.nn.potential import Potential
from trainkeel.atoms.offsets.fitting import sample_for_offsets, thinned
from trainkeel.atoms.structures import Frame, Structures
from trainkeel.atoms.structures.frame import complete_cells
from trainkeel.base.errors import InputError
from trainkeel.base.settings import Tree, lookup, parse
from trainkeel.base.shield import shielded
from trainkeel.families.deepmd import package
from trainkeel.families.deepmd.config import DeePMDConfig


@dataclass(frozen=True, eq=False)
class SlotGraph(Graph):
    """A graph with each atom's pairs in a row, and with any frame and atom parameters."""

    slots: Tensor  # (n_atoms, most pairs): indices of pairs, and then -1
    #: Runs of atoms that the network takes in one call, each with its frame parameters.
    runs: list[tuple[slice, slice, Tensor | None]]
    atom_state: Tensor | None  # (n_atoms, n_features)


class DeePMD(Potential):
    """Hosts one of DeePMD-kit's networks, with random weights. The offsets stay outside it.

    Args:
        config: The `model` section. It sees no data, so give `elements`, and a number for `sel`.
    """

    config: DeePMDConfig
    readout_parts = ("fitting_net",)
    anchors_by_constant = True

    def __init__(self, config: DeePMDConfig | Tree) -> None:
        config = parse(DeePMDConfig, config, "model")
        super().__init__(config)
        self.net: Any = package.build_network(config.section(), config.tables)

    @property
    def hops(self) -> int | None:  # type: ignore[override]
        """DPA-2 and DPA-3 pass messages, over a number of pairs that they do not tell."""
        return None if self.net.has_message_passing() else 1

    def bytes_per_pair(self) -> int:
        return 100_000  # with attention among a hundred neighbours

    def graph(self, frames: Sequence[Frame], neighbours: Neighbours | None = None) -> SlotGraph:
        graph = super().graph(frames, neighbours)
        counts = torch.bincount(graph.centre, minlength=len(graph.types))
        starts, places = counts.cumsum(0) - counts, torch.arange(max(int(counts.max()), 1))
        slots = torch.where(places < counts[:, None], starts[:, None] + places, -1)
        ends = [0, *counts.cumsum(0).tolist()]
        runs = [
            (atoms, slice(ends[atoms.start], ends[atoms.stop]), state)
            for atoms, state in self._runs(frames)
        ]
        atom_state = None
        if self.config.takes_atom_state:
            atom_state = torch.tensor(np.concatenate([self._input(f, "aparam") for f in frames]))
        return SlotGraph(**vars(graph), slots=slots, runs=runs, atom_state=atom_state)

    def _runs(self, frames: Sequence[Frame]) -> Iterator[tuple[slice, Tensor | None]]:
        """Join the whole batch as one frame, unless each frame has parameters of its own."""
        ends = np.cumsum([len(frame) for frame in frames]).tolist()
        if not self.config.takes_state:
            yield slice(0, ends[-1]), None
            return
        for frame, end in zip(frames, ends, strict=True):
            yield slice(end - len(frame), end), torch.tensor(self._input(frame, "fparam"))[None]

    def _input(self, frame: Frame, name: str) -> np.ndarray:
        """Give a frame's `fparam` or `aparam`, and refuse one that does not fit."""
        key, width = (
            "state" if name == "fparam" else "atom_state",
            self.config.input_width(f"numb_{name}"),
        )
        values = getattr(frame, key)
        if values is None:
            values = lookup(self.config.network, f"fitting_net.default_{name}")
        if values is None or np.shape(values)[-1] != width:
            found = "none" if values is None else np.shape(values)[-1]
            raise InputError(
                f"the model has numb_{name} {width}, but {frame.origin} gives {found}. "
                f"Name its key in data.keys.{key}."
            )
        return np.asarray(values, dtype=float)

    def atomic_energies(self, graph: Graph) -> Tensor:
        assert isinstance(graph, SlotGraph)
        with package.on_device(graph.vectors.device):
            energies = torch.cat([self._energies_of(graph, *run) for run in graph.runs])
        if hasattr(inner := self.net.atomic_model, "zbl_weight"):
            inner.zbl_weight = inner.zbl_weight.detach()  # or the model could no longer be copied
        return energies

    def _energies_of(
        self, graph: SlotGraph, atoms: slice, pairs: slice, state: Tensor | None
    ) -> Tensor:
        """Put some atoms at the origin, with a ghost of the neighbour at the end of each pair."""
        count, slots = atoms.stop - atoms.start, graph.slots[atoms]
        positions = torch.cat([graph.vectors.new_zeros(count, 3), graph.vectors[pairs]])[None]
        owners = torch.cat(
            [torch.arange(atoms.start, atoms.stop, device=slots.device), graph.neighbour[pairs]]
        )
        types, ghosts = (
            graph.types[owners][None],
            torch.where(slots < 0, -1, slots - pairs.start + count),
        )
        listed = self.net.format_nlist(
            positions.detach(), types, ghosts[None], extra_nlist_sort=True
        )
        atom_state = None if graph.atom_state is None else graph.atom_state[None, atoms]
        outputs = self.net.atomic_model.forward_common_atomic(
            positions, types, listed, (owners - atoms.start)[None], state, atom_state
        )
        return outputs["energy"].flatten()

    def initialise(self, train: Structures, neighbours: NeighbourCache, seed: int) -> None:
        """Let the package fit the statistics of its inputs, and then fit the offsets."""
        samples = list(map(self._sample, thinned(sample_for_offsets(train, neighbours, seed))))
        with shielded(), package.on_device(self.offsets.device):
            self.net.atomic_model.compute_or_load_stat(
                lambda: samples, compute_or_load_out_stat=False
            )
        for part in self.net.modules() if self.config.balanced else ():
            if (block := getattr(part, "se_atten", None)) is not None:
                # The directions of n neighbours mostly cancel, to about √n. Without this scaling
                # the descriptor would be small, and nearly all distances.
                block.stddev[..., 0] /= 2
                block.stddev[..., 1:] /= max(block.nnei**0.5 / 3, 1)
        super().initialise(train, neighbours, seed)

    def _sample(self, frame: Frame) -> dict[str, Tensor | None]:
        """Give a frame as the package's loader would. An open direction gets room to spare."""
        types = element_indices([frame], self.elements)
        span = 2 * np.ptp(frame.positions) + 3 * self.cutoff
        arrays = {
            "coord": frame.positions,
            "atype": types,
            "natoms": [len(frame), len(frame), *np.bincount(types, minlength=len(self.elements))],
            "box": complete_cells(frame.cell[None], frame.pbc[None], span).ravel(),
        }
        arrays |= {
            n: self._input(frame, n)
            for n in ("fparam", "aparam")
            if self.config.input_width(f"numb_{n}")
        }
        return {name: torch.tensor(np.array(values))[None] for name, values in arrays.items()}

    def record_ranges(self, train: Structures, neighbours: NeighbourCache) -> None:
        """Compression needs the smallest distance that the model has seen."""
        if (closest := closest_distance(train, neighbours)) < (
            self.net.get_min_nbor_dist() or np.inf
        ):
            self.net.min_nbor_dist.fill_(closest)
