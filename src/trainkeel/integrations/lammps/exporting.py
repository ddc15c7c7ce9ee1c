"""The file that LAMMPS runs, which is a model file of ours with nothing else in it."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from trainkeel.atoms import matching
from trainkeel.atoms.nn.potential import Potential
from trainkeel.base import tensorfile
from trainkeel.base.errors import InputError
from trainkeel.registry.model import Model
from trainkeel.registry.spec import Export

_LINES = """\
In LAMMPS, write these lines, with the element of each of your atom types in the last:
  python load input 2 SELF {path} format ps here "from trainkeel.integrations.lammps import load"
  python load invoke
  pair_style mliap unified EXISTS 0
  pair_coeff * * {elements}"""


def export(model: Model, source: str, out: Path, allow: Sequence[str]) -> Export:
    """Make the file. It remembers what was allowed, as LAMMPS has no way to say so again."""
    if not isinstance(model, Potential):
        raise InputError(f"{source} is no potential, so LAMMPS cannot run it.")
    warnings = require_runnable(model, source, allow)
    record = replace(model.record, allowed=sorted({*model.record.allowed, *allow}))
    stored = {
        "model": model.config.model_dump(mode="json"),
        "record": record.to_dict(),
        "weights": model.state_dict(),
    }
    path = f'"{out}"' if set(str(out)) & set(" #$&") else out
    advice = _LINES.format(path=path, elements=" ".join(model.elements))
    return Export(tensorfile.dumps("model", stored), advice, warnings)


def require_runnable(model: Potential, source: str, allow: Sequence[str]) -> list[str]:
    """Refuse a potential that LAMMPS cannot run, and give any warnings for one that it can."""
    if model.config.takes_atom_state:
        raise InputError(f"{source} needs atom parameters, which ML-IAP cannot give it.")
    return matching.require_exportable(model, source, allow)
