"""Trying potentials where a simulation will take them, and saving where they failed."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import get_args

import ase.io
from ase import Atoms
from ase.build import bulk
from ase.data import chemical_symbols

from trainkeel.atoms import matching
from trainkeel.atoms.checks.codes import CODES
from trainkeel.atoms.evaluate.new_data import READING_KEYS, reading_config
from trainkeel.atoms.inference import open_potential
from trainkeel.atoms.neighbours.limit import refuse_crowded
from trainkeel.atoms.nn.potential import Potential
from trainkeel.atoms.prepare.labels import read_labelled
from trainkeel.atoms.probe.crystals import is_bulk
from trainkeel.atoms.probe.subject import Kind, Observations, Subject
from trainkeel.atoms.probe.trial import plan_trial
from trainkeel.atoms.readers import read_atoms
from trainkeel.atoms.structures import Frame, Structures
from trainkeel.base.console import console_logging, log
from trainkeel.base.errors import InputError
from trainkeel.base.findings import Origin, allowing, refuse, render
from trainkeel.base.formats import PROBE
from trainkeel.base.paths import expanded
from trainkeel.base.remote import shown
from trainkeel.base.settings import Layer, Tree
from trainkeel.commands.arguments import Data, sources_of
from trainkeel.engine.outputs import writing_outputs
from trainkeel.engine.report_data import json_text
from trainkeel.engine.run_folder import REPORT, RunFolder
from trainkeel.registry.domain import Request
from trainkeel.registry.ensembles import members_of
from trainkeel.registry.model import Loaded
from trainkeel.registry.models import ModelPath
from trainkeel.registry.paths import local
from trainkeel.report.page import MARK, probe_page, write_report

FAILURES = "failures.extxyz"
TEMPERATURES, STEPS = (300.0, 1000.0, 2500.0, 5000.0), 200
_FEWEST_STEPS = 20


def probe(
    model: ModelPath | Sequence[ModelPath],
    data: Data,
    *,
    crystal: str | os.PathLike[str] | Atoms | None = None,
    temperatures: Sequence[float] = TEMPERATURES,
    steps: int = STEPS,
    settings: Mapping[str, object] | None = None,
    out: str | os.PathLike[str] | None = None,
    overwrite: bool = False,
) -> Tree:
    """Try potentials far from their data and on a crystal, as `trainkeel probe` does.

    Args:
        model: A potential's path, a list of them, or an ensemble's folder.
        data: Paths or structures like those of the simulation, usually the training data.
        crystal: The crystal whose properties are wanted, as a structure, a file or an element. By
            default the most stable one in the data.
        temperatures: Those of the dynamics, in K.
        steps: The length of the dynamics at each.
        settings: Keys that say how to read the data, and `train.device`.
        out: The folder of the results. By default `probe`, inside the run if there is only one.
        overwrite: Replace files there that trainkeel did not write.

    Returns:
        What `trainkeel probe --json` prints.
    """
    if not (temperatures and all(0 < value < 1e6 for value in temperatures)):
        raise InputError(f"the temperatures are {list(temperatures)}. Give them in K, as 300,1000.")
    if steps < _FEWEST_STEPS:
        raise InputError(f"the steps are {steps}, but a drift needs {_FEWEST_STEPS} or more.")
    paths = members_of(model)
    run = expanded(paths[0]) if len(paths) == 1 and out is None else None
    run = run if run and RunFolder(run).holds_a_run() else None
    folder = expanded(out) if out else (run or Path()) / PROBE.parent
    with console_logging(), writing_outputs(overwrite) as outputs:
        files = [outputs.claim(folder / name) for name in (PROBE.name, FAILURES)]
        page = outputs.claim(folder / REPORT, MARK)
        models, frames, allow = _open(paths, data, dict(settings or {}))
        trial = plan_trial(frames, _given_crystal(crystal))
        if trial.crystal:
            alone = Structures([Frame.from_atoms(trial.crystal, Origin("the crystal", 0))])
            for each in models.values():
                matching.require_learnt(each, alone, allow)
        found = {}
        for name, each in models.items():
            log.info("Probing %s.", name)
            found[name] = trial.run(Subject(each, frames[0].state), temperatures, steps)
        results = _results(found, trial.notes, trial.crystal)
        stored = results | {
            "curves": _curves(found),
            "run_step": run and RunFolder(run).status().get("step"),
        }
        files[0].write_text(json_text("probe", stored), encoding="utf-8")
        ase.io.write(files[1], _failures(found), format="extxyz")
        page.write_text(probe_page(files[0]), encoding="utf-8", errors="replace")
    if run:
        write_report([run], run / REPORT)
    return results | {"out": str(folder)}


def _open(
    paths: Sequence[str], data: Data, settings: Layer
) -> tuple[dict[str, Potential], Structures, Sequence[str]]:
    """Load the models, and read the data as the first one's run did. Also give what is allowed."""
    request, is_trusted = Request(settings), settings.get("data.trust_pickle") is True
    request.allow("a potential", [], READING_KEYS)
    models = {shown(path): open_potential(path, "cpu", is_trusted) for path in paths}
    config, *_ = (reading_config(Loaded(model), request) for model in models.values())
    if not (sources := sources_of(data, "data")):
        raise InputError("there is no data. Give structures like those of the simulation.")
    for path in (expanded(source) for source in sources if isinstance(source, str)):
        if path.suffix == ".safetensors" or RunFolder(path).holds_a_run():
            raise InputError(f"{path} is a model, and no data. Separate the models with commas.")
    sources = [local(source) if isinstance(source, str) else source for source in sources]
    result = read_labelled(sources, config)
    findings = allowing(result.findings, config.check.allow)
    refuse([found for found in findings if found.bars_set], CODES)
    if unread := [found for found in findings if found.bars_sample]:
        log.warning(render(unread))
    frames = result.structures
    if not (frames := frames.where((frames.sizes > 1) | frames.pbc.all(axis=1))):
        raise InputError("the data has no structure with two atoms or a cell. Give other data.")
    if others := sorted(set(frames.elements.tolist()) - set(chemical_symbols[1:])):
        raise InputError(f"the type {others[0]!r} is no element, so it has no mass and no size.")
    for name, model in models.items():
        if model.config.takes_atom_state:
            raise InputError(f"{name} needs atom parameters, which new structures do not have.")
        matching.require_learnt(model, frames, config.check.allow)
        refuse_crowded(frames, model.config.reach)
    return models, frames, config.check.allow


def _given_crystal(crystal: str | os.PathLike[str] | Atoms | None) -> Atoms | None:
    if crystal is None:
        return None
    if isinstance(crystal, Atoms):
        atoms = crystal
    elif crystal in chemical_symbols[1:] and not Path(crystal).is_file():
        try:
            atoms = bulk(str(crystal))
        except ValueError:
            raise InputError(f"ASE knows no simple crystal of {crystal}. Give a file.") from None
    else:
        atoms = next(read_atoms(local(crystal)))[0].to_atoms()
    if not is_bulk(atoms):
        raise InputError(f"the crystal {atoms.symbols} is open or has a vacuum. Give a bulk cell.")
    return atoms


def _results(found: Mapping[str, Observations], notes: list[str], crystal: Atoms | None) -> Tree:
    results: Tree = {"models": list(found), **{kind: [] for kind in get_args(Kind)}}
    for name, own in found.items():
        for flaw in own.flaws:
            entry = {"test": flaw.test, "elements": flaw.elements, "message": flaw.message}
            results[flaw.kind].append(entry | {"model": name})
    own_notes = [f"{name}: {note}" for name, own in found.items() for note in own.notes]
    return results | {
        "dynamics": {name: own.dynamics for name, own in found.items()},
        "crystal": crystal.get_chemical_formula(empirical=True) if crystal else None,
        "properties": {name: own.properties for name, own in found.items()},
        "notes": notes + own_notes,
    }


def _curves(found: Mapping[str, Observations]) -> list[Tree]:
    return [vars(curve) | {"model": name} for name, own in found.items() for curve in own.curves]


def _failures(found: Mapping[str, Observations]) -> list[Atoms]:
    """List each structure once, and without the model's energies, which are no labels."""
    saved = {}
    for flaw in (flaw for own in found.values() for flaw in own.flaws):
        for atoms in flaw.structures:
            bare = Atoms(atoms.numbers, atoms.positions, cell=atoms.cell, pbc=atoms.pbc)
            bare.info["config_type"] = f"probe-{flaw.test}"
            arrays = bare.numbers, bare.positions, bare.cell.array
            saved[tuple(array.tobytes() for array in arrays)] = bare
    return list(saved.values())
