"""A run that is resumed keeps the windows and the heads that it began with."""

from collections.abc import Sequence
from pathlib import Path
from typing import cast

from trainkeel.base.console import log
from trainkeel.base.findings import Finding
from trainkeel.base.record import Record
from trainkeel.base.settings import Tree, parse
from trainkeel.base.words import listing
from trainkeel.engine.checkpoints import Checkpoints
from trainkeel.genome.codes import CODES, CORRECTIONS, LEAKS
from trainkeel.genome.config import GenomeConfig
from trainkeel.genome.matching import Match, match_tracks
from trainkeel.genome.model import TrackModelConfig
from trainkeel.genome.prepare.head_data import HeadData
from trainkeel.genome.readers import read_tracks
from trainkeel.genome.readers.fasta_store import FastaStore
from trainkeel.genome.tracks import Tracks
from trainkeel.registry.catalog import lookup

#: To allow one of these codes changes which windows a run uses, or how it weighs them.
_SELECTING = {
    *LEAKS,
    *CORRECTIONS,
    "valid-trained",
    "target-negative",
    "target-saturated",
    "track-saturated",
}


def saved_record(folder: Path, config: GenomeConfig) -> Record | None:
    """Read the record in the run's checkpoint, if it has saved one. That of version 1 is empty."""
    saved = Checkpoints(folder / "checkpoints", config.checkpoint).newest()
    return Record(**saved.get("record") or {}) if saved else None


def allowed_codes(config: GenomeConfig, record: Record) -> set[str]:
    """Give the codes that are overridden for the rest of the run."""
    if record.samples is None:  # Version 1 acted on none of these.
        codes = {code for code in CODES if CODES[code].can_be_allowed}
        return (codes | {"rc-skipped", *CORRECTIONS}) - {"target-negative"}
    given, original = set(config.check.allow), set(record.allowed)
    for code in sorted((given & _SELECTING) - original):
        log.info("--allow %s has no effect, as a run keeps the windows that it began with.", code)
    return (given - _SELECTING) | original


def with_allowed(config: GenomeConfig, findings: list[Finding]) -> GenomeConfig:
    """Make `check.allow` list the codes that are overridden in fact."""
    codes = [code for code in config.check.allow if code not in _SELECTING]
    codes += sorted(found.code for found in findings if found.allowed)
    return config.with_values("check", allow=list(dict.fromkeys(codes)))


def warn_of_corrected_coverage(head_data: Sequence[HeadData]) -> None:
    """Name the tracks of a run from version 0.1.0 whose targets that version got wrong."""
    files: dict[Path, None] = {}
    for data in head_data:
        dataset = data.opened.dataset
        roles = data.opened.source.roles(dataset.splits, literal=True)
        for store, index in dataset.split(roles["train"] + roles["valid"]).entries:
            if isinstance(store, FastaStore):
                unseen = (track for track in store.tracks if track and track.path not in files)
                files |= {t.path: None for t in unseen if t.exceeds_float16(store.interval(index))}
    if files:
        log.warning(
            "%s has coverage outside the range of float16, which version 0.1.0 clipped before it "
            "applied the scale. The run goes on with the corrected targets.",
            listing(map(str, files)),
        )


def restore_architecture(config: GenomeConfig, section: Tree) -> GenomeConfig:
    """Give a fine-tune the layers, adapter and order of heads in its run's `model` section."""
    original = cast(TrackModelConfig, parse(lookup(config.model.name).config, section, "model"))
    if not config.architecture:
        return config.with_model(original)
    if set(config.architecture.head_names) != set(original.head_names):
        return config  # It is refused later, with the differences.
    given = config.architecture.select_heads(original.head_names)
    return config.with_model(given.with_adapter(original.adapter_in_trunk()))


def match_saved_heads(config: GenomeConfig, record: Record) -> list[Match | None]:
    """Match each data set of a fine-tune to its own head, whose record has what it inherited."""
    learnt = [Tracks.from_dict(tracks) for tracks in record.tracks]
    matches = []
    for head, source in enumerate(config.data.sources):
        ranked = match_tracks(learnt, *read_tracks(source, config.data))
        matches.append(next((match for match in ranked if match.head == head), None))
    return matches
