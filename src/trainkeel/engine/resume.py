"""Whether a command may continue the run that it finds in its folder."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import torch
from pydantic import ValidationError
from torch.nn.parameter import UninitializedTensorMixin  # type: ignore[attr-defined]

from trainkeel.base.console import log
from trainkeel.base.errors import InputError
from trainkeel.base.migrations import stamp
from trainkeel.base.redaction import redacted_tree
from trainkeel.base.settings import Tree, flatten
from trainkeel.engine.config import EngineConfig
from trainkeel.engine.plan import Plan
from trainkeel.engine.run_folder import RunFolder
from trainkeel.engine.task import Task

#: The starts of the keys that say how and where a run works, and not what it learns. Paths are
#: among them, because data is compared by its content.
_OPERATIONAL = (
    "checkpoint.", "log.", "guard.snapshot_memory_mb", "guard.bundle_disk_mb",
    "data.train.", "data.valid.", "data.patterns", "data.split.file", "data.trust_pickle",
    "data.cache", "data.fasta", "data.intervals", "data.blacklist", "data.unmappable.",
    "transfer.params",
    "train.compile", "train.workers", "train.checkpointing", "train.max_time", "train.device",
    "train.threads",
)  # fmt: skip
#: These keys may change too. The length is compared by the number of steps that it comes to.
_ADJUSTABLE = (
    "train.steps", "train.epochs", "check.allow",
    "guard.recoveries", "guard.quarantine", "guard.collapse_steps", "guard.snapshot_every",
)  # fmt: skip
_MAX_CHANGES_SHOWN = 10


def is_operational(key: str) -> bool:
    """Tell whether a dotted key belongs to one command, and not to the run."""
    return f"{key}.".startswith(_OPERATIONAL)


def identity(task: Task, plan: Plan, device: torch.device, world_size: int) -> Tree:
    """Collect what a checkpoint stores so that a resume can be compared with it."""
    return {
        "settings": plan.config.stored(),
        "settings_version": stamp("settings")["version"],
        **task.fingerprint(),
        "total_steps": plan.steps,
        "platform": {
            "device": device.type,
            "thread count": torch.get_num_threads(),
            "number of ranks": world_size,
            "PyTorch version": str(torch.__version__),
        },
    }


def require_same_tensors(model: torch.nn.Module, stored: Mapping[str, object], path: Path) -> None:
    """Refuse stored weights that do not fit the model, as after a change to its code."""
    present = model.state_dict()
    for name in (*present, *stored):
        if isinstance(present.get(name), UninitializedTensorMixin):  # a lazy layer takes any shape
            continue
        then, now = (_shape(state, name) for state in (stored, present))
        if then != now:
            raise InputError(
                f"{path} does not fit the model: {name} is {then} there, and {now} here. Go back "
                "to the model's earlier code, or train it anew in another folder."
            )


def _shape(state: Mapping[str, object], name: str) -> str:
    return str(tuple(getattr(state[name], "shape", ()))) if name in state else "absent"


def check_same_run(
    saved: Tree, present: Tree, schema: type[EngineConfig], folder: RunFolder
) -> None:
    """Refuse, and list the differences, unless the `present` identity continues the `saved` one.

    `schema` is the class of the present config.
    """
    changes = _data_changes(saved["data"], present["data"])
    reported = {change.partition(" (")[0] for change in changes}
    files = _file_changes(saved["checksums"], present["checksums"])
    changes += [f"{file} {how}" for file, how in files.items() if file not in reported]
    caveat = reading_caveat(folder) if changes else ""
    changes += _setting_changes(saved["settings"], present["settings"], schema)
    if present["total_steps"] < saved["total_steps"]:
        changes.append(f"it had {saved['total_steps']} steps, and now has {present['total_steps']}")
    if len(changes) > _MAX_CHANGES_SHOWN:
        changes[_MAX_CHANGES_SHOWN:] = [f"and {len(changes) - _MAX_CHANGES_SHOWN} more"]
    if changes:
        raise InputError(
            "\n  ".join([f"{folder.path} holds a run that differs from this one:", *changes])
            + "\nUndo that to resume, or choose another --out; --init starts from its best model."
            + caveat
        )
    for key, now in present["platform"].items():
        if (was := saved["platform"].get(key)) != now:
            log.info("The %s was %s and is now %s, which can change the last bits.", key, was, now)


def reading_caveat(folder: RunFolder) -> str:
    """Give a line for a refusal of a run's data, if the cause may be an upgrade of trainkeel."""
    if not (version := folder.earlier_version()):
        return ""
    return (
        f"\nThe run is from trainkeel {version}. If you changed nothing, the cause is that this "
        "version corrects how the data is read or checked (see its changelog). Train anew in "
        f"another --out, or finish the run with trainkeel {version}."
    )


def _setting_changes(saved: Tree, present: Tree, schema: type[EngineConfig]) -> list[str]:
    saved = redacted_tree(saved)  # the first release stored URLs whole
    before, now = dict(flatten(saved)), dict(flatten(present))
    # A key that was added after the checkpoint was saved had its default.
    with suppress(ValidationError):
        filled = dict(flatten(schema.model_validate(saved).model_dump(mode="json")))
        # The sections in a list may have gained keys too.
        before = filled | {key: old for key, old in before.items() if not isinstance(old, list)}
    # Patience counts validations, so with it their interval changes the result.
    has_patience = now["train.patience"] or now["schedule.name"] == "plateau"
    free = _ADJUSTABLE if has_patience else (*_ADJUSTABLE, "train.validate_every")
    return [
        f"{key} was {before[key]}, and is now {value}"
        for key, value in now.items()
        if before.get(key, value) != value and key not in free and not is_operational(key)
    ]


def _file_changes(before: Mapping[str, str], now: Mapping[str, str]) -> dict[str, str]:
    """Compare checksums, so that a moved file is no change. A version 1 checkpoint has none."""
    known = set(before.values())
    changed = [file for file in now if before.get(file, now[file]) != now[file]]
    added = [file for file in now if known and file not in before and now[file] not in known]
    return dict.fromkeys(changed, "has changed") | dict.fromkeys(added, "is new")


def _data_changes(before: Mapping[str, str], now: Mapping[str, str]) -> list[str]:
    if list(before.values()) == list(now.values()):
        return []
    changes = [f"{name} is gone" for name in before if name not in now]
    for name, content in now.items():
        if name not in before:
            changes.append(f"{name} is new")
        elif before[name] != content:
            changes.append(f"{name} has changed: it was {before[name]}, and is now {content}")
    return changes or ["the data comes in another order"]
