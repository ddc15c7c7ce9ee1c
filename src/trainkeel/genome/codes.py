"""Every finding about genome data, with its action. docs/findings.md lists them."""

from functools import partial

from trainkeel.base.findings import Action, coded

CODES: dict[str, Action] = {
    "record-corrupt": Action.UNUSABLE,
    "record-count": Action.UNUSABLE,
    "track-count": Action.UNUSABLE,
    "strand-pair": Action.UNUSABLE,
    "chromosome-absent": Action.UNUSABLE,
    "interval-past-end": Action.UNUSABLE,
    "target-not-finite": Action.UNUSABLE,
    "shape-mismatch": Action.UNUSABLE,
    "split-empty": Action.UNUSABLE,
    "target-negative": Action.LEAVE_OUT,
    "target-above-one": Action.REFUSE,
    "targets-constant": Action.REFUSE,
    "track-saturated": Action.REFUSE,
    "track-unknown": Action.REFUSE,
    "transform-differs": Action.REFUSE,
    "strand-pair-unknown": Action.REFUSE,
    "strand-pair-differs": Action.REFUSE,
    "intervals-unmatched": Action.REFUSE,
    "chromosome-length": Action.REFUSE,
    "head-activation": Action.REFUSE,
    "trunk-differs": Action.REFUSE,
    "valid-trained": Action.REFUSE,
    "valid-unused": Action.REFUSE,
    "target-saturated": Action.MASK,
    "split-overlap": Action.MASK,
    "split-leak": Action.MASK,
    "strand-pair-inferred": Action.APPLY,
    "rc-skipped": Action.APPLY,
    "transform-changed": Action.APPLY,
    "tracks-unnamed": Action.WARN,
    "interval-length": Action.WARN,
    "tiles-left-out": Action.WARN,
    "track-constant": Action.WARN,
    "bases-unknown": Action.WARN,
}


finding = partial(coded, CODES)
