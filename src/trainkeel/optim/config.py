"""The settings of the optimizer and its schedule."""

from collections.abc import Iterable, Mapping
from typing import Any, Literal, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from trainkeel.base.settings import Section

#: What each optimizer ignores.
_IGNORES = {
    "adam": ("momentum",),
    "adamw": ("momentum",),
    "sgd": ("beta1", "beta2", "epsilon", "amsgrad"),
    "soap": ("momentum", "convention", "amsgrad"),
}
_ENDS = ("final_lr", "final_ratio")
_CYCLE = ("max_lr", "half_period", "half_period_epochs")
_ALTERNATIVES = (_ENDS, ("warmup_steps", "warmup_ratio"), ("half_period", "half_period_epochs"))
#: What each schedule reads, beside the warm-up.
_READS = {
    "constant": (),
    "exponential": (*_ENDS, "decay_steps", "decay_rate", "staircase"),
    "cosine": _ENDS,
    "plateau": (*_ENDS, "factor", "patience"),
    "one_cycle": (*_ENDS, *_CYCLE),
    "cyclical": (*_CYCLE, "policy", "scale_mode", "gamma"),
}


class OptimizerConfig(Section):
    """The `optimizer` section: the update rule and the clipping of gradients."""

    name: Literal["adam", "adamw", "sgd", "soap"] = "adam"
    """The optimizer. `soap` learns the most in a step, and its step costs the most."""
    convention: Literal["pytorch", "keras"] = "pytorch"
    """Whose form of the optimizer to use. They differ in Adam's epsilon and step count, in SGD's
    momentum, and in weight decay."""
    lr: PositiveFloat = 1e-3
    """The base learning rate, which the schedule starts from."""
    beta1: float = Field(0.9, ge=0, lt=1)
    """The decay of Adam's first moment."""
    beta2: float = Field(0.999, ge=0, lt=1)
    """The decay of Adam's second moment."""
    epsilon: PositiveFloat = 1e-8
    """The small number that is added to Adam's denominator."""
    amsgrad: bool = False
    """Let Adam divide by the largest second moment so far (AMSGrad)."""
    momentum: float = Field(0.9, ge=0, lt=1)
    """The momentum of SGD."""
    weight_decay: NonNegativeFloat = 0.0
    """The decay of the weights. PyTorch's `adam` and `sgd` add it to the gradient instead."""
    clip_adaptive: PositiveFloat | None = None
    """Limit each unit's gradient norm to this times its weight norm (AGC), before other limits."""
    clip_units: Literal["channel", "baskerville"] = "channel"
    """The unit of `clip_adaptive`: an output channel, or for Baskerville one pair of channels."""
    clip_tensor_norm: PositiveFloat | None = None
    """Limit the norm of each tensor's gradient."""
    clip_global_norm: PositiveFloat | None = None
    """Limit the norm of the whole gradient, after the other limits."""

    @staticmethod
    def unread(values: Mapping[str, Any]) -> dict[str, str]:
        """Give the keys that these values leave without effect, each with the reason."""
        name = str(values["name"])
        unread = dict.fromkeys(_IGNORES.get(name, ()), f"with the optimizer '{name}'")
        if values["convention"] == "keras":
            unread["amsgrad"] = "with the convention 'keras'"
        if values["clip_adaptive"] is None:
            unread["clip_units"] = "without clip_adaptive"
        return unread

    @model_validator(mode="after")
    def _check_use(self) -> Self:
        for key, why in self.unread(dict(self)).items():
            refuse_unused(self, [key], why)
        return self


class ScheduleConfig(Section):
    """The `schedule` section: how the learning rate changes over the run."""

    name: Literal["constant", "exponential", "cosine", "plateau", "one_cycle", "cyclical"] = (
        "exponential"
    )
    """The shape of the schedule."""
    final_lr: NonNegativeFloat | None = None
    """The last rate of `cosine` and `one_cycle`, and the floor of `exponential` and `plateau`."""
    final_ratio: float | None = Field(None, ge=0, le=1)
    """`final_lr` as a fraction of the base rate. Without either, or `decay_rate`, it is 0.01."""
    decay_steps: PositiveInt | None = None
    """For `exponential`, the steps between two drops. By default the decay is smooth."""
    decay_rate: float | None = Field(None, gt=0, le=1)
    """For `exponential`, the factor for each `decay_steps`. By default it leads to `final_lr`."""
    staircase: bool = True
    """For `exponential`, hold the rate within each `decay_steps`."""
    warmup_steps: NonNegativeInt = 0
    """Rise to the base rate over this many steps, then start the schedule."""
    warmup_ratio: float | None = Field(None, ge=0, lt=1)
    """`warmup_steps` as a fraction of the run."""
    min_warmup_steps: NonNegativeInt = 0
    """With `warmup_ratio`, the warm-up takes at least so many steps, or else half of the run."""
    warmup_from: NonNegativeFloat = 0.0
    """The first rate of the warm-up, as a fraction of the base rate."""
    stage_two: float | None = Field(None, gt=0, lt=1)
    """After this fraction of the run, switch to `stage_two_lr`, and from the first weights of the
    loss to its last. They then do not follow the rate."""
    stage_two_lr: PositiveFloat = 1e-3
    """The constant rate of the second stage."""
    factor: float = Field(0.5, gt=0, lt=1)
    """For `plateau`, the factor by which the rate is cut."""
    patience: NonNegativeInt = 5
    """For `plateau`, how many validations without a gain may pass before the rate is cut."""
    max_lr: PositiveFloat | None = None
    """For `one_cycle` and `cyclical`, the peak rate."""
    half_period: PositiveInt | None = None
    """For `one_cycle` and `cyclical`, the steps from the base rate to the peak."""
    half_period_epochs: PositiveFloat | None = None
    """`half_period` in epochs."""
    policy: Literal["triangular", "triangular2", "exponential"] = "triangular"
    """For `cyclical`, how the peaks shrink."""
    scale_mode: Literal["cycle", "iterations"] | None = None
    """For `cyclical`, whether the peaks shrink with each cycle or with each step. The default is
    `cycle`, but `iterations` for the policy `exponential`."""
    gamma: float = Field(1.0, gt=0, le=1)
    """For `cyclical` with the policy `exponential`, the factor by which the peaks shrink."""

    @staticmethod
    def unread(values: Mapping[str, Any]) -> dict[str, str]:
        """Give the keys that these values leave without effect, each with the reason."""
        name, policy = str(values["name"]), values["policy"]
        unread: dict[str, str] = {}
        if policy != "exponential":
            unused = ("gamma", "scale_mode") if policy == "triangular" else ("gamma",)
            unread |= dict.fromkeys(unused, f"with the policy '{policy}'")
        for key in dict.fromkeys(key for keys in _READS.values() for key in keys):
            if name in _READS and key not in _READS[name]:
                readers = ", ".join(other for other, keys in _READS.items() if key in keys)
                unread[key] = f"with the schedule '{name}' (it is for {readers})"
        if not values["warmup_steps"] and not values["warmup_ratio"]:
            unread["warmup_from"] = "without warmup_steps or warmup_ratio"
        if not values["warmup_ratio"]:
            unread["min_warmup_steps"] = "without warmup_ratio"
        if not values["stage_two"]:
            unread["stage_two_lr"] = "without stage_two"
        return unread

    @model_validator(mode="after")
    def _check_use(self) -> Self:
        for key, why in self.unread(dict(self)).items():
            refuse_unused(self, [key], why)
        given = self.model_dump(exclude_defaults=True)
        for first, second in _ALTERNATIVES:
            if first in given and second in given:
                raise ValueError(f"{first} and {second} are both given. Keep one")
        if self.decay_rate is not None and self.decay_steps is None:
            raise ValueError("decay_rate needs decay_steps. Give 1 for a factor at every step")
        needs = {"max_lr": self.max_lr, "half_period": self.half_period or self.half_period_epochs}
        missing = [key for key, value in needs.items() if key in _READS[self.name] and not value]
        if missing:
            raise ValueError(f"the schedule '{self.name}' needs {' and '.join(missing)}")
        return self


def refuse_unused(section: Section, keys: Iterable[str], where: str) -> None:
    """Refuse these keys unless they have their defaults, which a saved config spells out."""
    for key in keys:
        value = getattr(section, key)
        if value != type(section).model_fields[key].default:
            raise ValueError(f"{key} is {value!r}, which has no effect {where}. Remove it")
