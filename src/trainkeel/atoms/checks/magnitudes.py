"""Forces and stresses that are too large.

A rare, hard, correct frame is the most valuable in the set. So an error takes two witnesses: the
label is far beyond the rest of the data, and the frame's own geometry cannot produce it.
"""

from collections.abc import Iterator

import numpy as np

from trainkeel.atoms.checks.codes import finding
from trainkeel.atoms.checks.geometry import STRONGEST_BOND, Fault, force_limits, lengths, numbers
from trainkeel.atoms.checks.masks import FIXED_ATOMS
from trainkeel.atoms.checks.survey import Survey, typical
from trainkeel.atoms.neighbours import Pairs
from trainkeel.atoms.structures import Frame
from trainkeel.base.findings import Finding, Origin

_FAR = 25  # times the usual value
_ABSURD = 200.0  # eV/Å, for a force that no close neighbour explains
_CRUSHING = 10.0  # eV/atom: the virial at about 100 GPa
_LEVER = 0.3  # Å: a sixth of a bond, which turns the forces on an atom into its virial
_UNHEARD_OF = 50.0  # eV/atom, of an energy or a virial: several times any bond's
_BALANCED = 0.02  # the sum of the forces over the sum of their lengths
_HOT = 3.0  # eV/Å: the median force at thousands of kelvin


def impossible_forces(frame: Frame, pairs: Pairs) -> Fault | None:
    """For a frame with no others to compare with. Without elements, nothing is certain."""
    if frame.forces is None or not numbers(frame.symbols).all():
        return None
    return _excess(lengths(frame.forces), force_limits(frame, pairs), _HOT)


def impossible_totals(frame: Frame, pairs: Pairs, expected: float) -> Fault | None:
    """The same for its virial, and its energy beside the one `expected` of its composition."""
    energy = 0.0 if frame.energy is None else frame.energy - expected
    virial = 0.0 if frame.virial is None else np.abs(frame.virial).max()
    off, largest = energy / len(frame), virial / len(frame)
    if max(abs(off), largest) < _UNHEARD_OF or not numbers(frame.symbols).all():
        return None
    limits = force_limits(frame, pairs)
    if off < -_UNHEARD_OF or off > max(_UNHEARD_OF, limits.max()):
        return [], f"the energy label is {off:+.3g} eV/atom from what its composition suggests"
    if largest > max(_UNHEARD_OF, _LEVER * limits.mean()):
        return [], f"the virial label reaches {largest:.3g} eV/atom"
    return None


def check_forces(survey: Survey) -> Iterator[Finding]:
    data, usual = survey.data, _usual_force(survey)
    high = (survey.peak_force > np.maximum(STRONGEST_BOND, _FAR * usual)) & survey.usable("forces")
    for i in np.flatnonzero(high).tolist():
        force = survey.force[data.offsets[i] : data.offsets[i + 1]]
        limits = force_limits(*survey.view(i))
        if fault := _excess(force, limits, usual[i]):
            message = f"{fault[1]}, against a usual {usual[i]:.3g}; check the frame's units"
            survey.reject(i, "force-outlier", f"{message}, or remove it")
        elif (force > limits).any():
            atom = int(np.argmax(force / limits))
            yield finding(
                "force-high",
                f"the force on atom {atom} is {force[atom]:.3g} eV/Å, with no neighbour close "
                "enough to explain it; the frame is kept, but check that it converged",
                data.origin(i),
            )


def net_forces(survey: Survey) -> Iterator[Finding]:
    """A frame whose forces do not cancel, where its file's do, has wrong ones."""
    net = lengths(survey.total(survey.data.forces))
    share = net / survey.total(survey.force[:, None])[:, 0]
    constrained = {Origin(f.file, f.index) for f in survey.masks if f.code == FIXED_ATOMS}
    usable = survey.usable("forces") & (survey.peak_force > 0)
    for _, frames in survey.parts:
        frames = frames[usable[frames]]
        odd = frames[(net[frames] > 0.5) & (share[frames] > 0.2)].tolist()
        if not (odd := [i for i in odd if survey.data.origin(i) not in constrained]):
            continue
        if typical(share[frames]) > _BALANCED:
            yield finding(
                "force-drift",
                f"the forces of {survey.name(np.array(odd))} sum to up to {net[odd].max():.3g} "
                "eV/Å, where a potential gives zero; look for an external field or a wrong column",
            )
            continue
        for i in odd:
            message = f"the forces sum to {net[i]:.3g} eV/Å, where those of other frames cancel"
            survey.mask(i, "force-net", f"{message}, so they are masked", "forces")


def reject_stresses(survey: Survey, excused: np.ndarray) -> None:
    """`excused` marks the frames of files that are in another unit."""
    data = survey.data
    judged = survey.usable("virial") & ~excused
    virial = np.abs(data.virial).max(axis=(1, 2)) / data.sizes
    usual = typical(virial[judged])
    for i in np.flatnonzero(judged & (virial > max(_CRUSHING, 2 * _FAR * usual))).tolist():
        if virial[i] > _LEVER * force_limits(*survey.view(i)).mean():
            survey.reject(
                i,
                "stress-outlier",
                f"the virial (-volume × stress) reaches {virial[i]:.3g} eV/atom, against a usual "
                f"{usual:.3g}; check the frame's units, or remove it",
            )


def _excess(force: np.ndarray, limits: np.ndarray, usual: float) -> Fault | None:
    median = typical(force)
    # Every atom's force being large says much in a crystal, and little in a dimer.
    bound = limits - STRONGEST_BOND if len(force) > 4 else 3 * limits
    if median > max(STRONGEST_BOND, _FAR * usual) and typical(force / bound) > 1:
        return [], f"the force labels are too large, with a median of {median:.3g} eV/Å"
    atoms = np.flatnonzero(force > np.maximum(max(_ABSURD, 2 * _FAR * usual), 3 * limits))
    if not len(atoms):
        return None
    worst = int(atoms[np.argmax(force[atoms])])
    return atoms.tolist(), f"the force label of atom {worst} is {force[worst]:.3g} eV/Å"


def _usual_force(survey: Survey) -> np.ndarray:
    """(frames,). A type that is no element may be anything, so it is held to its own kind."""
    usable = survey.usable("forces")
    usual = np.full(len(usable), typical(survey.median_force[usable]))
    for present in survey.composition.T[numbers(survey.data.elements) == 0] > 0:
        own = typical(survey.median_force[present & usable])
        usual[present] = np.maximum(usual[present], own)
    return usual
