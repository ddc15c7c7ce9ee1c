"""The version of each stored format, and the steps that bring an older one up to date.

To change a format, append a step to its list in `STEPS`. That raises its version. Then store
a sample of the new version with `tests/fixtures/write_run.py`.
"""

from collections.abc import Callable, Mapping
from pathlib import Path

from trainkeel.base.errors import InputError
from trainkeel.base.settings import Tree


def _model_2(model: Tree) -> Tree:
    """What a model knew of its data moves into its record."""
    record: Tree = {key: model.pop(key) for key in ("data", "tracks") if key in model}
    if "tracks" in record:
        record["loss"] = model["loss"]
    if isinstance(data := record.get("data"), dict) and data.get("units"):
        # It does not say which formats its run read. These hold whatever numbers they are given.
        data["units"]["formats"] = ["atoms", "db", "deepmd", "extxyz", "json", "table", "traj"]
    return model | {"record": record}


def _checkpoint_2(checkpoint: Tree) -> Tree:
    """Its best models become version 2, and it gains a record and what an extension needs."""
    checkpoint["finished_at"] = None
    checkpoint["identity"]["settings_version"] = 1
    checkpoint["identity"]["checksums"] = {}
    best = checkpoint["best"]
    best["models"] = {head: _model_2(model) for head, model in best["models"].items()}
    best["marks"] = {head: model["score"] for head, model in best["models"].items()}
    return checkpoint | {"record": None}


def _bundle_2(bundle: Tree) -> Tree:
    """A structure in its batch has a `config_type`, weights by label, and perhaps masked forces."""
    if "model" in bundle and "tracks" not in bundle:
        new = dict.fromkeys(("kind", "fixed", "masked_forces", "label_weights", "atom_state"))
        bundle["batch"] = [frame | new for frame in bundle["batch"]]
    return bundle


def _findings_2(findings: Tree) -> Tree:
    """A finding has its cure, says whether it was allowed, and names the label that it masks."""
    for group in findings["groups"]:
        new: Tree = {"cure": {}, "allowed": False, "label": None}
        group["examples"] = [example | new for example in group["examples"]]
    return findings


def _incident_2(incident: Tree) -> Tree:
    """Two of its details have plainer names."""
    names = {"poisoned": "nonfinite", "swollen": "exploded"}
    return incident | {"details": {names.get(k, k): v for k, v in incident["details"].items()}}


def _guard_2(guard: Tree) -> Tree:
    """It has one snapshot in place of three. What is usual for the run is measured again."""
    snapshots, recovery, log = guard["snapshots"], guard["recovery"], guard["ledger"]
    sound = snapshots["proven"] or snapshots["initial"]
    kept = {key: sound[key] for key in sound.keys() - {"histories"}}
    return {
        **{key: guard[key] for key in ("steps", "plain_path", "fits")},
        **{key: [] for key in ("group_state", "changing_buffers", "probes", "sound_rates")},
        "next_snapshot": guard["steps"],
        "recovery": {
            **{key: recovery[key] for key in ("spent", "cap", "lowest_failed", "healthy_steps")},
            **{key: recovery[key] for key in ("outage", "peak_rate")},
            "highest_rate": recovery["highest_used"],
        },
        "heads": {},
        "samples": {},
        "log": log | {"incidents": list(map(_incident_2, log["incidents"]))},
        "snapshot": kept and kept | {"groups": [], "shared": [{}]},
        "exempt": snapshots["exempt"],
    }


def _split_2(split: Tree) -> Tree:
    """A run's split also says which samples it `used`. Version 1 leaves that to be worked out."""
    return split | {"used": None}


def _run_2(status: Tree) -> Tree:
    """The outcome has errors by group."""
    return status | {"groups": {}}


def _review_2(review: Tree) -> Tree:
    """The review has errors by group."""
    return review | {"groups": {}}


#: For each format, the steps from version 1 to 2, from 2 to 3, and so on.
STEPS: dict[str, list[Callable[[Tree], Tree]]] = {
    "audit": [],
    "bundle": [_bundle_2],
    "checkpoint": [_checkpoint_2],
    "findings": [_findings_2],
    "folds": [],
    "frozen": [],
    "given": [],
    "guard": [_guard_2],
    "incident": [_incident_2],
    "model": [_model_2],
    "probe": [],
    "replay": [],
    "review": [_review_2],
    "run": [_run_2],
    "settings": [],
    "split": [_split_2],
    "steps": [],
    "trackers": [],
    "variants": [],
    "versions": [],
}


def stamp(kind: str) -> Tree:
    """Give the two keys that every stored format starts with."""
    return {"format": f"trainkeel.{kind}", "version": len(STEPS[kind]) + 1}


def version_of(kind: str, header: Mapping[str, object], source: Path | str) -> int:
    """Read the version in a stamp. Another format, or a version from the future, is refused."""
    present = stamp(kind)
    if header.get("format") != present["format"]:
        found = header.get("format", "another kind of file")
        raise InputError(f"{source} is not a trainkeel {kind}: it is {found!s:.60}.")
    version = header.get("version")
    if not isinstance(version, int) or version < 1:
        raise InputError(f"{source} is damaged: its version is {version!r:.40}.")
    if version > present["version"]:
        raise InputError(
            f"{source} has {kind} format {version!s:.20}, and this trainkeel reads up to "
            f"{present['version']}. Upgrade trainkeel."
        )
    return version


def upgrade(kind: str, content: Tree, version: int) -> Tree:
    """Bring `content` from its version to the present one. It may be changed in place."""
    for step in STEPS[kind][version - 1 :]:
        content = step(content)
    return content
