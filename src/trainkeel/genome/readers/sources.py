"""Which reader a path needs."""

import json
import logging
import zlib
from pathlib import Path

from trainkeel.base.errors import InputError
from trainkeel.genome.data_config import GenomeDataConfig, SourceConfig
from trainkeel.genome.readers import placing
from trainkeel.genome.readers.bed import read_bed
from trainkeel.genome.readers.cache import Cache, read_at
from trainkeel.genome.readers.direct import open_direct
from trainkeel.genome.readers.fasta import Genome
from trainkeel.genome.readers.folder import STATISTICS, open_folder
from trainkeel.genome.readers.stretches import Stretches
from trainkeel.genome.readers.table import find_header
from trainkeel.genome.readers.text import GZIP
from trainkeel.genome.windows import Dataset, Geometry, Interval, Windows

_HEAD = 2**14
_FASTA_KEYS = (
    "fasta",
    "intervals",
    "stride",
    "valid_chromosomes",
    "test_chromosomes",
    "old_transform",
)

logger = logging.getLogger(__name__)


def is_genome_data(path: str | Path) -> bool:
    """Whether it is a Baskerville folder or a targets table."""
    path = Path(path)
    try:
        if path.is_dir():
            return (path / STATISTICS).exists() or (path / "tfrecords").is_dir()
        head = read_at(path, 0, _HEAD)
        if head.startswith(GZIP):
            head = zlib.decompressobj(16 + zlib.MAX_WBITS).decompress(head, _HEAD)
    except (OSError, zlib.error):
        return False
    header = find_header(head.decode(json.detect_encoding(head), "replace").replace("\r", "\n"))
    # A table of structures may have an identifier and a file as well.
    return header is not None and (
        not {"sum_stat", "strand_pair", "clip", "clip_soft"}.isdisjoint(header[2])
        or (header[1] == "\t" and header[2][:2] == ["", "identifier"])
        or b".bw" in head.lower()
        or b".bigwig" in head.lower()
    )


def open_dataset(
    source: str | SourceConfig, config: GenomeDataConfig, geometry: Geometry | None = None
) -> Dataset:
    """`geometry` is the model's. A folder has its own, which `check_shapes` compares with it."""
    own = source if isinstance(source, SourceConfig) else SourceConfig(path=source)
    source, cache, path = config.resolve(own), Cache(config.cache), Path(own.path)
    if not path.exists():
        raise InputError(f"{path} does not exist. Give a Baskerville folder or a targets table.")
    if path.is_dir():
        _refuse_unused(own, config)
        return open_folder(path, cache)
    if source.fasta is None:
        if is_genome_data(path) and (path.parent / STATISTICS).exists():
            _refuse_unused(own, config)
            return open_folder(path.parent, cache, subset=path)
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
    return open_direct(source, Path(source.fasta), Geometry(*geometry), cache)


def _refuse_unused(own: SourceConfig, config: GenomeDataConfig) -> None:
    """A default may be there for another source. Otherwise it would be ignored in silence."""
    paths = [Path(config.resolve(source).path) for source in config.train]
    for_another = any(path.is_file() and path != Path(own.path) for path in paths)
    source = own if for_another else config.resolve(own)
    if unused := [key for key in _FASTA_KEYS if getattr(source, key) is not None]:
        raise InputError(
            f"data.{unused[0]} is for a FASTA and its coverage files, but {own.path} has its "
            "windows in records. Remove the key."
        )


def windows_of(
    fasta: str | Path, bed: str | Path | None, geometry: Geometry, cache: str | None = None
) -> Windows:
    """Windows with no targets: one about the centre of each row of `bed`, or tiles over it all."""
    geometry, folder = Geometry(*geometry), Cache(cache)
    genome, span = Genome(Path(fasta), folder), geometry.span
    if bed is None:
        intervals = [
            Interval(name, start, start + span)
            for name, size in genome.sizes.items()
            for start in range(0, size, span)
        ]
    else:
        regions = read_bed(Path(bed))
        if faults := placing.misfits((r.interval for r in regions), genome.file, genome.sizes):
            raise InputError(f"{bed} does not fit {fasta}: " + " ".join(f.message for f in faults))
        for doubt in placing.odd_lengths(regions, str(bed), geometry):
            logger.warning(f"{bed}: {doubt.message}")
        intervals = [region.interval.resized(span) for region in regions]
    store = Stretches(str(bed or fasta), dict(enumerate(intervals)), geometry, genome, (), folder)
    return Windows((store, index) for index in range(len(intervals)))
