"""The settings of the optimizer and its schedule."""

from typing import Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from trainkeel.base.settings import Section


class OptimizerConfig(Section):
    name: Literal["adam", "adamw", "sgd"] = "adam"
    """PyTorch's optimizer of that name."""
    lr: PositiveFloat = 1e-3
    """The base rate, which the schedule starts from."""
    beta1: float = Field(0.9, ge=0, lt=1)
    """Decay of Adam's first moment."""
    beta2: float = Field(0.999, ge=0, lt=1)
    """Decay of Adam's second moment."""
    epsilon: PositiveFloat = 1e-8
    """Added to Adam's denominator."""
    momentum: float = Field(0.9, ge=0, lt=1)
    """Of SGD."""
    weight_decay: NonNegativeFloat = 0.0
    """Added to the gradient by `adam` and `sgd`; applied to the weights by `adamw`."""
    clip_adaptive: PositiveFloat | None = None
    """Limit each unit's gradient norm to this times its weight norm (AGC). Applied first."""
    clip_tensor_norm: PositiveFloat | None = None
    """Limit the norm of each tensor's gradient."""
    clip_global_norm: PositiveFloat | None = None
    """Limit the norm of the whole gradient. Applied last."""


class ScheduleConfig(Section):
    name: Literal["constant", "exponential", "cosine", "plateau", "one_cycle", "cyclical"] = (
        "exponential"
    )
    """The shape of the schedule."""
    final_lr: NonNegativeFloat | None = None
    """Where `exponential`, `cosine` and `one_cycle` end, and the floor of `plateau`."""
    final_ratio: NonNegativeFloat | None = None
    """`final_lr` as a share of the base rate. With neither, and no `decay_rate`: 0.01."""
    decay_steps: PositiveInt | None = None
    """`exponential`: the length of a stair. By default the decay is smooth."""
    decay_rate: float | None = Field(None, gt=0, le=1)
    """`exponential`: the factor for each `decay_steps`. By default, what reaches `final_lr`."""
    staircase: bool = True
    """`exponential`: hold the rate within each `decay_steps`."""
    warmup_steps: NonNegativeInt = 0
    """Rise to the base rate over this many steps, then start the schedule."""
    warmup_ratio: float | None = Field(None, ge=0, lt=1)
    """`warmup_steps` as a share of the run."""
    warmup_from: NonNegativeFloat = 0.0
    """The first rate of the warm-up, as a share of the base rate."""
    factor: float = Field(0.5, gt=0, lt=1)
    """`plateau`: multiply the rate by this."""
    patience: NonNegativeInt = 5
    """`plateau`: validations with no gain that are borne before the rate is cut."""
    max_lr: PositiveFloat | None = None
    """`one_cycle` and `cyclical`: the peak."""
    half_period: PositiveInt | None = None
    """`one_cycle` and `cyclical`: steps from the base rate to the peak."""
    policy: Literal["triangular", "triangular2", "exponential"] = "triangular"
    """`cyclical`: how the peaks shrink."""
    scale_mode: Literal["cycle", "iterations"] | None = None
    """`cyclical`: what they shrink with. By default `cycle`, but `iterations` for `exponential`."""
    gamma: float = Field(1.0, gt=0, le=1)
    """`cyclical` with `exponential`: the factor."""
