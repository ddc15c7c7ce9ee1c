"""The settings of the data and the loss, for structures."""

from typing import Annotated, Any, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    model_validator,
)

from trainkeel.base.settings import Section
from trainkeel.engine.config import BatchSize

Names = Annotated[list[str], BeforeValidator(lambda v: [v] if isinstance(v, str) else v)]


def _as_range(value: Any) -> Any:
    return value if value is None or isinstance(value, list | tuple) else (value, value)


Weight = Annotated[tuple[NonNegativeFloat, NonNegativeFloat], BeforeValidator(_as_range)]


class LabelKeys(Section):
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
    """The key of each sample's weight in the loss."""
    state: Names = Field([])
    """The keys of numbers that MEGNet takes as its state, such as a temperature."""
    fidelity: str | None = None
    """The key of each sample's fidelity, a whole number from 0, as MEGNet's state."""
    structure: str | None = None
    """A table's column of structures or of file names. By default it is found."""
    id: str | None = None
    """The key of each sample's name. By default it is found."""
    group: str | None = None
    """The key of each sample's group, such as its trajectory. A split keeps a group whole."""


class Units(Section):
    energy: Literal["eV", "meV", "Hartree", "Ry", "kcal/mol", "kJ/mol"] = "eV"
    """Of energies and virials in the files."""
    length: Literal["Angstrom", "Bohr", "nm"] = "Angstrom"
    """Of positions and cells. Forces are in `energy` over `length`."""
    stress: Literal["eV/Angstrom^3", "GPa", "kbar", "bar"] = "eV/Angstrom^3"
    """Of stress labels."""
    flip_stress: bool = False
    """The files' stress (or virial) has the sign opposite to ours, as VASP's stress has."""
    flip_forces: bool = False
    """The files hold gradients in place of forces."""


class SplitConfig(Section):
    file: str | None = None
    """A file that lists the ids of `train`, `valid` and `test`."""
    folds: int | None = Field(None, ge=2)
    """Cut the data into this many folds, and keep one out of the run as its `test` part."""
    fold: NonNegativeInt = 0
    """Which of the `folds` that is."""
    by_file: bool = False
    """Each file, or DeePMD-kit system, is a group that stays on one side."""
    seed: NonNegativeInt | None = None
    """Of a random split. By default 0 for folds, and `train.seed` for validation."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.file and self.folds:
            raise ValueError("file and folds are both given. Keep one")
        if self.fold >= (self.folds or 1):
            raise ValueError(f"fold is {self.fold}, but folds is {self.folds}. They count from 0")
        return self


class DataConfig(Section):
    train: Names = Field([])
    """Files, folders to search for DeePMD-kit systems, or patterns such as `run*/OUTCAR`."""
    valid: Names = Field([])
    """Validation data, likewise."""
    valid_fraction: float = Field(0.1, ge=0, lt=1)
    """With no `valid`, this share of the training data is held out. With 0, best means last."""
    split: SplitConfig = SplitConfig()
    patterns: list[str] | None = None
    """Search folders only for the systems that match one of these (`rglob_patterns`)."""
    keys: LabelKeys = LabelKeys()
    units: Units = Units()
    trust_pickle: bool = False
    """Open pickled DataFrames (`--trust-pickle`). A pickle can run any code."""
    by_system: bool = False
    """Each step draws one system (or file) and takes its next batch, as DeePMD-kit does."""
    system_weights: str | list[float] | None = None
    """With `by_system`: DeePMD-kit's `auto_prob` text or `sys_probs` list. By default, by size."""
    valid_batch_size: BatchSize | None = None
    """Like `train.batch_size`, which is its default."""


class LossConfig(Section):
    energy: Weight | None = None
    """Weight, or `[start, end]` to follow the learning rate. Default: `[0.02, 1]` if labelled."""
    forces: Weight | None = None
    """Likewise. Default: `[1000, 1]` if labelled."""
    virial: Weight | None = None
    """Likewise, for stress or virial labels. Default: `[0.02, 1]` if labelled."""
    kind: Literal["mse", "mae", "huber"] = "mse"
    """The function of each error."""
    huber_delta: PositiveFloat = 0.01
    """Where `huber` turns from square to linear."""
    intensive: bool = False
    """With `mse`, divide squared energy and virial errors by atoms², not by atoms."""
    relative_forces: PositiveFloat | None = None
    """Divide an atom's force error by this plus the length of its labelled force."""
