"""Opening a path with the reader that it needs."""

from collections.abc import Collection
from pathlib import Path

from trainkeel.base.console import log
from trainkeel.base.errors import InputError
from trainkeel.base.findings import Finding, render
from trainkeel.base.sniffing import STATISTICS, file_kind
from trainkeel.genome.data_config import FastaKeys, GenomeDataConfig, SourceConfig
from trainkeel.genome.readers import chromosomes, placing
from trainkeel.genome.readers.bed import read_bed
from trainkeel.genome.readers.cache import Cache
from trainkeel.genome.readers.direct import open_direct
from trainkeel.genome.readers.fasta import Genome
from trainkeel.genome.readers.fasta_store import FastaStore
from trainkeel.genome.readers.folder import Folder
from trainkeel.genome.readers.table import read_table
from trainkeel.genome.tracks import Tracks
from trainkeel.genome.windows import Dataset, Geometry, Interval, Windows


def read_tracks(source: SourceConfig, config: GenomeDataConfig) -> tuple[Tracks, Tracks | None]:
    """Read a source's tracks, and all those of its folder if it has one. No window is read."""
    if paths := _folder_of(config.resolve(source)):
        folder = Folder(*paths, Cache(config.cache))
        return folder.tracks, folder.all_tracks
    return read_table(Path(source.path)).tracks, None


def open_dataset(
    source: str | SourceConfig,
    config: GenomeDataConfig,
    geometry: Geometry | None = None,
    completed: Tracks | None = None,
    allowed: Collection[str] = (),
) -> Dataset:
    """Open a Baskerville folder or a targets table.

    Args:
        geometry: The model's windows. A folder has its own, which `check_shapes` compares.
        completed: What `read_tracks` gave, with gaps filled from a model's record.
        allowed: The codes that the user has overridden.
    """
    given = source if isinstance(source, SourceConfig) else SourceConfig(path=source)
    source, cache, path = config.resolve(given), Cache(config.cache), Path(given.path)
    if paths := _folder_of(source):
        _refuse_unused(given, config)
        return Folder(*paths, cache).dataset(completed, allowed)
    if source.fasta is None:
        raise InputError(
            f"{path} is not a Baskerville folder. To read tracks from their own files, give the "
            "targets table as the data and the genome as `--set data.fasta=FILE`."
        )
    if geometry is None:
        raise InputError(
            f"{path} is cut into windows to suit a model. Give the model's config too."
        )
    if source.intervals and source.stride:
        raise InputError("data.stride is for tiling, but data.intervals is given. Keep one.")
    if source.summits and not source.intervals:
        raise InputError("data.summits is for a narrowPeak file. Give that as data.intervals.")
    if source.unmappable_clip is not None and not source.unmappable:
        raise InputError("data.unmappable_clip has no effect without data.unmappable. Give both.")
    return open_direct(source, Path(source.fasta), geometry, cache, completed, allowed)


def _folder_of(source: SourceConfig) -> tuple[Path, Path | None] | None:
    """Find a source's Baskerville folder, if any, and the table that chooses among its tracks."""
    path = Path(source.path)
    if not path.exists():
        raise InputError(f"{path} does not exist. Give a Baskerville folder or a targets table.")
    if path.is_dir():
        return path, None
    if source.fasta is None and file_kind(path, ["tracks"]) and (path.parent / STATISTICS).exists():
        return path.parent, path
    return None


def _refuse_unused(given: SourceConfig, config: GenomeDataConfig) -> None:
    """Refuse a FASTA's key for a folder, unless it is a default that another source needs."""
    paths = [Path(config.resolve(source).path) for source in config.train]
    for_another = any(path.is_file() and path != Path(given.path) for path in paths)
    source = given if for_another else config.resolve(given)
    if unused := [key for key in FastaKeys.model_fields if getattr(source, key) is not None]:
        raise InputError(
            f"data.{unused[0]} is for a FASTA and its coverage files, but {given.path} has its "
            "windows in records. Remove the key."
        )


def windows_of(
    fasta: str | Path, bed: str | Path | None, geometry: Geometry, config: GenomeDataConfig
) -> tuple[Windows, list[Finding]]:
    """Make windows with no targets: one at each row of `bed`, or else tiles over the genome.

    Returns:
        The windows, and an error for each row that has none.
    """
    cache = Cache(config.cache)
    genome, span = Genome(Path(fasta), cache), geometry.span
    if bed is None:
        tiles = (
            Interval(name, start, start + span)
            for name, size in genome.sizes.items()
            for start in range(0, size, span)
        )
        store = FastaStore(str(fasta), dict(enumerate(tiles)), geometry, genome, (), cache)
        return store.windows(), []
    rows = read_bed(Path(bed))
    windows, findings = placing.place_windows(rows, geometry, bool(config.summits), ())
    if warnings := [found for found in findings if not found.bars_sample]:
        log.warning(render(warnings))
    errors = chromosomes.check_rows(rows, genome.file, genome.sizes)
    errors |= {found.index: found for found in findings if found.index is not None}
    usable = {row: window for row, window in windows.items() if row not in errors}
    store = FastaStore(rows.file, usable, geometry, genome, (), cache, rows)
    return store.windows(), [errors[row] for row in sorted(errors)]
