"""What a `PairFit` to a file's forces shows of those forces, and of its energies and virials."""

from collections.abc import Iterator
from itertools import permutations

import numpy as np

from trainkeel.atoms.checks.geometry import lengths, shear
from trainkeel.atoms.checks.pair_fit import PairFit
from trainkeel.atoms.checks.survey import typical
from trainkeel.atoms.checks.witnesses import CERTAIN, OFF_DIAGONAL, Witness

_GOOD_FIT, _FAIR_FIT, _POOR_FIT = 0.7, 0.6, 0.25  # shares of the forces that it explains
#: The factors by which bonds are never softer or stiffer than expected. Both reach 6.
_SOFTEST, _STIFFEST = 14.0, 11.0
_HYDRIDES = 6.0
_PRECISE, _CLEAR = 0.12, 0.2  # relative errors that settle a size, and a sign
_MARGIN = 3.5  # the fit's energies and virials are never off by this factor, if they correlate
_ROUGH = 9.0  # the same for a rough fit, and for energies that phases and reactions also move
_UNRELATED = 12.0  # and if they do not, labels never vary this many times less than they do
_REORDERED = 0.2  # the gain in a cosine that shows components to be in another order
_TRUSTED = 4.0  # times the heat of two frames
_PRESSURE_ERROR = 0.1  # of the bulk modulus


def fit_witnesses(fit: PairFit, scale: float) -> Iterator[Witness]:
    """`scale` is what the frames' lengths were multiplied by."""
    found = [*_energies(fit), *_virials(fit, scale)] if fit.explained > _GOOD_FIT else []
    yield from _stiffness(fit, any(w.over == "energy" and w.clarity >= CERTAIN for w in found))
    yield from found


def _stiffness(fit: PairFit, vouched: bool) -> Iterator[Witness]:
    """`vouched` says that the fit also accounts for the energies."""
    if fit.explained < _POOR_FIT or not (found := fit.stiffness):
        return
    precise, tight = found.error < _PRECISE, found.scatter < 1.3
    below, above = (_HYDRIDES, _HYDRIDES) if tight else (_SOFTEST, _STIFFEST)
    # Bonds that are slack, or that have little part in the forces, may seem as soft as they like.
    springy = (found.decisive or vouched) and not found.slack
    bounded = springy and precise and fit.explained > _FAIR_FIT
    yield Witness(
        *("forces", None, found.ratio),
        scatter=found.scatter if springy and precise else found.scatter**3,
        bounds=(
            below if bounded else np.inf,
            above if precise else np.inf,
        ),
        clarity=CERTAIN if springy and found.error < _CLEAR else 0.0 if found.slack else 1.0,
        seen=f"the bonds are {abs(found.ratio):.3g} times as stiff as real ones",
        seen_negative="short bonds pull inwards",
    )


def _energies(fit: PairFit) -> Iterator[Witness]:
    """From the differences between frames of the same atoms."""
    survey, frames = fit.bonds.survey, fit.bonds.frames
    data, (i, j) = survey.data, _alike(fit)
    a, b = frames[i], frames[j]
    ours, theirs = fit.energies[i] - fit.energies[j], data.energy[a] - data.energy[b]
    # The fit knows the energy of the heat that makes the forces, and little of a cell's strain.
    known = np.abs(ours) > fit.moduli[i] * _strain(fit, a, b)
    known &= np.abs(ours) < _TRUSTED * (fit.heats[i] + fit.heats[j])
    if strained := 3 * np.count_nonzero(known) < len(known):
        ours = fit.heats[i] - fit.heats[j]
    else:
        ours, theirs = ours[known], theirs[known]
    if len(ours) < 3:
        return
    ratio = np.exp(_mode(np.log(np.abs(ours / theirs))))
    if not 0 < ratio < np.inf:
        return
    # Kendall's rank correlation, in standard errors, for as many frames as make so many pairs.
    agreement, count = np.sign(ours * theirs).mean(), np.sqrt(2 * len(ours) + 0.25) + 0.5
    score = 0.0 if strained else abs(agreement) * np.sqrt(9 * len(ours) / (2 * count + 5))
    related = score > 3.3 and abs(agreement) > 0.55
    close = abs(agreement) > 0.8 and fit.explained > 0.95
    # Energies may vary for reasons that the fit does not know, but not less than it requires.
    unrelated = _UNRELATED if count >= 8 else _UNRELATED**2 if count >= 4 else np.inf
    yield Witness(
        *("forces", "energy", np.copysign(ratio, agreement)),
        scatter=(1.15 if close else 1.4) if related else 3.0 if strained else 2.0,
        bounds=(_ROUGH, _MARGIN if close else _ROUGH) if related else (np.inf, unrelated),
        clarity=CERTAIN if related else min(score, 3.0),
        seen=f"the energies vary {1 / ratio:.3g} times as much as the forces imply",
        seen_negative="the energy rises along the forces",
        atoms=typical(data.sizes[a]),
    )


def _mode(values: np.ndarray) -> float:
    """The middle of the densest third, as half of the pairs may span two baselines or phases."""
    values, third = np.sort(values), len(values) // 3 + 1
    start = np.argmin(np.nan_to_num(values[third:] - values[:-third], nan=np.inf))
    return typical(values[start : start + third + 1])


def _alike(fit: PairFit) -> tuple[np.ndarray, np.ndarray]:
    """The pairs among the fit's frames that have the same atoms, of the commonest number."""
    survey, frames = fit.bonds.survey, fit.bonds.frames
    sizes, (i, j) = survey.data.sizes, np.triu_indices(len(frames), 1)
    a, b = frames[i], frames[j]
    alike = (sizes[a] == sizes[b]) & (survey.formula[a] == survey.formula[b])
    alike &= survey.has["energy"][a] & survey.has["energy"][b] & fit.fitted[i] & fit.fitted[j]
    # Along a rigid scan the bonds' tension makes the forces, and something else the energies.
    alike &= np.abs(survey.closest[a] - survey.closest[b]) > 1e-5
    alike &= sizes[a] == np.bincount(sizes[a[alike]], minlength=1).argmax()
    return i[alike], j[alike]


def _strain(fit: PairFit, a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """(pairs,): the fit's error in the work of going from one cell to another, over its modulus."""
    survey = fit.bonds.survey
    data, volume = survey.data, survey.volume
    swelling = np.nan_to_num(np.log(volume[a] / volume[b]), posinf=0, neginf=0)
    distortion = data.cell[a] - data.cell[b] * np.exp(swelling / 3)[:, None, None]
    bent = lengths(distortion.reshape(-1, 9)) / lengths(data.cell[a].reshape(-1, 9))
    periodic = data.pbc[a].any(axis=1) | data.pbc[b].any(axis=1)
    return np.where(periodic, _PRESSURE_ERROR * np.abs(swelling) + bent, 0.0)


def _virials(fit: PairFit, scale: float) -> Iterator[Witness]:
    """From how the shear changes between frames, as a steady one may have any cause."""
    survey, frames = fit.bonds.survey, fit.bonds.frames
    data = survey.data
    rows = np.flatnonzero(survey.has["virial"][frames] & fit.fitted & np.isfinite(fit.moduli))
    rows = rows[np.lexsort((survey.formula[frames[rows]], data.sizes[frames[rows]]))]
    frames = frames[rows]
    ours, theirs = (
        np.diff(shear(virials) / data.sizes[frames, None, None], axis=0)
        for virials in (fit.virials[rows], data.virial[frames])
    )
    norms = lengths(ours.reshape(-1, 9)), lengths(theirs.reshape(-1, 9))
    if (count := np.count_nonzero(known := norms[0] * norms[1] > 0)) < 2:
        return
    ratio = typical((norms[1] / norms[0])[known])
    ours, theirs = (
        x[known] / n[known, None, None] for x, n in zip((ours, theirs), norms, strict=True)
    )
    order, agreement = _best_order(ours, theirs)
    score = np.arctanh(min(abs(agreement), 0.9)) * np.sqrt(4 * count)
    related, close = score > 4 and abs(agreement) > 0.6, abs(agreement) > 0.9
    margin = (
        (1 if close else 1.5) * _MARGIN if related else 3 * _UNRELATED if count >= 6 else np.inf
    )
    yield Witness(
        *("virial", "forces", np.copysign(ratio, agreement)),
        scatter=(1.1 if close else 1.3) if related else 2.0,
        bounds=(margin, margin),
        clarity=CERTAIN if related else min(score, 3.0) * (abs(agreement) > 0.3),
        seen=f"the stress is {ratio:.4g} times what the forces imply",
        seen_negative="the stress runs against what the forces imply",
        order=order,
        volume=typical(survey.volume[frames]) * scale**3,
    )


def _best_order(ours: np.ndarray, theirs: np.ndarray) -> tuple[tuple[str, ...], float]:
    """Of (n, 3, 3) unit tensors: what their components are in truth, and the mean cosine then."""
    at = (slice(None), [1, 0, 0], [2, 2, 1])
    diagonal = np.einsum("nii,nii->", ours, theirs) / len(ours)
    cross = 2 * ours[at].T @ theirs[at] / len(ours)
    cosines = {order: diagonal + cross[order, range(3)].sum() for order in permutations(range(3))}
    best = max(cosines, key=lambda order: abs(cosines[order]))
    gain = abs(cosines[best]) - abs(cosines[0, 1, 2])
    if (
        abs(cosines[best]) < 0.7
        or gain < max(_REORDERED, 0.8 / np.sqrt(len(ours)))
        or len(ours) < 8
    ):
        best = (0, 1, 2)
    return tuple(OFF_DIAGONAL[k] for k in best), cosines[best]
