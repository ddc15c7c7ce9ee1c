"""Weighing what all the files show against the ways in which each could be read."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from trainkeel.atoms.checks.comparisons import beside, coincidences, reference_among
from trainkeel.atoms.checks.parts import Part
from trainkeel.atoms.checks.readings import Change, Corrections, sign_changes, unit_changes
from trainkeel.atoms.checks.survey import typical
from trainkeel.atoms.checks.verdicts import Verdict, settle
from trainkeel.atoms.checks.witnesses import Witness
from trainkeel.atoms.units import LENGTHS

_REFERENCE_READINGS = 24
_NATURAL = 0.25  # the most by which bonds in the right unit are longer or shorter than usual


class Misreading(NamedTuple):
    parts: list[Part]
    #: How to read them. It is empty if no known reading fits.
    change: Change
    #: Another change that fits nearly as well, if any does.
    rival: Change
    #: The witnesses that speak against the present reading, the strongest first.
    against: list[Witness]


def in_right_length(parts: Sequence[Part]) -> list[Part]:
    """The parts, each taken in the unit of length that its bonds show."""
    units = [None, *LENGTHS]
    misfits = np.zeros((len(parts), len(units)))
    for row, part in zip(misfits, parts, strict=True):
        scales = [LENGTHS[unit or part.length] / LENGTHS[part.length] for unit in units]
        for witness in part.length_witnesses:
            ratios = witness.ratio * np.array(scales)
            # Bonds that no unit makes natural are odd, but may well be meant.
            explained = (np.abs(ratios - 1) < _NATURAL).any()
            row += (witness if explained else replace(witness, bounds=(np.inf, np.inf))).misfit(
                ratios
            )
    verdicts, _ = settle(misfits, np.zeros(len(units)), np.zeros(len(parts), dtype=bool))
    found = {k: units[verdict.reading] for verdict in verdicts for k in verdict.files}
    return [replace(p, length=u) if (u := found.get(k)) else p for k, p in enumerate(parts)]


def gathered(parts: Sequence[Part]) -> tuple[list[list[Witness]], int]:
    """All the witnesses of each part's units, and which part the relative ones are held against."""
    reference = reference_among(parts)
    witnesses = [
        [*part.witnesses, *own, *(beside(part, parts[reference]) if k != reference else ())]
        for k, (part, own) in enumerate(zip(parts, coincidences(parts), strict=True))
    ]
    return witnesses, reference


def objects(witness: Witness) -> bool:
    """Whether it rules out the present size of the labels, or makes that very unlikely."""
    misfit = witness.misfit(np.array(witness.ratio))
    return bool(np.isinf(misfit) or (witness.coincidence and misfit > 5))


def wrong_units(parts: Sequence[Part]) -> list[Misreading]:
    witnesses, reference = gathered(parts)
    suspect = np.array([any(map(objects, own)) for own in witnesses])
    if not suspect.any() and all(part.scale == 1 for part in parts):
        return []
    changes, rarity = _unit_changes(parts)
    corrections = _corrections(parts, changes)
    barred = np.array([[_is_barred(change, part) for change in changes] for part in parts])
    own = np.where(barred, np.inf, 0.0) + [
        _misfits([w for w in each if not w.relative], corrected)
        for each, corrected in zip(witnesses, corrections, strict=True)
    ]
    relative = [[w for w in each if w.relative] for each in witnesses]
    verdicts, _ = settle(own, rarity, suspect)
    if any(relative):
        # The others are measured in the reference's units, so each likely one is tried for it.
        atoms = typical(parts[0].survey.data.sizes[parts[reference].sample])
        units = corrections[reference].at(atoms, 1.0)
        trials = []
        for unit, same in _likely_units(units[:, 1:3], own[reference] + rarity):
            misfits = own + [
                _misfits(each, corrected, np.array([1, *unit, 1]))
                for each, corrected in zip(relative, corrections, strict=True)
            ]
            misfits[reference, ~same] = np.inf
            trials.append(settle(misfits, rarity, suspect))
        verdicts = min(trials, key=lambda trial: trial[1], default=(verdicts, 0))[0]
    against = [sorted(filter(objects, each), key=lambda w: w.relative) for each in witnesses]
    return [_misreading(verdict, parts, changes, against) for verdict in verdicts]


def wrong_signs(parts: Sequence[Part], units: Sequence[Misreading]) -> list[Misreading]:
    """`units` is what else is wrong, as a stress that is in truth a virial has the other sign."""
    found = {part: each.change for each in units for part in each.parts}
    changes, rarity = sign_changes()
    misfits, against = np.zeros((len(parts), len(changes))), []
    for row, part in zip(misfits, parts, strict=True):
        whole = [{**found.get(part, {}), **change} for change in changes]
        factors = Corrections.of(part.declared, part.stress_kind, whole).at(1.0, 1.0)
        each = [witness.sign_misfit(witness.corrected(factors)) for witness in part.witnesses]
        row += sum(each)
        against.append([w for w, m in zip(part.witnesses, each, strict=True) if np.isinf(m[0])])
    verdicts, _ = settle(misfits, np.array(rarity), np.zeros(len(parts), dtype=bool))
    return [_misreading(verdict, parts, changes, against) for verdict in verdicts]


def _unit_changes(parts: Sequence[Part]) -> tuple[list[Change], np.ndarray]:
    """For the parts whose lengths are right, and for those in each other unit."""
    stresses = any(part.has("virial") for part in parts)
    changes, rarity = unit_changes(parts[0].declared.length, stresses)
    for length in dict.fromkeys(part.length for part in parts if part.scale != 1):
        more, rare = unit_changes(length, stresses)
        changes += tuple({"length": length, **change} for change in more)
        rarity += rare
    return list(changes), np.array(rarity)


def _is_barred(change: Change, part: Part) -> bool:
    """The unit of length is settled, and energies that the user has set aside stay so."""
    if "energies" in change and part.declared.energies == "ignore":
        return True
    return change.get("length", part.declared.length) != part.length


def _corrections(parts: Sequence[Part], changes: Sequence[Change]) -> list[Corrections]:
    kinds = {repr((p.declared, p.stress_kind)): (p.declared, p.stress_kind) for p in parts}
    made = {key: Corrections.of(*kind, changes) for key, kind in kinds.items()}
    return [made[repr((part.declared, part.stress_kind))] for part in parts]


def _misfits(
    witnesses: Sequence[Witness], corrections: Corrections, unit: np.ndarray | float = 1.0
) -> np.ndarray:
    """(changes,). `unit` has the corrections of the reference file, for relative witnesses."""
    each = (w.misfit(w.corrected(corrections.at(w.atoms, w.volume) / unit)) for w in witnesses)
    return sum(each, np.zeros(len(corrections.factors)))


def _likely_units(units: np.ndarray, misfits: np.ndarray) -> list[tuple[np.ndarray, np.ndarray]]:
    """The best few different rows of (changes, 2), each with the changes that have it."""
    _, kind = np.unique(np.log(np.abs(units)).round(6), axis=0, return_inverse=True)
    order = np.argsort(misfits, kind="stable")[: np.count_nonzero(np.isfinite(misfits))]
    firsts = np.sort(np.unique(kind[order], return_index=True)[1])[:_REFERENCE_READINGS]
    return [(units[k], kind == kind[k]) for k in order[firsts]]


def _misreading(
    verdict: Verdict,
    parts: Sequence[Part],
    changes: Sequence[Change],
    against: Sequence[Sequence[Witness]],
) -> Misreading:
    witnesses = [witness for k in verdict.files for witness in against[k]]
    members = [parts[k] for k in verdict.files]
    return Misreading(members, changes[verdict.reading], changes[verdict.rival], witnesses)
