"""The keys of a DeePMD-kit input, with their defaults. Each is applied, ignored or refused."""

import re
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from trainkeel.base.settings import Names, Tree
from trainkeel.engine.config import BatchSize
from trainkeel.registry.upstream_keys import InputSection


def _check_auto_prob(value: object) -> str:
    text = re.sub(r"\s", "", str(value)).rstrip(";")
    if not re.fullmatch(r"prob_uniform|prob_sys_size(;\d+:\d+:[\d.eE+-]+)*", text):
        raise ValueError(
            f"{value!r:.60} is not prob_uniform, prob_sys_size or prob_sys_size;0:2:0.3;2:5:0.7"
        )
    return text


def _one_delta(value: object) -> object:
    """Accept a list with a value for each term of the loss, if they are all the same."""
    if isinstance(value, list) and value and value.count(value[0]) != len(value):
        raise ValueError(f"{value} is not supported; give one number for all terms")
    return value[0] if isinstance(value, list) and value else value


Fraction = Annotated[float, Field(ge=0, lt=1)]
#: Keys that DP-GEN's examples still have, with the only values that later versions can follow.
LEFT_FROM_VERSION_0 = {"coord_norm": True, "type_fitting_net": False}


class LearningRate(InputSection):
    """`learning_rate`."""

    types = ("exp", "cosine")

    type: str = "exp"
    start_lr: PositiveFloat = 1e-3  # required since version 3.2; this was the default before
    stop_lr: NonNegativeFloat | None = None
    stop_lr_ratio: float | None = Field(None, ge=0, le=1)
    decay_steps: PositiveInt = 5000
    decay_rate: float | None = Field(None, gt=0, le=1)
    smooth: bool = False
    scale_by_worker: Literal["linear", "sqrt", "none"] = "none"  # as `dp --pt` trains
    warmup_steps: NonNegativeInt = 0
    warmup_ratio: Fraction | None = None
    warmup_start_factor: NonNegativeFloat = 0.0

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.stop_lr is not None and self.stop_lr_ratio is not None:
            raise ValueError("stop_lr and stop_lr_ratio are both set; keep one")
        if (self.stop_lr or 0) > self.start_lr:
            raise ValueError(f"stop_lr ({self.stop_lr}) must not exceed start_lr ({self.start_lr})")
        if self.warmup_steps and self.warmup_ratio is not None:
            raise ValueError("warmup_steps and warmup_ratio are both set; keep one")
        return self


class Loss(InputSection):
    """`loss`."""

    types = ("ener", "ener_hess")
    ignored = "use_default_pf numb_generalized_coord"
    unsupported: ClassVar = {
        **dict.fromkeys(["start_pref_ae", "limit_pref_ae", "start_pref_pf", "limit_pref_pf"], 0),
        **dict.fromkeys(["start_pref_h", "limit_pref_h", "start_pref_gf", "limit_pref_gf"], 0),
        "enable_atom_ener_coeff": False,
        "f_use_norm": False,
    }

    start_pref_e: NonNegativeFloat = 0.02
    limit_pref_e: NonNegativeFloat = 1.0
    start_pref_f: NonNegativeFloat = 1000.0
    limit_pref_f: NonNegativeFloat = 1.0
    start_pref_v: NonNegativeFloat = 0.0
    limit_pref_v: NonNegativeFloat = 0.0
    loss_func: Literal["mse", "mae"] = "mse"
    use_huber: bool = False
    huber_delta: Annotated[PositiveFloat, BeforeValidator(_one_delta)] = 0.01
    relative_f: PositiveFloat | None = None
    intensive_ener_virial: bool = False

    def prefactors(self, term: str) -> list[float]:
        """Return the weight of the term `e`, `f` or `v` at the start and at the end."""
        return [getattr(self, f"{end}_pref_{term}") for end in ("start", "limit")]

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.use_huber and self.loss_func == "mae":
            raise ValueError("use_huber is set and loss_func is mae; keep one")
        if not any(any(self.prefactors(term)) for term in "efv"):
            raise ValueError("every prefactor is 0, which leaves nothing to train on")
        return self


class Optimizer(InputSection):
    """`optimizer`."""

    types = ("Adam", "AdamW")
    # Version 3.1 wrote the Kalman filter's defaults into out.json whatever the optimizer.
    ignored = "kf_blocksize kf_start_pref_e kf_limit_pref_e kf_start_pref_f kf_limit_pref_f"

    type: str = "Adam"
    adam_beta1: Fraction = 0.9
    adam_beta2: Fraction = 0.999
    weight_decay: NonNegativeFloat | None = None

    @property
    def decay(self) -> float:
        """The weight decay, whose default depends on the type."""
        default = 0.001 if self.type == "AdamW" else 0.0
        return default if self.weight_decay is None else self.weight_decay


class Data(InputSection):
    """`training.training_data`."""

    aliases: ClassVar = {
        "auto_prob_style": "auto_prob",
        **dict.fromkeys(["sys_weights", "sys_prob"], "sys_probs"),
    }
    unsupported: ClassVar = {"min_pair_dist": 0, "set_prefix": "set"}

    systems: Names = Field([])
    rglob_patterns: list[str] | None = None
    batch_size: BatchSize = "auto"
    auto_prob: Annotated[str, BeforeValidator(_check_auto_prob)] = "prob_sys_size"
    sys_probs: list[float] | None = None


class ValidationData(Data):
    """`training.validation_data`."""

    aliases: ClassVar = Data.aliases | {"numb_batch": "numb_btch"}

    numb_btch: NonNegativeInt = 1


class Training(InputSection):
    """`training`."""

    aliases: ClassVar = {
        **dict.fromkeys(["stop_batch", "num_step", "num_steps", "numb_step"], "numb_steps"),
        **dict.fromkeys(["numb_epochs", "num_epoch", "num_epochs"], "numb_epoch"),
    }
    ignored = """numb_test stat_file stat_file_mode save_ckpt load_ckpt save_dir ckpt_keep_ratio
        ema_ckpt_keep disp_training disp_avg time_training acc_freq profiling profiling_file
        enable_profiler tensorboard tensorboard_log_dir tensorboard_freq zero_stage
        neighbor_graph_method enable_compile enable_tf32"""
    unsupported: ClassVar = {
        "change_bias_after_training": False,
        "data_dict": {},
        "model_prob": {},
        **LEFT_FROM_VERSION_0,
    }

    training_data: Data = Data()
    validation_data: ValidationData = ValidationData()
    numb_steps: PositiveInt | None = None
    numb_epoch: PositiveFloat | None = None
    seed: int | None = None
    gradient_max_norm: NonNegativeFloat | None = None
    enable_ema: bool = False
    ema_decay: float = Field(0.999, gt=0, lt=1)
    mixed_precision: Tree | None = None
    disp_file: str = "lcurve.out"
    disp_freq: PositiveInt = 1000
    save_freq: PositiveInt = 1000
    max_ckpt_keep: int = 5

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.numb_steps and self.numb_epoch:
            raise ValueError("numb_steps and numb_epoch are both set; keep one")
        return self


class Input(InputSection):
    """A whole input. A family subclasses it with the class of its own `model` section."""

    ignored = "validating with_distrib"
    unsupported: ClassVar = {"nvnmd": {}, "loss_dict": {}}

    model: Any
    learning_rate: LearningRate = LearningRate()
    loss: Loss = Loss()
    optimizer: Optimizer = Optimizer()
    training: Training = Training()

    def translate_model(self, source: str) -> Tree:
        """Translate `model` into trainkeel's `model` section. `source` names the input's file."""
        raise NotImplementedError

    def model_inputs(self) -> Tree:
        """Give the `data.keys` of what the model takes beside the atoms."""
        return {}

    def model_seeds(self) -> list[int | None]:
        """List the seeds in `model`. The first that is set serves if `training` has none."""
        return []
