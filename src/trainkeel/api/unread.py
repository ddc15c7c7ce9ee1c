"""Settings that the other settings leave without effect."""

from collections.abc import Mapping
from typing import Any

from trainkeel.api.layers import remove
from trainkeel.api.sections import config_class
from trainkeel.base.errors import InputError
from trainkeel.base.findings import as_flags
from trainkeel.base.settings import lookup
from trainkeel.genome.losses import READS
from trainkeel.optim.config import OptimizerConfig, ScheduleConfig

#: The run is just what was asked for without these, so they are only mentioned.
_HARMLESS = (
    *("data.valid_fraction", "train.min_steps", "train.min_epochs"),
    *("loss.kind", "model.readout"),
)
#: These sections' own classes refuse a key that has no effect, so no run has one.
_STRICT = ("optimizer.", "schedule.")


def settle_unread(
    tree: dict[str, Any],
    written: Mapping[str, Any],
    recipe: Mapping[str, Any],
    own: Mapping[str, Any],
    source: str,
) -> list[str]:
    """Take out the defaults that do not apply, and refuse what the user wrote in vain.

    Args:
        tree: The merged config.
        written: The layer of the user's own keys. Null withdraws one.
        recipe: Its values pass as a field's default does, since a saved config spells them out.
        own: The settings of a run that is being resumed, which stay as they are.
        source: Names the config in a refusal.

    Returns:
        A sentence for each harmless key that has no effect.
    """
    notes, refused = [], {}
    for key, why in _unread(tree).items():
        value = lookup(tree, key)
        is_chosen = written.get(key) not in (None, _default(tree, key), recipe.get(key))
        is_the_runs = value is not None and value == own.get(key) and not key.startswith(_STRICT)
        sentence = f"{key} is {value!r}, which has no effect {why}."
        if key in _HARMLESS:
            notes += [sentence] if is_chosen and value else []
        elif is_chosen and not is_the_runs:
            refused[key] = sentence
        elif not is_the_runs:
            remove(tree, key)
    if refused:
        cure = f"Remove that, or add: {as_flags(dict.fromkeys(refused))}"
        raise InputError(f"{source}: " + "\n  ".join(refused.values()) + f"\n{cure}")
    return notes


def _unread(tree: Mapping[str, Any]) -> dict[str, str]:
    """Give each key that nothing would read, with the end of a sentence that says why."""

    def value(key: str) -> Any:
        return lookup(tree, key, _default(tree, key))

    unread: dict[str, str] = {}
    for name, section in (("optimizer", OptimizerConfig), ("schedule", ScheduleConfig)):
        values = {key: value(f"{name}.{key}") for key in section.model_fields}
        unread |= {f"{name}.{key}": why for key, why in section.unread(values).items()}

    def needs(holds: Any, why: str, *keys: str) -> None:
        if not holds:
            unread.update(dict.fromkeys(keys, why))

    needs(value("train.patience"), "without train.patience", "train.min_steps", "train.min_epochs")
    by_ranks = value("train.batches_joined") == "ranks"
    needs(by_ranks, "without train.batches_joined: ranks", "train.scale_lr")
    kind = str(value("loss.kind"))
    if tree["model"]["name"] == "seqnn":
        for key in dict.fromkeys(key for keys in READS.values() for key in keys):
            needs(key in READS.get(kind, [key]), f"with the loss '{kind}'", f"loss.{key}")
        needs(kind == "poisson_mn", f"with the loss '{kind}'", "loss.lopsided_weights")
        return unread
    needs(kind == "huber", f"with the loss '{kind}'", "loss.huber_delta")
    needs(not value("model.targets"), "on a property", "loss.relative_forces")
    needs(not value("model.classify"), "on a classifier, which has the cross-entropy", "loss.kind")
    is_intensive = value("model.targets") and not value("model.extensive")
    needs(is_intensive, "on a model that adds up its atoms", "model.readout")
    needs(value("data.by_system"), "without data.by_system: true", "data.system_weights")
    needs(not value("data.by_system"), "with data.by_system: true", "data.rare_repeats")
    needs(value("data.split.folds"), "without data.split.folds", "data.split.fold")
    needs(not value("data.valid"), "beside data.valid", "data.valid_fraction")
    return unread


def _default(tree: Mapping[str, Any], key: str) -> Any:
    """Give the default that the key's field declares, or None if there is no such field."""
    kind: Any = config_class(tree["model"])
    for name in key.split("."):
        if (field := kind.model_fields.get(name)) is None:
            return None
        kind = field.annotation
    return field.default
