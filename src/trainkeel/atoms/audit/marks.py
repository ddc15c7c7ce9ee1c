"""The few numbers by which a frame's labels are compared with a prediction.

A training step and the audit's own pass give the same ones, so one judgement serves both. They
can be averaged over the visits of a sample.
"""

from collections.abc import Mapping
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from trainkeel.atoms.segments import Segments
from trainkeel.atoms.training.losses import Labels


@torch.no_grad()
def potential_marks(predicted: Mapping[str, Tensor], labels: Labels) -> Tensor:
    """Compute the rows that `PotentialMarks.of` reads, (n_frames, n_marks)."""
    counted, atoms = labels.force_labels, labels.sizes[:, None]
    both = torch.stack([labels.forces, predicted["forces"]], dim=1) * counted[:, None]
    products = (both[:, None] * both[:, :, None]).sum(dim=3).flatten(1)
    frames = Segments(labels.frame, len(atoms), is_sorted=True)
    of_forces = frames.sum(torch.cat([products, both[:, 0], counted], dim=1))
    virial = (labels.virial - predicted.get("virial", labels.virial)).flatten(1).norm(dim=1)
    of_totals = torch.stack([labels.energy - predicted["energy"], virial, labels.sizes], dim=1)
    return torch.cat([of_forces, of_totals, labels.has], dim=1)


class PotentialMarks(NamedTuple):
    """A potential's marks by name, each (n_frames,). They are NaN where a frame has no label."""

    #: The RMS of the force labels, of the model's forces and of their difference, in eV/Å.
    label: np.ndarray
    model: np.ndarray
    error: np.ndarray
    #: The factor that takes the model's forces closest to the labels.
    slope: np.ndarray
    #: The size of the cosine between the two.
    likeness: np.ndarray
    #: The noise on each component that would give the labels' net force, in eV/Å.
    drift: np.ndarray
    #: The label less the prediction, in eV/atom.
    energy_error: np.ndarray
    #: The RMS over the components, in eV/atom.
    virial_error: np.ndarray

    @classmethod
    @np.errstate(all="ignore")
    def of(cls, rows: np.ndarray) -> Self:
        """Read the rows of `potential_marks`."""
        products, net, counts, rest = np.hsplit(rows, [4, 7, 10])
        energy, virial, atoms, has_energy, _, has_virial = rest.T
        count, tiny = counts.sum(axis=1), np.finfo(np.float32).tiny
        label, product, _, model = products.T / count
        # Where some atoms are fixed, the forces on the others need not cancel.
        is_whole = count > 3 * atoms - 0.5
        return cls(
            label=np.sqrt(label),
            model=np.sqrt(model),
            error=np.sqrt((label - 2 * product + model).clip(min=0)),
            slope=product / (model + tiny),
            likeness=(np.abs(product) / np.sqrt(label * model + tiny)).clip(max=1),
            drift=is_whole * np.linalg.norm(net, axis=1) / np.sqrt(count),
            energy_error=np.where(has_energy > 0, energy / atoms, np.nan),
            virial_error=np.where(has_virial > 0, virial / (3 * atoms), np.nan),
        )
