"""The likely cause of a wrong label, in words, where its difference from the model shows one."""

from collections.abc import Mapping

import numpy as np
from ase.units import Bohr, GPa, Hartree, Rydberg, kcal, kJ, mol
from scipy.optimize import linear_sum_assignment
from scipy.spatial.distance import cdist

from trainkeel.atoms.structures import Frame

#: Pairs of units, with the size of the first in the second.
Units = Mapping[tuple[str, str], float]

_ENERGIES = {
    ("hartree", "eV"): Hartree,
    ("Ry", "eV"): Rydberg,
    ("eV", "kcal/mol"): mol / kcal,
    ("eV", "kJ/mol"): mol / kJ,
    ("eV", "meV"): 1000.0,
    ("hartree", "kcal/mol"): Hartree * mol / kcal,
    ("kcal", "kJ"): kcal / kJ,
}
_FORCES = {
    ("Bohr", "Å"): 1 / Bohr,  # a force has the length below the line
    ("hartree/Bohr", "eV/Å"): Hartree / Bohr,
    ("Ry/Bohr", "eV/Å"): Rydberg / Bohr,
    ("nm", "Å"): 0.1,
    **_ENERGIES,
}
_STRESSES = {("eV/Å³", "GPa"): 1 / GPa, ("eV/Å³", "kbar"): 10 / GPa, ("GPa", "kbar"): 10.0}
_PROPERTIES = {**_ENERGIES, ("GPa", "kbar"): 10.0, ("a fraction", "per cent"): 100.0}
#: A factor is named if it is this near, in the logarithm. A model's slope is good to about that.
_TOLERANCE = 0.08
#: For a single value, the tolerance may be at most this share of the ratio, in the logarithm.
_BY_CHANCE = 0.12
#: A cause must leave at most this share of the error.
_EXPLAINED = 0.6
_MAX_ATOMS_MATCHED = 1000


def _of_forces(frame: Frame, forces: np.ndarray, usual: float) -> str:
    """Describe wrong force labels. `usual` is the RMS error of sound ones, in eV/Å."""
    assert frame.forces is not None
    atoms = np.flatnonzero(frame.force_labels.all(axis=1))
    if not len(atoms):
        atoms = np.flatnonzero(frame.force_labels.any(axis=1))
    label, model = ((array * frame.force_labels)[atoms] for array in (frame.forces, forces))
    error = _rms(label - model)
    if scaled := _multiple("forces are", label, model, _FORCES):
        return scaled
    others = f"against {usual:.3g} for most" if error > 2 * usual else "more than in similar frames"
    sizes = f"off by {error:.3g} eV/Å, {others}"
    squares = np.square(label - model).sum(axis=1)
    if len(atoms) > 4 and squares.max() > squares.sum() / 2:
        worst = f"{atoms[squares.argmax()]} is off by {squares.max() ** 0.5:.3g} eV/Å"
        return f"the force on atom {worst}, which is most of the frame's error"
    if len(atoms) > 4 and _rms(label - model @ _rotation(model, label)) < _EXPLAINED * error:
        return "forces are the model's in other axes, as a rotated cell or swapped columns give"
    if _is_reordered(label, model, error):
        return "forces are the model's with the atoms in another order"
    if np.sum(label * model) < 0.5 * _rms(label) * _rms(model) * label.size:
        return f"forces are {sizes}, and unrelated to the model's, as if of other atoms"
    return f"forces are {sizes}, as noise or an unconverged calculation would give"


def _of_energy(frame: Frame, predicted: np.ndarray, usual: float) -> str:
    """Describe a wrong energy label. `usual` is the error of sound ones, in eV/atom."""
    assert frame.energy is not None
    energy = float(predicted)
    if len(frame) > 1 and abs(frame.energy * len(frame) - energy) < abs(energy) * _TOLERANCE:
        return "the energy is the model's over the number of atoms, as if it were per atom"
    if unit := _unit_of_value(frame.energy, energy, usual * len(frame), _ENERGIES):
        return f"the energy is {frame.energy / energy:.3g} times the model's, {unit}"
    error = (frame.energy - energy) / len(frame)
    return (
        f"the energy is {abs(error):.3g} eV/atom {'above' if error > 0 else 'below'} the model's, "
        f"against {usual:.2g} for most, as on another baseline"
    )


def _of_virial(frame: Frame, virial: np.ndarray, usual: float) -> str:
    """Describe a wrong stress label. `usual` is the RMS error of sound virials, in eV/atom."""
    assert frame.virial is not None
    error = _rms(frame.virial - virial) / len(frame)
    plain = f"the virial is off by {error:.3g} eV/atom, against {usual:.2g} for most"
    return _multiple("the stress is", frame.virial, virial, _STRESSES) or plain


#: In the order of `LABELS`. Each takes a frame, the model's value and the usual error.
OF_LABELS = _of_energy, _of_forces, _of_virial


def of_target(name: str, label: float, predicted: float, usual: float, classify: bool) -> str:
    """Describe a wrong value of a property. `usual` is the error of sound ones."""
    if classify:
        return f"{name} is {label:g}, where the model's probability of 1 is {predicted:.2g}"
    text = f"{name} is {label:.4g}, where the model expects {predicted:.4g} ± {usual:.2g}"
    unit = _unit_of_value(label, predicted, usual, _PROPERTIES)
    return f"{text}: {label / predicted:.3g} times that, {unit}" if unit else text


def _unit_of_value(label: float, predicted: float, usual: float, units: Units) -> str | None:
    """Name a unit only if the model is so exact that the ratio would not fit one by chance."""
    if not label or abs(predicted) <= 2 * usual:
        return None
    ratio, tolerance = label / predicted, max(_TOLERANCE / 2, 2 * usual / abs(predicted))
    is_telling = tolerance < _BY_CHANCE * max(abs(np.log(abs(ratio))), 1)
    return _unit(ratio, units, tolerance) if is_telling else None


def _multiple(subject: str, label: np.ndarray, model: np.ndarray, units: Units) -> str | None:
    """Describe labels that are a multiple of the model's, or return None if they are not."""
    if not _rms(model):
        return None
    slope = float(np.sum(label * model) / np.sum(model**2))
    rest = _rms(label - slope * model)
    if not slope or rest > _EXPLAINED * min(_rms(label), _rms(label - model)):
        return None
    cause = _unit(slope, units, 2 * _TOLERANCE if slope < 0 else _TOLERANCE)
    return f"{subject} {slope:.3g} times the model's" + (f", {cause}" if cause else "")


def _unit(ratio: float, units: Units, tolerance: float = _TOLERANCE) -> str | None:
    """Name the mistake that gives this ratio of a label to its true value."""
    if ratio <= 0:
        return "as a flipped sign would give" if abs(ratio + 1) < tolerance else None
    factors = {pair: 1 / size for pair, size in units.items()}
    factors |= {(second, first): size for (first, second), size in units.items()}
    gaps = {pair: abs(np.log(ratio / factor)) for pair, factor in factors.items()}
    found, expected = min(gaps, key=gaps.__getitem__)
    return (
        f"as {found} against {expected} would give" if gaps[found, expected] < tolerance else None
    )


def _is_reordered(label: np.ndarray, model: np.ndarray, error: float) -> bool:
    """Among many forces each finds a near match, so unrelated ones are tried too."""
    if len(label) > _MAX_ATOMS_MATCHED:
        return False

    def matched_error(others: np.ndarray) -> float:
        costs = cdist(label, others, "sqeuclidean")
        return float(np.sqrt(costs[linear_sum_assignment(costs)].mean() / 3))

    by_chance = np.mean([matched_error(np.roll(-model, shift, axis=1)) for shift in (1, 2)])
    return bool(matched_error(model) < min(_EXPLAINED * error, 0.85 * by_chance))


def _rotation(source: np.ndarray, target: np.ndarray) -> np.ndarray:
    left, _, right = np.linalg.svd(source.T @ target)
    return left @ right


def _rms(values: np.ndarray) -> float:
    return float(np.sqrt(np.mean(np.square(values))))
