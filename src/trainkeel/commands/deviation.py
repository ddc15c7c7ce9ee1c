"""Where potentials disagree, in DeePMD-kit's `model_devi.out`."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from functools import cache, partial
from pathlib import Path
from typing import TextIO

import ase.io
import numpy as np
from ase import Atoms

from trainkeel.atoms import matching
from trainkeel.atoms.checks.codes import CODES
from trainkeel.atoms.config import DataConfig, LabelKeys
from trainkeel.atoms.inference import Evaluator, open_potential
from trainkeel.atoms.neighbours import find_pairs
from trainkeel.atoms.neighbours.limit import refuse_crowded
from trainkeel.atoms.nn.potential import Potential
from trainkeel.atoms.readers import read_atoms
from trainkeel.atoms.readers.texts.lammps_dump import is_dump, read_dump
from trainkeel.atoms.structures import LABELS, Frame, Structures
from trainkeel.base import inputs
from trainkeel.base.console import log
from trainkeel.base.devices import Device
from trainkeel.base.errors import InputError
from trainkeel.base.findings import require_allowable
from trainkeel.base.paths import expanded
from trainkeel.engine.outputs import writing_outputs
from trainkeel.registry.ensembles import members_of
from trainkeel.registry.paths import local

COLUMNS = [*(f"{a}_devi_{b}" for b in "vf" for a in ("max", "min", "avg")), "devi_e"]
HEADER = f"#{'step':>11}" + "".join(f"{name:>19}" for name in COLUMNS) + "\n"


def write_deviation(
    models: Sequence[str],
    sources: Sequence[str],
    out: Path,
    *,
    types: Sequence[str] | None = None,
    between: tuple[float, float] | None = None,
    picked: Path | None = None,
    allow: Sequence[str] = (),
    overwrite: bool = False,
    device: Device = "auto",
    trust_pickle: bool = False,
) -> Counter[str]:
    """Write a row of deviations for each frame, and save the frames that are worth labelling.

    Args:
        models: Two or more potentials. An ensemble's folder stands for its members.
        sources: Files of structures, or LAMMPS dumps.
        out: The table to write.
        types: The element of each numbered type.
        between: The range of the largest force deviation, in eV/Å, of the frames to pick.
        picked: The file to write those frames to.

    Returns:
        How many frames are `below`, `between` and `above`. A result of NaN counts as above.
    """
    if picked and picked.suffix.lower() not in (".extxyz", ".xyz"):
        raise InputError(f"--picked is {picked}. Give a name that ends in .extxyz.")
    require_allowable(allow, CODES)
    low, high = between or (0, np.inf)
    counts, undefined = Counter[str](), []
    sources = [local(source) for source in sources]
    with writing_outputs(overwrite) as outputs, ExitStack() as files:
        inputs.note(*filter(Path.is_file, map(expanded, sources)))
        paths = members_of(list(models))
        committee = open_committee(paths, device, trust_pickle)
        table = files.enter_context(_stream(outputs.claim(out)))
        chosen = files.enter_context(_stream(outputs.claim(picked))) if picked else None
        table.write(HEADER)
        file = None
        for step, frame in _learnt(committee, _frames(sources, types, committee[0].model), allow):
            if counts and frame.origin.file != file:
                table.write(f"# {' '.join(str(frame.origin.file).splitlines())}\n")
            file, row = frame.origin.file, deviations(committee, frame)
            table.write(as_line(step, row))
            force = row[COLUMNS.index("max_devi_f")]
            counts[side := "below" if force < low else "between" if force < high else "above"] += 1
            if chosen and side == "between":
                ase.io.write(chosen, _unlabelled(frame, step, force), format="extxyz")
            if not np.isfinite(force):
                undefined.append(frame.origin)
    if undefined:
        first, count = undefined[0], len(undefined)
        log.warning("Forces are not finite in %d frames, from %s. Do atoms overlap?", count, first)
    return counts


def as_line(step: int, row: Sequence[float]) -> str:
    """Write one row of the table."""
    return f"{step:12d}" + "".join(f"{value:19.6e}" for value in row) + "\n"


def deviations(
    committee: Sequence[Evaluator], frame: Frame, from_labels: bool = False
) -> list[float]:
    """Compute `COLUMNS`: standard deviations over the models, with energy and virial per atom.

    With `from_labels` they are root mean square errors, and NaN where the frame has no label.
    """
    refuse_crowded(Structures([frame]), max(member.model.config.reach for member in committee))
    search = cache(find_pairs)
    results = [
        evaluate(frame, partial(search, cutoff=evaluate.model.config.reach))
        for evaluate in committee
    ]

    def deviation(name: str) -> np.ndarray:
        values, label = np.array([result[name] for result in results]), getattr(frame, name)
        centre = (np.nan if label is None else label) if from_labels else values.mean(axis=0)
        return np.sqrt(np.mean((values - centre) ** 2, axis=0))

    with np.errstate(invalid="ignore"):
        energy, forces, virial = map(deviation, LABELS)
    forces, virial = np.linalg.norm(forces, axis=1), virial / len(frame)
    return [
        *(virial.max(), virial.min(), np.sqrt(np.mean(virial**2))),
        *(forces.max(), forces.min(), forces.mean()),
        energy / len(frame),
    ]


def open_committee(
    paths: Sequence[str], device: Device, trust_pickle: bool = False
) -> list[Evaluator]:
    """Load two or more different potentials."""
    committee = [Evaluator(open_potential(path, device, trust_pickle)) for path in paths]
    if len(paths) < 2:
        raise InputError(
            f"{paths[0]} is one model, and a deviation takes two or more. Name others, or train "
            "an ensemble with --seeds 1,2,3,4."
        )
    return committee


def _frames(
    sources: Sequence[str], types: Sequence[str] | None, model: Potential
) -> Iterator[tuple[int, Frame]]:
    """Yield each frame with its timestep in a dump, or else with its index in its file."""
    for source in sources:
        if is_dump(path := expanded(source)):
            only_element = model.elements if len(model.elements) == 1 else None
            yield from read_dump(path, types or only_element)
        else:
            config = DataConfig(keys=LabelKeys(**model.record.data.get("keys", {})).of_inputs())
            for frame, _ in read_atoms(source, config, types or matching.type_names(model)):
                yield frame.origin.index, frame


def _learnt(
    committee: Sequence[Evaluator], frames: Iterable[tuple[int, Frame]], allow: Sequence[str]
) -> Iterator[tuple[int, Frame]]:
    """Pass the frames on, and refuse the first with an element that some member never learnt."""
    met: set[str] = set()
    for step, frame in frames:
        if not met.issuperset(frame.symbols.tolist()):
            for member in committee:
                matching.require_learnt(member.model, Structures([frame]), allow)
            met.update(frame.symbols.tolist())
        yield step, frame


def _unlabelled(frame: Frame, step: int, force: float) -> Atoms:
    """A trajectory's energies and forces are a model's, and must never pass for labels."""
    atoms = frame.to_atoms()
    atoms.info = {"source": frame.origin.file, "step": step, "max_devi_f": force}
    return atoms


def _stream(path: Path) -> TextIO:
    return path.open("w", encoding="utf-8", errors="replace")
