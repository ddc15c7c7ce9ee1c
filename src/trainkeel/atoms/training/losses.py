"""The losses of potentials and property models, as sums for each frame and counts to divide by."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from ase.units import GPa
from torch import Tensor, nn

from trainkeel.atoms.config import LossConfig
from trainkeel.atoms.segments import Segments
from trainkeel.atoms.structures import LABELS, Frame

_SMALL_ENERGY, _SMALL_FORCE = 0.01, 0.05  # eV/atom, eV/Å
Array = TypeVar("Array", Tensor, np.ndarray)
#: Each term of the loss, and the label that it needs.
TERMS = {"energy": "energy", "forces": "forces", "virial": "virial", "stress": "virial"}


class Labels(NamedTuple):
    """The labels of a batch, in eV and Å."""

    energy: Tensor  # (n_frames,)
    forces: Tensor  # (n_atoms, 3)
    virial: Tensor  # (n_frames, 3, 3)
    has: Tensor  # (n_frames, 3) in the order of LABELS; where false, the label is a placeholder
    inverse_volume: Tensor  # (n_frames,) zero for a frame with no volume, and so no stress
    weights: Tensor  # (n_frames, 3) in the order of LABELS
    force_labels: Tensor  # (n_atoms, 3): the components of `forces` that count
    sizes: Tensor  # (n_frames,) the number of atoms, in float64
    frame: Tensor  # (n_atoms,) the frame of each atom


def collate_labels(frames: Sequence[Frame]) -> Labels:
    """Stack the labels of a batch into tensors on the CPU."""
    sizes = np.array([len(f) for f in frames])
    arrays = (
        np.array([f.energy or 0.0 for f in frames]),
        np.concatenate([np.zeros((len(f), 3)) if f.forces is None else f.forces for f in frames]),
        np.array([np.zeros((3, 3)) if f.virial is None else f.virial for f in frames]),
        np.array([[getattr(f, label) is not None for label in LABELS] for f in frames]),
        np.array([1 / f.volume if _has_stress(f) else 0.0 for f in frames]),
        np.array([f.weights for f in frames]),
        np.concatenate([f.force_labels for f in frames]),
        sizes.astype(float),
        np.arange(len(frames)).repeat(sizes),
    )
    return Labels(*map(torch.tensor, arrays))


def term_sums(
    predicted: Mapping[str, Tensor], labels: Labels, config: LossConfig
) -> dict[str, Tensor]:
    """Compute the loss terms, and the sums behind the metrics. Each is (n_frames,)."""
    atoms, has = labels.sizes, labels.has
    frames = Segments(labels.frame, len(atoms), is_sorted=True)
    energy = torch.where(has[:, 0], predicted["energy"] - labels.energy, 0) / atoms
    forces = torch.where(labels.force_labels, predicted["forces"] - labels.forces, 0)

    def by_frame(values: Tensor) -> Tensor:
        return frames.sum(values.sum(dim=1))

    sums = {
        "energy": _extensive(energy, atoms, config),
        "forces": by_frame(_force_penalty(forces, labels.forces, config)),
    }
    energy, forces = energy.detach(), forces.detach()
    sums |= {"energy_abs": energy.abs(), "energy_square": energy.square()}
    sums |= {"force_abs": by_frame(forces.abs()), "force_square": by_frame(forces.square())}
    if "virial" in predicted:
        total = torch.where(has[:, 2:], (predicted["virial"] - labels.virial).flatten(1), 0)
        virial = total / atoms[:, None]
        stress = total * labels.inverse_volume[:, None]
        sums["stress"] = _stress_penalty(stress, config).sum(dim=1)
        stress = stress.detach()
        sums["virial"] = _extensive(virial, atoms[:, None], config).sum(dim=1)
        sums["virial_square"] = virial.detach().square().sum(dim=1)
        sums |= {"stress_abs": stress.abs().sum(dim=1), "stress_square": stress.square().sum(dim=1)}
    else:
        sums |= dict.fromkeys(("virial", "stress"), torch.zeros_like(atoms))
    weights = dict(zip(LABELS, labels.weights.unbind(dim=1), strict=True))
    return sums | {name: sums[name] * weights[label] for name, label in TERMS.items()}


def counts(frames: Sequence[Frame]) -> dict[str, float]:
    """Count the numbers that go into each of the `term_sums`."""
    energies = sum(f.energy is not None for f in frames)
    forces = sum(int(np.count_nonzero(f.force_labels)) for f in frames)
    virials = 9 * sum(f.virial is not None for f in frames)
    stresses = 9 * sum(map(_has_stress, frames))
    return {
        **dict.fromkeys(("energy", "energy_abs", "energy_square"), energies),
        **dict.fromkeys(("forces", "force_abs", "force_square"), forces),
        **dict.fromkeys(("virial", "virial_square"), virials),
        **dict.fromkeys(("stress", "stress_abs", "stress_square"), stresses),
    }


def metrics(means: Mapping[str, float]) -> dict[str, float]:
    """Turn the means of `term_sums` into errors in eV/atom, eV/Å and, for stress, eV/Å³."""
    found = {}
    for name in ("energy", "force", "virial", "stress"):
        if f"{name}_abs" in means:
            found[f"{name}_mae"] = means[f"{name}_abs"]
        if f"{name}_square" in means:
            found[f"{name}_rmse"] = math.sqrt(means[f"{name}_square"])
    return found


def constant_sums(frame: Frame, offset: float, config: LossConfig) -> dict[str, float]:
    """Compute the loss terms of predicting the energy `offset`, with no force and no stress."""
    sums, atoms = dict.fromkeys(TERMS, 0.0), len(frame)
    if frame.energy is not None:
        error = abs(frame.energy - offset) / atoms
        # A constant nearly fits gently strained crystals, so a model that does worse is no failure.
        if frame.forces is None or np.abs(frame.forces).max() < _SMALL_FORCE:
            error = max(error, _SMALL_ENERGY)
        sums["energy"] = float(_extensive(np.array(error), atoms, config))
    if frame.forces is not None:
        sums["forces"] = _force_penalty(frame.forces, frame.forces, config).sum()
    if frame.virial is not None:
        sums["virial"] = _extensive(frame.virial / atoms, atoms, config).sum()
        if frame.volume > 0:
            sums["stress"] = _stress_penalty(frame.virial / frame.volume, config).sum()
    weights = dict(zip(LABELS, frame.weights.tolist(), strict=True))
    return {name: value * weights[TERMS[name]] for name, value in sums.items()}


def _has_stress(frame: Frame) -> bool:
    return frame.virial is not None and frame.volume > 0


def collate_targets(frames: Sequence[Frame]) -> tuple[Tensor, Tensor]:
    """Stack the targets, (n_frames, n_targets) with NaN where missing, and the frames' weights."""
    targets, weights = np.array([f.targets for f in frames]), np.array([f.weight for f in frames])
    return torch.tensor(targets), torch.tensor(weights)


def target_losses(
    value: Tensor, unit: Tensor, targets: Tensor, weight: Tensor, config: LossConfig, classify: bool
) -> Tensor:
    """Compute a property model's loss for each frame, with each target in units of its scale."""
    known = ~targets.isnan()
    targets = torch.where(known, targets, 0)
    if classify:
        each = nn.functional.softplus(value) - targets * value
    else:
        each = _penalty((value - targets) / unit, config)
    return torch.where(known, each, 0).sum(dim=1) * weight


def _penalty(error: Array, config: LossConfig) -> Array:
    if config.kind == "mse":
        return error**2
    if config.kind == "mae":
        return abs(error)
    if isinstance(error, Tensor):
        zeros = torch.zeros_like(error)
        return nn.functional.huber_loss(error, zeros, reduction="none", delta=config.huber_delta)
    inner = abs(error).clip(max=config.huber_delta)
    return inner * (abs(error) - inner / 2)


def _extensive(error_per_atom: Array, atoms: Array | int, config: LossConfig) -> Array:
    """DeePMD-kit divides a squared total by the atom count, and not by its square."""
    value = _penalty(error_per_atom, config)
    return value * atoms if config.kind == "mse" and not config.intensive else value


def _stress_penalty(error: Array, config: LossConfig) -> Array:
    return _penalty(error / GPa if config.stress_unit == "GPa" else error, config)


def _force_penalty(error: Array, label: Array, config: LossConfig) -> Array:
    if config.relative_forces is not None:
        error = error / ((label**2).sum(1)[:, None] ** 0.5 + config.relative_forces)
    return _penalty(error, config)
