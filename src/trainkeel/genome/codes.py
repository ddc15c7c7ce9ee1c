"""Every finding about genome data, with its severity. docs/genome-data.md lists them."""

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
    "target-negative": Action.LEAVE_OUT,
    "target-above-one": Action.LEAVE_OUT,
    "shape-mismatch": Action.UNUSABLE,
    "split-empty": Action.UNUSABLE,
    "tracks-unnamed": Action.WARN,
    "strand-pair-inferred": Action.WARN,
    "intervals-unmatched": Action.WARN,
    "interval-length": Action.WARN,
    "chromosome-length": Action.WARN,
    "tiles-left-out": Action.WARN,
    "target-saturated": Action.WARN,
    "track-constant": Action.WARN,
    "bases-unknown": Action.WARN,
    "split-overlap": Action.WARN,
    "split-leak": Action.WARN,
}


finding = partial(coded, CODES)
