"""Whether a command may continue the run that it finds in its folder."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from trainkeel.base.errors import InputError
from trainkeel.base.settings import flatten
from trainkeel.engine.task import Task

log = logging.getLogger("trainkeel")

#: Settings that may change, by the start of their key. Data is compared by content, not by path,
#: the length by the steps that it comes to, and a start model only matters at the start.
_FREE = (
    *("checkpoint.", "log.", "check.allow", "data.train", "data.valid.", "data.patterns"),
    *("data.split.file", "data.trust_pickle", "data.cache"),
    *("train.compile", "train.workers", "train.checkpointing"),
    *("data.fasta", "data.intervals", "transfer.params"),
    *("train.max_time", "train.device", "train.threads", "train.steps", "train.epochs"),
    *("guard.snapshot_memory_mb", "guard.bundle_disk_mb"),
)


def identity(
    task: Task, settings: Mapping[str, Any], steps: int, device: torch.device, ranks: int
) -> dict[str, Any]:
    """What makes a run the run that it is."""
    platform = {
        "device": device.type,
        "thread count": torch.get_num_threads(),
        "number of ranks": ranks,
        "PyTorch version": str(torch.__version__),
    }
    data = task.fingerprint()
    return {"settings": settings, "data": data, "total_steps": steps, "platform": platform}


def check_same_run(saved: Mapping[str, Any], present: Mapping[str, Any], folder: Path) -> None:
    """Refuse, with the differences, unless one identity continues the other."""
    before, now = dict(flatten(saved["settings"])), dict(flatten(present["settings"]))
    # Patience counts validations, so with it their interval changes the result.
    counted = now["train.patience"] or now["schedule.name"] == "plateau"
    free = _FREE if counted else (*_FREE, "train.validate_every")
    changes = _data_changes(saved["data"], present["data"]) + [
        f"{key} was {before[key]}, and is now {now[key]}"
        for key in now
        # A key that the checkpoint lacks was added to trainkeel later.
        if key in before and before[key] != now[key] and not f"{key}.".startswith(free)
    ]
    if present["total_steps"] < saved["total_steps"]:
        changes.append(f"it had {saved['total_steps']} steps, and now has {present['total_steps']}")
    if changes:
        more = [f"and {len(changes) - 10} more"] if changes[10:] else []
        raise InputError(
            "\n  ".join([f"{folder} holds a run that differs from this one:", *changes[:10], *more])
            + "\nUndo that to resume, or choose another --out; --init starts from its best model."
        )
    for key, value in present["platform"].items():
        if (was := saved["platform"].get(key)) != value:
            log.info(
                "The %s was %s and is now %s, which can change the last bits.", key, was, value
            )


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
