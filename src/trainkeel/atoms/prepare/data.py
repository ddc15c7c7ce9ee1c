"""A run's checked structures, on the main rank and on the others."""

import json
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import cast

from trainkeel.atoms import checks, matching
from trainkeel.atoms.config import LossConfig
from trainkeel.atoms.neighbours import NeighbourCache
from trainkeel.atoms.prepare.finetune import FineTune
from trainkeel.atoms.prepare.labels import read_labelled
from trainkeel.atoms.prepare.levels import initial_model
from trainkeel.atoms.prepare.record import UNTRAINED, with_parts
from trainkeel.atoms.prepare.selection import Selection
from trainkeel.atoms.prepare.tasks import build_model, task_for
from trainkeel.atoms.readers import ReadResult, Table
from trainkeel.atoms.run_config import AtomsConfig
from trainkeel.atoms.splits.files import Parts, format_split
from trainkeel.atoms.training.replay import Replay
from trainkeel.atoms.training.task import AtomsTask, Split
from trainkeel.base.errors import InputError
from trainkeel.base.findings import Finding
from trainkeel.base.record import Record
from trainkeel.base.settings import Tree
from trainkeel.engine.run_folder import PARTS, REPLAY
from trainkeel.registry import catalog
from trainkeel.registry.domain import PreparedData, Resumed, Tables


@dataclass(frozen=True)
class Broadcast:
    """What the main rank sends to the others, so that they can do without the check."""

    #: As plain data, since a message between ranks can name no class of a plug-in.
    model: Tree
    loss: LossConfig
    type_map: list[str] | None
    letters: list[str]
    masks: tuple[list[Finding], list[Finding]]
    #: The main rank's names for the files, whose paths may differ on another node.
    files: list[str]
    checksums: list[int]
    replay: str


@dataclass
class PreparedStructures(PreparedData):
    """Checked and split structures, from which a task with its model can be built."""

    config: AtomsConfig
    selection: Selection
    neighbours: NeighbourCache
    #: The findings that mask labels of the training and of the validation frames.
    masks: tuple[list[Finding], list[Finding]]
    #: None on the other ranks, which get their weights from the main rank.
    record: Record | None = None
    #: What the model knew before this run.
    inherited: Record = UNTRAINED
    #: One for each level of theory, if the run starts from a model.
    fine_tunes: Sequence[FineTune] = ()
    replay: Replay = field(default_factory=Replay)
    #: The split before the check left any sample out, if its file has yet to be written.
    parts: Parts | None = None

    def require_folds(self, count: int) -> None:
        seen = matching.parts_in(self.inherited, test := self.selection.frames("test"))
        if sum(len(seen.get(part, ())) for part in ("train", "valid")) >= len(test):
            raise InputError(
                "this fold has nothing to test on, as the starting model has trained on its "
                "samples. Cross-validate on new data, or without --init."
            )

    def for_other_ranks(self) -> Broadcast:
        config, results = self.config, self.selection.results
        return Broadcast(
            config.model.model_dump(mode="json"),
            config.loss,
            config.data.type_map,
            self.selection.letters(),
            self.masks,
            [file for result in results for file in result.files],
            _checksums(results),
            self.replay.text(),
        )

    def task(self) -> AtomsTask:
        config, seed = self.config, self.config.train.seed
        train, valid = self._split("train", self.masks[0]), self._split("valid", self.masks[1])
        if self.record is None:
            model = build_model(config.model, seed)
        else:
            model = initial_model(config, train.frames, self.neighbours, self.fine_tunes)
            model.record_ranges(train.frames + self.replay.train, self.neighbours)
            model.record = with_parts(self.record, self.selection, self.replay, self.inherited)
        held_out = valid if valid.frames else None
        sections = config.loss, config.data
        return task_for(model, train, held_out, self.neighbours, *sections, self.replay)

    def files(self) -> dict[str, str]:
        files = {}
        if self.fine_tunes and self.config.data.replay.files:
            files[REPLAY] = self.replay.text()
        if self.parts is not None:
            data, letters = self.selection.results[0].structures, self.selection.letters()
            files[PARTS] = format_split(data, self.parts, letters)
        return files

    def _split(self, part: str, masks: Sequence[Finding]) -> Split:
        systems = self.selection.results[-1 if part == "valid" else 0].files
        return Split(checks.masked(self.selection.frames(part), masks), systems)


def follow(
    config: AtomsConfig, tables: Tables, resumed: Resumed | None, sent: Broadcast
) -> PreparedStructures:
    """Read the data on another rank, and take from the main rank what its check decided."""
    model = catalog.lookup(config.model.name).config.model_validate(sent.model)
    config = config.with_sections(model, loss=sent.loss).with_data(type_map=sent.type_map)
    results, neighbours = read_all(config, tables)
    selection = Selection.from_letters(results, sent.letters)
    if selection is None or _checksums(results) != sent.checksums:
        raise InputError("the data differs from that of rank 0. Give every node the same files.")
    names = (file for result in results for file in result.files)
    local: dict[str | None, str] = dict(zip(sent.files, names, strict=True))
    train, valid = ([replace(f, file=local.get(f.file)) for f in masks] for masks in sent.masks)
    total = sum(result.total for result in results)
    prepared = PreparedStructures(
        config, [], [], total, False, selection, neighbours, (train, valid)
    )
    return replace(prepared, replay=Replay.of(json.loads(sent.replay)))


def read_all(config: AtomsConfig, tables: Tables) -> tuple[list[ReadResult], NeighbourCache]:
    """Read `data.train` and any `data.valid`, and build the neighbour lists of a large set."""
    sources = cast(Mapping[str, Table], tables)
    given = filter(None, [config.data.train, config.data.valid])
    results = [read_labelled([sources.get(n, n) for n in names], config) for names in given]
    neighbours = NeighbourCache(config.model.reach)
    for result in results:
        neighbours.store(result.structures)
    return results, neighbours


def _checksums(results: Sequence[ReadResult]) -> list[int]:
    sets = [result.structures for result in results]
    return [zlib.crc32(array.tobytes()) for s in sets for array in (s.sizes, s.energy, s.targets)]
