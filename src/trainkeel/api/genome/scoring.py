"""SeqNN's scores for each track, and its predictions."""

import csv
import io
import logging
from collections.abc import Sequence
from copy import deepcopy
from pathlib import Path
from typing import Any

import torch

from trainkeel.api.config import assemble
from trainkeel.api.genome.heads import Head, data_of_run, head_of, open_split
from trainkeel.api.genome.shapes import geometry_of
from trainkeel.api.models import Loaded
from trainkeel.api.requests import Request
from trainkeel.api.sections import GenomeConfig
from trainkeel.base.errors import InputError
from trainkeel.base.files import as_text, write_whole
from trainkeel.base.findings import faulty_samples, refuse, render
from trainkeel.genome import checks, metrics
from trainkeel.genome.codes import CODES
from trainkeel.genome.losses import TrackLossConfig, sample_losses
from trainkeel.genome.readers import is_genome_data, windows_of
from trainkeel.genome.task import stacked
from trainkeel.genome.windows import Dataset, Windows
from trainkeel.genome.writers import open_writer, output_files

log = logging.getLogger("trainkeel")

_FLAGS = ["split", "head", "rc", "shifts", "params"]
_KEYS = ("data.", "train.device")


def score(loaded: Loaded, paths: Sequence[str], request: Request) -> dict[str, Any]:
    request.allow("seqnn", [*_FLAGS, "out"], (*_KEYS, "loss."))
    if paths[1:]:
        raise InputError(f"SeqNN is tested on one data set at a time, but {len(paths)} are given.")
    if request.out:
        _spare_inputs(request.out, loaded.path, Path(paths[0]), Path(paths[0], "targets.txt"))
    config = _config(loaded, request)
    head, dataset, name, readable = open_split(loaded, config, paths[0], request)
    windows = _sound(dataset, name, readable, config.loss)
    total = len(readable) + len(faulty_samples(dataset.findings))
    if len(windows) < total:
        log.warning("%d of %d samples have errors, and are left out.", total - len(windows), total)

    loss, sums = 0.0, torch.zeros(())
    for batch, outputs in head.run(windows):
        targets = stacked(window.targets for window in batch).to(outputs.device)
        loss += float(sample_losses(outputs, targets, config.loss).sum())
        sums = sums + metrics.tally(outputs, targets, config.loss.kind == "bce").cpu()
    by_track, tracks = metrics.by_track(sums), dataset.tracks
    columns: dict[str, Any] = {"index": tracks.index}
    columns |= {key: values.tolist() for key, values in by_track.items()}
    columns |= {"identifier": tracks.identifiers, "description": tracks.descriptions}
    rows = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
    if request.out:
        _write_table(request.out, rows)
    means = {key: metrics.mean_over_tracks(values) for key, values in by_track.items()}
    counts = {"windows": len(windows), "left_out": total - len(windows)}
    return means | {"loss": loss / len(windows)} | counts | {"tracks": rows}


def _sound(dataset: Dataset, name: str, windows: Windows, loss: TrackLossConfig) -> Windows:
    findings, summary = checks.check_dataset(
        dataset, windows, None, loss.takes_counts, binary=loss.kind == "bce", name=name
    )
    refuse([found for found in findings if found.bars_set], CODES)
    if not (sound := windows.without(faulty_samples(findings))):
        raise InputError(f"no window can be tested.\n{render(findings)}")
    log.info("\n".join(filter(None, [summary, render(findings)])))
    return sound


def predict(loaded: Loaded, sources: Sequence[Any], request: Request) -> dict[str, Any]:
    if len(sources) != 1 or not isinstance(sources[0], str):
        raise InputError("SeqNN predicts for one path: a data folder, a targets table or a FASTA.")
    if not loaded.path.name:  # the caller's own, whose mode and device must stay as they are
        loaded = loaded._replace(model=deepcopy(loaded.model).eval())
    head, windows = _inputs(loaded, sources[0], request)
    names = [str(windows.interval(i) or windows.origin(i)) for i in range(len(windows))]
    return {"id": names, "prediction": torch.cat([x.cpu() for _, x in head.run(windows)]).numpy()}


def write_predictions(loaded: Loaded, source: str, out: Path, request: Request) -> str:
    _spare_inputs(out, loaded.path)
    head, windows = _inputs(loaded, source, request)
    with open_writer(out, windows, head.tracks, geometry_of(head.model, head.number)) as write:
        for _, outputs in head.run(windows):
            write(outputs.cpu().numpy())
    first, *others = output_files(out, head.tracks)
    more = f" and {len(others)} more files" if others else ""
    return f"{len(windows):,} windows to {first}{more}"


def _inputs(loaded: Loaded, source: str, request: Request) -> tuple[Head, Windows]:
    if is_genome_data(source) or Path(source).is_dir():
        request.allow("a data set", _FLAGS, _KEYS)
        head, dataset, _, windows = open_split(loaded, _config(loaded, request), source, request)
        refuse([finding for finding in dataset.findings if finding.severity == "error"], CODES)
    else:
        request.allow("a FASTA", [*_FLAGS[1:], "bed"], ("data.cache", "train.device"))
        config = _config(loaded, request)
        head = head_of(loaded, config, request, None)
        geometry = geometry_of(head.model, head.number)
        windows = windows_of(source, request.bed, geometry, config.data.cache)
    if not windows:
        raise InputError(f"{source} has no window to predict for.")
    return head, windows


def _config(loaded: Loaded, request: Request) -> GenomeConfig:
    """The loss that the model was trained with, and its run's cache if that is still there."""
    if not loaded.model.heads:
        raise InputError(f"{loaded.path} holds only a trunk. Give it a head with train --init.")
    loss, cache = loaded.settings.get("loss", {}), data_of_run(loaded).cache
    data = {"cache": cache} if cache and Path(cache).is_dir() else {}
    config = assemble({"model": "seqnn", "data": data}, request.settings, defaults={"loss": loss})
    assert isinstance(config, GenomeConfig)
    return config


def _spare_inputs(out: Path, *inputs: Path) -> None:
    if out.resolve() in [path.resolve() for path in inputs]:
        raise InputError(f"--out is {out}, which is read here and would be lost. Choose another.")


def _write_table(path: Path, rows: list[dict[str, Any]]) -> None:
    text = io.StringIO()
    writer = csv.writer(
        text, delimiter="," if path.suffix.lower() == ".csv" else "\t", lineterminator="\n"
    )
    writer.writerow(rows[0])
    writer.writerows(
        [as_text(v) if isinstance(v, str) else v for v in row.values()] for row in rows
    )
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_whole(path, text.getvalue())
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}.") from None
