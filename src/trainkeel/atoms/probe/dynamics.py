"""Short dynamics at rising temperature, which show a collapse and a drift of the energy."""

from collections import deque
from collections.abc import Sequence

import numpy as np
from ase import Atoms, units
from ase.md.verlet import VelocityVerlet

from trainkeel.atoms.probe.subject import (
    Curve,
    Flaw,
    Observations,
    Subject,
    closeness,
    elements_of,
)

#: A collapse brings atoms within this share of their covalent distance, or lowers the potential
#: energy by this many eV/atom.
_COLLAPSED, _RELEASED = 0.5, 2.0
#: The total energy may drift by 1 meV/atom, or by this share of the kinetic energy.
_DRIFT, _DRIFT_SHARE = 1e-3, 0.01
#: While heating, the velocities are drawn anew after this many steps.
_REDRAW = 10
#: The structures that are saved are this many steps before a collapse, and still make sense.
_BEFORE = (40, 20, 10)


def run_dynamics(
    subject: Subject, start: Atoms, temperatures: Sequence[float], steps: int, found: Observations
) -> None:
    """At each temperature, heat for half of the steps and then hold the total energy.

    It ends at the first collapse.
    """
    atoms, random = start.copy(), np.random.default_rng(0)
    atoms.calc, elements, heated = subject, elements_of(atoms), steps // 2
    recent, energies = deque([atoms.copy()], max(_BEFORE)), [_per_atom(atoms)]
    too_close = min(_COLLAPSED, 0.8 * closeness(atoms))
    for temperature in temperatures:
        timestep, totals, kinetic = _timestep(atoms, temperature), [], []
        verlet = VelocityVerlet(atoms, timestep * units.fs)
        for step in range(steps):
            if step <= heated and step % _REDRAW == 0:
                scale = np.sqrt(units.kB * temperature * atoms.get_masses())
                atoms.set_momenta(random.normal(size=(len(atoms), 3)) * scale[:, None])
            verlet.step()
            energies.append(_per_atom(atoms))
            if cause := _collapse(atoms, energies[0] - energies[-1], too_close):
                message = f"In step {step + 1} at {temperature:g} K, {cause}."
                saved = [recent[i] for i in sorted({max(len(recent) - n, 0) for n in _BEFORE})]
                found.flaws.append(Flaw("collapses", "dynamics", elements, message, saved))
                found.curves.append(_curve(start, energies))
                return
            recent.append(atoms.copy())
            if step >= heated:
                kinetic.append(atoms.get_kinetic_energy() / len(atoms))
                totals.append(energies[-1] + kinetic[-1])
        drift = float(np.polyfit(np.linspace(0, 1, len(totals)), totals, 1)[0])
        stage = {"temperature": temperature, "timestep": timestep, "steps": steps}
        found.dynamics.append(stage | {"drift": drift})
        if abs(drift) > max(_DRIFT, _DRIFT_SHARE * np.mean(kinetic)):
            span = f"in {len(totals)} steps of {timestep:.2g} fs"
            message = (
                f"At {temperature:g} K the energy drifts by {1e3 * drift:.3g} meV/atom {span}."
            )
            found.flaws.append(Flaw("drift", "dynamics", elements, message, [atoms.copy()]))
    found.curves.append(_curve(start, energies))


def _collapse(atoms: Atoms, released: float, too_close: float) -> str | None:
    if not (np.isfinite(released) and np.abs(atoms.get_forces()).max() < 1e4):
        return "the forces explode"
    if (share := closeness(atoms)) < too_close:
        return f"two atoms close in to {share:.2f} of their covalent distance"
    if released > _RELEASED:
        return f"the potential energy has fallen by {released:.3g} eV/atom"
    return None


def _timestep(atoms: Atoms, temperature: float) -> float:
    """Give a step in fs that resolves a bond to the lightest atom, which moves 0.02 Å in it."""
    mass = atoms.get_masses().min()
    speed = np.sqrt(3 * units.kB * temperature / mass) * units.fs
    return float(min(2, 0.5 * mass**0.5, 0.02 / speed))


def _per_atom(atoms: Atoms) -> float:
    return float(atoms.get_potential_energy()) / len(atoms)


def _curve(start: Atoms, energies: Sequence[float]) -> Curve:
    title = f"Dynamics of {start.get_chemical_formula()}"
    change = np.subtract(energies, energies[0])
    axes = "Step", "Potential energy (eV/atom)"
    return Curve(title, axes, np.arange(len(change)), change.clip(-2 * _RELEASED, 20))
