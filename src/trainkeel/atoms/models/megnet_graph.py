"""MEGNet's input: elements and bond lengths, with equivalent atoms and bonds listed once.

MEGNet sees no angle. So two atoms of one element whose bonds have the same lengths, and lead to
atoms that are alike in turn, have the same features in every layer. In a symmetric crystal most
atoms and bonds are such copies, and a count can stand for them.
"""

from collections.abc import Sequence
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from trainkeel.atoms.graph import element_indices
from trainkeel.atoms.models.model import Neighbours
from trainkeel.atoms.neighbours import Pairs
from trainkeel.atoms.structures import Frame

#: Lengths within one step of this grid, in Å, are one length. Files round about as much.
_GRID = 2e-5


class Bonds(NamedTuple):
    """Frames side by side."""

    sizes: Tensor  # (frames,) atoms in each, copies included
    state: Tensor  # (frames, features)
    frame: Tensor  # (atoms,)
    types: Tensor  # (atoms,)
    atom_copies: Tensor  # (atoms,)
    centre: Tensor  # (bonds,)
    neighbour: Tensor  # (bonds,)
    lengths: Tensor  # (bonds,)
    bond_copies: Tensor  # (bonds,) in the whole frame


class _Part(NamedTuple):
    atoms: np.ndarray  # one of the frame's atoms for each kind
    atom_copies: np.ndarray
    centre: np.ndarray
    neighbour: np.ndarray
    lengths: np.ndarray
    bond_copies: np.ndarray


#: Kept for as long as the neighbour list is.
_FOLDED: WeakKeyDictionary[Pairs, dict[bytes, _Part]] = WeakKeyDictionary()


def build_bonds(
    frames: Sequence[Frame],
    elements: Sequence[str],
    neighbours: Neighbours,
    state: np.ndarray,
    fold: bool,
) -> Bonds:
    parts = [(_folded if fold else _listed)(frame, neighbours(frame)) for frame in frames]
    atoms, atom_copies, centre, neighbour, lengths, copies = map(
        np.concatenate, zip(*parts, strict=True)
    )
    sizes, kinds = np.array([len(f) for f in frames]), np.array([len(p.atoms) for p in parts])
    starts = np.repeat(np.cumsum(kinds) - kinds, [len(part.centre) for part in parts])
    types = element_indices(frames, elements)[atoms + np.repeat(np.cumsum(sizes) - sizes, kinds)]
    arrays = (sizes, state, np.repeat(np.arange(len(frames)), kinds), types, atom_copies)
    return Bonds(
        *map(torch.tensor, (*arrays, centre + starts, neighbour + starts, lengths, copies))
    )


def _listed(frame: Frame, pairs: Pairs) -> _Part:
    lengths = np.linalg.norm(pairs.vectors(frame), axis=1)
    atoms = np.arange(len(frame))
    ones = np.ones(len(lengths), dtype=np.int32)
    return _Part(atoms, np.ones_like(atoms), pairs.centre, pairs.neighbour, lengths, ones)


def _folded(frame: Frame, pairs: Pairs) -> _Part:
    known, key = _FOLDED.setdefault(pairs, {}), frame.symbols.tobytes()
    if key not in known:
        known[key] = _fold(frame.symbols, _listed(frame, pairs))
    return known[key]


def _fold(symbols: np.ndarray, part: _Part) -> _Part:
    length = _classes(np.rint(part.lengths / _GRID))
    span = length.max(initial=0) + 1
    kind, before = _classes(symbols), 0
    while (count := kind.max() + 1) > before:  # tell atoms apart until nothing more does
        signature = _scramble(-1 - kind)
        np.add.at(signature, part.centre, _scramble(kind[part.neighbour] * span + length))
        kind, before = _classes(signature), count
    _, atoms, atom_copies = np.unique(kind, return_index=True, return_counts=True)
    centre, neighbour = kind[part.centre], kind[part.neighbour]
    _, bonds, bond, copies = np.unique(
        (centre * count + neighbour) * span + length, True, True, True
    )
    lengths = np.bincount(bond, part.lengths) / copies
    ends = (end[bonds].astype(part.centre.dtype) for end in (centre, neighbour))
    return _Part(atoms, atom_copies, next(ends), next(ends), lengths, copies.astype(np.int32))


def _classes(values: np.ndarray) -> np.ndarray:
    return np.unique(values, return_inverse=True)[1]


def _scramble(values: np.ndarray) -> np.ndarray:
    """SplitMix64. Sums of these tell multisets apart, but for one time in 2⁶⁴."""
    x = values.astype(np.uint64) + np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        x = (x ^ x >> np.uint64(shift)) * np.uint64(factor)
    return x ^ x >> np.uint64(31)
