"""A data set straight from a FASTA file, a targets table and the coverage files that it names."""

from collections.abc import Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

from trainkeel.base.errors import InputError
from trainkeel.base.findings import Finding
from trainkeel.base.words import counted, listing, natural
from trainkeel.genome.codes import finding
from trainkeel.genome.data_config import SourceConfig
from trainkeel.genome.readers import chromosomes, placing
from trainkeel.genome.readers.bed import Bed, read_bed
from trainkeel.genome.readers.cache import Cache
from trainkeel.genome.readers.coverage import Coverage
from trainkeel.genome.readers.fasta import Genome
from trainkeel.genome.readers.fasta_store import FastaStore, mostly_unknown
from trainkeel.genome.readers.masks import Masks
from trainkeel.genome.readers.table import DEFAULT_TRANSFORM, read_table, refuse_ambiguity
from trainkeel.genome.readers.track_columns import weighed
from trainkeel.genome.tracks import Tracks
from trainkeel.genome.windows import Dataset, Geometry, Interval, Windows

#: The threads that open coverage files. One that is new to the cache is hashed in full.
_HASHERS = 8

#: Each window's interval and split, by its row in the BED file or its number as a tile.
Labelled = dict[int, tuple[Interval, str]]


def open_direct(
    source: SourceConfig,
    fasta: Path,
    geometry: Geometry,
    cache: Cache,
    completed: Tracks | None,
    allowed: Collection[str],
) -> Dataset:
    """Open a targets table. `completed` has its tracks with gaps filled from a model's record."""
    path = Path(source.path)
    table = read_table(path)
    refuse_ambiguity(table.rows)
    listed, findings = weighed(completed or table.tracks, source.path, allowed)
    transforms = tuple({**DEFAULT_TRANSFORM, **listed.transform(i)} for i in range(len(listed)))

    def open_track(i: int) -> Coverage | None:
        if listed.weights and not listed.weights[i]:
            return None
        return Coverage(
            table.rows[i], transforms[i], path.parent, bool(source.old_transform), cache
        )

    with ThreadPoolExecutor(_HASHERS) as pool:
        tracks = list(pool.map(open_track, range(len(listed))))
    genome = Genome(fasta, cache)
    bed = read_bed(Path(source.intervals)) if source.intervals else None
    plan = _WindowPlan(source, geometry, genome, [track for track in tracks if track])
    windows = plan.from_bed(bed, allowed) if bed else plan.from_tiles(cache)
    splits = tuple(sorted({label for _, label in windows.values()}, key=natural))
    masks = Masks(source, genome)
    windows = plan.mappable(plan.readable(windows), masks)

    def split(name: str) -> Windows:
        intervals = {i: interval for i, (interval, label) in windows.items() if label == name}
        file = source.intervals or genome.file
        return FastaStore(file, intervals, geometry, genome, tracks, cache, bed, masks).windows()

    return Dataset(
        source.path,
        geometry,
        replace(listed, transforms=transforms),
        splits or ("train",),
        table.findings + findings + plan.findings,
        split,
        genome.sizes,
        plan.splits_from,
    )


class _WindowPlan:
    """Decides where the windows are and which split each is in, and collects the findings."""

    def __init__(
        self, source: SourceConfig, geometry: Geometry, genome: Genome, tracks: list[Coverage]
    ) -> None:
        self.source, self.geometry, self.genome = source, geometry, genome
        self.findings: list[Finding] = []
        self.splits_from: str | None = None
        # Thousands of tracks share a few lists of chromosomes. Each is checked in one file.
        lists: dict[frozenset[tuple[str, int]], str] = {}
        for track in tracks:
            lists.setdefault(frozenset(track.sizes().items()), str(track.path))
        self.track_sizes = {file: dict(sorted(sizes)) for sizes, file in lists.items()}
        valid, test = source.valid_chromosomes or [], source.test_chromosomes or []
        if both := sorted(set(valid) & set(test)):
            raise InputError(
                f"{listing(both)} is in both data.valid_chromosomes and data.test_chromosomes. "
                "Keep it in one."
            )
        self.held_out = dict.fromkeys(valid, "valid") | dict.fromkeys(test, "test")
        self.findings += chromosomes.check_names(self.held_out, genome.file, genome.sizes)

    def from_bed(self, bed: Bed, allowed: Collection[str]) -> Labelled:
        """Place a window at each row of a BED file."""
        source = self.source
        windows, findings = placing.place_windows(bed, self.geometry, bool(source.summits), allowed)
        column = placing.split_column(bed, (source.train_split or []) + (source.valid_split or []))
        self.findings += [*findings, *placing.check_columns(bed, column, bool(self.held_out))]
        if column is None or self.held_out:
            splits = {i: self.held_out.get(w.chromosome, "train") for i, w in windows.items()}
        else:
            splits, errors = placing.read_splits(bed, column)
            self.findings += errors
            self.splits_from = f"column {column + 4} of {bed.file}"
        usable = splits.keys() - self._off_the_ends(bed, windows)
        return {row: (window, splits[row]) for row, window in windows.items() if row in usable}

    def _off_the_ends(self, bed: Bed, windows: dict[int, Interval]) -> set[int]:
        """Report the rows whose bins do not fit their chromosome, and return their numbers."""
        sizes, rows = self.genome.sizes, {region.row: region for region in bed.regions}
        known = (i for i, window in windows.items() if window.chromosome in sizes)
        outside = [i for i in known if not chromosomes.fits(windows[i], sizes)]
        errors = chromosomes.check_rows(bed, self.genome.file, sizes) if outside else {}
        self.findings += [errors[i] for i in outside if i in errors]
        if near := [i for i in outside if i not in errors]:
            places = (f"line {rows[i].line} ({rows[i].interval})" for i in near)
            message = (
                f"a window's bins cover {self.geometry.span:,} bases, and would reach past an end "
                f"of the chromosome for {counted(len(near), 'row')}. Left out: {listing(places)}."
            )
            self.findings.append(finding("window-off-end", message, bed.file))
        return set(outside)

    def from_tiles(self, cache: Cache) -> Labelled:
        """Tile the genome, and leave out the tiles that are mostly N."""
        tiles, span = [], self.geometry.span
        for name in self._tiled_chromosomes():
            stride = span if name in self.held_out else self.source.stride or span
            starts = range(0, self.genome.sizes[name] - span + 1, stride)
            tiles += [Interval(name, start, start + span) for start in starts]
        unknown = mostly_unknown(self.genome, tiles, cache)
        if gaps := [tile for tile, is_gap in zip(tiles, unknown, strict=True) if is_gap]:
            self._note_skipped(
                f"{len(gaps):,} of {len(tiles):,} tiles, as mostly N: {listing(gaps)}"
            )
        return {
            number: (tile, self.held_out.get(tile.chromosome, "train"))
            for number, tile in enumerate(tiles)
            if not unknown[number]
        }

    def _tiled_chromosomes(self) -> list[str]:
        """Choose the chromosomes to tile. A track seldom lists every scaffold of its assembly."""
        names = [name for name, size in self.genome.sizes.items() if size >= self.geometry.span]
        if short := [name for name, size in self.genome.sizes.items() if size < self.geometry.span]:
            self._note_skipped(f"{listing(short)}, as shorter than {self.geometry.span:,} bases")
        for file, sizes in self.track_sizes.items():
            lacking = [name for name in names if name not in sizes]
            # The rest stay, to be refused: they are misspelt, asked for by name, or all there is.
            skipped = {name for name in lacking if not chromosomes.other_spelling(name, sizes)}
            skipped -= self.held_out.keys()
            if skipped and len(lacking) < len(names):
                self._note_skipped(f"{listing(sorted(skipped, key=natural))}, as not in {file}")
                names = [name for name in names if name not in skipped]
        return names

    def _note_skipped(self, what: str) -> None:
        message = f"tiling leaves out {what}. To choose the windows, set data.intervals."
        self.findings.append(finding("tiles-left-out", message, self.genome.file))

    def readable(self, windows: Labelled) -> Labelled:
        """Keep the windows that fit the genome and every track, and report the others."""
        intervals = [interval for interval, _ in windows.values()]
        files = {self.genome.file: self.genome.sizes} | self.track_sizes
        shortest, used = dict(self.genome.sizes), {interval.chromosome for interval in intervals}
        for file, sizes in files.items():
            self.findings += chromosomes.check_intervals(intervals, file, sizes)
            self.findings += self._check_assembly(file, sizes, used)
            shortest = {name: min(size, sizes.get(name, 0)) for name, size in shortest.items()}
        return {i: window for i, window in windows.items() if chromosomes.fits(window[0], shortest)}

    def mappable(self, windows: Labelled, masks: Masks) -> Labelled:
        """Keep the windows of which most bins are mappable, and report the others."""
        bins = self.geometry.bins
        lost = {i: w for i, (w, _) in windows.items() if masks.unmappable(w, bins).mean() >= 0.5}
        if lost:
            message = (
                f"{len(lost):,} of {len(windows):,} windows are left out, as half or more of each "
                f"is unmappable: {listing(lost.values())}."
            )
            self.findings.append(finding("window-unmappable", message, str(self.source.unmappable)))
        kept = {i: window for i, window in windows.items() if i not in lost}
        if emptied := {windows[i][1] for i in lost} - {split for _, split in kept.values()}:
            raise InputError(
                f"{self.source.unmappable} leaves the split {min(emptied)!r:.60} no window, as "
                "half or more of each is unmappable. Check that it lists the regions to avoid."
            )
        return kept

    def _check_assembly(
        self, file: str, sizes: dict[str, int], used: set[str]
    ) -> Iterator[Finding]:
        """Compare the lengths of the chromosomes in use. hg19 and GRCh37 differ in chrM alone."""
        in_genome = {name: size for name, size in self.genome.sizes.items() if name in used}
        if differ := [name for name, size in in_genome.items() if sizes.get(name, size) != size]:
            message = (
                f"it disagrees with {self.genome.file} on the length of "
                f"{counted(len(differ), 'chromosome')}: {differ[0]} has {sizes[differ[0]]:,} "
                f"bases here and {in_genome[differ[0]]:,} there. They are of two assemblies, so "
                "the coverage belongs to other bases. Give the FASTA that the reads were mapped to."
            )
            yield finding("chromosome-length", message, file)
