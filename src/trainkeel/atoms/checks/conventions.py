"""Wrong units, signs and type names, file by file, and only where the data shows them.

Each question is settled for the data as the answers before it would have it read, so that one
cure mends all that is wrong.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from trainkeel.atoms.checks.codes import finding
from trainkeel.atoms.checks.cures import cure
from trainkeel.atoms.checks.parts import Part
from trainkeel.atoms.checks.scales import length_verdicts, scale_verdicts, sign_verdicts
from trainkeel.atoms.checks.stresses import stress_verdicts
from trainkeel.atoms.checks.survey import Survey, listing
from trainkeel.atoms.checks.swaps import gain_from, right_names
from trainkeel.atoms.checks.witnesses import Change, Verdict
from trainkeel.atoms.units import ENERGIES, STRESSES
from trainkeel.base.findings import Finding

# What a number is multiplied by when it is written in each unit.
STRESS = {unit: 1 / value for unit, value in STRESSES.items() if value != 1}
ENERGY = {unit: 1 / value for unit, value in ENERGIES.items() if value != 1}
_PHRASES = {
    "length": "the lengths were in {}",
    "energy": "the energies were in {}",
    "forces": "the forces were in {}",
    "stress": "the stress were in {}",
    "flip_forces": "the file held gradients (flip_forces is {})",
    "flip_stress": "its sign were flipped (flip_stress is {})",
    "energies": "the energies were {}",
}
_NO_UNIT_FITS = "no unit accounts for that, so check that each label belongs to its frame"

#: A finding, and the frames that it is about.
Objection = tuple[Finding, np.ndarray]


def check_conventions(survey: Survey) -> list[Objection]:
    parts = [part for _, frames in survey.parts if len((part := Part.of(survey, frames)).sample)]
    found = list(_objections(parts)) if parts else []
    # Files that show nothing by themselves may do so together.
    mute = [p.frames for p in parts if not (p.work or (p.bonds and p.bonds.stiffness))]
    if not found and len(mute) > 1:
        found = list(_objections([Part.of(survey, np.sort(np.concatenate(mute)))]))
    return found


def _objections(parts: list[Part]) -> Iterator[Objection]:
    verdicts = length_verdicts(parts)
    yield from _told("length-units", verdicts, parts)
    changes = _extended([{}] * len(parts), verdicts)
    parts = [p.changed(c) if c else p for p, c in zip(parts, changes, strict=True)]
    if swapped := list(_swaps(parts)):
        yield from swapped  # all that follows goes by the elements
        return
    for code, verdicts in (
        ("force-sign", sign_verdicts(parts)),
        ("force-units", scale_verdicts(parts)),
    ):
        yield from _told(code, verdicts, parts)
        changes = _extended(changes, verdicts)
    signs, units = stress_verdicts(parts, changes)
    yield from _told("stress-sign", signs, parts)
    yield from _told("stress-units", units, parts)


def _extended(changes: Sequence[Change], verdicts: Sequence[Verdict]) -> list[Change]:
    further = {k: verdict.change or {} for verdict in verdicts for k in verdict.files}
    return [{**change, **further.get(k, {})} for k, change in enumerate(changes)]


def _told(code: str, verdicts: Sequence[Verdict], parts: Sequence[Part]) -> Iterator[Objection]:
    for verdict in verdicts:
        members = [parts[k] for k in verdict.files]
        change = _new(verdict.change or {}, members)
        if verdict.change is not None and not change:
            continue
        why = f"as if {_in_words(change)}" if change else _NO_UNIT_FITS
        if rival := _new(verdict.rival or {}, members):
            why += f" (or, nearly as well, as if {_in_words(rival)}: check which)"
        seen = verdict.seen or "the labels fit best"
        own_code = "energy-per-atom" if change.keys() == {"energies"} else code
        yield _objection(own_code, f"{seen}, {why}", members, change)


def _new(change: Change, parts: Sequence[Part]) -> Change:
    return {k: v for k, v in change.items() if any(getattr(p.declared, k) != v for p in parts)}


def _in_words(change: Change) -> str:
    words = {key: str(v).lower() if isinstance(v, bool) else v for key, v in change.items()}
    return " and ".join(_PHRASES[k].format(v.replace("_", " ")) for k, v in words.items())


def _objection(code: str, message: str, parts: Sequence[Part], change: Change) -> Objection:
    survey, frames = parts[0].survey, np.sort(np.concatenate([part.frames for part in parts]))
    settings = cure(survey.data, frames, change) if change else {}
    if len(files := [file for part in parts for file in part.files]) == 1:
        return finding(code, message, files[0] or None, settings), frames
    return finding(code, f"in {survey.name(frames)}: {message}", None, settings), frames


def _swaps(parts: Sequence[Part]) -> Iterator[Objection]:
    left = [part for part in parts if not part.change]
    for part in list(left):
        if not (part in left and (found := right_names(part))):
            continue
        (names, share), before = found, part.declared.rename or {}
        peers = [other for other in left if other.declared.rename == part.declared.rename]
        gains = [gain_from(other, names) for other in peers]
        members = [p for p, gain in zip(peers, gains, strict=True) if gain > 0 or min(gains) >= 0]
        left = [other for other in left if other not in members]
        message = (
            f"{share:.0%} of the bonded atoms have more or shorter bonds than their elements can, "
            f"as if {listing(f'{old} were {new}' for old, new in names.items())}; "
            "check the order of type_map"
        )
        rename = {old: names.get(new, new) for old, new in ({n: n for n in names} | before).items()}
        yield _objection("types-swapped", message, members, {"rename": rename})


def unnamed_among_named(survey: Survey) -> Iterator[Finding]:
    """Types that are only numbered would be learnt apart from the elements that they are."""
    data = survey.data
    numbered = np.char.isdecimal(data.elements)
    if numbered.all() or not numbered.any():
        return
    frames = np.flatnonzero(survey.composition[:, numbered].any(axis=1))
    maps = {tuple(names) for names in data.read_as["type_maps"]}
    most = max(map(int, data.elements[numbered]))
    named = [list(names) for names in maps if len(names) > most]
    yield finding(
        "types-mixed",
        f"the types of {survey.name(frames)} have no names, while others are "
        f"{listing(data.elements[~numbered])}; add type_map.raw, or name them in data.type_map",
        cure={"data.type_map": named[0]} if len(named) == 1 else None,
    )
