"""The settings of a potential's data and loss."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, NonNegativeFloat, PositiveFloat

from trainkeel.base.settings import Section
from trainkeel.engine.config import BatchSize

Paths = Annotated[list[str], BeforeValidator(lambda v: [v] if isinstance(v, str) else v)]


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


class DataConfig(Section):
    train: Paths = Field([])
    """Files, folders to search for DeePMD-kit systems, or patterns such as `run*/OUTCAR`."""
    valid: Paths = Field([])
    """Validation data, likewise."""
    valid_fraction: float = Field(0.1, ge=0, lt=1)
    """With no `valid`, this share of the training data is held out. With 0, best means last."""
    patterns: list[str] | None = None
    """Search folders only for the systems that match one of these (`rglob_patterns`)."""
    keys: LabelKeys = LabelKeys()
    units: Units = Units()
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
