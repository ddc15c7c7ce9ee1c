"""The files that a run leaves for its report: predictions, findings and versions."""

import json
import math
import platform
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from trainkeel.base.findings import Finding, grouped
from trainkeel.base.migrations import stamp
from trainkeel.base.redaction import redacted
from trainkeel.base.settings import Tree
from trainkeel.base.tensorfile import cpu_copy
from trainkeel.base.version import __version__
from trainkeel.engine.objective import evaluating
from trainkeel.engine.task import Task

#: The report predicts a tenth as many samples as the run has trained on, within these bounds.
_MIN_SAMPLES, _MAX_SAMPLES = 16, 2000
_EXAMPLES_PER_CODE = 5


@contextmanager
def predicting_with(task: Task, best: Tree) -> Iterator[None]:
    """Put the weights of a model's file into the task's model, for a while."""
    weights = cpu_copy(task.model.state_dict())
    try:
        task.model.load_state_dict(best["weights"])
        with evaluating(task.model), torch.no_grad(), np.errstate(all="ignore"):
            yield
    finally:
        task.model.load_state_dict(weights)


def evaluate_best(task: Task, best: Tree, samples_seen: int, quarantine: Iterable[int]) -> Tree:
    """Compute what `review.json` holds, for the contents of the best model's file."""
    trained = np.delete(np.arange(len(task.train)), list(quarantine))
    max_samples = min(max(samples_seen // 10, _MIN_SAMPLES), _MAX_SAMPLES)
    with predicting_with(task, best):
        data = task.report_data(trained, max_samples)
    split = "validation" if len(task.valid) else "training"
    total = len(task.valid) or len(task.train)
    return _as_json({"step": best["step"], "split": split, "total": total, **vars(data)})


def findings_text(summary: Sequence[str], findings: Iterable[Finding]) -> str:
    """Write the text of `findings.json`, with a few examples of each code."""
    groups = []
    for (severity, code), members in grouped(findings).items():
        examples = [vars(finding) for finding in members[:_EXAMPLES_PER_CODE]]
        header = {"severity": severity, "code": code, "count": len(members)}
        groups.append(header | {"examples": examples})
    return json_text("findings", {"summary": summary, "groups": groups})


def versions_text(machine: Mapping[str, object]) -> str:
    """Write the text of `versions.json`. `machine` is the `platform` of the run's identity."""
    versions = {"trainkeel": __version__, "Python": platform.python_version()}
    versions |= {"PyTorch": torch.__version__, "NumPy": np.__version__}
    hardware = {key: value for key, value in machine.items() if not key.endswith("version")}
    return json_text("versions", versions | hardware)


def json_text(kind: str, content: Mapping[str, object]) -> str:
    """Write the text of a JSON file in one of our stored formats."""
    return json.dumps(stamp(kind) | _as_json(content)) + "\n"


def _as_json(node: Any) -> Any:
    """Turn arrays into lists, round to nine digits, put null for NaN, and redact URLs."""
    if isinstance(node, np.ndarray | np.generic | torch.Tensor):
        node = node.tolist()
    if isinstance(node, str):
        return redacted(node)
    if isinstance(node, float):
        return float(f"{node:.9g}") if math.isfinite(node) else None
    if isinstance(node, Mapping):
        return {key: _as_json(item) for key, item in node.items()}
    return list(map(_as_json, node)) if isinstance(node, list | tuple) else node
