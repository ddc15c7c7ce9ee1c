"""The checks that a run's structures get. For a large set, their findings are cached."""

from dataclasses import astuple

from trainkeel.api.sections import Config
from trainkeel.atoms import checks
from trainkeel.atoms.neighbours import NeighbourCache
from trainkeel.atoms.structures import Structures
from trainkeel.base.findings import Finding


def findings_of(
    train: Structures, valid: Structures | None, config: Config, neighbours: NeighbourCache
) -> list[Finding]:
    both, model = train + valid if valid else train, config.model
    targets, classify = getattr(model, "targets", []), getattr(model, "classify", False)
    # Unless the user or the starting model has said whether the target is a sum, the data does.
    is_said = "extensive" in model.model_fields_set or config.train.init
    extensive = getattr(model, "extensive", None) if is_said else None

    def find() -> list[Finding]:
        if not config.check.enabled:
            return _unfit_to_validate(valid, neighbours)
        findings = checks.check_structures(train, valid, neighbours)
        if targets:
            findings += checks.check_targets(both, targets, classify)
            findings += checks.constant_targets(both, targets)
        if targets and not classify:
            findings += checks.mistaken_kinds(both, targets, extensive)
        return findings

    settings = [config.check.enabled, neighbours.cutoff, targets, classify, extensive]
    found = both.remember(["findings", len(train), *settings], lambda: list(map(astuple, find())))
    return [Finding(*values) for values in found]


def _unfit_to_validate(frames: Structures | None, neighbours: NeighbourCache) -> list[Finding]:
    """The guard never sees these, and one NaN would make every validation score NaN."""
    suspects = {f.origin for f in frames or () if checks.diagnose(f, neighbours(f))}
    found = checks.check_structures(frames, None, neighbours) if frames and suspects else []
    return [f for f in found if f.bars_sample and f.concerns(suspects)]
