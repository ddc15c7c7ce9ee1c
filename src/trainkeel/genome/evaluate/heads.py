"""What `test` and `predict` share: choosing a head, opening its data, and running it."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from copy import deepcopy
from pathlib import Path
from typing import NamedTuple, cast

import torch
from torch import Tensor

from trainkeel.base import formats
from trainkeel.base.console import log
from trainkeel.base.devices import choose_device
from trainkeel.base.errors import InputError
from trainkeel.base.findings import Finding, refuse, render, require_allowable
from trainkeel.base.record import Record
from trainkeel.base.settings import parse
from trainkeel.base.words import listing
from trainkeel.engine.loader import Loader
from trainkeel.engine.run_folder import best_file
from trainkeel.engine.sampler import in_order
from trainkeel.genome.checks.dataset import check_shapes
from trainkeel.genome.checks.strands import check_strands
from trainkeel.genome.codes import CODES, apply_allowed, finding
from trainkeel.genome.config import GenomeConfig
from trainkeel.genome.data_config import GenomeDataConfig, SourceConfig, folds_of
from trainkeel.genome.matching import Match, match_tracks
from trainkeel.genome.model import TrackModel
from trainkeel.genome.prepare.inheritance import open_source
from trainkeel.genome.readers import read_tracks
from trainkeel.genome.readers.table import Table, read_table
from trainkeel.genome.strands import Strands
from trainkeel.genome.task import stacked
from trainkeel.genome.tracks import Tracks, transform_changes
from trainkeel.genome.windows import Dataset, Geometry, Window, Windows
from trainkeel.registry.domain import Request
from trainkeel.registry.merge import assemble
from trainkeel.registry.model import Loaded
from trainkeel.registry.models import open_model
from trainkeel.registry.paths import PATH_KEYS, fetched, local

#: The flags and the settings that apply to any input of `test` and `predict`.
FLAGS = ("head", "rc", "shifts", "params")
KEYS = ("train.device", "check.allow")
_BATCH_BASES = 2**18


class Head(NamedTuple):
    """One head of a model, with the options to run it with."""

    model: TrackModel
    number: int
    #: The tracks that `run` gives.
    tracks: Tracks
    #: The strand pairs of all the head's outputs.
    strand_pair: tuple[int, ...] | None
    request: Request
    #: The output for each of `tracks`, or None if they are all the outputs in order.
    columns: list[int] | None = None
    #: Maps the outputs to what `run` gives.
    finish: Callable[[Tensor], Tensor] = torch.nn.Identity()

    @property
    def geometry(self) -> Geometry:
        return self.model.geometry(self.number)

    @property
    def device(self) -> torch.device:
        return next(self.model.parameters()).device

    @property
    def shifts(self) -> Sequence[int]:
        shifts, length = self.request.shifts or [0], self.model.config.seq_length
        if abs(largest := max(shifts, key=abs)) >= length:
            raise InputError(f"--shifts has {largest}, but a window has only {length:,} bases.")
        return shifts

    @property
    def old_transform(self) -> bool | None:
        """Whether its targets were made as for the Borzoi paper, if the model knows that."""
        recorded = self.model.record.data
        return recorded[self.number].get("old_transform") if self.number < len(recorded) else None

    def strands(self) -> Strands:
        """Prepare to compute its `tracks`, and no others."""
        self.model.fast = True
        return Strands(self.model, self.number, self.columns, self.strand_pair, self.request.rc)

    @torch.no_grad()
    def run(self, windows: Windows) -> Iterator[tuple[list[Window], Tensor]]:
        """Yield each batch of windows with its predictions, which are (batch, bins, tracks)."""
        predict, shifts = self.strands(), self.shifts
        size = max(1, _BATCH_BASES // self.model.config.seq_length)
        batches = in_order([(range(len(windows)), size)])
        with Loader(windows, batches.__getitem__, len(batches), workers=1) as loader:
            for batch in map(loader.__getitem__, range(len(batches))):
                outputs = predict(stacked(w.bases for w in batch).to(self.device), shifts)
                finite = outputs.isfinite().flatten(1).all(dim=1)
                if not finite.all():
                    at = batch[int(finite.int().argmin())].origin
                    raise InputError(f"the prediction for {at} is not finite. Use another model.")
                yield batch, self.finish(outputs)


class Split(NamedTuple):
    """The windows of a data set that a command is about, and the head for them."""

    head: Head
    dataset: Dataset
    #: The names of the splits that the windows are from.
    names: list[str]
    windows: Windows
    #: The positions, among the data's tracks, of those that the head gives.
    columns: list[int]
    #: Whether `--split` has asked for windows that were trained on.
    is_training: bool


def evaluation_config(loaded: Loaded[TrackModel], request: Request) -> GenomeConfig:
    """Assemble a config with the model's loss, and with its run's cache if that is still there."""
    if not loaded.model.heads:
        raise InputError(f"{loaded.path} holds only a trunk. Give it a head with train --init.")
    loss, cache = dict(loaded.model.record.loss), _run_data_config(loaded).cache
    data = {"cache": cache} if cache and Path(cache).is_dir() else {}
    config = assemble(
        {"model": loaded.model.config.name, "data": data}, request.settings, defaults={"loss": loss}
    )
    config = fetched(config)
    assert isinstance(config, GenomeConfig)
    require_allowable(config.check.allow, CODES)
    return config


def choose_head(loaded: Loaded[TrackModel], config: GenomeConfig, request: Request) -> Head:
    """Choose the head for bases that come with no targets, and the tracks of any `--targets`.

    That is `--head`, or else the head that has the table's tracks, or else the first.
    """
    number, findings, columns = _requested_head(loaded, request) or 0, [], None
    tracks = learnt = loaded.model.trained_tracks()[number]
    if request.targets:
        table = read_table(Path(local(request.targets)))
        findings += table.findings
        match = _best_match(loaded, config, request, table.tracks, None)
        if not (match.learnt.named and table.tracks.named):
            match = _by_index(table, number, learnt, request.targets)
        findings += match.check_unknown(loaded.model.config.head_names[match.head], request.targets)
        findings += match.check_strand_pairs(request.targets) if request.rc else []
        if request.untransform and (changed := match.changed_transforms()):
            findings.append(_transform_differs(changed, request.targets))
        number, tracks, learnt = match.head, match.completed(), match.head_tracks()
        report_findings(findings, config)
        tracks, columns = tracks.selected(list(match.found)), list(match.found.values())
    findings = _check_strands(loaded, learnt, request) + _check_trained(loaded, tracks)
    report_findings(findings, config)
    model = _model_for_head(loaded, config, number)
    return Head(model, number, tracks, learnt.strand_pair, request, columns)


def _by_index(table: Table, head: int, learnt: Tracks, file: str) -> Match:
    """Match the rows of a table to outputs that have no names, as Baskerville does."""
    given, count = table.tracks, len(learnt)
    if max(given.index) < count and (table.has_index or len(given) == count):
        return Match(head, learnt, given, given.index, by_name=False)
    if len(given) == count:  # the rows of a second head go on from those of the first
        return Match(head, learnt, given, range(count), by_name=False)
    raise InputError(
        f"{file} lists {len(given):,} tracks, and the head has {count:,} with no names. Give each "
        f"row its output's number, from 0 to {count - 1}, in the first column."
    )


def open_split(
    loaded: Loaded[TrackModel], config: GenomeConfig, path: str, request: Request, for_score: bool
) -> Split:
    """Match a data set to the model's record, and open the split that `--split` names.

    `train`, `valid` and `test` also stand for folds in those roles. Data that has no part for
    testing is taken whole by default, if the model can tell which windows it was trained on.
    """
    run = _run_data_config(loaded)
    in_run = (s for s in run.sources if Path(s.path).resolve() == Path(path).resolve())
    source = _with_genome(path, config.data, run, next(in_run, None))
    given, folder = read_tracks(source, config.data)
    match = _best_match(loaded, config, request, given, folder)
    if not (folder or source.fasta or config.data.fasta) and match.head < len(run.train):
        source = _with_genome(path, config.data, run, run.sources[match.head])
    model = _model_for_head(loaded, config, match.head)
    geometry = model.geometry(match.head)
    allowed = config.check.allow
    dataset, source, _ = open_source(source, config.data, geometry, model.record, match, allowed)

    learnt = match.head_tracks()
    findings = match.check_unknown(model.config.head_names[match.head], path)
    n_tracks = len(dataset.tracks) if match.found else model.output_shape(match.head)[1]
    findings += check_shapes(dataset, geometry, n_tracks)
    findings += _check_strands(loaded, learnt, request)
    findings += _check_trained(loaded, learnt.only(list(match.found.values())))
    if request.rc or not match.by_name:
        findings += match.check_strand_pairs(path)
    if for_score and (changed := match.changed_transforms()):
        findings.append(_transform_differs(changed, path))
    report_findings(findings, config)

    columns, outputs = list(match.found), list(match.found.values())
    is_in_order = outputs == list(range(len(learnt)))
    if match.by_name and not is_in_order:
        log.info("The tracks of %s are matched to the head's by identifier.", path)
    tracks = match.completed().selected(columns) if not for_score else dataset.tracks.only(columns)
    if for_score and not tracks.counted:
        raise InputError(f"{path} gives the weight 0 to every track that the model knows.")
    chosen = None if is_in_order else outputs
    head = Head(model, match.head, tracks, learnt.strand_pair, request, chosen)
    names, is_training = _split_names(source, dataset, request.split, model.record)
    return Split(head, dataset, names, dataset.split(names), columns, is_training)


def require_alike(chosen: Sequence[Head]) -> None:
    """Refuse to average heads whose outputs do not stand for the same."""
    first = chosen[0]
    for number, other in enumerate(chosen[1:], start=2):
        pair = f"models 1 and {number}"
        if other.geometry != first.geometry:
            raise InputError(f"{pair} differ in their windows or bins. Give models that agree.")
        if other.tracks.identifiers != first.tracks.identifiers:
            raise InputError(f"{pair} differ in their tracks. Give models that agree.")
        if change := next(_transform_changes(first, other), None):
            raise InputError(
                f"{pair} learnt their targets on other scales: model {number} has {change}. "
                "Give models that agree."
            )


def _transform_changes(first: Head, other: Head) -> Iterator[str]:
    if {first.old_transform, other.old_transform} == {False, True}:
        yield f"data.old_transform {other.old_transform}"
    for i in range(len(first.tracks)):
        for change in transform_changes(first.tracks.transform(i), other.tracks.transform(i)):
            yield f"{change}, for {other.tracks.label(i)}"


def report_findings(findings: list[Finding], config: GenomeConfig) -> None:
    """Refuse any error that `--allow` does not override, and show the rest."""
    findings = apply_allowed(findings, config.check.allow)
    refuse([found for found in findings if found.severity == "error"], CODES)
    if findings:
        log.info(render(findings))


def _transform_differs(changes: str, path: str) -> Finding:
    message = f"{changes}. Give the values that the model learnt, or leave those columns out."
    return finding("transform-differs", message, path)


def _split_names(
    source: SourceConfig, dataset: Dataset, asked: str | None, record: Record
) -> tuple[list[str], bool]:
    """Name the splits that are meant, and tell whether `--split` asked for training data."""
    # One or two folds are too few to have roles, but each can be named.
    has_roles = source.fold is not None or len(folds_of(dataset.splits)) not in (1, 2)
    roles = source.roles(dataset.splits) if has_roles else {}
    if asked is None:
        return roles.get("test") or list(dataset.splits if record.samples else ["test"]), False
    names = [asked] if asked in dataset.splits else roles.get(asked) or [asked]
    return names, set(names) <= set(roles.get("train", ()))


def _check_strands(loaded: Loaded[TrackModel], tracks: Tracks, request: Request) -> list[Finding]:
    if not request.rc or "strand-pair-unknown" in loaded.model.record.allowed:
        return []
    if tracks.strands_unknown:
        log.info("No strand pairs are known, so --rc takes every track as unstranded.")
    return check_strands(tracks, str(loaded.path), {})


def _check_trained(loaded: Loaded[TrackModel], tracks: Tracks) -> list[Finding]:
    if not (
        idle := [tracks.label(i) for i, weight in enumerate(tracks.weights or ()) if not weight]
    ):
        return []
    message = f"{listing(idle)} had the weight 0 in training, so do not rely on that output."
    return [finding("track-untrained", message, str(loaded.path))]


def _requested_head(loaded: Loaded[TrackModel], request: Request) -> int | None:
    """Check `--head`. With upstream weights it has already chosen the only head that is loaded."""
    if request.head is None or loaded.is_one_head:
        return None
    loaded.model.output_shape(request.head)  # refuses one that the model lacks
    if request.head >= len(loaded.model.trained_tracks()):
        raise InputError(f"head {request.head} of {loaded.path} was given no data to train on.")
    return request.head


def _best_match(
    loaded: Loaded[TrackModel],
    config: GenomeConfig,
    request: Request,
    given: Tracks,
    folder: Tracks | None,
) -> Match:
    """Take the match for `--head`, or else for the one head that suits the tracks best."""
    renamed = "track-unknown" in config.check.allow
    matches = match_tracks(loaded.model.trained_tracks(), given, folder, renamed)
    if (number := _requested_head(loaded, request)) is not None:
        return next(match for match in matches if match.head == number)
    best = [match for match in matches if match.found and match.rank == matches[0].rank]
    if len(best) > 1:
        choices = " and ".join(str(match.head) for match in best)
        raise InputError(f"the heads {choices} suit the data's tracks. Say which with --head.")
    return matches[0]


def _model_for_head(loaded: Loaded[TrackModel], config: GenomeConfig, head: int) -> TrackModel:
    """Get the model ready to run. A run folder may have a better one for this head alone."""
    model, path, name = loaded.model, loaded.path, loaded.model.config.head_names[head]
    if not path.name:  # The mode and the device of a caller's model must stay as they are.
        model = deepcopy(model).eval()
    elif loaded.from_run and path.with_name(best_file(name)).exists():
        path = path.with_name(best_file(name))
        model = cast(TrackModel, open_model(path).model)
    if len(model.heads) > 1:
        log.info("Using head %d (%s) of %s.", head, name, path)
    return model.to(choose_device(config.train.device))


def _with_genome(
    path: str, given: GenomeDataConfig, run: GenomeDataConfig, like: SourceConfig | None
) -> SourceConfig:
    """Give a table the FASTA and the BED files of a source of the run, unless the user has any."""
    wanted = {"fasta", "intervals", "summits", "blacklist", "unmappable", "unmappable_clip"}
    keys = run.resolve(like).model_dump(include=wanted, exclude_none=True) if like else {}
    if "intervals" in given.model_fields_set:
        keys.pop("summits", None)
    keys = {k: v for k, v in keys.items() if v is not False and k not in given.model_fields_set}
    if keys:
        log.info("As in training: %s.", ", ".join(f"data.{k} is {v}" for k, v in keys.items()))
    return SourceConfig(
        path=path, **{k: local(v) if k in PATH_KEYS else v for k, v in keys.items()}
    )


def _run_data_config(loaded: Loaded[TrackModel]) -> GenomeDataConfig:
    """Read the `data` section of the model's run, as the model's file holds no paths."""
    with suppress(InputError):
        if loaded.from_run:
            section = formats.read_settings(loaded.path.with_name("config.yaml")).get("data")
            return parse(GenomeDataConfig, section, "data")
    return GenomeDataConfig()
