"""Writing a run's structures without the suspects, with their labels in eV and Å."""

from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path
from typing import cast

import numpy as np
from ase.stress import full_3x3_to_voigt_6_stress

from trainkeel.atoms.calculator import Results
from trainkeel.atoms.config import DataConfig
from trainkeel.atoms.evaluate.writers import Layout, Prediction, writer_for
from trainkeel.atoms.readers import ReadResult, Sample, Table, read_samples
from trainkeel.atoms.run_config import AtomsConfig
from trainkeel.atoms.structures import Frame
from trainkeel.base.errors import InputError
from trainkeel.base.findings import Origin
from trainkeel.base.words import counted
from trainkeel.engine.outputs import Outputs
from trainkeel.registry.domain import Tables

#: Takes what was read and the suspects, and gives a sentence on each file that it has written.
Cleaner = Callable[[Sequence[ReadResult], Tables, Collection[Origin]], list[str]]


def clean_writer(config: AtomsConfig, out: Path, outputs: Outputs) -> Cleaner:
    """Claim `out`, and beside it a file for any `data.valid`, which must not be trained on."""
    if out.suffix.lower() not in (".extxyz", ".xyz", ".traj"):
        raise InputError(f"--out is {out}. Give a name that ends in .extxyz, .xyz or .traj.")
    sources = {out: config.data.train}
    if config.data.valid:
        sources[out.with_stem(f"{out.stem}-valid")] = config.data.valid
    files = {name: outputs.claim(name) for name in sources}

    def write(
        results: Sequence[ReadResult], tables: Tables, suspects: Collection[Origin]
    ) -> list[str]:
        sentences = []
        for name, result in zip(sources, results, strict=True):
            frames = result.structures.where(~result.structures.is_among(suspects))
            rows = {frames.origin(i): i for i in range(len(frames))}
            given = [cast(str | Table, tables.get(path, path)) for path in sources[name]]
            labelled = (
                _with_labels(sample, frames[rows.pop(sample.frame.origin)], result, config.data)
                for sample in _samples(given, config.data)
                if sample.frame.origin in rows
            )
            writer_for(name)(files[name], labelled, Layout(config.model.target_names))
            sentences.append(f"{name} holds the other {counted(len(frames), 'sample')}.")
            weights = (own for frame in frames if (own := frame.label_weights) is not None)
            if not (frames.weight.all() and all(map(np.all, weights))):
                sentences[-1] += " It leaves out the labels that have the weight 0."
        return sentences

    return write


def _samples(sources: Sequence[str | Table], config: DataConfig) -> Iterator[Sample]:
    items = (item for source in sources for item in read_samples(source, config))
    return (item for item in items if isinstance(item, Sample))


def _with_labels(sample: Sample, frame: Frame, read: ReadResult, config: DataConfig) -> Prediction:
    """Keep the user's other keys, and replace the labels by those that the run read."""
    atoms, keys = sample.atoms, config.keys
    for key in (key for names in read.keys.values() for key in names):
        atoms.info.pop(key, None)
        atoms.arrays.pop(key, None)
    # A DeePMD-kit system holds these in files of their own.
    if len(keys.state) == 1 and frame.state is not None:
        atoms.info.setdefault(keys.state[0], frame.state)
    if keys.atom_state and frame.atom_state is not None:
        atoms.arrays.setdefault(keys.atom_state, frame.atom_state)
    if len(read.files) > 1:  # or the files, which may be groups, could not be told apart again
        atoms.info.setdefault("source", frame.origin.file)
    return Prediction(sample, _labels(frame, keys.targets))


def _labels(frame: Frame, targets: Sequence[str]) -> Results:
    if frame.targets is not None and frame.targets.size:
        pairs = zip(targets, frame.targets.tolist(), strict=True)
        return {name: value for name, value in pairs if not np.isnan(value)}
    labels: Results = {"energy": frame.energy, "forces": frame.forces}
    if frame.virial is not None and frame.volume > 0:
        labels["stress"] = full_3x3_to_voigt_6_stress(-frame.virial / frame.volume)
    return {name: value for name, value in labels.items() if value is not None}
