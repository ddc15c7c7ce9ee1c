"""The recipe that each model brings, for what a native config leaves open.

docs/defaults.md gives the reasons.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

from trainkeel.base.settings import lookup


class Recipe(NamedTuple):
    settings: dict[str, Any]
    soap_lr: float
    other_lr: float
    #: For a model that is drawn afresh. One that is fine-tuned keeps its own.
    model: Mapping[str, Any] = {}


_ALL = {"train.ema": 0.99, "schedule.name": "cosine", "schedule.warmup_ratio": 0.05}
_GRAPH_NET = _ALL | {"train.epochs": 100, "optimizer.clip_global_norm": 10, "loss.kind": "huber"}
_PROPERTY = _GRAPH_NET | {"train.batch_size": 32, "loss.huber_delta": 0.1}
_POTENTIAL = {"data.rare_repeats": 5, "loss.intensive": True}
RECIPES = {
    "deeppot potential": Recipe(
        _ALL | _POTENTIAL | {"train.batch_size": "auto:128"},
        soap_lr=1e-2,
        other_lr=2e-3,
        model={"model.balanced": True, "model.fitting.precision": "float32"},
    ),
    "m3gnet potential": Recipe(
        _GRAPH_NET | _POTENTIAL | {"train.batch_size": 8, "loss.huber_delta": 0.02},
        soap_lr=1e-2,
        other_lr=1e-2,
    ),
    "m3gnet property": Recipe(_PROPERTY, soap_lr=5e-3, other_lr=2e-3),
    "megnet property": Recipe(_PROPERTY, soap_lr=5e-3, other_lr=2e-3),
}
#: A trained net is thrown off by the rate that suits a fresh one.
FINE_TUNING_LR = 5e-4
#: In steps. Under `plateau` the length is only a limit, which no rate should depend on.
PLATEAU_WARMUP = 100
#: A potential's loss, as [start, end]. A term that has no labels drops out.
WEIGHTS = {
    "deeppot": {"energy": (1.0, 300.0), "forces": (1000.0, 1.0), "virial": (1.0, 150.0)},
    "m3gnet": {"energy": (1.0, 1.0), "forces": (1.0, 1.0), "stress": (0.01, 0.01)},
}
#: DeepPot-SE's without `loss.intensive`, where the number of atoms multiplies energy and virial.
DEEPMD_WEIGHTS = {"energy": (0.02, 1.0), "forces": (1000.0, 1.0), "virial": (0.02, 1.0)}


def defaults_for(tree: Mapping[str, Any]) -> dict[str, Any]:
    """By dotted key. They depend on the optimizer that `tree` names, and on `train.init`."""
    model = tree["model"]
    if model["name"] == "seqnn":
        return {"train.validate_every": "epoch"}
    kind = f"{model['name']} {'property' if model.get('targets') else 'potential'}"
    if (recipe := RECIPES.get(kind)) is None:
        return {}
    usual = "adam" if lookup(tree, "optimizer.convention") == "keras" else "soap"
    optimizer = lookup(tree, "optimizer.name", usual)
    rate = recipe.soap_lr if optimizer == "soap" else recipe.other_lr
    defaults = recipe.settings | {"optimizer.name": usual, "optimizer.lr": rate}
    if optimizer != "sgd":
        defaults["optimizer.beta2"] = 0.99
    if any(lookup(tree, f"schedule.{key}") for key in ("decay_steps", "decay_rate")):
        defaults["schedule.name"] = "exponential"
    if lookup(tree, "schedule.name") == "plateau":
        defaults |= {"schedule.warmup_ratio": None, "schedule.warmup_steps": PLATEAU_WARMUP}
    if model["name"] == "deeppot" and _has_own_loss(tree):
        del defaults["loss.intensive"]
    tuned = lookup(tree, "train.init")
    return defaults | ({"optimizer.lr": FINE_TUNING_LR} if tuned else dict(recipe.model))


def _has_own_loss(tree: Mapping[str, Any]) -> bool:
    """Tell whether the user set DeepPot-SE's loss, which then keeps DeePMD-kit's convention."""
    weights = (lookup(tree, f"loss.{term}") for term in ("energy", "virial"))
    is_weighted = any(weight not in (None, 0, [0, 0]) for weight in weights)
    return is_weighted or lookup(tree, "loss.kind") not in (None, "mse")
