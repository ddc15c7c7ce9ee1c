"""Predicting tracks for a data set or a FASTA."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from trainkeel.base.errors import InputError
from trainkeel.base.findings import Finding, refuse, render
from trainkeel.base.settings import Tree
from trainkeel.base.sniffing import file_kind
from trainkeel.base.words import counted
from trainkeel.engine.outputs import Outputs
from trainkeel.genome.codes import CODES
from trainkeel.genome.evaluate import heads
from trainkeel.genome.evaluate.selection import untransformed, with_tracks
from trainkeel.genome.evaluate.writers import output_files, write_tracks
from trainkeel.genome.model import TrackModel
from trainkeel.genome.readers import windows_of
from trainkeel.genome.windows import Windows
from trainkeel.registry.domain import Request
from trainkeel.registry.ensembles import mean_and_spread
from trainkeel.registry.model import Committee, Loaded
from trainkeel.registry.paths import local

_FLAGS = (*heads.FLAGS, "tracks", "untransform")
_FASTA_KEYS = ("data.cache", "data.summits", "data.old_transform")


def predict(members: Committee[TrackModel], sources: Sequence[object], request: Request) -> Tree:
    """Give each window's `id`, and the `prediction` for all, as (windows, bins, tracks).

    If a BED file places the windows, `bed` has its columns.
    """
    if len(sources) != 1 or not isinstance(sources[0], str):
        raise InputError("a model of tracks takes one path: a data folder, a table or a FASTA.")
    chosen, windows, errors = _open_together(members, sources[0], request)
    refuse(errors, CODES)
    names = [str(windows.interval(i) or windows.origin(i)) for i in range(len(windows))]
    rows = list(_predictions(chosen, windows))
    result = {"id": names} | {name: np.stack([row[name] for row in rows]) for name in rows[0]}
    return result | ({"bed": columns} if (columns := windows.bed_columns()) else {})


def write_predictions(
    members: Committee[TrackModel], source: str, out: Path, request: Request, outputs: Outputs
) -> str:
    """Write the predictions as HDF5 or bigWig, and say in a few words what was written."""
    chosen, windows, errors = _open_together(members, source, request)
    head = chosen[0]
    paths = output_files(out, head.tracks)
    files = [outputs.claim(path) for path in paths]
    write_tracks(files, windows, head.tracks, head.geometry, _predictions(chosen, windows))
    if errors:
        lacking = f"{paths[0]} is written without {counted(len(errors), 'row')} of {request.bed}."
        outputs.fail_afterwards(InputError(f"{lacking}\n{render(errors, most=None)}"))
    more = f" and {len(paths) - 1} more files" if len(paths) > 1 else ""
    if len(chosen) > 1 and out.suffix.lower() not in (".h5", ".hdf5"):
        more += ", as the models' mean. An .h5 would also hold their spread"
    return f"{len(windows):,} windows to {paths[0]}{more}"


def _predictions(chosen: Sequence[heads.Head], windows: Windows) -> Iterator[dict[str, np.ndarray]]:
    """Yield each window's `prediction`, (bins, tracks), and with several heads also its spread."""
    streams = [(row for _, batch in h.run(windows) for row in batch.cpu().numpy()) for h in chosen]
    for rows in zip(*streams, strict=True):
        yield mean_and_spread([{"prediction": row} for row in rows])


def _open_together(
    members: Committee[TrackModel], source: str, request: Request
) -> tuple[list[heads.Head], Windows, list[Finding]]:
    """Choose each model's head. They must give the same tracks for the same windows."""
    opened = [_open_inputs(loaded, source, request) for loaded in members]
    chosen, (_, windows, errors) = [head for head, _, _ in opened], opened[0]
    heads.require_alike(chosen)
    origins = {tuple(map(own.origin, range(len(own)))) for _, own, _ in opened}
    if len(origins) > 1:
        raise InputError(
            f"the models differ in their part of {source}. Give --split a fold's own name."
        )
    return chosen, windows, errors


def _open_inputs(
    loaded: Loaded[TrackModel], source: str, request: Request
) -> tuple[heads.Head, Windows, list[Finding]]:
    """Choose the head and open the windows. The findings name the BED rows that have none."""
    errors: list[Finding] = []
    if file_kind(source, ["tracks"]) or Path(source).is_dir():
        request.allow("a data set", [*_FLAGS, "split"], ("data.", *heads.KEYS))
        config = heads.evaluation_config(loaded, request)
        split = heads.open_split(loaded, config, source, request, for_score=False)
        findings = split.dataset.findings
        lost = [f for f in findings if f.severity == "error" or f.code == "window-off-end"]
        heads.report_findings(lost, config)
        head, windows = split.head, split.windows
    else:
        request.allow("a FASTA", [*_FLAGS, "bed", "targets"], (*_FASTA_KEYS, *heads.KEYS))
        config = heads.evaluation_config(loaded, request)
        head = heads.choose_head(loaded, config, request)
        bed = local(request.bed) if request.bed else None
        windows, errors = windows_of(source, bed, head.geometry, config.data)
    if not windows:
        refuse(errors, CODES)
        raise InputError(f"{source} has no window to predict for.")
    head = with_tracks(head, request.tracks)
    if request.untransform:
        head = untransformed(head, config, unscale=True, otherwise="leave out --untransform")
    return head, windows, errors
