"""The base class of interatomic potentials: from atomic energies to energy, forces and virial."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import replace
from typing import Self

import numpy as np
import torch
from torch import Tensor

from trainkeel.atoms.config import DataConfig
from trainkeel.atoms.graph import Graph, sum_by
from trainkeel.atoms.neighbours import NeighbourCache, Pairs
from trainkeel.atoms.neighbours.pieces import Cutter, Piece
from trainkeel.atoms.nn.config import PotentialConfig
from trainkeel.atoms.nn.fast_path import FastFunction, FastPath
from trainkeel.atoms.nn.model import AtomicModel, Neighbours
from trainkeel.atoms.nn.repulsion import Core
from trainkeel.atoms.offsets.fitting import energy_offsets, sample_for_offsets, thinned
from trainkeel.atoms.segments import Segments
from trainkeel.atoms.structures import Frame, Structures
from trainkeel.base.devices import upload
from trainkeel.base.errors import InputError, is_out_of_memory
from trainkeel.base.findings import Origin


class Potential(AtomicModel):
    """An interatomic potential whose energy is a sum over atoms.

    A subclass builds its layers in `__init__` and implements `atomic_energies`, which gives E_i
    from the vectors r_ij = r_j - r_i to an atom's neighbours. This class adds the reference
    energy e of each element, and takes the derivatives:

        E   = Σ_i (E_i + e[type_i])                 energy, in eV
        F_i = Σ_j (∂E/∂r_ij - ∂E/∂r_ji)             forces, in eV/Å
        W   = -Σ_ij r_ij ⊗ ∂E/∂r_ij                 virial, in eV; the stress is -W / volume

    All other methods have defaults that suit any potential.

    Attributes:
        config: The `model` section, with `elements` filled in.
        elements: The names of the elements, in the order that `Graph.types` counts them.
        cutoff: The largest distance of a pair in the graph, in Å.
        offsets: The reference energies e, (n_elements,), in eV and float64. They are fitted to
            the training data before step 1.
        hops: How many pairs away the farthest atom that E_i depends on can be: 1 if it sees only
            its own neighbours. A model that states this has its large frames predicted in pieces.
        readout_parts: The names of the layers that each level of theory has for itself.
        piece_bytes: The memory for one piece. A frame that needs no more is not cut.

    Example:
        >>> class Repulsion(Potential):
        ...     def __init__(self, config):
        ...         super().__init__(config)
        ...         self.strength = torch.nn.Parameter(torch.ones(len(self.elements)))
        ...
        ...     def atomic_energies(self, graph):
        ...         overlap = (self.cutoff - graph.vectors.norm(dim=1)) ** 2
        ...         total = overlap.new_zeros(len(graph.types)).index_add(0, graph.centre, overlap)
        ...         return self.strength[graph.types] * total
        >>> model = Repulsion(PotentialConfig(name="repulsion", elements=["Ar"], cutoff=4.0))
        >>> model.cutoff, model.offsets.tolist()
        (4.0, [0.0])
    """

    config: PotentialConfig
    per_atom = ("energies", "forces")
    hops: int | None = None
    readout_parts: tuple[str, ...] = ("readout",)
    piece_bytes = 2_500_000_000
    #: Whether isolated atoms are given their energies by a constant for each element, which is all
    #: that another program's format can hold. The net then has to learn the binding energies.
    anchors_by_constant = False

    def __init_subclass__(cls) -> None:
        """Let no class that changes the energy inherit `hops`, as it may see farther."""
        super().__init_subclass__()
        if "hops" not in vars(cls) and "atomic_energies" in vars(cls):
            cls.hops = None

    def __init__(self, config: PotentialConfig) -> None:
        super().__init__(config)
        if config.fidelities:
            raise InputError(f"{type(self).__name__} is one level of theory. Remove `fidelities`.")
        self.register_buffer("offsets", torch.zeros(len(self.elements), dtype=torch.float64))
        self._core = None
        if config.repulsion == "zbl":
            self._core = Core(self.elements, self.cutoff, config.repulsion_limits or {})

    def atomic_energies(self, graph: Graph) -> Tensor:
        """Compute each atom's energy from the vectors to its neighbours.

        Training differentiates it twice. A neighbour's contribution should fall smoothly to zero
        at the cutoff, and an atom may have no neighbour at all.

        Args:
            graph: A batch of structures. `graph.vectors` is (n_pairs, 3), in Å and float64.

        Returns:
            Energies, (n_atoms,), in eV, of any floating type. `forward` adds the `offsets`.
        """
        raise NotImplementedError(f"{type(self).__name__} has to define atomic_energies(graph)")

    def forward(self, graph: Graph, virial: bool = True) -> dict[str, Tensor]:
        """Compute the energies, the forces and, unless `virial` is false, the virials.

        It works under `torch.no_grad` too. Outside it, a loss on any output trains the weights.

        Returns:
            In float64, `energy` (n_frames,) and `energies` (n_atoms,) in eV, `forces`
            (n_atoms, 3) in eV/Å, and `virial` (n_frames, 3, 3) in eV.
        """
        return _with_totals(self._atomic_terms(graph, virial), graph.frame, len(graph.sizes))

    def run(
        self, frames: Sequence[Frame], neighbours: Neighbours | None = None
    ) -> dict[str, Tensor]:
        """Compute what `forward` does for a batch, and in pieces if it is too large for memory."""
        if self.hops is None or type(self).forward is not Potential.forward:
            return super().run(frames, neighbours)
        search = self._search(neighbours)
        lists = {id(frame): search(frame) for frame in frames}
        n_pairs = sum(len(lists[id(frame)].centre) for frame in frames)
        is_large = n_pairs * self.bytes_per_pair() > self.piece_bytes
        # An accelerator says when its memory runs out. On a CPU, the process would be killed.
        if not (is_large and self.offsets.is_cpu):
            try:
                return super().run(frames, lambda frame: lists[id(frame)])
            except RuntimeError as error:
                if not (is_large and is_out_of_memory(error)):
                    raise
        parts = [self._run_in_pieces(frame, lists[id(frame)]) for frame in frames]
        return {name: torch.cat([part[name] for part in parts]) for name in parts[0]}

    def pair_terms(
        self, frame: Frame, pairs: Pairs, own: np.ndarray | None = None
    ) -> tuple[Tensor, Tensor]:
        """Compute E_i, (n_atoms,), and ∂E/∂r_ij, (n_pairs, 3), for a program that sums the forces.

        A model that knows its `hops` can be asked for the part of some atoms, by the indices `own`.
        """
        if type(self).forward is not Potential.forward:
            raise InputError(
                f"{type(self).__name__} has its own forward, which gives no force for each pair. "
                "Move all of its energy into atomic_energies."
            )
        fits = len(pairs.centre) * self.bytes_per_pair() <= self.piece_bytes
        if self.hops is None or (fits and own is None):
            return self._terms_by_row(frame, pairs, None)
        energies = self.offsets.new_zeros(len(frame))
        gradient = self.offsets.new_zeros(len(pairs.centre), 3)
        for piece in self._pieces(frame, pairs, own):
            terms = self._terms_by_row(piece.frame, piece.pairs, piece.is_core)
            energies[piece.atoms] += terms[0]
            gradient[piece.rows] += terms[1]
        return energies, gradient

    def _terms_by_row(
        self, frame: Frame, pairs: Pairs, counted: np.ndarray | None
    ) -> tuple[Tensor, Tensor]:
        """Give the gradient in the order of `pairs`, of which a model's graph may drop some."""
        graph, device = self._whole_graph(frame, pairs), self.offsets.device
        mask = None if counted is None else upload(torch.tensor(counted), device)
        energies, gradient = self._pair_terms(graph.to(device), mask)
        if (rows := pairs.rows_of(frame, graph.centre.numpy(), graph.vectors.numpy())) is None:
            return energies, gradient
        whole = gradient.new_zeros(len(pairs.centre), 3)
        return energies, whole.index_add_(0, upload(torch.tensor(rows), device), gradient)

    def bytes_per_pair(self) -> int:
        """Estimate from above the memory that a prediction needs for each pair."""
        return 25_000

    def _run_in_pieces(self, frame: Frame, pairs: Pairs) -> dict[str, Tensor]:
        """Add up the energies of the pieces' cores, and the forces and virials of each of those."""
        device = self.offsets.device
        sums: dict[str, Tensor] = {}
        for piece in self._pieces(frame, pairs):
            graph = self._whole_graph(piece.frame, piece.pairs).to(device)
            terms = self._atomic_terms(graph, True, upload(torch.tensor(piece.is_core), device))
            atoms = Segments(upload(torch.tensor(piece.atoms), device), len(frame), is_sorted=True)
            sums = {name: atoms.sum(values) + sums.get(name, 0) for name, values in terms.items()}
        return _with_totals(sums, torch.zeros(len(frame), dtype=torch.long, device=device), 1)

    def _pieces(self, frame: Frame, pairs: Pairs, own: np.ndarray | None = None) -> Iterator[Piece]:
        assert self.hops is not None
        cutter = Cutter(frame, pairs, self.hops)
        return map(cutter.piece, cutter.cores(self.piece_bytes // self.bytes_per_pair(), own))

    def _whole_graph(self, frame: Frame, pairs: Pairs) -> Graph:
        """Build a graph in which no atom stands for others, as a halo's atoms only look alike."""
        with self.using(self._fast_path, shortcuts=False):
            return self.graph([frame], lambda _: pairs)

    def _atomic_terms(
        self, graph: Graph, virial: bool, counted: Tensor | None = None
    ) -> dict[str, Tensor]:
        """Compute each atom's energy, force and, as (n_atoms, 9), its pairs' part of the virial."""
        (energies, gradient), n_atoms = self._pair_terms(graph, counted), len(graph.types)
        centres = Segments(graph.centre, n_atoms, is_sorted=True)
        terms = {
            "energies": energies,
            "forces": centres.sum(gradient) - Segments(graph.neighbour, n_atoms).sum(gradient),
        }
        if virial:
            products = graph.vectors[:, :, None] * gradient[:, None, :]
            terms["virial"] = -centres.sum(products.flatten(1))
        return terms

    def _pair_terms(self, graph: Graph, counted: Tensor | None) -> tuple[Tensor, Tensor]:
        """Compute the whole of E_i and ∂E/∂r_ij, in float64.

        They are those of the energy of the `counted` atoms, (n_atoms,) of bool, or else of all.
        """
        energies, gradient = self._evaluate(graph, counted)
        if energies.shape != graph.types.shape:
            raise InputError(
                f"{type(self).__name__}.atomic_energies gave the shape {tuple(energies.shape)} for "
                f"{len(graph.types)} atoms. Return one energy for each atom, as (n_atoms,)."
            )
        energies, gradient = energies.double() + self.offsets[graph.types], gradient.double()
        if self.config.isolated_atoms and (term := self._isolated_term(graph)):
            slopes = term[1] if counted is None else term[1] * counted[graph.centre, None]
            energies, gradient = energies + term[0], gradient + slopes
        return energies if counted is None else energies.where(counted, 0), gradient

    def energies_and_gradient(self, graph: Graph) -> tuple[Tensor, Tensor]:
        """Return E_i, (n_atoms,) in eV, and ∂E/∂r_ij, (n_pairs, 3) in eV/Å, by the plain path."""
        return differentiate(
            lambda vectors: self.atomic_energies(replace(graph, vectors=vectors)), graph.vectors
        )

    def _evaluate(self, graph: Graph, counted: Tensor | None) -> tuple[Tensor, Tensor]:
        """Return what `energies_and_gradient` does, with any core, and by a fast path if it can."""
        core = self._core if self._core and self._core.acts_on(graph) else None
        # With one hop, the atoms that do not count have no pairs, and so add no gradient.
        if not core and (counted is None or self.hops == 1):
            fast = self._fast_path(graph) if self._fast_path and not self.has_hooks() else None
            return fast or self.energies_and_gradient(graph)

        def energies_of(vectors: Tensor) -> Tensor:
            moved = replace(graph, vectors=vectors)
            energies = self.atomic_energies(moved)
            energies = core.blend(energies, moved) if core else energies
            return energies if counted is None else energies * counted

        return differentiate(energies_of, graph.vectors)

    @contextmanager
    def without_core(self) -> Iterator[None]:
        """Leave out any repulsive core, for training. It starts beyond the training data."""
        cores = [level._core for level in self.by_fidelity() if level._core]
        try:
            for core in cores:
                core.is_on = False
            yield
        finally:
            for core in cores:
                core.is_on = True

    def initialise(self, train: Structures, neighbours: NeighbourCache, seed: int) -> None:
        """Fit the offsets to what the labels have beyond the untrained model's own energies."""
        sample = thinned(sample_for_offsets(train, neighbours, seed))
        own = np.array([self.predict([frame])[0]["energy"] for frame in sample]) / sample.sizes
        shares = sample.composition(self.elements) / sample.sizes[:, None]
        self.fit_outputs(train)
        self.offsets -= self.offsets.new_tensor(np.linalg.lstsq(shares, np.nan_to_num(own))[0])

    def require_state(self, data: DataConfig) -> None:
        if data.has_fidelities and not self.config.fidelities:
            raise InputError("a fidelity is given, but the model has none. Leave it out.")

    def by_fidelity(self) -> Sequence["Potential"]:
        """List the plain potential of each level of theory."""
        return [self]

    def fit_outputs(self, train: Structures) -> None:
        self.offsets[:] = self.offsets.new_tensor(energy_offsets(train, self.elements))

    def fast_path(self, train: Structures, neighbours: NeighbourCache) -> FastPath:
        """Return the faster form that training may use. By default there is none."""
        return FastPath()

    def for_inference(self) -> tuple[Self, FastFunction | None]:
        """Return a model and its fast function, if any, for weights that no longer change."""
        return self, None

    # The methods below give each isolated atom the energy that `config.isolated_atoms` names.

    def anchor(self, sample: Structures) -> None:
        """Adjust the weights, if need be, once isolated atoms are set. `sample` has bound atoms."""

    def isolated_graph(self, elements: Sequence[str]) -> Graph:
        """Build a graph with one isolated atom of each of these elements, on the model's device."""
        geometry = np.zeros((1, 3)), np.zeros((3, 3)), np.zeros(3, dtype=bool)
        frames = [Frame(Origin(None, name), np.array([name]), *geometry) for name in elements]
        return self.graph(frames).to(self.offsets.device)

    def isolated_corrections(self) -> Tensor:
        """Return each isolated atom's energy less the model's for it, (n_elements,), in eV."""
        energies = self.config.isolated_atoms or {}
        names = [name for name in self.elements if name in energies]
        if not names:
            return torch.zeros_like(self.offsets)
        graph = self.isolated_graph(names)
        wanted = self.offsets.new_tensor([energies[name] for name in names])
        corrections = wanted - self.offsets[graph.types] - self._when_isolated(graph).double()
        return torch.zeros_like(self.offsets).index_add(0, graph.types, corrections)

    def _when_isolated(self, graph: Graph) -> Tensor:
        """Return `atomic_energies` for a graph with no pairs."""
        return self.atomic_energies(graph)

    def _isolated_term(self, graph: Graph) -> tuple[Tensor, Tensor] | None:
        """Return the corrections' part in E_i and in ∂E/∂r_ij, or None if all atoms are bound.

        Unless it is a constant, an atom's correction is scaled by f³, with
        f = max(0, 1 - Σ_j (2 - 2 r_ij / cutoff)³). That is zero once a neighbour is within half
        the cutoff, so bound atoms are learnt as if there were no isolated ones.
        """
        if self.anchors_by_constant:
            return self.isolated_corrections()[graph.types], torch.zeros_like(graph.vectors)
        lengths = graph.vectors.norm(dim=1)
        nearness = (2 - 2 * lengths / self.cutoff).clamp(min=0)
        f = (1 - sum_by(nearness**3, graph.centre, len(graph.types))).clamp(min=0)
        if not f.any():
            return None
        corrections = self.isolated_corrections()[graph.types]
        slopes = (3 * corrections * f**2)[graph.centre] * (6 * nearness**2 / self.cutoff)
        return corrections * f**3, (slopes / lengths)[:, None] * graph.vectors

    @torch.no_grad()
    def with_plain_offsets(self) -> Self:
        """Return a copy that has no isolated atoms, and gives bound atoms the same energies.

        With `anchors_by_constant`, the isolated atoms keep their energies too.
        """
        copy = deepcopy(self)
        copy.config = self.config.model_copy(update={"isolated_atoms": None})
        if self.anchors_by_constant:
            copy.offsets += self.isolated_corrections()
        return copy


def _with_totals(terms: dict[str, Tensor], frame: Tensor, n_frames: int) -> dict[str, Tensor]:
    """Turn the atoms' terms into a potential's outputs. `frame` is that of each atom."""
    frames = Segments(frame, n_frames, is_sorted=True)
    outputs = {"energy": frames.sum(terms["energies"]), **terms}
    if "virial" in terms:
        outputs["virial"] = frames.sum(terms["virial"]).view(-1, 3, 3)
    return outputs


def differentiate(energies_of: Callable[[Tensor], Tensor], inputs: Tensor) -> tuple[Tensor, Tensor]:
    """Return `energies_of(inputs)`, and the gradient of their sum by `inputs`.

    It works under `torch.no_grad` too. Outside it, the gradient can itself be differentiated.
    """
    training = torch.is_grad_enabled()
    with torch.enable_grad():
        inputs = inputs.detach().requires_grad_()
        energies = energies_of(inputs)
        (gradient,) = torch.autograd.grad(
            energies.sum(), inputs, create_graph=training, materialize_grads=True
        )
    return (energies if training else energies.detach()), gradient
