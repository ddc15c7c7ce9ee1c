"""The settings that models of structures share."""

from collections.abc import Sequence
from typing import ClassVar, Literal, Self

from ase.data import chemical_symbols
from pydantic import Field, PositiveFloat, PositiveInt, field_validator, model_validator

from trainkeel.atoms.config import DataConfig
from trainkeel.atoms.neighbours import NeighbourCache
from trainkeel.atoms.structures import Frame, Structures
from trainkeel.base.errors import InputError
from trainkeel.base.findings import Finding
from trainkeel.base.limits import MAX_ELEMENTS
from trainkeel.registry.sections import ModelSection

#: Hydrogen to plutonium, as in the published graph nets.
ALL_ELEMENTS = chemical_symbols[1:95]
#: Of a potential, which is built once for each.
MAX_FIDELITIES = 32


class ModelConfig(ModelSection):
    """The `model` section of any model of structures.

    Its properties answer for every model, also for one that lacks the setting behind them.
    """

    #: The settings that a fine-tune may change, by the last part of their key.
    free_settings: ClassVar[frozenset[str]] = frozenset()
    #: The settings that define the outputs. A fine-tune that changes one gets a new readout.
    output_settings: ClassVar[frozenset[str]] = frozenset()
    #: The lists that have an entry for each element. A fine-tune appends its start's other entries.
    element_lists: ClassVar[frozenset[str]] = frozenset({"elements"})
    #: The other settings that refer to elements, and so are inherited only once the data is read.
    element_settings: ClassVar[frozenset[str]] = frozenset(
        {"isolated_atoms", "fidelity_isolated_atoms", "repulsion_limits"}
    )
    #: Those of them that say what the model takes in, which a fine-tune needs to read its data.
    input_settings: ClassVar[frozenset[str]] = frozenset()

    elements: list[str] | None = None
    """The elements, in the model's order. By default, those of the training data."""
    cutoff: PositiveFloat = 5.0
    """Neighbours count up to this distance, in Å."""

    @field_validator("elements")
    @classmethod
    def _check_elements(cls, elements: list[str] | None) -> list[str] | None:
        if len(elements or ()) > MAX_ELEMENTS:
            raise ValueError(f"there are more than {MAX_ELEMENTS}, which is the limit")
        if elements is not None and not 0 < len(set(elements)) == len(elements):
            raise ValueError(f"it is {elements}; name each element once")
        return elements

    @property
    def reach(self) -> float:
        """The radius of the neighbour search in Å. A pair at exactly that distance is left out."""
        return self.cutoff

    @property
    def target_names(self) -> list[str]:
        """The properties that the model predicts. A potential has none."""
        return []

    @property
    def is_extensive(self) -> bool:
        """Whether the model predicts properties that grow with the number of atoms."""
        return False

    @property
    def is_classifier(self) -> bool:
        """Whether the model predicts probabilities."""
        return False

    @property
    def isolated_energies(self) -> dict[str, float]:
        """The energy that the model gives to each free atom, in eV."""
        return {}

    @property
    def takes_state(self) -> bool:
        """Whether the model has an input for `data.keys.state`."""
        return False

    @property
    def takes_atom_state(self) -> bool:
        """Whether the model has an input for `data.keys.atom_state`."""
        return False

    @property
    def takes_fidelity(self) -> bool:
        """Whether a model of this kind can learn several levels of theory."""
        return self.takes_state

    @property
    def has_fidelities(self) -> bool:
        """Whether the model's state input is a fidelity."""
        return False

    @property
    def allows_mixed_precision(self) -> bool:
        """Whether the net can run under autocast."""
        return False

    def implied_elements(
        self, present: list[str], type_maps: Sequence[Sequence[str]]
    ) -> list[str] | None:
        """Give the order of the elements, if some setting refers to the data's types by number.

        Args:
            present: The elements that the data holds.
            type_maps: The type names of each DeePMD-kit system that has any.
        """
        return None

    def inherit_by_element(self, start: Self, elements: Sequence[str]) -> dict[str, object]:
        """Give the `element_settings` that a fine-tune with these elements takes from `start`."""
        return {}

    def resolve(
        self, train: Structures, neighbours: NeighbourCache, start: Self | None
    ) -> tuple[Self, list[Finding]]:
        """Fill in what is left to the training data, and report any setting that does not suit it.

        `elements` is filled in already. `start` is the config of the model that is fine-tuned.
        """
        return self, []

    def with_state(self, data: DataConfig, sets: Sequence[Structures], is_fresh: bool) -> Self:
        """Give the model's state input the shape that it has in the data."""
        return self


class PotentialConfig(ModelConfig):
    """The `model` section of a potential. Subclass it, and add the model's own settings.

    Example:
        >>> class PairConfig(PotentialConfig):
        ...     width: int = 32
        >>> PairConfig(name="pair", cutoff=4.5).width
        32
    """

    isolated_atoms: dict[str, float] | None = None
    """The energy in eV that the model gives to each free atom. By default, the data's."""
    fidelities: int | None = Field(None, ge=1, le=MAX_FIDELITIES)
    """A potential's number of levels of theory, each with its own offsets and readout. By default,
    counted from `data.keys.fidelity`."""
    fidelity_isolated_atoms: list[dict[str, float] | None] = Field([])
    """`isolated_atoms` for each of those. By default, the data's."""
    repulsion: Literal["none", "zbl"] = "none"
    """A potential's [repulsive core](models.md#the-repulsive-core)."""
    repulsion_limits: dict[str, tuple[PositiveFloat, PositiveFloat]] | None = None
    """How far the net is trusted, as in `{Cu: [25, 6]}`: the sum of an atom's ZBL energies and
    about the largest of them, in eV. Training raises both to cover the data."""

    @model_validator(mode="after")
    def _check_is_potential(self) -> Self:
        if self.fidelities and self.target_names:
            raise ValueError("fidelities is set, but of this model only a potential has them")
        if self.repulsion == "zbl" and self.target_names:
            raise ValueError("repulsion is set, but of this model only a potential has a core")
        return self

    @property
    def isolated_energies(self) -> dict[str, float]:
        return {} if self.fidelities else self.isolated_atoms or {}

    @property
    def takes_fidelity(self) -> bool:
        return not (self.target_names or self.takes_state)

    @property
    def has_fidelities(self) -> bool:
        return self.fidelities is not None

    def at_fidelity(self, fidelity: int) -> Self:
        """Give the section of the plain potential for one level of theory."""
        own = dict(enumerate(self.fidelity_isolated_atoms)).get(fidelity)
        return self.model_copy(
            update={"fidelities": None, "fidelity_isolated_atoms": [], "isolated_atoms": own}
        )

    def fidelity_of(self, frame: Frame) -> int:
        """Give the level of theory that a frame asks for, which is 0 if the model has only one."""
        if not self.fidelities:
            return 0
        if frame.state is None:
            raise InputError(
                f"{frame.origin} has no fidelity, but the model needs one from 0 to "
                f"{self.fidelities - 1}. Give --fidelity N for all, name its key in "
                "data.keys.fidelity, or add #N to the model's path."
            )
        if frame.state[0] >= self.fidelities:
            known = f"the model has only 0 to {self.fidelities - 1}"
            raise InputError(f"{frame.origin} has the fidelity {frame.state[0]:g}, but {known}.")
        return int(frame.state[0])

    def with_state(self, data: DataConfig, sets: Sequence[Structures], is_fresh: bool) -> Self:
        """Give a potential a level for each fidelity in the data, beside those that it has."""
        if not data.has_fidelities:
            self.fidelity_of(next(frames[0] for frames in sets if frames))  # it may need one
            return self
        highest = max(int(frames.state.max()) for frames in sets if frames)
        if highest >= MAX_FIDELITIES:
            raise InputError(f"a fidelity is {highest}. Number them 0 to {MAX_FIDELITIES - 1}.")
        return self.model_copy(update={"fidelities": max(self.fidelities or 1, highest + 1)})


class PropertyConfig(ModelConfig):
    """The `model` section of a model that predicts numbers for whole structures."""

    free_settings = frozenset({"targets", "scale_targets"})
    output_settings = frozenset({"extensive", "classify"})

    targets: list[str] = Field([])
    """The names of the predicted properties. They come from `data.keys.targets`."""
    extensive: bool = False
    """The properties grow with the number of atoms, as a total energy does."""
    classify: bool = False
    """Each target is 0 or 1, and the prediction is the probability of 1."""
    scale_targets: bool = True
    """Fit the targets' mean and deviation before step 1, so that the net learns numbers near 1."""

    @model_validator(mode="after")
    def _check_outputs(self) -> Self:
        if self.classify and self.extensive:
            raise ValueError("classify and extensive are both set, but a class has no size")
        return self

    @property
    def target_names(self) -> list[str]:
        return self.targets

    @property
    def is_extensive(self) -> bool:
        return self.extensive

    @property
    def is_classifier(self) -> bool:
        return self.classify


class GraphNetConfig(PropertyConfig):
    """The settings that the message-passing nets share."""

    free_settings = PropertyConfig.free_settings | {"precision"}

    elements: list[str] | None = None
    """The elements, in the model's order, or `all` for H to Pu. By default, those of the data."""
    blocks: PositiveInt = 3
    """The number of rounds of message passing."""
    precision: Literal["float32", "float64"] = "float32"
    """The precision of the net. Geometry, offsets and losses are always float64."""

    @field_validator("elements", mode="before")
    @classmethod
    def _expand(cls, value: object) -> object:
        return ALL_ELEMENTS if value == "all" else value

    @property
    def reach(self) -> float:
        return self.cutoff + 1e-8  # the original programs keep a bond that is exactly at the cutoff

    @property
    def allows_mixed_precision(self) -> bool:
        return self.precision == "float32"


def shape_error(key: str, wanted: object, found: object, start: object) -> InputError:
    """Make the error for a fine-tune that would change the shape of its starting model."""
    return InputError(
        f"model.{key} is {wanted}, but {start} has {found}. A model that is fine-tuned keeps its "
        "shape: change that setting, or leave it out."
    )
