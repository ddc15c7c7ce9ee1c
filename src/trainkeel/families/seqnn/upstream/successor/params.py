"""A params.json of the successor, translated into the native config."""

from typing import Annotated, Literal

from pydantic import (
    BeforeValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
)

from trainkeel.base.console import log
from trainkeel.base.errors import InputError
from trainkeel.base.settings import Section, Tree, parse
from trainkeel.families.seqnn.upstream.params import (
    is_baskerville_key,
    loss_section,
    require_batch_size,
    train_section,
)
from trainkeel.families.seqnn.upstream.successor import network

#: It always trains on both strands, and shifts by up to one base.
_AUGMENT = {"rc": True, "shift": 1}
#: These keys of `train` change no model that is trained without genes, on one of our schedules.
_IDLE = (
    *("num_workers", "num_eval_workers", "pin_mem", "persistent_workers", "compile"),
    *("save_best_max", "save_check_after_epoch", "save_check_after_epoch2"),
    *("save_check_epoch_rate", "save_check_epoch_rate2", "full_validation_epoch_rate"),
    *("loss_gene", "gene_weight", "eval_prep_batches", "spec_group_min", "spec_weight"),
)
#: These would change it. Each has what we offer in its place, if anything.
_UNSUPPORTED = {
    "weight_decay_rules": "train.weight_decay applies to every tensor",
    "loss_weight": "a column `weight` in the targets table weighs the tracks",
    "species_weights": "each data set counts by its size",
    "upsampling_rates": "each data set counts by its size",
    "train_batches_max": "train.validate_every sets the steps between validations",
    "early_stop_datasets": "each data set has a best model of its own",
    "stop_stat": "the best model is chosen by r and R²",
    "reset_unimproved": "a resumed run keeps its count of epochs without gain",
    "model_di": "the norms do not depend on the species",
}


class _Train(Section):
    """Its `train` keys, with its defaults."""

    batch_size: PositiveInt | None = None
    train_epochs_min: NonNegativeFloat = 1
    train_epochs_max: PositiveFloat = 10_000
    patience: NonNegativeInt | None = None
    mix_dtype: Literal["float16", "bfloat16"] | None = None
    loss: Annotated[
        Literal["poisson", "poisson_mn"], BeforeValidator(lambda name: str(name).lower())
    ] = "poisson"
    total_weight: NonNegativeFloat = 1
    weight_range: float = 1
    weight_exp: PositiveInt = 1
    optimizer: Literal["adam", "adamw", "sgd"] = "adam"
    beta1: float = Field(0.9, ge=0, lt=1)
    beta2: float = Field(0.999, ge=0, lt=1)
    momentum: float = Field(0.9, ge=0, lt=1)
    weight_decay: NonNegativeFloat = 0.0
    global_clipnorm: PositiveFloat = 1000.0
    schedule: Literal["constant", "cosine", "free"] = "constant"
    warmup_steps: NonNegativeInt = 1
    learning_rate: PositiveFloat | None = None
    learning_rate_max: PositiveFloat | None = None
    learning_rate_min: NonNegativeFloat | None = None


class _Document(Section):
    train: _Train  # With this, a message says `train.loss`.


def is_key(key: str) -> bool:
    """Tell whether a dotted key of `--set` is one of its params.json."""
    return is_baskerville_key(key, (*_Train.model_fields, *_UNSUPPORTED))


def translate(tree: Tree, source: str) -> Tree:
    """Translate a params.json into the native config. `source` names it in messages."""
    for key in sorted(tree.keys() - {"train", "model"}):
        log.warning("%s: the section %r is not read, as in Baskerville.", source, key)
    model, train = network.translate(tree["model"], source).section, _train(tree, source)
    length: Tree = {"batch_size": train.batch_size, "epochs": train.train_epochs_max}
    if train.patience is not None:  # It waits one epoch more than it says.
        length |= {"patience": train.patience + 1, "min_epochs": train.train_epochs_min}
    return {
        "model": model,
        "train": length | {"mixed_precision": train.mix_dtype},
        "loss": loss_section(tree, source),
        "augment": dict(_AUGMENT),
        "optimizer": _optimizer(train, source),
        "schedule": _schedule(train),
    }


def unwritten_keys(tree: Tree) -> list[str]:
    """List the keys of the translation that only some choices read, and the user did not write."""
    optional = (key for key in ("momentum", "beta1", "beta2") if key not in tree.get("train", {}))
    return ["optimizer.convention", "loss.lopsided_weights", *(f"optimizer.{k}" for k in optional)]


def _train(tree: Tree, source: str) -> _Train:
    section = train_section(tree, source)
    for key, instead in _UNSUPPORTED.items():
        if section.get(key) is not None:
            raise InputError(
                f"{source}: train.{key} is not supported, as here {instead}. "
                f"Remove it, or add --set train.{key}=null."
            )
    known = {key: value for key, value in section.items() if key not in (*_IDLE, *_UNSUPPORTED)}
    train = parse(_Document, {"train": known}, source).train
    if train.schedule == "free":
        raise InputError(
            f"{source}: train.schedule is 'free', but schedule-free AdamW is not supported. "
            "Choose cosine or constant."
        )
    require_batch_size(train.batch_size, source)
    if (train.learning_rate_min is None) != (train.learning_rate_max is None):
        raise InputError(
            f"{source}: train.learning_rate_min and learning_rate_max go together. "
            "Give both, or only learning_rate."
        )
    return train


def _optimizer(train: _Train, source: str) -> Tree:
    if train.weight_decay:
        text = "%s: train.weight_decay applies to the biases too, which Baskerville spares."
        log.warning(text, source)
    own = {"momentum"} if train.optimizer == "sgd" else {"beta1", "beta2"}
    section = train.model_dump(include={*own, "weight_decay"})
    section |= {"name": train.optimizer, "convention": "pytorch"}
    if rate := train.learning_rate_max or train.learning_rate:
        section["lr"] = rate
    return section | {"clip_global_norm": train.global_clipnorm}


def _schedule(train: _Train) -> Tree:
    section: Tree = {"name": "constant", "warmup_steps": train.warmup_steps}
    if train.schedule == "cosine" and train.learning_rate_min is not None:  # or it never falls
        return section | {"name": "cosine", "final_lr": train.learning_rate_min}
    return section
