"""DeePMD-kit's other energy models, such as DPA-1 to DPA-3, hosted: the networks are its own."""

from trainkeel.atoms.recipes import HostedRecipe
from trainkeel.families.deepmd.config import DeePMDConfig
from trainkeel.families.deepmd.model import DeePMD
from trainkeel.families.deepmd.upstream import DeePMDFiles
from trainkeel.registry.spec import ModelSpec

_RECIPE = HostedRecipe(
    settings={"train.batch_size": "auto:128", "optimizer.beta1": 0.7}, soap_lr=5e-3, other_lr=1e-3
)
_DEMO = {
    "model.network": {
        "descriptor": {
            "rcut": 4.5,
            "neuron": [8, 16],
            "axis_neuron": 4,
            "attn": 16,
            "attn_layer": 1,
        },
        "fitting_net": {"neuron": [32, 32]},
    },
    "train.batch_size": 4,
}

SPEC = ModelSpec("deepmd", DeePMDConfig, DeePMD, [_RECIPE], DeePMDFiles(), _DEMO)
