"""From settings to an optimizer, its clipping and its schedule."""

from collections.abc import Iterable
from typing import Any

import torch
from torch.nn import Parameter
from torch.optim import Optimizer
from torch.utils._foreach_utils import _get_fused_kernels_supported_devices

from trainkeel.base.console import log
from trainkeel.base.errors import InputError
from trainkeel.optim import schedules
from trainkeel.optim.clipping import Clipping
from trainkeel.optim.config import OptimizerConfig, ScheduleConfig
from trainkeel.optim.eager import SGD, Adam, AdamW
from trainkeel.optim.keras import KerasAdam, KerasSGD
from trainkeel.optim.schedules import Schedule
from trainkeel.optim.soap import SOAP

_FINAL_RATIO = 0.01
_MIN_TARGET = 1e-10  # an exponential cannot aim at zero


def build_optimizer(parameters: Iterable[Parameter], config: OptimizerConfig) -> Optimizer:
    """Build the optimizer of an `optimizer` section, with fused kernels where they apply."""
    weights = list(parameters)
    if not any(weight.requires_grad for weight in weights):
        raise InputError("the model has no trainable weights. Make at least one part trainable.")
    lr, eps, decay = config.lr, config.epsilon, config.weight_decay
    betas = config.beta1, config.beta2
    fused = all(map(_can_fuse, weights))
    kernels: dict[str, Any] = {"fused": True} if fused else {"foreach": True}
    optimizer: Optimizer
    match config.name, config.convention:
        case "soap", _:
            return SOAP(weights, lr, betas, eps, decay)
        case "sgd", "keras":
            optimizer = KerasSGD(weights, lr, config.momentum, decay)
        case _, "keras":
            optimizer = KerasAdam(weights, lr, betas, eps, decay, fused)
        case "sgd", _:
            optimizer = SGD(weights, lr, config.momentum, weight_decay=decay, **kernels)
            if config.momentum:
                _init_momentum(optimizer, weights)
        case _:
            kind = AdamW if config.name == "adamw" else Adam
            optimizer = kind(weights, lr, betas, eps, decay, config.amsgrad, **kernels)
    if fused:
        optimizer.register_step_pre_hook(_make_gradients_contiguous)
    return optimizer


def build_clipping(config: OptimizerConfig) -> Clipping | None:
    """Build the clipping of an `optimizer` section, or return None if it sets no limit."""
    limits = (config.clip_adaptive, config.clip_tensor_norm, config.clip_global_norm)
    return Clipping(*limits, config.clip_units) if any(limits) else None


def build_schedule(
    config: ScheduleConfig, lr: float, total_steps: int, epoch: int | None = None
) -> Schedule:
    """Build the schedule of a run. `epoch` is in steps, and only `half_period_epochs` needs it."""
    warmup = config.warmup_steps or int((config.warmup_ratio or 0) * total_steps)
    if config.warmup_ratio:
        warmup = max(warmup, min(config.min_warmup_steps, total_steps // 2))
    if warmup >= total_steps:
        log.warning(
            f"The warm-up takes {warmup:,} steps, and the run has only {total_steps:,}, so the "
            f"learning rate never reaches {lr:g}. Lower warmup_steps, unless this run is a trial."
        )
    schedule = _after_warmup(config, lr, max(1, total_steps - warmup), epoch)
    if warmup:
        schedule = schedules.Warmup(schedule, warmup, config.warmup_from)
    if config.stage_two:
        return schedules.TwoStages(
            schedule, round(config.stage_two * total_steps), config.stage_two_lr
        )
    return schedule


def depends_on_length(config: ScheduleConfig) -> bool:
    """Tell whether a longer run would have other rates at the same steps."""
    fitted = config.name == "exponential" and config.decay_rate is None
    return fitted or config.name == "cosine" or bool(config.warmup_ratio or config.stage_two)


def _can_fuse(weight: Parameter) -> bool:
    return (
        weight.device.type in _get_fused_kernels_supported_devices()
        and weight.dtype in (torch.float32, torch.float64)
        and weight.is_contiguous()
    )


def _init_momentum(optimizer: Optimizer, weights: list[Parameter]) -> None:
    """Give each weight a buffer of zeros, which gives the same update as none.

    Without it fused SGD fails if one weight's first gradient comes late, as a second head's does.
    """
    for weight in weights:
        if weight.requires_grad:
            optimizer.state[weight]["momentum_buffer"] = torch.zeros_like(weight)


def _make_gradients_contiguous(optimizer: Optimizer, *_: object) -> None:
    # The fused CPU kernels ignore strides, and `autograd.grad` may return a transposed view.
    for group in optimizer.param_groups:
        for weight in group["params"]:
            if weight.grad is not None and not weight.grad.is_contiguous():
                weight.grad = weight.grad.contiguous()


def _after_warmup(config: ScheduleConfig, lr: float, steps: int, epoch: int | None) -> Schedule:
    final = _final_lr(config, lr)
    match config.name:
        case "constant":
            return schedules.Constant(lr)
        case "exponential":
            return _exponential(config, lr, final, steps)
        case "cosine":
            return schedules.Cosine(lr, steps, final)
        case "plateau":
            return schedules.ReduceOnPlateau(lr, config.factor, config.patience, final)
    peak, half_period = config.max_lr, _half_period(config, epoch)
    assert peak is not None  # the config's validator requires it
    if peak < lr:
        raise InputError(f"schedule.max_lr is {peak:g}, below the base rate {lr:g}. Raise it.")
    if config.name == "one_cycle":
        return schedules.OneCycle(lr, peak, half_period, final)
    return schedules.Cyclical(lr, peak, half_period, config.policy, config.scale_mode, config.gamma)


def _half_period(config: ScheduleConfig, epoch: int | None) -> float:
    if config.half_period is not None:
        return config.half_period
    if config.half_period_epochs is None or epoch is None:
        raise InputError("the length of an epoch is unknown here. Give schedule.half_period.")
    return config.half_period_epochs * epoch


def _final_lr(config: ScheduleConfig, lr: float) -> float:
    if config.final_ratio is not None:
        return lr * config.final_ratio
    if config.final_lr is None:
        return 0.0 if config.decay_rate else lr * _FINAL_RATIO
    if config.final_lr > lr and config.name != "one_cycle":  # which jumps there, up or down
        raise InputError(
            f"schedule.final_lr is {config.final_lr:g}, above the base rate {lr:g}. "
            "Lower it (it is DeePMD-kit's stop_lr), or raise the base rate."
        )
    return config.final_lr


def _exponential(config: ScheduleConfig, lr: float, final: float, steps: int) -> Schedule:
    stair = config.decay_steps or steps
    if config.decay_rate is not None:
        return schedules.Exponential(lr, config.decay_rate, stair, config.staircase, final)
    total_decay = min(1.0, max(final, _MIN_TARGET) / lr)
    if config.decay_steps is None or not config.staircase:
        return schedules.Exponential(lr, total_decay, steps, final_lr=final)
    if stair >= steps:
        stair = 100 if steps >= 1010 else steps // 100 + 1  # DeePMD-kit's choice
        log.info(
            f"schedule.decay_steps is {config.decay_steps:,}, and the decay has only {steps:,} "
            f"steps. Using {stair} instead, so that the rate falls."
        )
    rate = total_decay ** (stair / steps)
    return schedules.Exponential(lr, rate, stair, staircase=True, final_lr=final)
