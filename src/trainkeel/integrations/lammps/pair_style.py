"""The object that ML-IAP's unified interface calls at each step, on each rank.

LAMMPS lists the pairs of a rank's own atoms. A neighbour may be a ghost: a periodic image, or an
atom of another rank. It takes ∂E/∂r_ij for each pair, and sums the forces and the virial itself.
"""

import os
from collections.abc import Sequence
from dataclasses import replace
from importlib import import_module
from typing import Any, NamedTuple

import numpy as np
import torch
from ase.calculators.lammps import convert

from trainkeel.atoms.inference import Evaluator, open_potential
from trainkeel.atoms.neighbours.pairs import PairsWithVectors
from trainkeel.atoms.structures import Frame
from trainkeel.base.console import log
from trainkeel.base.errors import InputError
from trainkeel.base.findings import Origin
from trainkeel.integrations.lammps.exporting import require_runnable


class _Share(NamedTuple):
    """Some atoms, and the pairs of which they are the centres."""

    ids: np.ndarray  # (n_atoms,) as LAMMPS has them
    types: np.ndarray  # (n_atoms,) indices into the model's elements
    positions: np.ndarray  # (n_atoms, 3) in Å
    counts: np.ndarray  # (n_atoms,) of pairs
    neighbours: np.ndarray  # (n_pairs,) ids
    vectors: np.ndarray  # (n_pairs, 3) in Å


class PairStyle:
    """Computes a potential for LAMMPS. The public names are those that ML-IAP asks for."""

    ndescriptors = nparams = 1

    def __init__(
        self, lmp: Any, path: str | os.PathLike[str], device: str, state: Sequence[float] | None
    ) -> None:
        self._lmp, self._world = lmp, _world(lmp)
        if self._world and "OMP_NUM_THREADS" not in os.environ:
            torch.set_num_threads(1)  # as LAMMPS does, or each rank would take every core
        model = open_potential(path, _own_gpu(self._world) if device == "auto" else device)
        for warning in require_runnable(model, str(path), model.record.allowed):
            log.warning(warning)
        if state is not None and not model.config.takes_state:
            raise InputError(f"{path} has no frame parameters. Remove `state`.")
        self._evaluate, self._hops = Evaluator(model), model.hops
        self._state = None if state is None else np.array(state, dtype=float, ndmin=1)
        self._reach, self.element_types = model.config.reach, model.elements

    @property
    def rcutfac(self) -> float:
        """Half the cutoff. `pair_style` reads it, and by then the units are final."""
        self._length, self._energy = _scales(self._lmp.extract_global("units"))
        return self._reach / self._length / 2

    def compute_descriptors(self, data: Any) -> None:
        """Do nothing, as `compute_forces` does it all."""

    compute_gradients = compute_descriptors

    def compute_forces(self, data: Any) -> None:
        """Give LAMMPS the energy of each of this rank's atoms, and the gradient by each pair."""
        try:
            self._respond(data)
        except Exception:
            if self._world:  # LAMMPS would wait for ever for the other ranks to fail too
                log.exception("Rank %d has failed.", self._world.rank)
                self._world.Abort(1)
            raise

    def _respond(self, data: Any) -> None:
        share, neighbour_types = self._own_share(data)
        if self._hops == 1:
            energies, gradient = self._from_own_pairs(share, neighbour_types)
        else:
            energies, gradient = self._from_all_pairs(share)
        if not (np.isfinite(energies).all() and np.isfinite(gradient).all()):
            raise InputError("the model's energy or forces are not finite. Do atoms overlap?")
        data.energy = energies.sum() / self._energy
        if len(energies):
            data.eatoms = energies / self._energy
        if len(gradient):
            data.update_pair_forces(gradient * (self._length / self._energy))

    def _own_share(self, data: Any) -> tuple[_Share, np.ndarray]:
        """Read this rank's atoms and pairs. Also give each neighbour's type."""
        lmp, none = self._lmp, np.zeros(0, dtype=np.intc)
        if data.nlistatoms != lmp.extract_setting("nlocal") or data.natomneigh > data.nlistatoms:
            raise InputError(
                "the potential has to act on all atoms, and on no ghosts. Write `pair_style mliap "
                "unified EXISTS 0`, and name an element for every type in `pair_coeff`."
            )
        if not data.nlistatoms:  # LAMMPS's empty arrays cannot be read
            return _Share(none, none, np.zeros((0, 3)), none, none, np.zeros((0, 3))), none
        ids = np.ctypeslib.as_array(lmp.extract_atom("id"), (data.ntotal,))
        own, positions = data.iatoms, lmp.numpy.extract_atom("x")
        neighbours, vectors = (data.pair_j, data.rij) if data.npairs else (none, np.zeros((0, 3)))
        atoms = ids[own], data.ielems, positions[own] * self._length, data.numneighs
        return _Share(*atoms, ids[neighbours], vectors * self._length), data.elems[neighbours]

    def _from_own_pairs(self, share: _Share, types: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Compute a model that sees only a neighbour's element, so one atom can stand for each."""
        if not (count := len(share.ids)):
            return np.zeros(0), share.vectors
        present = np.flatnonzero(np.bincount(types))
        extended = share._replace(
            types=np.append(share.types, present),
            positions=np.pad(share.positions, [(0, len(present)), (0, 0)]),
        )
        energies, gradient = self._compute(extended, count + np.searchsorted(present, types))
        return energies[:count], gradient

    def _from_all_pairs(self, share: _Share) -> tuple[np.ndarray, np.ndarray]:
        """Compute a model that passes messages, which need the pairs of the ghosts' owners.

        Each rank gets all pairs, and computes its own atoms with the halo that they depend on.
        """
        world = self._world
        shares = world.allgather(share) if world else [share]
        whole = _Share(*map(np.concatenate, zip(*shares, strict=True)))
        if not (len(whole.ids) and whole.ids.all()):
            raise InputError("the potential needs atoms that have IDs. Remove `atom_modify id no`.")
        index = np.zeros(whole.ids.max() + 1, dtype=np.int64)
        index[whole.ids] = np.arange(len(whole.ids))
        if not world:
            return self._compute(whole, index[whole.neighbours])
        own = index[share.ids]
        energies, gradient = self._compute(whole, index[whole.neighbours], own)
        sizes = [len(each.vectors) for each in shares]
        if self._hops is None:  # every rank has computed everything
            return energies[own], gradient[sum(sizes[: world.rank]) :][: sizes[world.rank]]
        summed = np.empty_like(share.vectors)
        world.Reduce_scatter(gradient, summed, [3 * size for size in sizes])
        return energies[own], summed

    def _compute(
        self, share: _Share, neighbour: np.ndarray, own: np.ndarray | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """The vectors hold the periodic shifts, so the frame needs no cell."""
        symbols, vectors = np.array(self.element_types)[share.types], share.vectors
        frame = Frame(_ORIGIN, symbols, share.positions, np.zeros((3, 3)), np.zeros(3, dtype=bool))
        centre = np.repeat(np.arange(len(share.counts)), share.counts)
        closest = np.sqrt(np.einsum("pc,pc->p", vectors, vectors).min(initial=np.inf))
        pairs = PairsWithVectors(
            centre, neighbour, np.zeros(vectors.shape, np.int8), closest, vectors
        )
        return self._evaluate.pair_terms(replace(frame, state=self._state), pairs, own)


_ORIGIN = Origin(None, "the system in LAMMPS")


def _scales(units: str) -> tuple[float, float]:
    """Give LAMMPS's unit of length in Å, and its unit of energy in eV."""
    if units == "lj":
        raise InputError("the units are lj, which have no size in Å or eV. Write `units metal`.")
    return convert(1.0, "distance", units, "metal"), convert(1.0, "energy", units, "metal")


def _world(lmp: Any) -> Any:
    """Give the communicator of LAMMPS's ranks, or None if there is only one."""
    if lmp.extract_setting("world_size") == 1:
        return None
    if (world := lmp.get_mpi_comm()) is None:
        raise InputError("several ranks need mpi4py, built with LAMMPS's MPI. Install it.")
    return world


def _own_gpu(world: Any) -> str:
    if not (world and torch.cuda.is_available()):
        return "auto"
    node = world.Split_type(import_module("mpi4py.MPI").COMM_TYPE_SHARED)
    return f"cuda:{node.rank % torch.cuda.device_count()}"
