"""A run that is on disk, with all that an audit can learn from its folder."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from os.path import commonprefix
from pathlib import Path, PurePath
from typing import Generic, TypeVar

from trainkeel.base import formats
from trainkeel.base.errors import InputError
from trainkeel.base.settings import Tree
from trainkeel.engine.audit import CERTAIN, Suspect
from trainkeel.engine.checkpoints import Checkpoints
from trainkeel.guard.incidents import read_incidents
from trainkeel.guard.messages import headline
from trainkeel.guard.samples import SampleRecord
from trainkeel.registry.model import Model
from trainkeel.registry.sections import Config

C = TypeVar("C", bound=Config)
M = TypeVar("M", bound=Model)


@dataclass
class StoredRun(Generic[C, M]):
    """A run's folder, its settings with the present paths of its data, and its best model."""

    folder: Path
    config: C
    model: M

    @cached_property
    def _checkpoint(self) -> Tree:
        """The newest checkpoint, or nothing if the user has removed them."""
        with suppress(InputError):
            return Checkpoints(self.folder / "checkpoints", self.config.checkpoint).newest() or {}
        return {}

    @property
    def has_checkpoint(self) -> bool:
        return bool(self._checkpoint)

    def had_files(self, checksums: Mapping[str, str]) -> bool:
        """Tell whether the run read these files, under any names. Version 1 cannot deny it."""
        before = self._checkpoint.get("identity", {}).get("checksums")
        return not before or list(before.values()) == list(checksums.values())

    def sample_record(self) -> SampleRecord:
        """Give the guard's record of each training sample. A released run's is empty."""
        record = SampleRecord()
        if self._checkpoint:
            record.load_state_dict(formats.read_guard_state(self._checkpoint["guard"])["samples"])
        return record

    def quarantined(self, files: Sequence[str]) -> Iterator[Suspect]:
        """Yield the samples that the guard set aside, under the present names of their `files`."""
        for _, incident in read_incidents(self.folder) if self._has_incidents() else ():
            for origin in incident.samples if incident.action == "quarantine" else ():
                file = origin.file and _same_file(origin.file, files)
                yield Suspect(file, origin.index, CERTAIN, headline(incident), "guard")

    def _has_incidents(self) -> bool:
        return (self.folder / "incidents").is_dir()


def _same_file(name: str, files: Sequence[str]) -> str:
    """Find a file by the end of its path, as a run names it from its own working directory."""
    end = PurePath(name).parts[::-1]
    shared = {file: len(commonprefix([end, PurePath(file).parts[::-1]])) for file in files}  # noqa: RUF071
    best = max(shared, key=shared.__getitem__, default=name)
    return best if shared.get(best) or len(files) == 1 else name
