"""Testing a model on labelled data, and predicting with it. Both use the plain path."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import ase.io
import numpy as np
from ase import Atoms
from ase.calculators.singlepoint import SinglePointCalculator

from trainkeel.api.checking import faulty_samples
from trainkeel.api.config import Config, assemble
from trainkeel.api.models import load_with_settings
from trainkeel.atoms import checks
from trainkeel.atoms.calculator import ase_results
from trainkeel.atoms.models.potential import Potential
from trainkeel.atoms.neighbours import NeighbourCache
from trainkeel.atoms.readers import read, read_atoms
from trainkeel.atoms.structures import LABELS
from trainkeel.atoms.task import PotentialTask, Split
from trainkeel.base.errors import InputError
from trainkeel.base.files import PARTIAL
from trainkeel.base.findings import render
from trainkeel.base.settings import flatten
from trainkeel.engine.objective import evaluate
from trainkeel.engine.process import choose_device
from trainkeel.engine.sampler import in_order

log = logging.getLogger("trainkeel")

_BATCH_ATOMS = 256
_OUTPUTS = {".extxyz": "extxyz", ".xyz": "extxyz", ".traj": "traj"}


def score(model_path: str, paths: Sequence[str], settings: Mapping[str, Any]) -> dict[str, float]:
    model, config = _open(model_path, settings)
    reading = read(paths, config.data, model.elements)
    frames, neighbours = reading.structures, NeighbourCache(model.cutoff)
    findings = checks.unknown_elements(frames, model.elements)
    findings += [f for f in reading.findings if f.severity == "error" and f.index is None]
    if findings:
        raise InputError(f"the data has errors.\n{render(findings)}")
    if frames and not any(frames.has[label].any() for label in LABELS):
        raise InputError(
            f"{', '.join(paths)} has no labels to test against. Name them with --target or "
            "--set data.keys.forces=KEY, or use `trainkeel predict`."
        )
    findings = reading.findings + checks.check_structures(frames, None, neighbours)
    faulty = faulty_samples(findings)
    frames = frames.subset(i for i in range(len(frames)) if frames.origin(i) not in faulty)
    if not frames:
        raise InputError(f"no frame can be tested.\n{render(findings)}")
    log.info(checks.summarise("Test", frames, reading.keys))
    if findings:
        log.info(render(findings))
    if faulty:
        log.warning("%d of %d samples have errors, and are left out.", len(faulty), reading.total)

    task = PotentialTask(model, Split.of(frames), loss=config.loss, neighbours=neighbours)
    size = max(1, _BATCH_ATOMS // int(frames.sizes.max()))
    metrics = evaluate(task, frames, in_order([(range(len(frames)), size)])).report(task)
    metrics.pop("objective", None)
    return {**metrics, "frames": len(frames), "left_out": len(faulty)}


def predict(model_path: str, source: str, out: Path, settings: Mapping[str, Any]) -> int:
    """Write the structures of `source` with the model's labels. Returns how many."""
    if out.suffix not in _OUTPUTS:
        raise InputError(f"--out is {out}. Give a name that ends in {', '.join(_OUTPUTS)}.")
    (model, config), count = _open(model_path, settings), 0

    def labelled() -> Iterator[Atoms]:
        nonlocal count
        for frame, atoms in read_atoms(source, config.data, model.elements):
            if out.resolve() == Path(frame.origin.file or "").expanduser().resolve():
                raise InputError(f"--out is the input {out}, whose labels would be lost.")
            results = ase_results(frame, model.predict([frame])[0])
            if not np.isfinite(results["forces"]).all():
                why = checks.diagnose(frame, NeighbourCache(model.cutoff)(frame))
                cause = why[1] if why else "the model's weights may hold NaN"
                raise InputError(f"the prediction for {frame.origin} is not finite: {cause}.")
            del results["free_energy"]
            # Old labels under the same names would be written in place of ours.
            for name in (*results, "free_energy", "virial"):
                atoms.info.pop(name, None)
                atoms.arrays.pop(name, None)
            atoms.calc = SinglePointCalculator(atoms, **results)
            count += 1
            yield atoms

    partial = out.with_name(out.name + PARTIAL)
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        ase.io.write(partial, labelled(), format=_OUTPUTS[out.suffix])  # type: ignore[arg-type]
        partial.replace(out)
    except OSError as error:
        raise InputError(f"cannot write {out}: {error.strerror}.") from None
    finally:
        with suppress(OSError):
            partial.unlink()
    return count


def _open(model_path: str, settings: Mapping[str, Any]) -> tuple[Potential, Config]:
    """The model on its device. Files are read as its run read them, unless `settings` differ."""
    for key in settings:
        if not key.startswith(("data.keys.", "data.units.", "data.patterns", "train.device")):
            raise InputError(
                f"--set {key} has no effect here. Only data.keys, data.units, data.patterns and "
                "train.device do."
            )
    model, stored = load_with_settings(model_path)
    declared = flatten(stored.get("data", {}), "data.")
    if inherited := [f"{key}={value}" for key, value in declared if key not in settings]:
        log.info("Reading as the run did, with %s. --set changes that.", ", ".join(inherited))
    config = assemble(stored, settings)
    return model.to(choose_device(config.train.device)), config
