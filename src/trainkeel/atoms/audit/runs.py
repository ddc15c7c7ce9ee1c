"""Auditing a stored run of structures, or the runs of a cross-validation."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from trainkeel.atoms import checks, matching
from trainkeel.atoms.audit.auditing import Witnesses, audit_frames, examiner_for
from trainkeel.atoms.audit.cleaning import Cleaner
from trainkeel.atoms.checks.codes import CODES
from trainkeel.atoms.neighbours import NeighbourCache
from trainkeel.atoms.nn.model import AtomicModel
from trainkeel.atoms.prepare.checking import check_data
from trainkeel.atoms.prepare.data import read_all
from trainkeel.atoms.prepare.resuming import stored_selection
from trainkeel.atoms.readers import ReadResult
from trainkeel.atoms.run_config import AtomsConfig
from trainkeel.atoms.structures import Structures
from trainkeel.atoms.training.task import checksums
from trainkeel.atoms.units import FileSelector
from trainkeel.base.errors import InputError
from trainkeel.base.findings import Finding, Origin, allowing, refuse, render
from trainkeel.base.words import counted
from trainkeel.engine.audit import Audit, Deadline, Suspect
from trainkeel.engine.outputs import Outputs
from trainkeel.registry.domain import Tables
from trainkeel.registry.runs import StoredRun

#: The masks of labels that are wrong. The other masks are of labels that are absent or unneeded.
_WRONG_LABELS = ("force-net", "energy-stray")

Run = StoredRun[AtomsConfig, AtomicModel]


def audit(runs: Sequence[Run], tables: Tables, out: Path | None, outputs: Outputs) -> Audit:
    """Check and predict all of the data, and with `out` write it without the suspects."""
    config = runs[0].config
    cleaner = Cleaner(config, tables, out, outputs) if out else None
    results, neighbours = read_all(config, tables)
    if cleaner:
        cleaner.require_elements(results)
    unread = allowing((f for result in results for f in result.findings), config.check.allow)
    refuse([found for found in unread if found.bars_set], CODES)
    checked = _check(results, config, neighbours)
    notes = [f"The check says of the whole set: {f.message}." for f in checked if f.bars_set]
    is_unchanged = runs[0].had_files(checksums(result.structures for result in results))
    if not is_unchanged:
        _require_units_apply(config, results)
        notes.append("The data has changed, or its files' order, so the model alone judges it.")
    elif len(runs) == 1 and not runs[0].has_checkpoint:
        notes.append("The run has no intact checkpoint, so the model alone judges the data.")
    if len(runs) < (folds := config.data.split.folds or 0):
        notes.append(f"The data is judged by only {len(runs)} of the {folds} folds.")
    if n := len({(f.file, f.index) for f in checked if f.code == "label-zero" and not f.allowed}):
        notes.append(f"The check masks labels that are all zero in {counted(n, 'sample')}.")

    whole = _joined(results)
    suspects = {suspect.origin: suspect for suspect in _by_check([*unread, *checked])}
    data = checks.masked(whole.where((whole.weight > 0) & ~whole.is_among(suspects)), checked)
    _require_most(data, [*unread, *checked], len(suspects))
    data, is_able, unknown = _predictable(data, runs)
    if unknown:
        notes.append(f"Not judged, as no model learnt their kind: {counted(unknown, 'sample')}.")
    total = len(data) + len(suspects)
    examiner = examiner_for(data, neighbours, runs[0].model.config, config.loss)
    witnesses = _witnesses(runs, data, is_able, results, is_unchanged)
    found = audit_frames(examiner, witnesses, Deadline())
    suspects |= {suspect.origin: suspect for suspect in found.suspects}
    files = [file for result in results for file in result.files]
    for suspect in (own for run in runs if is_unchanged for own in run.quarantined(files)):
        # The check and the model can tell a cause, where the guard saw only the effect.
        known = suspects.get(suspect.origin, suspect)
        suspects[suspect.origin] = replace(suspect, reason=known.reason, trained=known.trained)
    ids = {frame.origin: frame.id for frame in whole.where(whole.is_among(suspects))}
    if cleaner:
        notes += cleaner.write(results, suspects)
    listed = [replace(suspect, id=ids.get(origin)) for origin, suspect in suspects.items()]
    return replace(found, total=total, suspects=listed, notes=notes + found.notes)


def _require_units_apply(config: AtomsConfig, results: Sequence[ReadResult]) -> None:
    """A file that was renamed would lose its units, and all its labels would be wrong."""
    files = [*config.data.replay.files, *(file for result in results for file in result.files)]
    for key in config.data.units.files:
        if not any(FileSelector.of_file(key, file) for file in files):
            raise InputError(
                f"the run's data.units.files has {key!r:.80}, which matches none of these files. "
                "Give that file under its old name."
            )


def _require_most(usable: Structures, findings: list[Finding], n_faulty: int) -> None:
    """Refuse what can hardly be the run's data, before its audit takes the place of a good one."""
    if (count := int(usable.labelled.sum())) <= n_faulty:
        problem = (
            f"only {counted(count, 'sample')} can be judged, and {n_faulty:,} have errors. "
            "Give the data that the run has learnt."
        )
        raise InputError("\n".join(filter(None, [problem, render(findings)])))


def _joined(results: Sequence[ReadResult]) -> Structures:
    """Join training and validation, with each frame once."""
    train, *valid = (result.structures for result in results)
    if not valid:
        return train
    is_other = np.isin(valid[0].files, train.files, invert=True)  # type: ignore[arg-type]
    return train + valid[0].where(is_other[valid[0].file_index])


def _check(
    results: Sequence[ReadResult], config: AtomsConfig, neighbours: NeighbourCache
) -> list[Finding]:
    """Check the test part too, and also if the run did without the check."""
    data = _joined(results)
    config, data = config.with_values("check", enabled=True), data.where(data.weight > 0)
    found = check_data(data, data.subset([]), config, neighbours, infers_extensive=False)
    return allowing(found, config.check.allow)


def _by_check(findings: Iterable[Finding]) -> list[Suspect]:
    return [
        Suspect.of_finding(f)
        for f in findings
        if f.bars_sample or (f.code in _WRONG_LABELS and not f.allowed)
    ]


def _predictable(data: Structures, runs: Sequence[Run]) -> tuple[Structures, np.ndarray, int]:
    """Leave out the frames that no model can predict, and mask the undetermined energies.

    Returns:
        The rest, which model can predict which as (n_runs, n_frames), and how many are left out.
    """
    able = []
    for run in runs:
        errors, partial = matching.unlearnt(run.model, data, run.config.check.allow)
        able.append(~data.is_among({Origin(f.file, f.index) for f in errors}))
        data = checks.masked(data, partial)
    is_kept = data.labelled & np.any(able, axis=0)
    return data.where(is_kept), np.array(able)[:, is_kept], int(np.count_nonzero(~is_kept))


def _witnesses(
    runs: Sequence[Run],
    data: Structures,
    is_able: np.ndarray,
    results: Sequence[ReadResult],
    is_unchanged: bool,
) -> Witnesses:
    """Give each frame the model that kept it for its test, or else one that never trained on it."""
    ranks = np.where(is_able, [_familiarity(run, data, results) for run in runs], np.inf)
    chosen, is_trained = ranks.argmin(axis=0), ranks.min(axis=0) == 2
    witnesses = Witnesses([run.model for run in runs], chosen, is_trained, np.full(len(data), -1))
    stored = stored_selection(runs[0].folder, results)
    if len(runs) == 1 and is_unchanged and stored and stored.is_complete:
        train = stored.selection.frames("train")
        rows = {train.origin(row): row for row in range(len(train))}
        witnesses.rows = np.array([rows.get(data.origin(i), -1) for i in range(len(data))], int)
        witnesses.record = runs[0].sample_record()
    return witnesses


def _familiarity(run: Run, data: Structures, results: Sequence[ReadResult]) -> np.ndarray:
    """Give 0 for each frame in the run's test part, 2 in its training part, and 1 otherwise."""
    ranks = np.ones(len(data), dtype=int)
    if parts := matching.parts_in(run.model.record, data):
        ranks[parts["test"]], ranks[parts["train"]] = 0, 2
    elif stored := stored_selection(run.folder, results):  # a released model has no fingerprints
        train = stored.selection.frames("train")
        ranks[data.is_among({train.origin(i) for i in range(len(train))})] = 2
    return ranks
