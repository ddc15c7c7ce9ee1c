"""SeqNN's scores for each track, and its predictions."""

import csv
import io
import logging
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from trainkeel.api.config import assemble
from trainkeel.api.genome.inspection import geometry_of, shape_findings
from trainkeel.api.models import Loaded, open_model
from trainkeel.api.requests import Request, faulty_samples
from trainkeel.base.errors import InputError
from trainkeel.base.files import as_text, write_whole
from trainkeel.base.findings import Finding, render
from trainkeel.engine.loader import Loader
from trainkeel.engine.process import choose_device
from trainkeel.engine.run_folder import BEST, best_file
from trainkeel.engine.sampler import in_order
from trainkeel.genome import checks, metrics
from trainkeel.genome.losses import sample_losses
from trainkeel.genome.readers import is_genome_data, open_dataset, windows_of
from trainkeel.genome.strands import ensemble
from trainkeel.genome.windows import Dataset, Tracks, Window, Windows
from trainkeel.genome.writers import open_writer, output_files

log = logging.getLogger("trainkeel")

_BATCH_BASES = 2**18
_FLAGS = ["split", "head", "rc", "shifts", "params"]
_KEYS = ("data.", "loss.", "train.device")


class _Head(NamedTuple):
    """One head of a model, with the way to run it."""

    model: Any
    number: int
    tracks: Tracks
    request: Request

    def run(self, windows: Windows) -> Iterator[tuple[list[Window], Tensor]]:
        request, device = self.request, next(self.model.parameters()).device
        if request.rc and self.tracks.strand_pair is None:
            log.warning("No strand pairs are known, so the tracks count as unstranded.")
        size = max(1, _BATCH_BASES // self.model.config.seq_length)
        batches, self.model.fast = in_order([(range(len(windows)), size)]), True
        with Loader(windows, batches, len(batches), workers=1) as loader:
            for batch in map(loader.__getitem__, range(len(batches))):
                bases = torch.stack([torch.tensor(window.bases) for window in batch]).to(device)
                ways = self.tracks.strand_pair, request.rc, request.shifts or [0]
                outputs = ensemble(self.model, bases, self.number, *ways)
                if not (finite := outputs.isfinite().flatten(1).all(dim=1)).all():
                    place = batch[int(finite.int().argmin())].origin
                    raise InputError(
                        f"the prediction for {place} is not finite. Use another model."
                    )
                yield batch, outputs


def score(loaded: Loaded, paths: Sequence[str], request: Request) -> dict[str, Any]:
    request.allow("seqnn", [*_FLAGS, "out"], _KEYS)
    if paths[1:]:
        raise InputError(f"SeqNN is tested on one data set at a time, but {len(paths)} are given.")
    config, dataset, head = _open(loaded, paths[0], request)
    windows = _split(dataset, config, request)
    total = len(windows) + len(faulty_samples(dataset.findings))
    findings, summary = checks.check_dataset(dataset, windows, None, config.loss.takes_counts)
    _refuse([f for f in findings if f.severity == "error" and f.index is None])
    if not (windows := windows.without(faulty_samples(findings))):
        raise InputError(f"no window can be tested.\n{render(findings)}")
    log.info("\n".join(filter(None, [summary.replace("training", "tested  "), render(findings)])))
    if len(windows) < total:
        log.warning("%d of %d samples have errors, and are left out.", total - len(windows), total)

    loss, sums = 0.0, torch.zeros(())
    for batch, outputs in head.run(windows):
        targets = torch.stack([torch.tensor(window.targets) for window in batch]).to(outputs.device)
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


def predict(loaded: Loaded, sources: Sequence[Any], request: Request) -> dict[str, Any]:
    if len(sources) != 1 or not isinstance(sources[0], str):
        raise InputError("SeqNN predicts for one path: a data folder, a targets table or a FASTA.")
    head, windows = _inputs(loaded, sources[0], request)
    names = [str(windows.interval(i) or windows.origin(i)) for i in range(len(windows))]
    return {"id": names, "prediction": torch.cat([x.cpu() for _, x in head.run(windows)]).numpy()}


def write_predictions(loaded: Loaded, source: str, out: Path, request: Request) -> str:
    head, windows = _inputs(loaded, source, request)
    if out.resolve() == loaded.path.resolve():
        raise InputError(f"--out is the model {out}, which would be lost.")
    with open_writer(out, windows, head.tracks, geometry_of(head.model, head.number)) as write:
        for _, outputs in head.run(windows):
            write(outputs.cpu().numpy())
    first, *others = output_files(out, head.tracks)
    return f"{len(windows):,} windows to {first}" + (
        f" and {len(others)} more files" if others else ""
    )


def _inputs(loaded: Loaded, source: str, request: Request) -> tuple[_Head, Windows]:
    if is_genome_data(source) or Path(source).is_dir():
        request.allow("a data set", _FLAGS, _KEYS)
        config, dataset, head = _open(loaded, source, request)
        windows = _split(dataset, config, request)
        _refuse([finding for finding in dataset.findings if finding.severity == "error"])
    else:
        request.allow("a FASTA", [*_FLAGS[1:], "bed"], ("data.cache", "train.device"))
        config = _config(loaded, request)
        head = _head(loaded, config, request, None)
        windows = windows_of(
            source, request.bed, geometry_of(head.model, head.number), config.data.cache
        )
    if not windows:
        raise InputError(f"{source} has no window to predict for.")
    return head, windows


def _config(loaded: Loaded, request: Request) -> Any:
    if not loaded.model.heads:
        raise InputError(f"{loaded.path} holds only a trunk. Give it a head with train --init.")
    loss = {} if "loss.kind" in request.settings else loaded.settings.get("loss", {})
    return assemble({"model": "seqnn", "loss": loss}, request.settings)


def _open(loaded: Loaded, path: str, request: Request) -> tuple[Any, Dataset, _Head]:
    config = _config(loaded, request)
    dataset = open_dataset(
        path, config.data, geometry_of(loaded.model, _number(loaded, request, None))
    )
    head = _head(loaded, config, request, dataset)
    _refuse(shape_findings(head.model, head.number, dataset))
    return config, dataset, head


def _number(loaded: Loaded, request: Request, dataset: Dataset | None) -> int:
    """--head, or else the only head with the data's number of tracks, or else the first."""
    heads = range(len(loaded.model.heads))
    if request.head is not None and not loaded.settings.get("one_head"):
        return request.head
    fitting = [
        n for n in heads if dataset and loaded.model.output_shape(n)[1] == len(dataset.tracks)
    ]
    if fitting[1:]:
        raise InputError(f"the heads {fitting} all have the data's tracks. Say which with --head.")
    return fitting[0] if fitting else 0


def _head(loaded: Loaded, config: Any, request: Request, dataset: Dataset | None) -> _Head:
    number, stored = _number(loaded, request, dataset), loaded.settings.get("tracks", [])
    count, name = loaded.model.output_shape(number)[1], list(loaded.model.config.heads)[number]
    if stored and number >= len(stored):
        raise InputError(f"head {number} ({name}) of {loaded.path} was given no data to train on.")
    own = loaded.path.with_name(best_file(name))
    if loaded.from_run and loaded.path.name == BEST and own.exists():
        log.info("Head %d (%s) has its own best model, %s.", number, name, own)
        loaded = open_model(own)
    known = Tracks(**stored[number]) if stored else Tracks.unnamed(count)
    tracks = dataset.tracks if dataset else known
    if tracks.strand_pair is None:
        tracks = replace(tracks, strand_pair=known.strand_pair)
    return _Head(loaded.model.to(choose_device(config.train.device)), number, tracks, request)


def _split(dataset: Dataset, config: Any, request: Request) -> Windows:
    """`train`, `valid` and `test` also stand for the folds that have those roles."""
    name = request.split or "test"
    roles = (
        {} if name in dataset.splits else config.data.resolve(dataset.name).roles(dataset.splits)
    )
    return dataset.split(roles.get(name) or name)


def _refuse(errors: list[Finding]) -> None:
    if errors:
        raise InputError(f"the data has errors.\n{render(errors)}")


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
