"""The settings of the data and the loss, for structures."""

import re
from collections.abc import Iterable, Sequence
from typing import Annotated, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from trainkeel.base.settings import Names, Section
from trainkeel.engine.config import BatchSize


def _as_range(value: object) -> object:
    """Let one number stand for a weight that is the same at the start and at the end."""
    return value if value is None or isinstance(value, list | tuple) else (value, value)


def _as_number(value: object) -> object:
    """Read a fidelity that the command line gives as text."""
    number = fidelity_number(value, []) if isinstance(value, str) else None
    return value if number is None else number


Fidelity = Annotated[NonNegativeInt | str, BeforeValidator(_as_number)]
Weight = Annotated[tuple[NonNegativeFloat, NonNegativeFloat], BeforeValidator(_as_range)]


class LabelKeys(Section):
    """The names under which the data holds each label."""

    energy: str | None = None
    """The key that holds the energy. By default it is found."""
    forces: str | None = None
    """The key that holds the forces. By default it is found."""
    stress: str | None = None
    """The key that holds the stress. By default it is found."""
    virial: str | None = None
    """The key that holds the virial. By default it is found."""
    targets: Names = Field([])
    """The keys of the properties to learn (`--target`). Each holds one number."""
    weight: str | None = None
    """The key of each sample's weight in the loss. By default it is [found](data.md#weights)."""
    state: Names = Field([])
    """The keys of numbers such as a temperature, for a model that takes a state."""
    atom_state: str | None = None
    """The key of such numbers for each atom, as DeePMD-kit's `aparam`."""
    fidelity: str | None = None
    """The key of each sample's level of theory: a whole number from 0, or a name."""
    fidelity_names: Names = Field([])
    """The names of the fidelities 0, 1 and so on, such as `[pbe, r2scan]`."""
    structure: str | None = None
    """The column of a table that holds structures or file names. By default it is found."""
    id: str | None = None
    """The key of each sample's name. By default it is found."""
    group: str | None = None
    """The key of each sample's group, such as its trajectory. A split keeps a group whole."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.state and self.fidelity:
            raise ValueError("state and fidelity are both given. Keep one")
        if len(set(self.targets)) < len(self.targets):
            raise ValueError(f"targets is {self.targets}. Name each once")
        return self

    def of_inputs(self) -> Self:
        """Keep only the keys of what a model sees, and of the samples' names."""
        kept = {"state", "atom_state", "fidelity", "fidelity_names", "id"}
        return type(self)(**self.model_dump(include=kept))


def fidelity_number(fidelity: int | str, names: Sequence[str]) -> int | None:
    """Give the number of a fidelity, or None if it is an unknown name. Letter case does not count.

    Example:
        >>> [fidelity_number(given, ["pbe", "scan"]) for given in (1, "1", "SCAN", "lda")]
        [1, 1, 1, None]
    """
    if isinstance(fidelity, int) or re.fullmatch(r"[0-9]{1,9}", fidelity):
        return int(fidelity)
    return {name.lower(): k for k, name in enumerate(names)}.get(fidelity.strip().lower())


EnergyUnit = Literal["eV", "meV", "Hartree", "Ry", "kcal/mol", "kJ/mol"]
LengthUnit = Literal["Angstrom", "Bohr", "nm"]
ForceUnit = Literal[
    "energy/length",
    "eV/Angstrom",
    "meV/Angstrom",
    "Hartree/Bohr",
    "Hartree/Angstrom",
    "Ry/Bohr",
    "kcal/mol/Angstrom",
    "kJ/mol/Angstrom",
    "kJ/mol/nm",
]
StressUnit = Literal["eV/Angstrom^3", "GPa", "kbar", "bar", "energy/length^3"]
StressKind = Literal["stress", "virial"]
Energies = Literal["total", "per_atom", "ignore"]


class FileUnits(Section):
    """The units of some files or frames. Whatever is left out here is as in `data.units`."""

    energy: EnergyUnit | None = None
    length: LengthUnit | None = None
    forces: ForceUnit | None = None
    stress: StressUnit | None = None
    stress_kind: StressKind | None = None
    flip_stress: bool | None = None
    flip_forces: bool | None = None
    energies: Energies | None = None
    #: Added to the energy for each atom, in eV: one number, or one for each element.
    shift: float | dict[str, float] | None = None
    #: The right name of each type that the file misnames.
    rename: dict[str, str] | None = None


class Units(Section):
    """The units and conventions of the files, which are converted to eV and Å on reading."""

    energy: EnergyUnit = "eV"
    """The unit of energies and virials in the files."""
    length: LengthUnit = "Angstrom"
    """The unit of positions and cells."""
    forces: ForceUnit = "energy/length"
    """The unit of forces, if it is not `energy` over `length`."""
    stress: StressUnit = "eV/Angstrom^3"
    """The unit of stress labels."""
    stress_kind: StressKind | None = None
    """What the files' tensor really is, if a stress is named as a virial or the reverse."""
    stress_order: str | dict[str, str] | None = None
    """The order of six values, if not `xx yy zz yz xz xy`, or one for each group and `default`."""
    flip_stress: bool = False
    """The files' stress (or virial) has the opposite sign to ASE's, as VASP's stress has."""
    flip_forces: bool = False
    """The files hold gradients in place of forces."""
    energies: Energies = "total"
    """Whether the files' energies are totals, are divided by the atoms, or are not to be read."""
    files: dict[str, FileUnits] = Field({})
    """Other units for some files or frames, by [path or pattern](data.md#units-by-file)."""
    formats: list[str] | None = None
    """The formats that these units hold for. By default, all that state no units of their own."""

    @model_validator(mode="after")
    def _check_orders(self) -> Self:
        if "default" not in self.stress_orders():
            raise ValueError("stress_order has no 'default'. Give the order of the other groups")
        return self

    def stress_orders(self) -> dict[str, list[int]]:
        """Give, by group, the index among six values of each of a tensor's nine components."""
        given = "xx yy zz yz xz xy" if self.stress_order is None else self.stress_order
        texts, orders = given if isinstance(given, dict) else {"default": given}, {}
        for group, text in texts.items():
            parts = ["".join(sorted(part)) for part in text.lower().replace(",", " ").split()]
            if sorted(parts) != ["xx", "xy", "xz", "yy", "yz", "zz"]:
                raise ValueError(f"stress_order has '{text}'. Name xx yy zz yz xz xy once each")
            orders[group] = [parts.index(min(a, b) + max(a, b)) for a in "xyz" for b in "xyz"]
        return orders


class SplitConfig(Section):
    """How the data is split into training, validation and test."""

    file: str | None = None
    """A file that lists the ids of `train`, `valid` and `test`."""
    folds: int | None = Field(None, ge=2)
    """Cut the data into this many folds, and keep one out of the run as its `test` part."""
    fold: NonNegativeInt = 0
    """The number of the fold that is kept for the test, from 0."""
    by_file: bool = False
    """Each file, or DeePMD-kit system, is a group that stays on one side of the split."""
    by_composition: bool = False
    """Samples of one reduced formula, such as all polymorphs of TiO2, stay on one side too."""
    seed: NonNegativeInt | None = None
    """The seed of the split. By default it is 0, whatever `train.seed` is."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.file and self.folds:
            raise ValueError("file and folds are both given. Keep one")
        if self.fold >= (self.folds or 1):
            raise ValueError(f"fold is {self.fold}, but folds is {self.folds}. They count from 0")
        return self


class ReplayConfig(Section):
    """Older data that a potential goes on training on while it is fine-tuned."""

    files: Names = Field([])
    """The older data (`--replay`). The starting model labels the frames that have no labels."""
    share: float = Field(0.5, ge=0, lt=1)
    """Its share of each batch, beside `train.batch_size` new frames. With 0 it is only scored."""
    frames: PositiveInt = 2000
    """At most this many of its frames are drawn, and kept in the run folder."""
    relabel: bool = False
    """Let the starting model label all of its frames, as for data from another method."""
    fidelity: NonNegativeInt | None = None
    """Its fidelity, if the starting model has several and the data has no key for it."""


class DataConfig(Section):
    """The `data` section of a model of structures."""

    train: Names = Field([])
    """The training data: files, folders of DeePMD-kit systems, or patterns like `run*/OUTCAR`."""
    valid: Names = Field([])
    """The validation data, in the same forms as `train`."""
    valid_fraction: float = Field(0.1, ge=0, lt=1)
    """The share that is held out if there is no `valid`. With 0, the best model is the last."""
    split: SplitConfig = SplitConfig()
    patterns: list[str] | None = None
    """Search folders only for the systems that match one of these (`rglob_patterns`)."""
    type_map: list[str] | None = None
    """The names of the types in systems with no `type_map.raw`, and in LAMMPS's files that do not
    tell their elements. By default, `model.elements`."""
    elements: Names | None = None
    """Keep only the frames that have no other elements than these."""
    keys: LabelKeys = LabelKeys()
    units: Units = Units()
    replay: ReplayConfig = ReplayConfig()
    fidelity: Fidelity | None = None
    """The fidelity of every sample (`--fidelity`), for data that has no key for it."""
    trust_pickle: bool = False
    """Open pickles, which can run any code. It counts only as `--trust-pickle` or in `settings`."""
    cache: str | None = None
    """Where a large set and its neighbour lists are kept. By default `~/.cache/trainkeel`."""
    by_system: bool = False
    """Each step draws one system (or file) and takes its next batch, as DeePMD-kit does."""
    system_weights: str | list[float] | None = None
    """Each system's odds with `by_system`, as `auto_prob` or `sys_probs`. By default, its size."""
    rare_repeats: PositiveInt = 1
    """Draw a [rare kind of structure](algorithms.md#rare-structures) up to N times as often."""
    down_weight: bool = False
    """Turn down the [labels that stay far out](audit.md#training-in-spite-of-them) in training."""
    valid_batch_size: BatchSize | None = None
    """The batch size for validation. By default it is `train.batch_size`."""

    @model_validator(mode="after")
    def _check_fidelity(self) -> Self:
        if self.fidelity is not None and self.common_fidelity is None:
            names = ", ".join(self.keys.fidelity_names) or "data.keys.fidelity_names"
            raise ValueError(f"fidelity is {self.fidelity!r}. Give a number, or one of {names}")
        return self

    @property
    def common_fidelity(self) -> int | None:
        """The number of `fidelity`."""
        given = self.fidelity
        return None if given is None else fidelity_number(given, self.keys.fidelity_names)

    @property
    def has_fidelities(self) -> bool:
        """Whether the samples are given a fidelity, in either way."""
        return bool(self.keys.fidelity) or self.fidelity is not None

    def keeps(self, symbols: Iterable[str]) -> bool:
        """Tell whether a frame with these atoms is within `elements`."""
        return not self.elements or set(symbols) <= set(self.elements)


class LossConfig(Section):
    """The `loss` section. A weight that is not given is the model's default."""

    energy: Weight | None = None
    """The weight of the energy, or `[start, end]` for one that follows the learning rate."""
    forces: Weight | None = None
    """The weight of the forces, in the same forms."""
    virial: Weight | None = None
    """The weight of the virial per atom, as in DeePMD-kit. It takes stress or virial labels."""
    stress: Weight | None = None
    """The weight of the stress. It takes stress or virial labels."""
    stress_unit: Literal["GPa", "eV/Angstrom^3"] = "GPa"
    """The unit in which the stress enters the loss."""
    kind: Literal["mse", "mae", "huber"] = "mse"
    """The function that is applied to each error. A classifier always has the cross-entropy."""
    huber_delta: PositiveFloat = 0.01
    """The error at which `huber` turns from quadratic to linear."""
    intensive: bool = False
    """With `mse`, divide squared energy and virial errors by atoms², not by atoms."""
    relative_forces: PositiveFloat | None = None
    """Divide an atom's force error by this plus the length of its labelled force."""
