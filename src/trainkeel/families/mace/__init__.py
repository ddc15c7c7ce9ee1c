"""MACE, hosted: the network is the `mace-torch` package's own."""

from trainkeel.atoms.recipes import HostedRecipe
from trainkeel.families.mace.config import MACEConfig
from trainkeel.families.mace.model import MACE
from trainkeel.families.mace.upstream import MACEFiles
from trainkeel.registry.spec import ModelSpec

_RECIPE = HostedRecipe(settings={"train.batch_size": 4, "optimizer.beta2": 0.95}, soap_lr=6e-2)
_DEMO = {"model.hidden_irreps": "16x0e", "model.max_ell": 2, "model.cutoff": 4.0}

SPEC = ModelSpec("mace", MACEConfig, MACE, [_RECIPE], MACEFiles(), _DEMO)
