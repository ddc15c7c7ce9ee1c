"""What `variants` and `attribute` share: models of tracks, ready for windows of a genome."""

from pathlib import Path
from typing import cast

from trainkeel.base import inputs
from trainkeel.base.errors import InputError
from trainkeel.base.paths import expanded
from trainkeel.commands.scoring import Models, open_together
from trainkeel.genome.checks.strands import check_strands
from trainkeel.genome.config import GenomeConfig
from trainkeel.genome.evaluate import heads
from trainkeel.genome.evaluate.selection import untransformed, with_tracks
from trainkeel.genome.model import TrackModel
from trainkeel.registry.domain import Request
from trainkeel.registry.model import Loaded
from trainkeel.registry.paths import local

_FLAGS = (*heads.FLAGS, "targets", "tracks", "untransform")
_KEYS = ("data.cache", "data.old_transform", "data.trust_pickle", *heads.KEYS)


def open_heads(
    models: Models, request: Request, both_strands: bool, unscale: bool
) -> tuple[list[heads.Head], GenomeConfig]:
    """Give each model's head with the tracks that are asked for, and the first model's config.

    Args:
        both_strands: Whether a track is of no use without its other strand.
        unscale: Whether to undo the tracks' `scale` too, if the request is to untransform.
    """
    request.allow("a genome", _FLAGS, _KEYS)
    chosen, configs = [], []
    for member in open_together(models, request)[1]:
        if not isinstance(member.model, TrackModel):
            raise InputError(f"{member.path} is a model of structures. Give one of genome tracks.")
        loaded = cast(Loaded[TrackModel], member)
        configs.append(config := heads.evaluation_config(loaded, request))
        head = with_tracks(heads.choose_head(loaded, config, request), request.tracks, both_strands)
        if both_strands and not request.rc:  # with it, they have been checked
            heads.report_findings(check_strands(head.tracks, request.targets or "", {}), config)
        if request.untransform:
            head = untransformed(head, config, unscale, otherwise="add --no-untransform")
        chosen.append(head)
    heads.require_alike(chosen)
    return chosen, configs[0]


def input_file(name: str) -> Path:
    """Find a file on this machine, and see to it that no output replaces it."""
    if not (path := expanded(local(name))).is_file():
        raise InputError(f"{path} is no file. Check the path.")
    inputs.note(path)
    return path
