"""The witnesses of the units of length, energy and force, and of the sign of the forces."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache
from itertools import product
from typing import get_args

import numpy as np

from trainkeel.atoms.checks.energies import given_per_atom
from trainkeel.atoms.checks.geometry import STRONGEST_BOND, force_limits, lengths, numbers
from trainkeel.atoms.checks.parts import Part
from trainkeel.atoms.checks.stresses import shear_ratio
from trainkeel.atoms.checks.survey import LEAST_FRAMES, end_to_end, typical
from trainkeel.atoms.checks.witnesses import (
    Change,
    Verdict,
    Witness,
    settle,
    settle_sign,
    sign_witness,
)
from trainkeel.atoms.checks.work import heat_ratio
from trainkeel.atoms.config import ForceUnit
from trainkeel.atoms.units import ENERGIES, LENGTHS

_LEAST_BONDS = 40  # to be certain of anything
_DEEP = 25.0  # eV/atom; no model potential binds so strongly
#: How unusual each energy unit is beside each unit of length, as a misfit.
_RARITY = {
    "Angstrom": {"eV": 0, "kcal/mol": 0, "Hartree": 0, "kJ/mol": 0.5, "meV": 0.5, "Ry": 1},
    "Bohr": {"Hartree": 0, "Ry": 0.7, "eV": 0.7},
    "nm": {"kJ/mol": 0, "eV": 0.7},
}
_RARE = 3.0

#: A witness; the powers of the corrections of force and of energy in it; and its frames' atoms.
Measure = tuple[Witness, int, int, float]


def length_verdicts(parts: Sequence[Part]) -> list[Verdict]:
    witnesses = [_bond_lengths(part) for part in parts]
    return settle(
        len(parts),
        [({"length": unit}, 0.0) for unit in LENGTHS],
        lambda k, change: [(w, parts[k].corrections(change)["length"]) for w in witnesses[k]],
    )


def _bond_lengths(part: Part) -> list[Witness]:
    if not part.bonds or (known := np.isfinite(part.bonds.stretch)).mean() < 0.5:
        return []
    stretch = np.sort(part.bonds.stretch[known])
    short, middle = stretch[len(stretch) // 10], stretch[len(stretch) // 2]
    seen = f"bonds are {middle:.2g} times their usual length"
    present = LENGTHS[part.declared.length]
    others = [unit / present for unit in LENGTHS.values() if unit != present]
    if not any(0.8 < middle * other < 1.2 for other in others):
        return [Witness(middle, 1.12, seen=seen)]
    # A scan or a gas reaches any length, but not with all of its bonds.
    few = len(part.sample) < LEAST_FRAMES and len(np.unique(stretch.round(4))) < 8 and middle > 0.2
    if few or middle > 1.3 * short or _is_scan(part):
        return [Witness(middle, 1.6, seen=seen)]
    return [Witness(middle, 1.15, 1.55, seen)]


def _is_scan(part: Part) -> bool:
    """Whether the energy falls steadily towards the natural length of the bonds."""
    assert part.bonds
    data, (frames, row) = part.survey.data, np.unique(part.bonds.frame, return_inverse=True)
    stretch = np.bincount(row, part.bonds.stretch) / np.bincount(row)
    if len(frames) < LEAST_FRAMES or not stretch.max() > 1.05 * stretch.min():
        return False
    energy = (data.energy[frames] / data.sizes[frames])[np.argsort(np.abs(np.log(stretch)))]
    return bool(np.ptp(part.survey.formula[frames]) == 0 and (np.diff(energy) >= 0).mean() > 0.9)


def sign_verdicts(parts: Sequence[Part]) -> list[Verdict]:
    flipped = [part.declared.flip_forces for part in parts]
    return settle_sign("flip_forces", flipped, [_force_sign(part) for part in parts])


def _force_sign(part: Part) -> list[Witness]:
    if work := part.work:
        sure = work.margin < np.inf
        seen = "the energy rises along the forces"
        if sure or not part.bonds or abs(part.bonds.push_correlation[0]) < 0.3:
            return [sign_witness(np.sign(work.value) * (10 if sure else 3), sure, seen)]
    if not part.bonds:
        return []
    (correlation, count), stiffness = part.bonds.push_correlation, part.bonds.stiffness
    # Past their strongest pull, bonds act as springs of the other sign.
    if (stiffness and stiffness.expected.slack) or abs(correlation) < 0.3:
        return [sign_witness(3 * np.sign(work.value), False, "")] if work else []
    score = -correlation * np.sqrt(count)
    sure = abs(score) > 4 and count >= _LEAST_BONDS // 2 and not (work and work.value * score < 0)
    return [sign_witness(score, sure, "short bonds pull inwards")]


def scale_verdicts(parts: Sequence[Part]) -> list[Verdict]:
    """Of the units of energy and force, and of whether the energies are totals."""
    measures = [list(_of_forces(part)) for part in parts]
    measures = [[*own, *_of_energies(part, own)] for part, own in zip(parts, measures, strict=True)]
    for own, more in zip(measures, _per_atom(parts, measures), strict=True):
        own += more
    # The file that shows the most by itself is the measure of the others' energies. If none shows
    # anything, it is one beside which another is in a known unit.
    ranked = sorted(
        (k for k, p in enumerate(parts) if p.levels), key=lambda k: -_weight(measures[k])
    )
    for k in ranked[:1] if any(measures) else ranked[:3]:
        anchor = parts[k]
        peers = [j for j, part in enumerate(parts) if not _differs(part, anchor)]
        verdicts = _settle([parts[j] for j in peers], [measures[j] for j in peers])
        change = next((v.change for v in verdicts if peers.index(k) in v.files), {})
        if len(ranked) == 1 or change is None:
            break
        beside = [
            list(_beside(p, own, anchor, change)) for p, own in zip(parts, measures, strict=True)
        ]
        if any(own for j, own in enumerate(beside) if j != k):
            atoms = typical(anchor.survey.data.sizes[anchor.sample])
            beside[k] = [(Witness(1 / anchor.total_correction(change, atoms), 1.05), 0, 1, atoms)]
            measures = [_together(*both) for both in zip(measures, beside, strict=True)]
            break
    return _settle(parts, measures)


def _settle(parts: Sequence[Part], measures: Sequence[list[Measure]]) -> list[Verdict]:
    def testimony(k: int, change: Change) -> list[tuple[Witness, float]]:
        part = parts[k]
        force = abs(part.corrections(change)["forces"])
        return [
            (witness, force**of_force * part.total_correction(change, atoms) ** of_energy)
            for witness, of_force, of_energy, atoms in measures[k]
        ]

    # A file in Bohr is no likelier to be in eV than in any other unit.
    suspects = [k for k, part in enumerate(parts) if part.change and measures[k]]
    length = next((p.change["length"] for p in parts if p.change), parts[0].declared.length)
    return settle(len(parts), _changes(length), testimony, suspects)


def _weight(measures: Sequence[Measure]) -> float:
    """How well they fix the unit of energy. The work alone does not, as it is only a ratio."""
    absolute = sum(1 / np.log(w.scatter) for w, force, energy, _ in measures if not force * energy)
    return absolute * (1 + _shows_work(measures)) + 0.01 * len(measures)


def _differs(part: Part, other: Part) -> bool:
    found = part.levels.over(other.levels) if part.levels and other.levels else None
    return found is not None and not 0.3 < found[0] < 3 and found[1] < 1


@cache
def _changes(length: str) -> list[tuple[Change, float]]:
    rarity = {unit: _RARITY[length].get(unit, _RARE) for unit in ENERGIES}
    changes: list[tuple[Change, float]] = []
    for energy, forces in product(ENERGIES, get_args(ForceUnit)):
        above = forces.rpartition("/")[0]
        if above in ("energy", "eV", energy) or energy == "eV":
            own = 0.0 if above == "energy" else 1.0 + (above == "Ry") + (forces == "kJ/mol/nm")
            change = {"energy": energy, "forces": forces, "energies": "total"}
            changes.append((change, rarity[energy] + own))
            if above == "energy":
                changes.append((change | {"energies": "per_atom"}, 0.5 + _RARE * (energy != "eV")))
    return changes


def _of_forces(part: Part) -> Iterator[Measure]:
    survey, stiffness = part.survey, part.bonds.stiffness if part.bonds else None
    if stiffness:
        expected, ratio = stiffness.expected, stiffness.measured / stiffness.expected.stiffness
        # Model potentials can be far stiffer than matter, but then their energies are small.
        deep = part.levels and typical(np.abs(part.levels.energy)) > _DEEP
        margin = 6.0 if expected.scatter < 1.3 else 9.0 if deep or ratio < 1 else 17.0
        sure = stiffness.bonds >= _LEAST_BONDS / 2 and stiffness.correlation > 0.6
        sure = sure and not (expected.slack and ratio < 1)
        seen = f"the bonds are {ratio:.2g} times as stiff as real ones"
        scatter = expected.scatter if sure else expected.scatter**2
        yield Witness(ratio, scatter, margin if sure else np.inf, seen), 1, 0, 1
    elif _beyond_geometry(part) > 1:
        median = typical(survey.median_force[part.sample])
        seen = f"the median force is {median:.3g} eV/Å, more than these distances allow"
        yield Witness(median, 4.0, STRONGEST_BOND, seen), 1, 0, 1
    if work := part.work:
        seen = f"the forces do {abs(work.value):.3g} times the work that the energies show"
    elif stiffness and (work := heat_ratio(survey, part.sample, stiffness.measured)):
        seen = f"the energies vary {1 / work.value:.2g} times as much as the forces imply"
        work = work if sure else replace(work, margin=np.inf)
    if work:
        yield Witness(work.value, work.scatter, work.margin, seen), 1, -1, work.atoms
    if stiffness and not part.gave_stress and (ratio := shear_ratio(part)):
        yield Witness(ratio, 2.5), -1, 1, 1  # a virial is in the unit of the energy


def _beyond_geometry(part: Part) -> float:
    """The typical force over the most that its atom's distances allow."""
    survey = part.survey
    frames = part.sample[survey.has["forces"][part.sample]]
    if len(frames) < LEAST_FRAMES or typical(survey.median_force[frames]) < STRONGEST_BOND:
        return 0.0
    if part.change or not numbers(survey.data.elements).all():
        return 0.0
    views = [survey.view(i) for i in end_to_end(frames, 9).tolist()]
    excess = [lengths(f.forces) / force_limits(f, p) for f, p in views if f.forces is not None]
    return typical(np.concatenate(excess))


def _of_energies(part: Part, own: Sequence[Measure]) -> Iterator[Measure]:
    """Where a code counts all the electrons, the total energy is known to 1%."""
    if not (part.levels and (ratio := part.levels.over_all_electrons(part.survey.data.elements))):
        return
    atoms = typical(part.levels.atoms)
    if ratio > 0 and _fits_a_unit(part, ratio, atoms, 1.015):
        seen = f"the energies are {ratio:.3g} times those of all the electrons"
        yield Witness(ratio, 1.05, _margin(ratio, own), seen), 0, 1, atoms


def _per_atom(parts: Sequence[Part], measures: Sequence[list[Measure]]) -> Iterator[list[Measure]]:
    """For each part, a witness if its energies, or those of all, do not grow with the atoms."""
    survey = parts[0].survey
    everywhere = len(parts) > 1 and given_per_atom(
        survey, np.concatenate([p.sample for p in parts])
    )
    for part, own in zip(parts, measures, strict=True):
        if part.levels and (everywhere or given_per_atom(survey, part.sample)):
            atoms = typical(survey.data.sizes[part.sample])
            seen = "the energies do not grow with the number of atoms"
            # The energy of a defect or a surface does not grow either, but it is positive.
            bound = typical(part.levels.energy) < 0 or _shows_work(own)
            if bound and atoms > 1 and _margin(1 / atoms, own) < np.inf:
                yield [(Witness(1 / atoms, 1.02, 1.01, seen), 0, 1, atoms)]
                continue
        yield []


def _beside(part: Part, own: list[Measure], anchor: Part, change: Change) -> Iterator[Measure]:
    """A witness if the energies are the anchor's in some unit. On another baseline they are not."""
    assert anchor.levels
    if not (part.levels and (found := part.levels.over(anchor.levels))):
        return
    correction = anchor.total_correction(change, typical(anchor.levels.atoms))
    level = typical(np.abs(anchor.levels.energy)) * correction
    ratio, scatter, atoms = (
        found[0] / correction,
        1.02 + found[1] / level,
        typical(part.levels.atoms),
    )
    if ratio > 0 and scatter < 1.2 and _fits_a_unit(part, ratio, atoms, scatter**2):
        seen = f"the energies are {ratio:.3g} times those of {anchor.files[0]}"
        yield Witness(ratio, scatter, _margin(ratio, own), seen), 0, 1, atoms


def _together(own: list[Measure], beside: list[Measure]) -> list[Measure]:
    """With the energies of another file, and forces that do their work, odd bonds are real."""
    if beside and beside[0][0].seen and _shows_work(own):
        own = [m if m[2] else (replace(m[0], margin=np.inf), *m[1:]) for m in own]
    return own + beside


def _shows_work(measures: Sequence[Measure]) -> bool:
    return any(of_force > 0 and of_energy for _, of_force, of_energy, _ in measures)


def _fits_a_unit(part: Part, ratio: float, atoms: float, within: float) -> bool:
    changes = [{"energy": unit} for unit in ENERGIES]
    changes += [{"energies": "per_atom"}, {"energies": "total"}]
    corrected = np.array([ratio * part.total_correction(change, atoms) for change in changes])
    return bool(np.abs(np.log(corrected)).min() < np.log(within))


def _margin(ratio: float, others: Sequence[Measure]) -> float:
    """For energies that seem `ratio` times too large: none, if the forces speak against that."""
    # The stiffness shows the scale of the forces, and their work that of the energies beside it.
    shown = [
        np.log(abs(witness.ratio)) * (-1 if of_energy else 1)
        for witness, of_force, of_energy, _ in others
        if of_force > 0
    ]
    has_work = _shows_work(others)
    return (
        np.inf
        if has_work and sum(shown) / np.log(ratio) < 0.5 and abs(np.log(ratio)) > 0.5
        else 3.0
    )
