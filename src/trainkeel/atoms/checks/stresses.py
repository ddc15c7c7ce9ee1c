"""The witnesses of the unit and the sign of stress."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import get_args

import numpy as np

from trainkeel.atoms.checks.bonds import shear
from trainkeel.atoms.checks.parts import Part
from trainkeel.atoms.checks.survey import LEAST_FRAMES, typical
from trainkeel.atoms.checks.witnesses import (
    Change,
    Verdict,
    Witness,
    settle,
    settle_sign,
    sign_witness,
)
from trainkeel.atoms.checks.work import Ratio
from trainkeel.atoms.config import StressUnit

_USUAL_SHEAR = 0.006  # eV/Å³, or 1 GPa
_STRONGEST_SHEAR = 0.25  # eV/Å³, or 40 GPa, at which nearly every solid has yielded
_SPRINGS = 0.7  # the stiffness that the shear of real data implies, over that of its bonds


def stress_verdicts(
    parts: Sequence[Part], changes: Sequence[Change]
) -> tuple[list[Verdict], list[Verdict]]:
    """Of the sign, and of the unit. `changes` has what else was found wrong with each part."""
    works = [_work(part, change) for part, change in zip(parts, changes, strict=True)]
    signs = [list(_sign(part, work)) for part, work in zip(parts, works, strict=True)]
    sizes = [list(_size(*each)) for each in zip(parts, changes, works, strict=True)]

    def testimony(k: int, change: Change) -> list[tuple[Witness, float]]:
        correction = parts[k].corrections({**changes[k], **change})["virial"]
        return [(witness, correction) for witness in sizes[k]]

    units = [({"stress": unit}, 0.0) for unit in get_args(StressUnit)]
    # Where the other labels are in another unit, the one that the stress is read in is no likelier.
    suspects = [
        k for k, change in enumerate(changes) if sizes[k] and _is_rescaled(parts[k], change)
    ]
    return (
        settle_sign("flip_stress", [part.declared.flip_stress for part in parts], signs),
        settle(len(parts), units, testimony, suspects),
    )


def shear_ratio(part: Part) -> float:
    """Roughly, the virials over those that the forces imply, both as read; 0 if not shown."""
    if not (part.bonds and part.bonds.stiffness and part.bonds.against_virials[1] >= LEAST_FRAMES):
        return 0.0
    return part.bonds.against_virials[2] / (_SPRINGS * part.bonds.stiffness.measured)


def _is_rescaled(part: Part, change: Change) -> bool:
    corrections = part.corrections(change)
    return part.gave_stress and (corrections["energy"], corrections["length"]) != (1, 1)


def _work(part: Part, change: Change) -> Ratio | None:
    """Against the energies as they are to be read."""
    if not len(part.steps.atoms):
        return None
    energy = part.total_correction(change, typical(part.steps.atoms))
    work = part.steps.of_virials(energy / part.corrections(change)["forces"])
    return work and replace(work, value=work.value / energy)


def _sign(part: Part, work: Ratio | None) -> Iterator[Witness]:
    if work:
        sure = work.margin < np.inf
        seen = "the stress runs against the way the energy changes with strain"
        yield sign_witness(np.sign(work.value) * (10 if sure else 3), sure, seen)
    elif part.bonds and not (part.bonds.stiffness and part.bonds.stiffness.expected.slack):
        cosine, frames, _ = part.bonds.against_virials
        if abs(cosine) > 0.15:
            seen = "the stress runs against the way the bonds are stretched"
            yield sign_witness(
                cosine * np.sqrt(2 * frames), abs(cosine) > 0.4 and frames >= 8, seen
            )


def _size(part: Part, change: Change, work: Ratio | None) -> Iterator[Witness]:
    survey, data, corrections = part.survey, part.survey.data, part.corrections(change)
    if work:
        value = abs(work.value * corrections["virial"])
        seen = f"the stress is {value:.4g} times what the energies imply"
        yield Witness(work.value, 1.15, work.margin, seen)
        if work.margin < np.inf:
            return
    if ratio := shear_ratio(part):
        yield Witness(ratio / abs(corrections["forces"]), 2.2)
    frames = part.sample[survey.has["virial"][part.sample] & data.pbc[part.sample].all(axis=1)]
    if len(frames) < min(LEAST_FRAMES, len(data)):
        return
    volume = survey.volume[frames] * corrections["length"] ** 3
    stress = data.virial[frames] / volume[:, None, None]
    usual = typical(np.abs(shear(stress)).max(axis=(1, 2)))
    largest = typical(np.abs(stress).max(axis=(1, 2)))
    if usual > 0.1 * largest:  # a pressure can be of any size, but matter yields to shear
        seen = f"the typical shear stress is {usual * abs(corrections['virial']):.3g} eV/Å³"
        too_large = usual * abs(corrections["virial"]) > _USUAL_SHEAR
        margin = _STRONGEST_SHEAR / _USUAL_SHEAR if too_large else np.inf
        yield Witness(usual / _USUAL_SHEAR, 4.0, margin, seen)
    elif largest:
        yield Witness(largest / (5 * _USUAL_SHEAR), 10.0)
