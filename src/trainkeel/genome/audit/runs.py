"""Auditing a stored run of genomes, or the runs of a cross-validation."""

from collections.abc import Collection, Sequence
from pathlib import Path

from trainkeel.base.errors import InputError
from trainkeel.base.files import write_table
from trainkeel.base.findings import refuse
from trainkeel.base.sniffing import STATISTICS
from trainkeel.base.words import counted
from trainkeel.engine.audit import Audit, Deadline, Suspect
from trainkeel.engine.outputs import Outputs
from trainkeel.genome.audit import tallies
from trainkeel.genome.audit.tracks import audit_tracks
from trainkeel.genome.codes import CODES
from trainkeel.genome.config import GenomeConfig
from trainkeel.genome.data_config import folds_of
from trainkeel.genome.model import TrackModel
from trainkeel.genome.prepare.data import PreparedWindows, prepare
from trainkeel.genome.readers.table import read_table
from trainkeel.registry.domain import Resumed, Tables
from trainkeel.registry.runs import StoredRun

Run = StoredRun[GenomeConfig, TrackModel]


def audit(runs: Sequence[Run], tables: Tables, out: Path | None, outputs: Outputs) -> Audit:
    """Predict all windows, and with `out` write a targets table that leaves the suspects out."""
    if out and out.suffix.lower() not in (".txt", ".tsv"):
        raise InputError(f"--out is {out}, but it gets a targets table. End it in .txt or .tsv.")
    sources = [source.path for source in runs[0].config.data.sources]
    names = runs[0].model.config.head_names[: len(sources)]
    paths = [out.with_stem(f"{out.stem}-{n}") if len(names) > 1 else out for n in names if out]
    files = [outputs.claim(path) for path in paths]

    each = [_prepared(run, tables) for run in runs]
    heads = [tallies.Tallies(data.opened.dataset.tracks) for data in each[0].head_data]
    sweeps = []
    for run, prepared in zip(runs, each, strict=True):
        for head, (data, own) in enumerate(zip(prepared.head_data, heads, strict=True)):
            if len(runs) == 1:
                sweeps += tallies.sweeps_of(run.model, head, data.train, data.valid, own)
            else:
                sweeps += tallies.sweeps_of(run.model, head, (), data.test, own)
    tallies.run(sweeps, Deadline())
    found = audit_tracks(list(zip(sources, heads, strict=True)))
    if 1 < len(runs) < (folds := len(folds_of(each[0].head_data[0].opened.dataset.splits))):
        found.notes.append(f"It has looked at only the {len(runs)} of {folds} folds that were run.")

    for source, path, file in zip(sources, paths, files, strict=False):
        suspects = {suspect.index for suspect in found.suspects if suspect.file == source}
        _write_table(Path(source), suspects, file)
        folder = Path(source) if Path(source).is_dir() else Path(source).parent
        place = f" To train on it, put it in {folder}." if (folder / STATISTICS).exists() else ""
        found.notes.append(
            f"{path} gives the weight 0 to {counted(len(suspects), 'suspect track')}.{place}"
        )
    windows = [Suspect.of_finding(f) for f in each[0].findings if f.bars_sample]
    windows += [suspect for run in runs for suspect in run.quarantined([])]
    found.suspects += {window.origin: window for window in windows}.values()
    return found


def _prepared(run: Run, tables: Tables) -> PreparedWindows:
    resumed = Resumed(run.folder, run.config.model.model_dump(mode="json"))
    prepared = prepare(run.config, tables, resumed)
    refuse([found for found in prepared.findings if found.bars_set], CODES)
    return prepared


def _write_table(source: Path, suspects: Collection[int], out: Path) -> None:
    """A track of weight 0 is neither trained on nor scored, and the others keep their numbers."""
    path = source / "targets.txt" if source.is_dir() else source
    table, rows = read_table(path), []
    for position, row in enumerate(table.rows):
        weight = 0 if table.tracks.index[position] in suspects else row.text("weight") or 1
        cells: dict[str, object] = {**row.cells, "weight": weight}
        if (file := row.text("file")) and (path.parent / file).exists():
            cells["file"] = str((path.parent / file).absolute())
        rows.append(cells)
    header = ["" if name == "column1" else name for name in rows[0]]  # the index has no name
    write_table(out, [header, *(cells.values() for cells in rows)], escapes=False)
