"""Narrowing a head to the tracks that were asked for, and undoing their transforms."""

from collections.abc import Sequence

from trainkeel.base.console import log
from trainkeel.base.errors import InputError, suggest
from trainkeel.genome.codes import finding
from trainkeel.genome.config import GenomeConfig
from trainkeel.genome.evaluate.heads import Head, report_findings
from trainkeel.genome.transforms import Untransform


def with_tracks(head: Head, names: Sequence[str] | None, both_strands: bool = False) -> Head:
    """Keep the tracks of these identifiers, or with None all, and perhaps their other strands."""
    if names is None:
        return head
    tracks, positions = head.tracks, []
    for name in names:
        if not (found := [i for i, own in enumerate(tracks.identifiers) if own == name]):
            hint = suggest(name, tracks.identifiers) if tracks.named else "Give --targets too."
            raise InputError(f"--tracks has {name!r:.60}, which is none of the tracks. {hint:.300}")
        positions += found
    if both_strands and tracks.strand_pair:
        positions = [own for i in positions for own in sorted({i, tracks.strand_pair[i]})]
    positions = list(dict.fromkeys(positions))
    columns = [head.columns[i] for i in positions] if head.columns else positions
    return head._replace(tracks=tracks.selected(positions), columns=columns)


def untransformed(head: Head, config: GenomeConfig, unscale: bool, otherwise: str) -> Head:
    """Make the head give coverage. `otherwise` says how to do without, for a message."""
    tracks, knows_tracks = head.tracks, head.model.trained_tracks()[head.number].named
    if not (tracks.named or any(tracks.transforms or ())):
        raise InputError(
            "the model does not know how its targets were transformed. Give its table with "
            f"--targets, or {otherwise}."
        )
    if not (knows_tracks or any(tracks.transforms or ())):
        log.warning("The table has no sum_stat, clip_soft or scale, so no transform is undone.")
    learnt = head.old_transform
    old = learnt if config.data.old_transform is None else config.data.old_transform
    if learnt is not None and old != learnt:
        message = f"data.old_transform is {old}, and was {learnt} in training. Remove the key."
        report_findings([finding("transform-differs", message, "the model")], config)
    if old is None and any(tracks.transforms or ()):
        log.warning(
            "The model does not know which transform made its targets, so Baskerville's present "
            "one is undone. The published Borzoi needs: --set data.old_transform=true"
        )
    transforms = [tracks.transform(i) for i in range(len(tracks))]
    return head._replace(finish=Untransform(transforms, bool(old), unscale, head.device))
