"""Reading many paths in one pass, and gathering what was found wrong on the way."""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from trainkeel.atoms.config import DataConfig
from trainkeel.atoms.readers.formats import file_format, file_rows
from trainkeel.atoms.readers.log import Fault, ReadLog, brief
from trainkeel.atoms.readers.rows.frames import FrameMaker
from trainkeel.atoms.readers.rows.keys import Row
from trainkeel.atoms.readers.rows.samples import SampleFinder
from trainkeel.atoms.readers.search import find_sources, require_data
from trainkeel.atoms.readers.stores.deepmd import System
from trainkeel.atoms.readers.stores.trees import Source, Tree
from trainkeel.atoms.readers.tables.files import read_table
from trainkeel.atoms.readers.tables.layouts import Table
from trainkeel.atoms.structures import Frame, ReadAs, Structures
from trainkeel.atoms.structures.columns import Columns
from trainkeel.base.errors import InputError
from trainkeel.base.findings import Finding
from trainkeel.base.retries import with_retries
from trainkeel.base.sniffing import TABLES, file_kind
from trainkeel.base.words import counted, listing

_DEFAULT = DataConfig()


@dataclass
class ReadResult:
    """The usable frames of some paths, and what was found in reading them."""

    structures: Structures
    findings: list[Finding]
    #: The number of frames, with those that have errors, and without those outside `data.elements`.
    total: int
    #: Every system or file, in order, even if all its frames were left out.
    files: list[str]
    #: The keys that `energy`, `forces`, `virial` and `targets` were read from. A stress counts as
    #: a virial.
    keys: dict[str, list[str]]
    #: The keys that hold one number, and so could be targets.
    numeric: list[str]
    #: Every key that some row has.
    present: list[str]
    #: Each different `type_map.raw`, in order.
    type_maps: list[list[str]]
    #: The formats: ASE's names, and `deepmd`, `table`, `pymatgen` and `atoms` (in memory).
    formats: list[str]
    #: The inputs such as `charge` and `fparam` that differ between samples, each with two values.
    varying: dict[str, str]

    @classmethod
    def of(cls, columns: Columns, summary: Mapping[str, Any]) -> Self:
        """Combine the frames of a `Reader` with its `summary`."""
        fields = dict(summary)
        return cls(Structures(columns.with_notes(read_as=fields.pop("read_as"))), **fields)


def read(
    paths: Sequence[str | Table],
    config: DataConfig = _DEFAULT,
    type_names: Sequence[str] | None = None,
    *,
    labels: bool = True,
) -> ReadResult:
    """Read every usable frame, in eV and Å, and give a finding for each of the others.

    The values of the labels are left to the check.

    Args:
        type_names: Names for the types of DeePMD-kit systems that have no `type_map.raw`.
        labels: Whether to read labels at all.

    Raises:
        InputError: A path is missing, is unreadable or holds no structure.
    """

    def attempt() -> ReadResult:
        reader = Reader(config, type_names, labels)
        columns = Columns.of(frame for frame, _ in reader.frames(paths))
        return ReadResult.of(columns, reader.summary())

    return with_retries(attempt)


class Reader:
    """Makes one pass over some paths. Its logs are complete once `frames` is exhausted.

    If no `labels` are read, a bad file in a folder or among a pattern's matches is only a finding.
    """

    def __init__(
        self,
        config: DataConfig,
        type_names: Sequence[str] | None,
        labels: bool,
        advance: Callable[[int], None] | None = None,
    ) -> None:
        self._config, self._type_names = config, config.type_map or type_names
        self._advance = advance
        self.findings: list[Finding] = []
        self.logs: list[ReadLog] = []
        self._samples = SampleFinder(config.keys, labels, self.findings)

    def frames(self, paths: Sequence[str | Table]) -> Iterator[tuple[Frame, Row | None]]:
        """Stream the usable frames, each with its row unless it is of a DeePMD-kit system."""
        if not paths:
            raise InputError("No data was given. Name a file, or a folder of DeePMD-kit systems.")
        seen: set[Hashable] = set()
        for given in paths:
            try:
                found = find_sources(str(given), self._config.patterns, self.findings)
                for source in [given] if isinstance(given, Table) else found:
                    log = ReadLog(source.name, self.findings, advance=self._advance)
                    self.logs.append(log)
                    identity = source if isinstance(source, Table) else source.identity
                    if identity in seen:
                        message = "It is named again, so its frames count again."
                        log.add("warning", "repeated-path", message)
                    seen.add(identity)
                    yield from self._read_source(source, log, is_given=source.name == str(given))
            except OSError as error:
                reason = brief(error.strerror or error)
                raise InputError(f"{error.filename or given} cannot be read: {reason}.") from None
            except RecursionError:  # `json` takes deeper lists than `str` or numpy do
                raise InputError(f"{given} has a value nested too deep. Flatten it.") from None
        self._samples.close(has_labels=any(log.keys for log in self.logs))
        self._check_elements()
        self._check_for_nanometres()

    def varying(self) -> dict[str, str]:
        """Give `ReadResult.varying`."""
        return self._samples.conditions.varying()

    def summary(self) -> dict[str, Any]:
        """Give the fields of a `ReadResult` beside its structures, and `Structures.read_as`."""
        logs = self.logs
        keys: dict[str, list[str]] = {}
        for label, key in dict.fromkeys(pair for log in logs for pair in log.keys):
            keys.setdefault("virial" if label == "stress" else label, []).append(key)
        type_maps = [list(names) for names in dict.fromkeys(log.type_map for log in logs) if names]
        return {
            "read_as": ReadAs(
                units=self._config.units.model_dump(mode="json", exclude_defaults=True),
                files={log.file: log.units for log in logs if log.units},
                own_units=[log.file for log in logs if log.has_own_units],
                stresses=[log.file for log in logs if any(k == "stress" for k, _ in log.keys)],
                six_stresses=[log.file for log in logs if log.six_stresses],
                type_maps=type_maps,
            ),
            "type_maps": type_maps,
            "formats": sorted({name for log in logs for name in log.formats}),
            "varying": self.varying(),
            "findings": merge_repeats(self.findings),
            "total": sum(log.count - log.unwanted for log in logs),
            "files": [log.file for log in logs],
            "keys": keys,
            "numeric": self._samples.numeric_keys(),
            "present": list(self._samples.present),
        }

    def _read_source(
        self, source: Source | Table, log: ReadLog, is_given: bool
    ) -> Iterator[tuple[Frame, Row | None]]:
        try:
            if isinstance(source, Tree):
                yield from self._read_system(source, log)
            else:
                yield from self._read_file(source, log)
        except InputError as error:
            if is_given or self._samples.labelled:
                raise
            log.error(Fault("unreadable-file", str(error).removeprefix(f"{log.file}: ")))

    def _read_system(self, tree: Tree, log: ReadLog) -> Iterator[tuple[Frame, None]]:
        try:
            for setting, key in self._samples.required:
                if key not in self._samples.input_keys:
                    message = f"A DeePMD-kit system cannot hold '{key}' (data.keys.{setting})."
                    raise Fault("missing-key", f"{message} Give extxyz or a table.")
            system = System(tree, self._config, self._type_names, log, self._samples)
            for frame in system.frames():
                yield frame, None
        except Fault as fault:
            log.error(fault)

    def _read_file(self, source: Source | Table, log: ReadLog) -> Iterator[tuple[Frame, Row]]:
        config, samples = self._config, self._samples
        if isinstance(source, Source):
            require_data(source)
        if isinstance(source, Table) or file_kind(source.path, TABLES):
            form, rows = "table", read_table(source, config, samples.labelled, log)
        else:
            form = file_format(source.path, source.name)
            rows = file_rows(source.path, form, log, self._type_names)
        return FrameMaker(form, config, log, samples).frames(rows)

    def _check_elements(self) -> None:
        """Say what `data.elements` has passed over, and refuse it if that is everything."""
        if not (unwanted := sum(log.unwanted for log in self.logs)):
            return
        total, elements = sum(log.count for log in self.logs), listing(self._config.elements or ())
        listed = set(self._config.elements or ())
        others = {
            name.lower(): name for log in self.logs for name in log.unwanted_elements - listed
        }
        if misspelt := sorted(name for name in listed if name.lower() in others):
            name = misspelt[0]
            raise InputError(f"data.elements has {name}. Write it as {others[name.lower()]}.")
        if unwanted == total:
            raise InputError(
                f"None of {counted(total, 'frame')} is within data.elements ({elements}). "
                "List every element that a frame may have, spelt as in the data."
            )
        message = f"{unwanted:,} of {total:,} frames have other elements than {elements}"
        message += f" ({listing(sorted(others.values()))})."
        message += " As data.elements asks, they are not read."
        self.findings.append(Finding("other-elements", "warning", message))

    def _check_for_nanometres(self) -> None:
        """Report files in nm. Their cells are too small to be read, so the check sees none."""
        if not (files := [log.file for log in self.logs if log.in_nm > max(1, log.count / 2)]):
            return
        fix: dict[str, object] = {"data.units.length": "nm"}
        if len(files) < len(self.logs):
            given = self._config.units.model_dump(exclude_defaults=True).get("files", {})
            entries = {file: given.get(file, {}) | {"length": "nm"} for file in files}
            fix = {"data.units.files": given | entries}
        message = "The cells have a thousandth of the usual volume, as if the lengths were in nm."
        self.findings.append(Finding("length-units", "error", message, files[0], cure=fix))


def merge_repeats(findings: list[Finding]) -> list[Finding]:
    """Give a warning that holds for many files once, with a count of the other files."""
    alike: dict[Hashable, list[Finding]] = {}
    for f in findings:
        shared = f.severity == "warning" and f.index is None
        alike.setdefault((f.code, f.message) if shared else f, []).append(f)
    merged = []
    for first, *rest in alike.values():
        others = len({f.file for f in rest} - {first.file})
        more = f" The same holds for {others:,} more." if others else ""
        merged.append(replace(first, message=first.message + more) if more else first)
    return merged
