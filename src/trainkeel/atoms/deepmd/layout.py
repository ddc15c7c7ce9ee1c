"""Reading a DeePMD-kit input of any version, with its comments and old names, into sections."""

from collections.abc import Mapping
from typing import Any, TypeVar

from trainkeel.atoms.deepmd.keys import Data, Input, Optimizer
from trainkeel.base.errors import InputError
from trainkeel.base.settings import Tree
from trainkeel.registry.upstream_keys import InputSection, read_section

InputT = TypeVar("InputT", bound=Input)

#: The keys that older versions kept directly under `training`, by the section that has them now.
_MOVED = {
    "training.training_data": (*Data.model_fields, *Data.aliases, "set_prefix"),
    "learning_rate": ("warmup_steps", "warmup_ratio", "warmup_start_factor"),
    "optimizer": (
        "opt_type",
        "adam_beta1",
        "adam_beta2",
        "weight_decay",
        *Optimizer.ignored.split(),
    ),
}


def read_input(schema: type[InputT], document: Tree, source: str) -> InputT:
    """Validate a parsed input. A refusal uses DeePMD-kit's own key names, and names `source`."""
    if "model" not in document and "sel_a" in document:
        raise InputError(
            f"{source} has the layout of DeePMD-kit 0.x, which is not supported. "
            "Use the input_v2_compat.json that `dp train` writes from it."
        )
    tree = _without_comments(document)
    _move_old_keys(tree, source)
    return read_section(schema, tree, source)


def spellings(schema: type[InputSection], key: str) -> list[str]:
    """List every dotted name of the setting that `key` names: in any layout, and by any alias."""
    path, _, leaf = key.rpartition(".")
    if path == "training":
        path = next((new_path for new_path, keys in _MOVED.items() if leaf in keys), path)
        leaf = "type" if leaf == "opt_type" else leaf
    section = schema
    for name in path.split("."):
        if name not in section.subsections():
            return [key]
        section = section.subsections()[name]
    leaf = section.aliases.get(leaf, leaf)
    names = [leaf, *(alias for alias, name in section.aliases.items() if name == leaf)]
    older = ["opt_type" if (path, name) == ("optimizer", "type") else name for name in names]
    moved = [f"training.{name}" for name in older if name in _MOVED.get(path, ())]
    return [f"{path}.{name}" for name in names] + moved


def _without_comments(node: Any) -> Any:
    """Copy a document without `$schema` and its comments, whose keys start with an underscore."""
    if not isinstance(node, Mapping):
        return node
    keys = [key for key in node if key[:1] != "_" and key != "$schema"]
    return {key: _without_comments(node[key]) for key in keys}


def _move_old_keys(tree: Tree, source: str) -> None:
    training = tree.get("training")
    if not isinstance(training, dict):
        return
    for path, keys in _MOVED.items():
        outer, _, name = path.rpartition(".")
        parent = training if outer else tree
        for old in [key for key in training if key in keys]:
            section = parent[name] = parent.get(name) or {}
            new, value = ("type" if old == "opt_type" else old), training.pop(old)
            if isinstance(section, dict) and section.setdefault(new, value) != value:
                raise InputError(
                    f"{source}: {name}.{new} is {section[new]!r:.60}, but its older form "
                    f"training.{old} is {value!r:.60}. Keep one."
                )
