"""Translating a DeePMD-kit input into trainkeel's config."""

from pathlib import PureWindowsPath

from trainkeel.atoms.deepmd import keys
from trainkeel.atoms.deepmd.layout import read_input, spellings
from trainkeel.base.console import log
from trainkeel.base.errors import InputError
from trainkeel.base.settings import Tree, lookup

#: The default until version 3.2, which requires a value.
_STOP_LR = 1e-8
#: The best model is chosen on these, and DeePMD-kit's usual 1 to 3 are too few to choose by.
_MIN_VALID_BATCHES = 16


def unwritten_keys(document: Tree) -> list[str]:
    """List the keys of the translation that hold DeePMD-kit's defaults, not the user's values."""
    sources = {
        "optimizer.weight_decay": ["optimizer.weight_decay"],
        "schedule.decay_steps": ["learning_rate.decay_steps"],
        "schedule.final_lr": ["learning_rate.stop_lr"],
        "train.scale_lr": ["learning_rate.scale_by_worker"],
        "data.system_weights": ["training.auto_prob", "training.sys_probs"],
    }
    unwritten = [
        native
        for native, names in sources.items()
        if all(lookup(document, k) is None for name in names for k in spellings(keys.Input, name))
    ]
    # DeePMD-kit accepts a `huber_delta` that it does not use.
    return unwritten if lookup(document, "loss.use_huber") else [*unwritten, "loss.huber_delta"]


def translate(schema: type[keys.Input], document: Tree, source: str) -> Tree:
    """Translate an input into trainkeel's keys, and warn of settings that have no effect.

    Args:
        schema: The family's subclass of `Input`.
        document: The parsed file. Its paths stay as they are written.
        source: The file's name, for messages.
    """
    given = read_input(schema, document, source)
    training = given.training
    version_1 = "systems" in (document.get("training") or {})
    for key, why in _ineffective_keys(given, version_1).items():
        log.warning("%s: %s has no effect %s.", source, key, why)
    inputs = {"keys": given.model_inputs()} if given.model_inputs() else {}
    return {
        "model": given.translate_model(source),
        "data": _data(training.training_data, training.validation_data, source) | inputs,
        "loss": _loss(given.loss, source),
        "train": _train(given),
        "optimizer": {
            "name": given.optimizer.type.lower(),
            "lr": given.learning_rate.start_lr,
            "beta1": given.optimizer.adam_beta1,
            "beta2": given.optimizer.adam_beta2,
            "weight_decay": given.optimizer.decay,
            "clip_global_norm": training.gradient_max_norm or None,
        },
        "schedule": _schedule(given.learning_rate, training.numb_steps if version_1 else None),
        "checkpoint": {"every": training.save_freq, "keep": max(training.max_ckpt_keep, 2)},
        # A Windows path splits at either kind of slash.
        "log": {
            "every": training.disp_freq,
            "lcurve": PureWindowsPath(training.disp_file).name or None,
        },
    }


def _ineffective_keys(given: keys.Input, version_1: bool) -> dict[str, str]:
    """Find the keys that are set but that other keys leave without effect, with the reasons."""
    rate, training = given.learning_rate, given.training
    reasons: dict[str, str] = {}
    if rate.type == "cosine":
        stairs = ("learning_rate.decay_steps", "learning_rate.decay_rate", "learning_rate.smooth")
        reasons |= dict.fromkeys(stairs, "with the type cosine")
    elif version_1 and rate.decay_rate:
        ends = ("learning_rate.stop_lr", "learning_rate.stop_lr_ratio")
        reasons |= dict.fromkeys(ends, "beside decay_rate in the version 1 layout")
    if not (rate.warmup_steps or rate.warmup_ratio):
        reasons["learning_rate.warmup_start_factor"] = "without a warm-up"
    if not given.loss.use_huber:
        reasons["loss.huber_delta"] = "without use_huber"
    reasons["training.mixed_precision"] = "here, as each net computes in its own precision"
    if not training.enable_ema:
        reasons["training.ema_decay"] = "without enable_ema"
    if training.training_data.sys_probs:
        reasons["training.training_data.auto_prob"] = "beside sys_probs"
    changed = given.model_dump(exclude_defaults=True)
    return {key: why for key, why in reasons.items() if lookup(changed, key) is not None}


def _data(train: keys.Data, valid: keys.ValidationData, source: str) -> Tree:
    if valid.systems and valid.rglob_patterns != train.rglob_patterns:
        raise InputError(
            f"{source}: rglob_patterns is {train.rglob_patterns} in training.training_data and "
            f"{valid.rglob_patterns} in training.validation_data. Give both the same list."
        )
    if valid.systems and (valid.sys_probs or valid.auto_prob != "prob_sys_size"):
        log.warning(
            f"{source}: auto_prob and sys_probs have no effect in training.validation_data, "
            "as validation uses a fixed set that is spread over all its systems."
        )
    return {
        "train": list(train.systems),
        "valid": list(valid.systems),
        "valid_fraction": 0,
        "patterns": train.rglob_patterns,
        "by_system": True,
        "system_weights": train.sys_probs or train.auto_prob,
        "valid_batch_size": valid.batch_size,
    }


def _loss(loss: keys.Loss, source: str) -> Tree:
    weights = {name: loss.prefactors(name[0]) for name in ("energy", "forces", "virial")}
    for name, pair in weights.items():
        if any(pair) and not all(pair):
            log.warning(
                f"{source}: loss.start_pref_{name[0]} is {pair[0]:g} and limit_pref_{name[0]} is "
                f"{pair[1]:g}. The term is on, as in DeePMD-kit's TensorFlow back end; its PyTorch "
                "back end would drop it. Set both to 0 to turn it off."
            )
    return weights | {
        "kind": "huber" if loss.use_huber else loss.loss_func,
        "huber_delta": loss.huber_delta,
        "intensive": loss.intensive_ener_virial,
        "relative_forces": loss.relative_f,
    }


def _train(given: keys.Input) -> Tree:
    training = given.training
    seed = next((seed for seed in (training.seed, *given.model_seeds()) if seed is not None), 0)
    return {
        "steps": training.numb_steps,
        "epochs": training.numb_epoch,
        "batch_size": training.training_data.batch_size,
        "seed": seed if seed >= 0 else seed % 2**32,
        "ema": training.ema_decay if training.enable_ema else None,
        "validate_every": training.disp_freq,
        "valid_batches": max(training.validation_data.numb_btch, _MIN_VALID_BATCHES),
        "batches_joined": "ranks",
        "scale_lr": given.learning_rate.scale_by_worker,
    }


def _schedule(rate: keys.LearningRate, version_1_steps: int | None) -> Tree:
    schedule: Tree = {
        "name": "exponential" if rate.type == "exp" else "cosine",
        "warmup_steps": rate.warmup_steps,
        "warmup_ratio": rate.warmup_ratio,
    }
    if rate.warmup_steps or rate.warmup_ratio:
        schedule["warmup_from"] = rate.warmup_start_factor
    if rate.type == "exp":
        schedule |= {"decay_steps": rate.decay_steps, "staircase": not rate.smooth}
        if rate.decay_rate and version_1_steps:
            # In that layout the rate only sets where the decay ends, and overrides any stop_lr.
            ratio = rate.decay_rate ** (version_1_steps / rate.decay_steps)
            return schedule | {"final_ratio": ratio}
        schedule["decay_rate"] = rate.decay_rate
    if rate.stop_lr_ratio is not None:
        return schedule | {"final_ratio": rate.stop_lr_ratio}
    return schedule | {"final_lr": _STOP_LR if rate.stop_lr is None else rate.stop_lr}
