"""The tables of `dp model-devi` and `dp test`."""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import groupby
from pathlib import Path

import numpy as np

from trainkeel.atoms import matching
from trainkeel.atoms.config import DataConfig, LabelKeys
from trainkeel.atoms.inference import Evaluator
from trainkeel.atoms.neighbours import find_pairs
from trainkeel.atoms.nn.potential import Potential
from trainkeel.atoms.readers import read
from trainkeel.atoms.structures import Frame
from trainkeel.base.errors import InputError
from trainkeel.base.files import atomic_write
from trainkeel.base.findings import render
from trainkeel.commands.deviation import HEADER, as_line, deviations, open_committee
from trainkeel.registry.models import load

_VIRIAL = " ".join(f"v{a}{b}" for a in "xyz" for b in "xyz")
#: Each file of `dp test --detail-file`, with its label and the names of its columns.
_DETAILS = (
    ("e", "energy", "e"),
    ("e_peratom", "energy", "e"),
    ("f", "forces", "fx fy fz"),
    ("v", "virial", _VIRIAL),
    ("v_peratom", "virial", _VIRIAL),
    ("s", "virial", _VIRIAL.replace("v", "s")),
)


def model_devi(
    models: Sequence[str], systems: str, out: Path, frequency: int, real_error: bool
) -> int:
    """Write the deviations of each system's frames under its name, and return their number."""
    committee, lines, count = open_committee(models, "auto"), [], 0
    for name, frames in _by_system(systems, committee[0].model, labels=real_error):
        lines += [f"# {name}\n", HEADER]
        for frame in frames:
            row = deviations(committee, frame, from_labels=real_error)
            lines.append(as_line(int(frame.origin.index) * frequency, row))
        count += len(frames)
    atomic_write(out, "".join(lines))
    return count


def write_details(source: str, systems: str, prefix: str) -> None:
    """Write the labels beside the predictions, in the files `PREFIX.e.out` and so on."""
    model = load(source)
    if not isinstance(model, Potential):
        raise InputError(f"{source} is no potential.")
    evaluate, search = Evaluator(model), partial(find_pairs, cutoff=model.config.reach)
    tables: dict[str, list[str]] = {}
    for name, frames in _by_system(systems, model, labels=True):
        outputs = [evaluate(frame, search) for frame in frames]
        for suffix, label, columns in _DETAILS:
            header = " ".join(f"{side}_{c}" for side in ("data", "pred") for c in columns.split())
            lines = tables.setdefault(suffix, [])
            lines.append(f"# {name}: {header}")
            for frame, predicted in zip(frames, outputs, strict=True):
                known = getattr(frame, label)
                sides = (predicted[label] * np.nan if known is None else known, predicted[label])
                rows = np.hstack([np.reshape(side, (-1, len(columns.split()))) for side in sides])
                rows /= len(frame) if suffix.endswith("peratom") else 1
                rows /= -(frame.volume or np.nan) if suffix == "s" else 1
                lines += [" ".join(f"{value:.18e}" for value in row) for row in rows]
    for suffix, lines in tables.items():
        atomic_write(Path(f"{prefix}.{suffix}.out"), "\n".join(lines) + "\n")


def _by_system(systems: str, model: Potential, labels: bool) -> Iterator[tuple[str, list[Frame]]]:
    """Read every frame. DP-GEN finds them again by their numbers, so none may be left out."""
    keys = LabelKeys(**model.record.data.get("keys", {})).of_inputs()
    result = read([systems], DataConfig(keys=keys), matching.type_names(model), labels=labels)
    if errors := [found for found in result.findings if found.severity == "error"]:
        raise InputError(f"{systems} has errors.\n{render(errors)}")
    for name, frames in groupby(result.structures, key=lambda frame: frame.origin.file):
        yield " ".join(str(name).splitlines()), list(frames)
