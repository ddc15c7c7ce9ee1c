"""The defaults that a model of structures brings, for what a config leaves open."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from trainkeel.atoms.config import LossConfig
from trainkeel.base.settings import Layer, Tree, lookup
from trainkeel.registry.spec import Recipe

#: For each term of a potential's loss, its weight at the start and at the end of a run.
LossWeights = Mapping[str, tuple[float, float]]

#: A trained net is thrown off by the rate that suits a fresh one.
FINE_TUNING_LR = 5e-4
#: In steps. Under `plateau` the length is only a limit, which no rate should depend on.
PLATEAU_WARMUP = 100

_COMMON = {
    "train.ema": 0.99,
    "schedule.name": "cosine",
    "schedule.warmup_ratio": 0.05,
    "data.down_weight": True,
}
_ROBUST = {"train.epochs": 100, "optimizer.clip_global_norm": 10, "loss.kind": "huber"}
_PROPERTY = _ROBUST | {"train.batch_size": 32, "loss.huber_delta": 0.1}
_POTENTIAL = _ROBUST | {
    "train.batch_size": 8,
    "loss.huber_delta": 0.02,
    "loss.intensive": True,
    "data.rare_repeats": 5,
    # A quicker rise closes M3GNet's gates for good in a dense liquid such as water.
    "schedule.min_warmup_steps": 25,
}
_WEIGHTS = {"energy": (1.0, 1.0), "forces": (1.0, 1.0), "stress": (0.01, 0.01)}


@dataclass(frozen=True, kw_only=True)
class _StructuresRecipe(Recipe):
    """SOAP on a cosine schedule, with a moving average of the weights.

    Attributes:
        base: The defaults of this kind of task, which `settings` overrides.
        soap_lr: The learning rate with SOAP.
        other_lr: The learning rate with any other optimizer.
        fresh: Settings of a model with new weights. One that is fine-tuned keeps its own.
    """

    base: Layer
    soap_lr: float
    other_lr: float
    fresh: Layer = field(default_factory=dict)

    def defaults(self, tree: Tree) -> Layer:
        defaults = _COMMON | self.base | self.settings
        default_optimizer = defaults.get("optimizer.name", "soap")
        if lookup(tree, "optimizer.convention") == "keras":
            default_optimizer = "adam"
        optimizer = lookup(tree, "optimizer.name", default_optimizer)
        defaults["optimizer.name"] = default_optimizer
        defaults.setdefault("optimizer.lr", self.soap_lr if optimizer == "soap" else self.other_lr)
        if optimizer != "sgd":
            defaults.setdefault("optimizer.beta2", 0.99)
        if lookup(tree, "schedule.decay_steps") or lookup(tree, "schedule.decay_rate"):
            defaults["schedule.name"] = "exponential"
        if lookup(tree, "schedule.name") == "plateau":
            defaults |= {"schedule.warmup_ratio": None, "schedule.warmup_steps": PLATEAU_WARMUP}
        is_fine_tune = lookup(tree, "train.init")
        return defaults | ({"optimizer.lr": FINE_TUNING_LR} if is_fine_tune else self.fresh)


@dataclass(frozen=True, kw_only=True)
class PropertyRecipe(_StructuresRecipe):
    """The defaults of a property model."""

    kind = "property"
    base: Layer = field(default_factory=_PROPERTY.copy)
    soap_lr: float = 5e-3
    other_lr: float = 2e-3


@dataclass(frozen=True, kw_only=True)
class PotentialRecipe(_StructuresRecipe):
    """The defaults of a potential: 100 epochs of SOAP, on a Huber loss in batches of 8.

    Example:
        >>> PotentialRecipe(settings={"train.batch_size": 16}).defaults({})["train.batch_size"]
        16
    """

    kind = "potential"
    base: Layer = field(default_factory=_POTENTIAL.copy)
    soap_lr: float = 1e-2
    other_lr: float = 1e-2
    fresh: Layer = field(default_factory=lambda: {"model.repulsion": "zbl"})
    #: A term that has no labels drops out.
    loss_weights: LossWeights = field(default_factory=_WEIGHTS.copy)

    def weights_for(self, loss: LossConfig) -> LossWeights:
        """Give the default weights for a loss of this form."""
        return self.loss_weights


@dataclass(frozen=True, kw_only=True)
class HostedRecipe(PotentialRecipe):
    """The defaults of a hosted potential, which learns sooner from a loss that is mostly squared.

    The energy's errors are small, and so count for little in it. Their weight rises to make up.
    It has no repulsive core, which its own program's files could not hold.
    """

    base: Layer = field(default_factory=lambda: _POTENTIAL | {"loss.huber_delta": 0.3})
    loss_weights: LossWeights = field(default_factory=lambda: _WEIGHTS | {"energy": (1.0, 10.0)})
    fresh: Layer = field(default_factory=lambda: {"model.balanced": True})
