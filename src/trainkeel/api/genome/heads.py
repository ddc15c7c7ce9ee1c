"""For `test` and `predict`: which head is meant, its data, and running it."""

import logging
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from trainkeel.api.genome.shapes import geometry_of, shape_findings, trained_tracks
from trainkeel.api.models import Loaded, open_model
from trainkeel.api.requests import Request
from trainkeel.api.sections import GenomeConfig
from trainkeel.base import formats
from trainkeel.base.errors import InputError
from trainkeel.base.findings import refuse
from trainkeel.base.settings import parse
from trainkeel.engine.loader import Loader
from trainkeel.engine.process import choose_device
from trainkeel.engine.run_folder import best_file
from trainkeel.engine.sampler import in_order
from trainkeel.genome.codes import CODES
from trainkeel.genome.data_config import GenomeDataConfig, SourceConfig
from trainkeel.genome.readers import open_dataset
from trainkeel.genome.seqnn.model import SeqNN
from trainkeel.genome.strands import ensemble
from trainkeel.genome.task import stacked
from trainkeel.genome.windows import Dataset, Tracks, Window, Windows

log = logging.getLogger("trainkeel")

_BATCH_BASES = 2**18
_SPLIT_KEYS = ("fold", "cross", "train_split", "valid_split")


class Head(NamedTuple):
    """One head of a model, with the way to run it."""

    model: SeqNN
    number: int
    #: Those that are given out.
    tracks: Tracks
    strand_pair: tuple[int, ...] | None
    request: Request
    #: The only outputs that are wanted, if a table has chosen some tracks.
    columns: list[int] | None = None

    def run(self, windows: Windows) -> Iterator[tuple[list[Window], Tensor]]:
        model, pairs, rc = self.model, self.strand_pair, self.request.rc
        shifts, length = self.request.shifts or [0], model.config.seq_length
        if (most := max(shifts, key=abs)) not in range(1 - length, length):
            raise InputError(f"--shifts has {most}, but a window has only {length:,} bases.")
        if rc and pairs is None:
            log.warning("No strand pairs are known, so the tracks count as unstranded.")
        batches = in_order([(range(len(windows)), max(1, _BATCH_BASES // length))])
        device, model.fast = next(model.parameters()).device, True
        with Loader(windows, batches, len(batches), workers=1) as loader:
            for batch in map(loader.__getitem__, range(len(batches))):
                bases = stacked(window.bases for window in batch).to(device)
                outputs = ensemble(model, bases, self.number, pairs, rc, shifts)
                if not (finite := outputs.isfinite().flatten(1).all(dim=1)).all():
                    at = batch[int(finite.int().argmin())].origin
                    raise InputError(f"the prediction for {at} is not finite. Use another model.")
                yield batch, outputs if self.columns is None else outputs[..., self.columns]


def head_of(loaded: Loaded, config: GenomeConfig, request: Request, data: Tracks | None) -> Head:
    number = _number(loaded, request, data)
    name, known = list(loaded.model.config.heads)[number], trained_tracks(loaded)[number]
    if loaded.from_run and (own := loaded.path.with_name(best_file(name))).exists():
        loaded = open_model(own)
    if loaded.model.heads[1:]:
        log.info("Using head %d (%s) of %s.", number, name, loaded.path)
    tracks = data or known
    if len(tracks) == len(known) and not tracks.may_be(known):
        at = next(i for i, n in enumerate(known.identifiers) if n != tracks.identifiers[i])
        text = "The head %s was trained on %s, where the data has %s."
        log.warning(text, name, known.label(at), tracks.label(at))
    model = loaded.model.to(choose_device(config.train.device))
    return Head(model, number, tracks, tracks.strand_pair or known.strand_pair, request)


def _number(loaded: Loaded, request: Request, data: Tracks | None) -> int:
    """--head, or else the only head that suits the data's tracks, or else the first."""
    known = trained_tracks(loaded)
    if request.head is not None and not loaded.settings.get("one_head"):
        loaded.model.output_shape(request.head)  # refuses one that the model lacks
        if request.head >= len(known):
            raise InputError(f"head {request.head} of {loaded.path} was given no data to train on.")
        return request.head
    as_wide = [n for n, tracks in enumerate(known) if data and len(tracks) == len(data)]
    fitting = [n for n in as_wide if data and known[n].may_be(data)] or as_wide or [0]
    if fitting[1:]:
        choices = " and ".join(map(str, fitting))
        raise InputError(f"the heads {choices} suit the data's tracks. Say which with --head.")
    return fitting[0]


def open_split(
    loaded: Loaded, config: GenomeConfig, path: str, request: Request
) -> tuple[Head, Dataset, str, Windows]:
    """The split's name, too. `train`, `valid` and `test` also stand for folds in those roles."""

    def opened(number: int) -> tuple[SourceConfig, Dataset]:
        source = _source(loaded, config.data, path, number)
        return source, open_dataset(source, config.data, geometry_of(loaded.model, number))

    source, dataset = opened(guess := _number(loaded, request, None))
    head = head_of(loaded, config, request, _whole(loaded, dataset, request).tracks)
    if head.number != guess:
        source, dataset = opened(head.number)
    whole = _whole(loaded, dataset, request)
    refuse(shape_findings(head.model, head.number, whole), CODES)
    if whole is not dataset:
        places = {index: place for place, index in enumerate(whole.tracks.index)}
        head = head._replace(
            tracks=dataset.tracks, columns=[places[i] for i in dataset.tracks.index]
        )
    names = [name := request.split or "test"]
    if name not in dataset.splits:
        names = config.data.resolve(source).roles(dataset.splits).get(name) or names
    return head, dataset, ", ".join(names), dataset.split(names)


def _whole(loaded: Loaded, dataset: Dataset, request: Request) -> Dataset:
    """With all of its folder's tracks, if it has only some, and no head was trained on those."""
    known = trained_tracks(loaded)
    if request.head is not None and not loaded.settings.get("one_head"):
        known = known[request.head : request.head + 1]
    if dataset.all_tracks and not any(tracks.may_be(dataset.tracks) for tracks in known):
        return replace(dataset, tracks=dataset.all_tracks)
    return dataset


def _source(loaded: Loaded, given: GenomeDataConfig, path: str, head: int) -> SourceConfig:
    """Read and split as in training, or the default fold could be one that was trained on."""
    keys: dict[str, Any] = dict(enumerate(loaded.settings.get("data", []))).get(head, {})
    run = data_of_run(loaded)
    for source in map(run.resolve, [*run.train, *run.train[head : head + 1]]):  # its own wins
        if Path(source.path).resolve() == Path(path).resolve():
            keys = keys | {"fasta": source.fasta, "intervals": source.intervals}
    if Path(path).is_dir() or not (given.fasta or keys.get("fasta")):
        keys = {key: value for key, value in keys.items() if key in _SPLIT_KEYS}
    keys = {k: v for k, v in keys.items() if v is not None and k not in given.model_fields_set}
    if keys:
        log.info("As in training: %s.", ", ".join(f"data.{k} is {v}" for k, v in keys.items()))
    return parse(SourceConfig, keys | {"path": path}, str(loaded.path))


def data_of_run(loaded: Loaded) -> GenomeDataConfig:
    """A model file holds no paths, but its run's config does."""
    with suppress(InputError):
        if loaded.from_run:
            section = formats.read_settings(loaded.path.with_name("config.yaml")).get("data")
            return parse(GenomeDataConfig, section, "data")
    return GenomeDataConfig()
