"""Writing a run's structures without the suspects, with their labels in eV and Å."""

from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import cast

import numpy as np
from ase import Atoms
from ase.data import atomic_numbers
from ase.io.extxyz import per_atom_properties
from ase.stress import full_3x3_to_voigt_6_stress

from trainkeel.atoms.calculator import Results
from trainkeel.atoms.config import LabelKeys
from trainkeel.atoms.evaluate.writers import Layout, Prediction, is_reserved, writer_for
from trainkeel.atoms.readers import ReadResult, Sample, Table, read_samples
from trainkeel.atoms.readers.rows.keys import Entries, Row
from trainkeel.atoms.readers.rows.labels import is_label_key
from trainkeel.atoms.readers.rows.samples import ID_NAMES
from trainkeel.atoms.readers.rows.weights import stated_weights
from trainkeel.atoms.run_config import AtomsConfig
from trainkeel.atoms.structures import LABELS, Frame, Structures
from trainkeel.base.errors import InputError
from trainkeel.base.findings import Origin
from trainkeel.base.words import counted, listing
from trainkeel.engine.outputs import Outputs
from trainkeel.registry.domain import Tables


class Cleaner:
    """Writes the training data to `out`, and beside it any `data.valid`, which is held out."""

    def __init__(self, config: AtomsConfig, tables: Tables, out: Path, outputs: Outputs) -> None:
        if out.suffix.lower() not in (".extxyz", ".xyz", ".traj"):
            raise InputError(f"--out is {out}. Give a name that ends in .extxyz, .xyz or .traj.")
        reserved = [name for name in config.data.keys.targets if is_reserved(name)]
        if reserved and out.suffix.lower() != ".traj":
            raise InputError(f"XYZ has its own use for the key {reserved[0]}. End --out in .traj.")
        self._config, self._tables, self._sources = config, tables, {out: config.data.train}
        if config.data.valid:
            self._sources[out.with_stem(f"{out.stem}-valid")] = config.data.valid
        self._files = {name: outputs.claim(name) for name in self._sources}

    def require_elements(self, results: Sequence[ReadResult]) -> None:
        """Refuse types that are no elements, as ASE's formats would make them all one."""
        names = {name for result in results for name in result.structures.elements.tolist()}
        if others := sorted(names - atomic_numbers.keys()):
            raise InputError(
                f"--out holds only elements, and the data has the types {listing(others):.200}. "
                "Leave it out, and remove the suspects that --json lists."
            )

    def write(self, results: Sequence[ReadResult], suspects: Collection[Origin]) -> list[str]:
        """Write the files, and say in a few sentences what they hold."""
        data, sentences = self._config.data, []
        for name, result in zip(self._sources, results, strict=True):
            others = result.structures.where(~result.structures.is_among(suspects))
            frames = others.where(others.weight > 0)
            labelled = self._labelled(frames, self._sources[name], result)
            writer_for(name)(self._files[name], labelled, Layout(self._config.model.target_names))
            sentences.append(f"{name} holds the other {counted(len(frames), 'sample')}.")
            if idle := len(others) - len(frames):
                sentences[-1] += f" It leaves out {counted(idle, 'sample')} of weight 0."
        if data.elements:
            sentences.append("The structures outside data.elements are left out too.")
        if data.split.by_file and len(results[0].files) > 1:
            sentences.append("To split it by file again, give --set data.keys.group=source.")
        return sentences

    def _labelled(
        self, frames: Structures, paths: Sequence[str], read: ReadResult
    ) -> Iterator[Prediction]:
        """Read the sources again for the user's other keys, and give each frame its own labels."""
        config, rows = self._config, {frames.origin(i): i for i in range(len(frames))}
        for path in paths:
            source = cast(str | Table, self._tables.get(path, path))
            for sample in read_samples(source, config.data, config.model.elements):
                if isinstance(sample, Sample) and sample.frame.origin in rows:
                    frame, keys = frames[rows.pop(sample.frame.origin)], config.data.keys
                    _clear_labels(sample.atoms, read, keys)
                    _restate(sample.atoms, frame, keys)
                    if len(read.files) > 1:  # or the files could not be told apart again
                        sample.atoms.info.setdefault("source", frame.origin.file)
                    yield Prediction(sample, _labels(frame, keys.targets))


def _clear_labels(atoms: Atoms, read: ReadResult, keys: LabelKeys) -> None:
    """Remove the labels and weights that were read, and rename what could pass for a label."""
    is_potential, named = not keys.targets, [*keys.targets, *keys.state, keys.weight or ""]
    weights = stated_weights(Entries(Row(atoms)), named, is_potential, bool(keys.weight)).keys
    results = getattr(atoms.calc, "results", {})
    for key in *weights, *(key for names in read.keys.values() for key in names):
        for place in results, atoms.info, atoms.arrays:
            place.pop(key, None)
    if not is_potential:
        return
    for key, value in results.items():  # the writer replaces the calculator
        (atoms.arrays if key in per_atom_properties else atoms.info).setdefault(key, value)
    for place in atoms.info, atoms.arrays:
        for key in [key for key in place if is_label_key(key) and key not in named]:
            place[f"input_{key.replace('.', '_')}"] = place.pop(key)


def _restate(atoms: Atoms, frame: Frame, keys: LabelKeys) -> None:
    """Add what the frame has from elsewhere than its keys, as from a DeePMD-kit system's files."""
    info = atoms.info
    if len(keys.state) == 1 and frame.state is not None:
        info.setdefault(keys.state[0], frame.state)
    if keys.atom_state and frame.atom_state is not None:
        atoms.arrays.setdefault(keys.atom_state, frame.atom_state)
    if frame.id is not None and not any(key.lower() in ID_NAMES for key in info):
        info[keys.id or "id"] = frame.id
    if keys.group in info:
        info[keys.group] = frame.group
    if frame.weight != 1 and not keys.weight:
        info["config_weight"] = frame.weight
    if frame.label_weights is not None:
        pairs = zip(LABELS, frame.label_weights.tolist(), strict=True)
        info |= {f"config_{label}_weight": weight for label, weight in pairs}


def _labels(frame: Frame, targets: Sequence[str]) -> Results:
    if frame.targets is not None and frame.targets.size:
        pairs = zip(targets, frame.targets.tolist(), strict=True)
        return {name: value for name, value in pairs if not np.isnan(value)}
    labels: Results = {"energy": frame.energy, "forces": frame.forces}
    if frame.virial is not None and frame.volume > 0:
        labels["stress"] = full_3x3_to_voigt_6_stress(-frame.virial / frame.volume)
    else:
        labels["virial"] = frame.virial
    return {name: value for name, value in labels.items() if value is not None}
