"""The settings of MACE, under the names that `mace_run_train` has for them."""

import re
from typing import Annotated, Literal, Self

from ase.data import chemical_symbols
from pydantic import BeforeValidator, Field, PositiveFloat, PositiveInt, model_validator

from trainkeel.atoms.nn.config import PotentialConfig


def _irreps(value: object) -> str:
    if not re.fullmatch(
        r"[1-9]\d{0,3}x\d[eo](\+[1-9]\d{0,3}x\d[eo])*", text := str(value).replace(" ", "")
    ):
        raise ValueError(f"{value!r:.60} is no sum of irreps, such as 128x0e+128x1o")
    return text


Irreps = Annotated[str, BeforeValidator(_irreps)]
Interaction = Literal[
    "RealAgnosticInteractionBlock",
    "RealAgnosticResidualInteractionBlock",
    "RealAgnosticAttResidualInteractionBlock",
    "RealAgnosticDensityInteractionBlock",
    "RealAgnosticDensityResidualInteractionBlock",
    "RealAgnosticResidualNonLinearInteractionBlock",
]


class MACEConfig(PotentialConfig):
    """The `model` section of MACE."""

    free_settings = frozenset({"precision", "balanced"})

    name: Literal["mace"] = "mace"
    """The model."""
    hidden_irreps: Irreps = "128x0e+128x1o"
    """The features of an atom. `32x0e` is a small model with only scalars."""
    max_ell: int = Field(3, ge=0, le=6)
    """The highest degree of the spherical harmonics."""
    correlation: int = Field(3, ge=1, le=4)
    """The order of the products in each layer, which is its body order less one."""
    num_interactions: int = Field(2, ge=1, le=16)
    """The number of layers."""
    interaction_first: Interaction = "RealAgnosticInteractionBlock"
    """The class of the first layer."""
    interaction: Interaction = "RealAgnosticResidualInteractionBlock"
    """The class of the later layers."""
    radial_type: Literal["bessel", "gaussian"] = "bessel"
    """The radial basis. MACE's `chebyshev` has no derivative, and so would give wrong forces."""
    num_radial_basis: PositiveInt = 8
    """The number of radial basis functions."""
    num_cutoff_basis: PositiveInt = 5
    """The order of the polynomial that falls to zero at the cutoff."""
    apply_cutoff: bool = True
    """Apply that polynomial before the radial net, and not after it."""
    radial_MLP: list[PositiveInt] = Field([64, 64, 64])
    """The widths of the radial net's hidden layers."""
    distance_transform: Literal["Agnesi", "Soft"] | None = None
    """A function of the distance that scales with the covalent radii."""
    pair_repulsion: bool = False
    """Add MACE's own ZBL repulsion."""
    readout_cls: Literal["NonLinearReadoutBlock", "NonLinearBiasReadoutBlock"] = (
        "NonLinearReadoutBlock"
    )
    """The class of the last readout."""
    MLP_irreps: Irreps = "16x0e"
    """The hidden features of the last readout."""
    gate: Literal["silu", "tanh", "abs"] | None = "silu"
    """The activation of the last readout."""
    use_last_readout_only: bool = False
    """Read the energy from the last layer alone."""
    edge_irreps: Irreps | None = None
    """The features that are sent along a pair. By default, `hidden_irreps`."""
    use_edge_irreps_first: bool = False
    """Use `edge_irreps` in the first layer too."""
    use_agnostic_product: bool = False
    """Give the products the same weights for every element."""
    use_so3: bool = False
    """Be equivariant under rotations only, and not under reflections."""
    scaling: Literal["rms_forces_scaling", "no_scaling"] = "rms_forces_scaling"
    """Whether the output is scaled by the root mean square of the training forces."""
    avg_num_neighbors: PositiveFloat | None = None
    """The sum of messages is divided by this. By default it is counted in the training data."""
    balanced: bool = False
    """Lower that divisor until the many-body terms count from step 1, which speeds up learning."""
    precision: Literal["float32", "float64"] = "float32"
    """The precision of the net. Geometry, offsets and losses are always float64."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        channels = {part.partition("x")[0] for part in self.hidden_irreps.split("+")}
        if len(channels) > 1 or not re.match(r"\d+x0e", self.hidden_irreps):
            raise ValueError(
                f"hidden_irreps is {self.hidden_irreps}. Start with scalars, and give each degree "
                "the same number of channels"
            )
        if not re.fullmatch(r"\d+x0e", self.MLP_irreps):
            raise ValueError(f"MLP_irreps is {self.MLP_irreps}. Give only scalars, such as 16x0e")
        if others := [name for name in self.elements or () if name not in chemical_symbols[1:]]:
            raise ValueError(f"MACE needs chemical elements, and {others[0]!r} is none")
        return self
