"""The `mace-torch` package: importing it, and building its network from our settings."""

from functools import cache
from types import ModuleType
from typing import Any

import numpy as np
import torch
from ase.data import atomic_numbers

from trainkeel.base.extras import import_extra
from trainkeel.base.shield import shielded
from trainkeel.families.mace.config import MACEConfig

#: The settings that the network's constructor takes under the same names.
SAME_NAMES = {
    *("max_ell", "correlation", "num_interactions", "radial_type", "apply_cutoff", "radial_MLP"),
    *("distance_transform", "pair_repulsion", "use_last_readout_only", "use_edge_irreps_first"),
    *("use_agnostic_product", "use_so3"),
}


@cache
def imported(module: str) -> ModuleType:
    """Import a module of MACE or of e3nn, and leave the process as it was."""
    with shielded():
        import_extra("mace.modules", "mace", "the model mace")
        return import_extra(module, "mace", "the model mace")


def build_network(config: MACEConfig, scripted: bool = False) -> Any:
    """Build a `ScaleShiftMACE` in float64, with random weights and no reference energies.

    MACE's own tools expect e3nn's generated code to be `scripted`. Plain Python builds faster.
    """
    modules, e3nn, irreps = imported("mace.modules"), imported("e3nn"), imported("e3nn.o3").Irreps
    elements, options = config.elements or [], e3nn.get_optimization_defaults()
    try:
        with shielded():
            torch.set_default_dtype(torch.float64)  # for its constants
            e3nn.set_optimization_defaults(jit_script_fx=scripted)
            return modules.ScaleShiftMACE(
                **config.model_dump(include=SAME_NAMES),
                r_max=config.cutoff,
                num_bessel=config.num_radial_basis,
                num_polynomial_cutoff=config.num_cutoff_basis,
                interaction_cls_first=modules.interaction_classes[config.interaction_first],
                interaction_cls=modules.interaction_classes[config.interaction],
                readout_cls=getattr(modules.blocks, config.readout_cls),
                gate=modules.gate_dict[str(config.gate)],
                hidden_irreps=irreps(config.hidden_irreps),
                MLP_irreps=irreps(config.MLP_irreps),
                edge_irreps=config.edge_irreps and irreps(config.edge_irreps),
                num_elements=len(elements),
                atomic_numbers=[atomic_numbers[name] for name in elements],
                atomic_energies=np.zeros(len(elements)),
                atomic_inter_scale=1.0,
                atomic_inter_shift=0.0,
                avg_num_neighbors=config.avg_num_neighbors or 1.0,
                use_reduced_cg=False,  # as in MACE's own trainer
            )
    finally:
        e3nn.set_optimization_defaults(**options)
