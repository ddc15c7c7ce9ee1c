"""Wrong units, signs and type names, file by file, and only where the data shows them."""

from collections.abc import Iterator, Mapping

import numpy as np
from ase import units

from trainkeel.atoms.checks.bonds import Bonds, shear
from trainkeel.atoms.checks.codes import finding
from trainkeel.atoms.checks.geometry import STRONGEST_BOND, force_limits, lengths
from trainkeel.atoms.checks.survey import LEAST_FRAMES, Survey, end_to_end, typical
from trainkeel.atoms.checks.work import work_factors
from trainkeel.base.findings import Finding

# What a number is multiplied by when it is written in each unit of `data.units`.
STRESS = {"GPa": 1 / units.GPa, "kbar": 10 / units.GPa, "bar": 1 / units.bar}
ENERGY = {
    "meV": 1000.0,
    "kJ/mol": units.mol / units.kJ,
    "kcal/mol": units.mol / units.kcal,
    "Ry": 1 / units.Ry,
    "Hartree": 1 / units.Hartree,
}
_LENGTH = {"Bohr": 1 / units.Bohr, "nm": 0.1}
_USUAL_SHEAR = 0.006  # eV/Å³, or 1 GPa
_STRONGEST_SHEAR = 0.25  # eV/Å³, or 40 GPa, at which nearly every solid has yielded
_OTHER_CAUSES = "check data.units, that it is not a virial, and that the energies are totals"

Doubt = tuple[str, str]  # a code and a message


def check_conventions(survey: Survey) -> Iterator[tuple[Finding, np.ndarray]]:
    """Each finding with the frames that it is about."""
    for file, frames in survey.parts:
        for code, message in _doubts(survey, frames):
            where = "" if file else f"in {survey.name(frames)}: "
            yield finding(code, where + message, file), frames


def _doubts(survey: Survey, frames: np.ndarray) -> Iterator[Doubt]:
    sound = frames[survey.sound[frames]]
    # Coordinates in nm make nearly every frame overlap, so then those are the evidence.
    bonds = Bonds.sample(survey, sound if 2 * len(sound) > len(frames) else frames)
    if bonds and (doubt := _length(bonds)):
        yield doubt
        return
    if 2 * len(sound) <= len(frames):
        return
    if bonds and (share := bonds.swapped_share()) > 0.5:
        yield (
            "types-swapped",
            f"{share:.0%} of the H atoms are bonded to two or more heavier atoms, so the types "
            "look swapped; check the order of type_map",
        )
    force_factor, stress_factor = work_factors(survey, sound)
    yield from _forces(survey, sound[survey.data.has["forces"][sound]], bonds, force_factor)
    yield from _stress(survey, sound[survey.data.has["virial"][sound]], bonds, stress_factor)


def _length(bonds: Bonds) -> Doubt | None:
    short, middle = bonds.stretch()
    unit = nearest(middle, _LENGTH, within=1.35) if short > 1.45 or middle < 0.2 else None
    if unit is None:
        return None
    return (
        "length-units",
        f"bonds are {middle:.2g} times their usual length, as if in {unit}; "
        f"if so, set data.units.length to {unit}",
    )


def _forces(
    survey: Survey, frames: np.ndarray, bonds: Bonds | None, factor: float
) -> Iterator[Doubt]:
    if factor < 0 or (np.isnan(factor) and bonds and bonds.push_correlation() > 0.3):
        shown = "the energy rises along the forces" if factor < 0 else "short bonds pull inwards"
        yield (
            "force-sign",
            f"{shown}, so the forces look like gradients (a factor of -1); "
            "if so, set data.units.flip_forces to true",
        )
    stiffness = bonds.force_factor() if bonds else np.nan
    if stiffness > 6 or stiffness < 1 / 6:
        unit = nearest(stiffness, ENERGY, within=np.inf)
        yield (
            "force-units",
            f"bonds to hydrogen are about {stiffness:.2g} times as stiff as real ones, as if the "
            f"forces were in {unit}/Å; if so, set data.units.energy to {unit}",
        )
    elif abs(np.log(abs(factor))) > np.log(1.6):
        yield (
            "force-units",
            f"the forces do {abs(factor):.3g} times the work that the energies show; give both in "
            "one system of units, with energies as totals, and declare it in data.units",
        )
    elif _beyond_geometry(survey, frames):
        yield (
            "force-units",
            f"the median force is {typical(survey.median_force[frames]):.3g} eV/Å, more than these "
            "distances allow; if they are in meV (a factor of 1000), kJ/mol (96.5) or kcal/mol "
            "(23.1), set data.units.energy",
        )


def _beyond_geometry(survey: Survey, frames: np.ndarray) -> bool:
    if typical(survey.median_force[frames]) < STRONGEST_BOND:
        return False
    views = [survey.view(i) for i in end_to_end(frames, 9).tolist()]
    excess = [lengths(f.forces) / force_limits(f, p) for f, p in views if f.forces is not None]
    return typical(np.concatenate(excess)) > 1


def _stress(
    survey: Survey, frames: np.ndarray, bonds: Bonds | None, factor: float
) -> Iterator[Doubt]:
    data = survey.data
    if not len(frames):
        return
    if factor < 0 or (np.isnan(factor) and bonds and bonds.virial_correlation(data.virial) < -0.4):
        shown = "the energy changes with strain" if factor < 0 else "the bonds are stretched"
        yield (
            "stress-sign",
            f"the stress runs against the way {shown}, so its sign looks flipped (a factor of -1); "
            "if so, set data.units.flip_stress to true",
        )
    if abs(np.log(abs(factor))) > np.log(2):
        unit = nearest(abs(factor), STRESS, within=1.5)
        cure = _stress_cure(unit) if unit else f"; {_OTHER_CAUSES}"
        yield "stress-units", f"the stress is {abs(factor):.4g} times what the energies imply{cure}"
    frames = frames[data.pbc[frames].all(axis=1)]
    if np.isnan(factor) and len(frames) >= min(LEAST_FRAMES, len(data)):
        # A pressure can be of any size, but matter yields to shear.
        stress = data.virial[frames] / survey.volume[frames, None, None]
        usual = typical(np.abs(shear(stress)).max(axis=(1, 2)))
        if usual > max(_STRONGEST_SHEAR, 0.1 * typical(np.abs(stress).max(axis=(1, 2)))):
            cure = _stress_cure(nearest(usual / _USUAL_SHEAR, STRESS, within=np.inf) or "GPa")
            yield "stress-units", f"the typical shear stress is {usual:.3g} eV/Å³{cure}"


def _stress_cure(unit: str) -> str:
    return (
        f", as if in {unit} (a factor of {STRESS[unit]:.4g}); "
        f"if so, set data.units.stress to {unit}"
    )


def nearest(factor: float, table: Mapping[str, float], within: float) -> str | None:
    """The unit whose factor is closest, if it is off by less than `within` times."""
    off = {unit: abs(np.log(factor / value)) for unit, value in table.items()}
    unit = min(off, key=off.__getitem__)
    return unit if off[unit] < np.log(within) else None
