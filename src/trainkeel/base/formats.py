"""One reader for each format that we store. Each gives the present version, whatever it found.

The versions, and the steps between them, are in `migrations`.
"""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from trainkeel.base import tensorfile
from trainkeel.base.documents import read_document
from trainkeel.base.errors import InputError
from trainkeel.base.migrations import stamp, upgrade, version_of
from trainkeel.base.settings import Tree

#: The files of a run that only its report reads.
FINDINGS, REVIEW, VERSIONS = "findings.json", "review.json", "versions.json"
#: The results of the audit, from the end of the run or from `trainkeel audit`.
AUDIT = "audit.json"
#: The results of `trainkeel probe`, which the report shows if they are in the run's folder.
PROBE = Path("probe", "probe.json")
#: The stamp of `config.yaml` is a comment, so that the file is also an ordinary config.
_SETTINGS_STAMP = re.compile(rb"^# (trainkeel\.settings), version (\d+)\s*$", re.MULTILINE)
#: A row of `steps.bin`. The loss is the batch's, with the weights that its terms had then.
STEP = np.dtype([("step", "<u4"), ("objective", "<f4"), ("grad_norm", "<f4"), ("lr", "<f4")])


def read_model(path: Path) -> Tree:
    """Read a model file: its `weights` and `record`.

    One of our own models also has its `model` and `loss` sections. One from a run has the `step`,
    `score` and validation `metrics` at which it was saved.
    """
    return _having(tensorfile.load("model", path), "weights", path)


def read_checkpoint(path: Path) -> Tree:
    """Read a checkpoint: the state of each part of a run, and the run's `identity`."""
    checkpoint: Tree = tensorfile.load("checkpoint", path)
    if identity := checkpoint.get("identity"):
        header = stamp("settings") | {"version": identity["settings_version"]}
        version = version_of("settings", header, path)
        identity["settings"] = upgrade("settings", identity["settings"], version)
    return checkpoint


def read_bundle(path: Path) -> Tree:
    """Read an incident's bundle: the `batch`, the `weights` and what else a replay needs."""
    return _having(tensorfile.load("bundle", path), "weights", path)


def read_json(kind: str, path: Path) -> Tree:
    """Read one of a run's JSON files.

    Args:
        kind: `run` for the fields of an `Outcome` in `status.json`, `incident` for those of an
            `Incident`, or else the file's name without `.json`.

    Raises:
        ValueError: The file is damaged. This is no `InputError`, as a caller may pass over it.
    """
    content = json.loads(path.read_bytes())
    if not isinstance(content, dict):
        raise ValueError(f"it holds {content!r:.40}")
    return _unstamp(kind, content, path)


def read_audit(run: Path, step: int) -> Tree:
    """Read a run's audit, or give nothing if it has none of this step, or a damaged one."""
    with suppress(OSError, ValueError):
        if (audit := read_json("audit", run / AUDIT)).get("step") == step:
            return audit
    return {}


def read_given(path: Path) -> Tree:
    """Read `given.json`: the `settings` that the user gave when the run began, by dotted key."""
    return _having(read_json("given", path), "settings", path)


def read_settings(path: Path) -> Tree:
    """Read a run's `config.yaml`. A key that was added since gets the value that the run used."""
    settings = read_document(path)
    header = stamp("settings") | {"version": 1}
    if found := _SETTINGS_STAMP.search(path.read_bytes()):
        header["version"] = int(found[2])
    return upgrade("settings", settings, version_of("settings", header, path))


def settings_text(settings: Mapping[str, object]) -> str:
    """Write the text of a run's `config.yaml`."""
    heading = "# {format}, version {version}\n".format_map(stamp("settings"))
    return heading + yaml.safe_dump(dict(settings), sort_keys=False, allow_unicode=True)


def read_split(document: Mapping[str, object], path: Path) -> Tree:
    """Read a split file that has been parsed. One that a user wrote has no stamp: version 1."""
    header = {} if "format" in document else stamp("split") | {"version": 1}
    return _unstamp("split", {**document, **header}, path)


def read_steps(path: Path) -> np.ndarray:
    """Read `steps.bin`: (steps,) of `STEP`, less a last row that a kill cut short.

    It holds a line of JSON with its stamp, and then the rows.
    """
    header, _, rows = path.read_bytes().partition(b"\n")
    if not isinstance(found := json.loads(header), dict):
        raise ValueError(f"it begins with {found!r:.40}")
    table = np.frombuffer(rows, STEP, count=len(rows) // STEP.itemsize)
    return _unstamp("steps", found | {"rows": table}, path)["rows"]


def steps_header() -> bytes:
    """Write the first line of `steps.bin`."""
    return json.dumps(stamp("steps")).encode() + b"\n"


def read_guard_state(state: Mapping[str, object]) -> Tree:
    """Read what `Guard.state_dict()` gave. The first release wrote version 1 with no stamp."""
    return _unstamp("guard", stamp("guard") | {"version": 1} | dict(state), "the guard's state")


def is_run_file(content: bytes) -> bool:
    """Tell whether this is the status or the lease of a run, of any version."""
    try:
        return bool(json.loads(content)["format"] == stamp("run")["format"])
    except (ValueError, LookupError, TypeError):
        return False


def _unstamp(kind: str, content: Tree, source: Path | str) -> Tree:
    version = version_of(kind, content, source)
    rest = {key: value for key, value in content.items() if key not in stamp(kind)}
    return upgrade(kind, rest, version)


def _having(content: Any, key: str, path: Path) -> Tree:
    if not isinstance(content, dict) or key not in content:
        raise InputError(f"{path} is damaged: it has no '{key}'.")
    return content
