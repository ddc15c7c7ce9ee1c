"""The `model` section of a DeePMD-kit input with the `se_e2_a` descriptor, and its translation."""

import re
from typing import Annotated, ClassVar, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from trainkeel.atoms.deepmd.keys import LEFT_FROM_VERSION_0, Input
from trainkeel.atoms.deepmd.kinds import PLAIN_DESCRIPTORS
from trainkeel.base.settings import Tree
from trainkeel.families.deeppot.config import Activation
from trainkeel.registry.upstream_keys import InputSection


def _normalised(**synonyms: str) -> BeforeValidator:
    """Make a validator that puts a name in lower case, and replaces a synonym."""
    return BeforeValidator(lambda v: synonyms.get(v.lower(), v.lower()) if type(v) is str else v)


def _check_sel(value: object) -> object:
    if isinstance(value, str) and not re.fullmatch(r"auto(:\d+\.?\d*)?", value):
        raise ValueError(f"{value!r} is not a count for each type, auto or auto:1.1")
    return value


class Net(InputSection):
    """The keys that the descriptor and the fitting net share."""

    activation_function: Annotated[Activation, _normalised(gelu_tf="gelu", linear="none")] = "tanh"
    precision: Annotated[Literal["float64", "float32"], _normalised(default="float64")] = "float64"
    seed: int | None = None


class Descriptor(Net):
    """`model.descriptor`."""

    types = PLAIN_DESCRIPTORS
    aliases: ClassVar = {"n_axis_neuron": "axis_neuron"}

    sel: Annotated[list[NonNegativeInt] | str, BeforeValidator(_check_sel)] = "auto"
    rcut: PositiveFloat = 6.0
    rcut_smth: NonNegativeFloat = 0.5
    neuron: list[PositiveInt] = Field([10, 20, 40], min_length=1)
    axis_neuron: PositiveInt = 4
    type_one_side: bool = False
    resnet_dt: bool = False
    trainable: bool = True
    exclude_types: list[tuple[NonNegativeInt, NonNegativeInt]] = Field([])
    env_protection: NonNegativeFloat = 0.0
    set_davg_zero: bool = False

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.rcut_smth >= self.rcut:
            raise ValueError(f"rcut_smth ({self.rcut_smth}) must be below rcut ({self.rcut})")
        if self.axis_neuron > self.neuron[-1]:
            raise ValueError(f"axis_neuron ({self.axis_neuron}) exceeds the last of {self.neuron}")
        if isinstance(self.sel, list) and not sum(self.sel):
            raise ValueError(f"sel is {self.sel}, which leaves no slot for any neighbour")
        return self


class Fitting(Net):
    """`model.fitting_net`."""

    types = ("ener",)
    aliases: ClassVar = {"n_neuron": "neuron"}
    ignored = "default_fparam"
    unsupported: ClassVar = {
        **dict.fromkeys(["numb_fparam", "numb_aparam", "dim_case_embd"], 0),
        "atom_ener": [],
        "layer_name": [],
        **LEFT_FROM_VERSION_0,
        "use_aparam_as_mask": False,
    }

    neuron: list[PositiveInt] = Field([120, 120, 120])
    resnet_dt: bool = True
    trainable: bool | list[bool] = True
    rcond: float | None = None

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        layers = len(self.neuron) + 1
        if isinstance(self.trainable, list) and len(self.trainable) != layers:
            raise ValueError(f"trainable needs {layers} values: each of neuron, then the output")
        return self


class Model(InputSection):
    """`model`."""

    types = ("standard",)
    ignored = """data_stat_protect data_bias_nsample srtab_add_bias smin_alpha sw_rmin sw_rmax info
        finetune_head model_branch_alias bridging_r_inner bridging_r_outer compress"""
    unsupported: ClassVar = {
        **dict.fromkeys(["model_dict", "shared_dict", "type_embedding", "spin", "modifier"]),
        "pair_exclude_types": [],
        "atom_exclude_types": [],
        "preset_out_bias": {},
        "use_srtab": "",
        "bridging_method": "None",
    }

    descriptor: Descriptor
    fitting_net: Fitting = Fitting()
    type_map: list[str] | None = None
    data_stat_nbatch: PositiveInt = 10

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        names, sel, pairs = self.type_map, self.descriptor.sel, self.descriptor.exclude_types
        if not names:
            return self
        if len(set(names)) != len(names):
            raise ValueError(f"type_map is {names}; name each type once")
        if isinstance(sel, list) and len(sel) != len(names):
            raise ValueError(
                f"descriptor.sel is {sel}; give one count for each of type_map {names}"
            )
        if any(max(pair) >= len(names) for pair in pairs):
            raise ValueError(f"descriptor.exclude_types is {pairs}, past the end of {names}")
        return self


class DeepPotInput(Input):
    """A whole input for DeepPot-SE."""

    model: Model

    def translate_model(self, source: str) -> Tree:
        batch_size = self.training.training_data.batch_size
        frames = self.model.data_stat_nbatch * (batch_size if isinstance(batch_size, int) else 1)
        return translate_model(self.model) | {"statistics_frames": frames}

    def model_seeds(self) -> list[int | None]:
        return [self.model.descriptor.seed, self.model.fitting_net.seed]


def translate_model(model: Model) -> Tree:
    """Translate the section into the keys of `DeepPotConfig`."""
    descriptor = model.descriptor
    return {
        "name": "deeppot",
        "elements": model.type_map or None,
        "cutoff": descriptor.rcut,
        "smooth_from": descriptor.rcut_smth,
        "sel": descriptor.sel,
        "axis": descriptor.axis_neuron,
        "one_side": descriptor.type_one_side,
        "embedding": _net(descriptor),
        "fitting": _net(model.fitting_net),
        "exclude": [list(pair) for pair in descriptor.exclude_types],
        "protection": descriptor.env_protection,
        "centre_inputs": not descriptor.set_davg_zero,
        "offset_rcond": model.fitting_net.rcond,
    }


def _net(net: Descriptor | Fitting) -> Tree:
    return {
        "layers": list(net.neuron),
        "activation": net.activation_function,
        "precision": net.precision,
        "timestep": net.resnet_dt,
        "trainable": net.trainable,
    }
