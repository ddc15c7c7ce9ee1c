"""The settings of a hosted DeePMD-kit model."""

from collections.abc import Sequence
from copy import deepcopy
from typing import Any, Literal, Self

from pydantic import Field, PositiveFloat, model_validator

from trainkeel.atoms.checks.geometry import counts_within
from trainkeel.atoms.neighbours import NeighbourCache
from trainkeel.atoms.nn.config import PotentialConfig, shape_error
from trainkeel.atoms.structures import Structures
from trainkeel.atoms.structures.type_maps import TypeMaps, shared_type_map
from trainkeel.base.errors import InputError
from trainkeel.base.findings import Finding
from trainkeel.base.settings import Tree, lookup
from trainkeel.families.deepmd import package, sections

#: DPA-1 at the size of DeePMD-kit's examples, in the form that is smooth at the cutoff.
_DESCRIPTOR = {
    "type": "se_atten_v2",
    "neuron": [25, 50, 100],
    "axis_neuron": 16,
    "precision": "float32",
}
_FITTING = {"neuron": [240, 240, 240], "precision": "float32"}


class DeePMDConfig(PotentialConfig):
    """The `model` section of a model that DeePMD-kit's own package builds."""

    free_settings = frozenset({"balanced"})
    element_settings = PotentialConfig.element_settings | {"network"}
    input_settings = frozenset({"network"})

    name: Literal["deepmd"] = "deepmd"
    """The model."""
    elements: list[str] | None = None
    """The names of the elements or types, in the model's order. By default, the data's."""
    cutoff: PositiveFloat = 6.0
    """The largest `rcut` in `network`, in Å."""
    network: dict[str, Any] | None = None
    """The `model` section of a DeePMD-kit input, less its `type_map`. If it names no type, its keys
    change the default, which is DPA-1 (`se_atten_v2`) in float32."""
    balanced: bool = False
    """Scale up the inputs of DPA-1 before step 1, which then learns much sooner."""
    tables: dict[str, str] = Field({})
    """The text of each pair potential's file that `network` names."""

    @model_validator(mode="before")
    @classmethod
    def _normalise(cls, values: Any) -> Any:
        if not isinstance(given := lookup(values, "network"), dict):
            return values
        network = _complete(given, values.get("cutoff", cls.model_fields["cutoff"].default))
        cutoff = max((slots.cutoff for slots in sections.slots_of(network)), default=None)
        if values.get("cutoff", cutoff) != cutoff:
            raise ValueError(f"cutoff is {values['cutoff']}, but the largest rcut is {cutoff}")
        return {**values, "network": network, "cutoff": cutoff}

    @property
    def takes_state(self) -> bool:
        return self.input_width("numb_fparam") > 0

    @property
    def takes_atom_state(self) -> bool:
        return self.input_width("numb_aparam") > 0

    def input_width(self, key: str) -> int:
        """Give the network's `numb_fparam` or `numb_aparam`."""
        return max((part.get(key, 0) for part in sections.parts(self.network)), default=0)

    def section(self) -> Tree:
        """Give the whole `model` section of an input."""
        return (self.network or _complete({}, self.cutoff)) | {"type_map": self.elements}

    def implied_elements(self, present: list[str], type_maps: TypeMaps) -> list[str] | None:
        type_map = shared_type_map(type_maps) if sections.counts_types(self.network or {}) else None
        return list(dict.fromkeys([*type_map, *present])) if type_map else None

    def inherit_by_element(self, start: Self, elements: Sequence[str]) -> dict[str, object]:
        """A fine-tune keeps its start's network, and the elements too if that counts them."""
        assert start.network is not None
        if sections.counts_types(start.network) and list(elements) != start.elements:
            raise shape_error("elements", list(elements), start.elements, "the starting model")
        return {"network": sections.for_fine_tune(self.network or start.network, start.network)}

    def resolve(
        self, train: Structures, neighbours: NeighbourCache, start: Self | None
    ) -> tuple[Self, list[Finding]]:
        """Count the size of each neighbour list that is `auto`, and compare the others."""
        network, findings = deepcopy(self.network) or _complete({}, self.cutoff), list[Finding]()
        for slots in sections.slots_of(network):
            *each, total = counts_within(train, neighbours, self.elements or [], slots.cutoff)
            needed = slots.fill(each, total)
            findings += slots.findings(needed, is_outermost=slots.cutoff == self.cutoff)
        changes: Tree = {"network": network}
        if self.takes_state or self.takes_atom_state:  # a free atom's energy depends on those too
            if self.isolated_atoms:
                raise InputError(
                    "with fparam or aparam, free atoms have no one energy. Remove atom_ener."
                )
            changes["isolated_atoms"] = {}
        return self.model_copy(update=changes), findings


def _complete(network: Tree, cutoff: object) -> Tree:
    """Fill in our default model unless another is named, and then the package's defaults."""
    descriptor, fitting = network.get("descriptor", {}), network.get("fitting_net", {})
    if network.get("type", "standard") == "standard" and isinstance(descriptor, dict):
        if "type" not in descriptor and isinstance(fitting, dict):
            descriptor, fitting = _DESCRIPTOR | {"rcut": cutoff} | descriptor, _FITTING | fitting
        network = network | {"descriptor": descriptor, "fitting_net": fitting}
    if "type_map" in network:
        raise ValueError("network has a type_map. Give that as model.elements")
    network = package.normalised(network)
    for part in sections.parts(network):
        part.pop("seed", None)  # so that `train.seed` decides
    return network
