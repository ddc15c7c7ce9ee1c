"""A crystal's properties at 0 K, by any ASE calculator."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from warnings import catch_warnings

import numpy as np
from ase import Atoms, units
from ase.build import make_supercell, surface
from ase.calculators.calculator import BaseCalculator
from ase.eos import EquationOfState
from ase.filters import FrechetCellFilter
from ase.optimize import BFGS, LBFGS
from ase.phonons import Phonons
from ase.stress import voigt_6_to_full_3x3_strain

from trainkeel.atoms.probe.crystals import primitive_cell, standardised
from trainkeel.atoms.probe.subject import Curve, Observations, closeness, repeated, repeats

#: In Å: the least thickness of a supercell or a slab, and the vacuum on each side of a slab.
_THICKNESS, _VACUUM = 10.0, 8.0
_STRAIN = 0.005
#: A relaxation ends at these forces in eV/Å, for the perfect crystal and for a defect.
_TIGHT, _LOOSE, _MOST_STEPS = 5e-4, 1e-2, 200
#: A lower frequency than this, in THz, is imaginary beyond the noise of the finite differences.
_IMAGINARY = -0.1
_THZ = 1e-12 * units._e / units._hplanck  # in an eV
_CUBIC = ("CUB", "FCC", "BCC")


class _Unstable(Exception):
    """The calculator has no minimum near a structure."""


def measure_properties(calculator: BaseCalculator, start: Atoms, found: Observations) -> None:
    """Relax a crystal, and record its properties. One that it does not have leaves a note."""

    @contextmanager
    def noting(what: str) -> Iterator[None]:
        try:
            yield
        except _Unstable as error:
            found.notes.append(f"There is no {what}, as {error}.")

    results = found.properties
    with noting("relaxed crystal"):
        crystal = Crystal(calculator, start)
        results |= {
            "lattice": crystal.lattice.name,
            **crystal.parameters(),
            "volume": crystal.volume,
        }
        with noting("bulk modulus"):
            results["bulk_modulus"] = crystal.bulk_modulus(found.curves)
        with noting("elastic constant"):
            results |= crystal.elastic_constants()
        with noting("vacancy energy"):
            results["vacancy"] = crystal.vacancy_energy()
        for plane in crystal.planes():
            with noting(f"energy of the surface {(name := ''.join(map(str, plane)))}"):
                results[f"surface_{name}"] = crystal.surface_energy(plane)
        results |= crystal.phonons(found.curves)


class Crystal:
    """A crystal, relaxed with one calculator."""

    def __init__(self, calculator: BaseCalculator, start: Atoms) -> None:
        self._calculator = calculator
        relaxed = self._relaxed(start, _TIGHT, with_cell=True)
        self.primitive, self.lattice = standardised(primitive_cell(relaxed))
        matrix = self.lattice.conventional_cellmap  # type: ignore[attr-defined]
        self._conventional = make_supercell(self.primitive, matrix)
        #: Of an atom, in Å³ and in eV.
        self.volume = float(self.primitive.get_volume()) / len(self.primitive)
        self._energy = self._energy_of(self.primitive) / len(self.primitive)

    def parameters(self) -> dict[str, float]:
        """Give the free lengths and angles of the conventional cell, in Å and degrees."""
        return {name: float(value) for name, value in self.lattice.vars().items()}

    def bulk_modulus(self, curves: list[Curve]) -> float:
        """Fit the stabilised jellium equation of state within 6% of the volume. It is in GPa."""
        scales = np.linspace(0.98, 1.02, 9)
        cells = [self._relaxed(self._deformed(scale * np.eye(3)), _TIGHT) for scale in scales]
        energies = np.array(list(map(self._energy_of, cells))) / len(self.primitive) - self._energy
        volumes, axes = self.volume * scales**3, ("Volume (Å³/atom)", "Energy (eV/atom)")
        curves.append(Curve("Equation of state", axes, volumes, energies))
        if energies.argmin() in (0, len(scales) - 1):
            raise _Unstable("the equation of state has no minimum")
        return float(EquationOfState(volumes, energies, "sj").fit()[2] / units.GPa)

    def elastic_constants(self) -> dict[str, object]:
        """Give the whole tensor in GPa, with relaxed ions, and its usual entries by name."""

        def stress(strain: np.ndarray) -> np.ndarray:
            strained = self._relaxed(self._deformed(voigt_6_to_full_3x3_strain(strain)), _TIGHT)
            return self._calculator.get_property("stress", strained)

        slopes = np.array([stress(step) - stress(-step) for step in _STRAIN * np.eye(6)])
        tensor = (slopes + slopes.T) / (4 * _STRAIN * units.GPa)
        named = (
            [11, 12, 44] if self.lattice.name in _CUBIC else [11, 12, 13, 22, 23, 33, 44, 55, 66]
        )
        entries = {f"C{ij}": float(tensor[ij // 10 - 1, ij % 10 - 1]) for ij in named}
        return {**entries, "elastic_tensor": tensor.tolist()}

    def vacancy_energy(self) -> float:
        """Give the formation energy of a relaxed vacancy at the first site, in eV."""
        if len(self.primitive.symbols.species()) > 1:
            raise _Unstable("in a compound it depends on the chemical potentials")
        return self._excess(repeated(self._conventional, _THICKNESS)[1:])

    def planes(self) -> list[tuple[int, int, int]]:
        """List the usual surfaces, by their Miller indices in the conventional cell."""
        last = (1, 1, 1) if self.lattice.name in _CUBIC else (0, 0, 1)
        return [(1, 0, 0), (1, 1, 0), last]

    def surface_energy(self, plane: tuple[int, int, int]) -> float:
        """Give the energy of the cheapest cut along a plane, relaxed, in J/m²."""
        spacing = 1 / np.linalg.norm(plane @ self._conventional.cell.reciprocal())
        slabs = []
        for site in self.primitive.positions[:8]:
            shifted = self._conventional.copy()
            shifted.translate(0.02 - site)  # off the origin, so that no layer is cut in two
            slabs.append(surface(shifted, plane, int(np.ceil(_THICKNESS / spacing)), _VACUUM))
        slab = min(slabs, key=self._energy_of)
        return float(self._excess(slab) / (2 * slab.cell.area(2)) / (units.J / units.m**2))

    def phonons(self, curves: list[Curve]) -> dict[str, object]:
        """Give the range of the frequencies in THz, at the wave vectors that a supercell has."""
        counts = repeats(self.primitive, _THICKNESS)
        # ASE warns of a change in how it interpolates, which touches only the plot.
        with (
            TemporaryDirectory() as folder,
            catch_warnings(action="ignore", category=FutureWarning),
        ):
            phonons = Phonons(self.primitive, self._calculator, counts, name=str(Path(folder, "p")))
            phonons.run()
            phonons.read()
        path = self.lattice.bandpath(npoints=120)
        exact, bands = (
            _THZ * phonons.band_structure(points, verbose=False)
            for points in (np.array(list(np.ndindex(counts))) / counts, path.kpts)
        )
        axes = path.path.replace("G", "Γ"), "Frequency (THz)"
        curves.append(Curve("Phonons", axes, np.linspace(0, 1, len(bands)), bands[:, :12]))
        extremes = {
            "phonon_lowest": round(float(exact.min()), 4) or 0.0,
            "phonon_highest": float(exact.max()),
        }
        return {**extremes, "imaginary_phonons": int((exact < _IMAGINARY).sum())}

    def _deformed(self, deformation: np.ndarray) -> Atoms:
        atoms = self.primitive.copy()
        atoms.set_cell(atoms.cell @ deformation, scale_atoms=True)
        return atoms

    def _excess(self, defect: Atoms) -> float:
        """Give a structure's relaxed energy over that of its atoms in the crystal, in eV."""
        return self._energy_of(self._relaxed(defect, _LOOSE)) - len(defect) * self._energy

    def _energy_of(self, atoms: Atoms) -> float:
        return float(self._calculator.get_property("energy", atoms))

    def _relaxed(self, start: Atoms, fmax: float, with_cell: bool = False) -> Atoms:
        atoms, before = start.copy(), closeness(start)
        atoms.calc, kind = self._calculator, BFGS if len(atoms) < 50 else LBFGS
        optimizer = kind(FrechetCellFilter(atoms) if with_cell else atoms, logfile=None)
        for is_converged in optimizer.irun(fmax, _MOST_STEPS):
            if not (np.isfinite(atoms.get_forces()).all() and closeness(atoms) > 0.7 * before):
                raise _Unstable("it collapses as it relaxes")
            if atoms.get_volume() > 2 * start.get_volume():
                raise _Unstable("it falls apart as it relaxes")
            if is_converged:
                return atoms
        raise _Unstable(f"it does not relax in {_MOST_STEPS} steps")
