"""Telling from a file's start what kind of file it is."""

import os
import re
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import Literal, NamedTuple

from trainkeel.base.documents import MAX_BYTES
from trainkeel.base.limits import READ_ERRORS, unpacked
from trainkeel.base.text import read_start

#: `tracks` is a Baskerville folder or a targets table. The others are tables of structures.
FileKind = Literal["config", "tracks", "json", "csv", "workbook", "parquet", "pickle"]
TABLES: tuple[FileKind, ...] = ("json", "csv", "workbook", "parquet", "pickle")
#: The file that marks a Baskerville folder, and the columns of its targets table.
STATISTICS = "statistics.json"
TRACK_COLUMNS = "identifier file clip clip_soft scale sum_stat strand_pair description".split()  # noqa: SIM905

_TABLE_SUFFIXES: dict[str, FileKind] = {
    ".csv": "csv",
    ".tsv": "csv",
    ".jsonl": "json",
    ".ndjson": "json",
    ".parquet": "parquet",
    ".pkl": "pickle",
    ".pickle": "pickle",
    **dict.fromkeys((".xlsx", ".xlsm", ".xlsb", ".xls", ".ods"), "workbook"),
}
_MAGIC: dict[bytes, FileKind] = {
    rb"\x80[\x02-\x05]": "pickle",
    rb"PAR1\x15": "parquet",
    rb"(?s)PK\x03\x04.*xl/(workbook|worksheets|_rels)": "workbook",
}
_JSON = re.compile(r'\s*(\{\s*["}]|\[\s*([\[\]{"]|null))')
_ASE_JSON = re.compile(
    r'\s*\{\s*"(\d+|ids|nextid)"\s*:.*?"(ctime|unique_id|__ndarray__|ids|nextid)"\s*:', re.S
)
#: What a table has and a config has not: sites, pandas' columns, or a line of coordinates.
_TABLE = re.compile(r'"sites"\s*:|"columns"\s*:\s*\[|\.\d+ +-?\d+\.\d+ *(\\r)?\\n|_cell_length_a')
#: The sections of our configs. `_SECTION` adds those that mark an upstream program's.
_SECTIONS = "model|data|loss|check|train|optimizer|schedule|guard|checkpoint|log"
_UPSTREAM = "training|learning_rate|train_file"
_SECTION = re.compile(rf"""^\s*["']?({_SECTIONS}|{_UPSTREAM})["']?\s*:""", re.MULTILINE)
#: The header of a targets table has to be among this many first lines.
_HEADER_WITHIN = 20


class Header(NamedTuple):
    """The header of a targets table, and the number of lines before it."""

    skipped: int
    separator: str
    columns: list[str]


def file_kind(path: str | Path, among: Collection[FileKind]) -> FileKind | None:
    """Tell which of some kinds a file or folder is, or return None if it is none of them.

    The caller names the kinds that it can use, because a file may pass for two. A targets table
    may be a CSV file, and a short table of file names in JSON looks like a config.
    """
    path = Path(path)
    if not os.path.isfile(path):  # noqa: PTH113 (unlike Path's, this never raises)
        return "tracks" if "tracks" in among and _is_tracks_folder(path) else None
    start = read_start(path, 2**16)
    table = _table_format(path, start)
    if "config" in among and _is_config(path, start[: 2**14], table):
        return "config"
    if "tracks" in among and table in (None, "csv") and _is_targets_table(path, start[: 2**14]):
        return "tracks"
    return table if table in among else None


def plain_suffix(path: Path) -> str:
    """Give a file's suffix in lower case, ignoring that of any compression."""
    return Path(re.sub(r"(?<=[^.])\.(gz|bz2|xz)$", "", path.name)).suffix.lower()


def find_header(text: str) -> Header | None:
    """Find a targets table's header near the start of a text, and put its names in lower case."""
    for skipped, line in enumerate(text.split("\n", _HEADER_WITHIN)[:_HEADER_WITHIN]):
        for separator in "\t;,|":
            cells = (cell.strip().strip('"').strip() for cell in line.split(separator))
            names = [re.sub(r"[ -]", "_", cell.lower()) for cell in cells]
            if "identifier" in names or len(set(names) & set(TRACK_COLUMNS)) >= 2:
                return Header(skipped, separator, names)
    return None


def has_zarr_examples(folder: Path) -> bool:
    """Tell whether a folder holds windows as the PyTorch version of Baskerville writes them."""
    with suppress(OSError, ValueError):
        return any(folder.glob("examples/*.zarr"))
    return False


def _table_format(path: Path, start: str) -> FileKind | None:
    suffix = plain_suffix(path)
    if _JSON.match(start):
        is_ase = _ASE_JSON.match(start) and '"sites"' not in start
        return None if is_ase or suffix in (".cjson", ".nomad-json") else "json"
    # Whoever goes on to read a damaged file says what is wrong with it.
    with suppress(*READ_ERRORS), unpacked(path) as file:
        for magic, kind in _MAGIC.items():
            if re.match(magic, file.peek()):
                return kind
    return _TABLE_SUFFIXES.get(suffix)


def _is_config(path: Path, start: str, table: FileKind | None) -> bool:
    if re.search(r'"(cell|numbers|positions)"\s*:', start):  # ASE's JSON
        return False
    if table not in (None, "json", "csv"):  # a binary file may hold any text
        return False
    if table == "json":
        text = read_start(path, MAX_BYTES + 1)  # no config is longer
        has_rows = re.match(r"\s*(\[|\{.*\}[ \t\r]*\n\s*\{)", text)  # a list, or JSON Lines
        if len(text) > MAX_BYTES or has_rows or _TABLE.search(text):
            return False
    opens_json = start.lstrip().startswith(("{", "//", "/*"))
    return opens_json or bool(_SECTION.search(start)) or path.suffix.lower() in (".yaml", ".yml")


def _is_tracks_folder(path: Path) -> bool:
    if os.path.isfile(path / STATISTICS):  # noqa: PTH113
        return '"atomic_energies"' not in read_start(path / STATISTICS, 2**16)  # that is MACE's
    return os.path.isdir(path / "tfrecords") or has_zarr_examples(path)  # noqa: PTH112


def _is_targets_table(path: Path, start: str) -> bool:
    # A table of structures may have an identifier and a file as well.
    return (header := find_header(start)) is not None and (
        not {"sum_stat", "strand_pair", "clip", "clip_soft"}.isdisjoint(header.columns)
        or (header.separator == "\t" and header.columns[:2] == ["", "identifier"])
        or (path.parent / STATISTICS).exists()
        or any(suffix in start.lower() for suffix in (".bw", ".bigwig"))
    )
