"""What passes between the commands and the code for one kind of data."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

from trainkeel.api.sections import Config
from trainkeel.atoms.readers import as_table
from trainkeel.base.errors import InputError
from trainkeel.base.findings import Finding
from trainkeel.engine.task import Task

#: A path, several paths, or structures in memory.
Data = Any


@dataclass
class Inspection:
    """What the check found, and the config with nothing left to the data."""

    config: Config
    findings: list[Finding]
    summary: list[str]
    #: Samples met, the faulty ones included.
    total: int
    #: Whether leaving the faulty ones out leaves none for training or none for validation.
    exhausted: bool

    def task(self) -> Task:
        """On the data without its faulty samples, with the model ready for step 1."""
        raise NotImplementedError


@dataclass(frozen=True)
class Request:
    """The options of `test` and `predict`."""

    settings: Mapping[str, Any] = field(default_factory=dict)
    split: str | None = None
    head: int | None = None
    rc: bool = False
    shifts: Sequence[int] | None = None
    params: str | None = None
    bed: str | None = None
    #: For the table by sample or by track.
    out: Path | None = None
    overwrite: bool = False

    def allow(self, model: str, flags: Sequence[str], keys: tuple[str, ...]) -> None:
        """Refuse whatever else is given, as it would have no effect."""
        for option in fields(self)[1:]:
            if (
                option.name not in (*flags, "overwrite")
                and getattr(self, option.name) != option.default
            ):
                raise InputError(f"--{option.name} has no effect here, with {model}. Leave it out.")
        for key in self.settings:
            if not key.startswith(keys):
                raise InputError(f"--set {key} has no effect here. Only {', '.join(keys)} do.")


@dataclass(frozen=True)
class Demo:
    """Data with planted accidents, and a short run on it."""

    about: str
    settings: Mapping[str, Any]
    test: str
    accidents: list[str]
    #: A sentence with places for the test's metrics.
    verdict: str


def with_flags(settings: Mapping[str, Any] | None, flags: Mapping[str, Any]) -> dict[str, Any]:
    """The settings, with those arguments over them that are not None."""
    return {**(settings or {}), **{key: flag for key, flag in flags.items() if flag is not None}}


def sources_of(data: Data, name: str) -> list[Any]:
    """Paths, or one table that messages call by this name."""
    paths = [] if data is None else [data] if isinstance(data, str | os.PathLike) else data
    if isinstance(paths, list | tuple) and all(isinstance(p, str | os.PathLike) for p in paths):
        return [os.fspath(path) for path in paths]
    return [as_table(data, name)]


def data_settings(data: Data, valid: Data) -> tuple[dict[str, list[str]], dict[str, Any]]:
    """The settings that name this data, and the tables that some of those names stand for."""
    sources = {"data.train": sources_of(data, "data"), "data.valid": sources_of(valid, "valid")}
    tables = {s.name: s for listed in sources.values() for s in listed if not isinstance(s, str)}
    names = {key: [getattr(s, "name", s) for s in listed] for key, listed in sources.items()}
    return {key: listed for key, listed in names.items() if listed}, tables
