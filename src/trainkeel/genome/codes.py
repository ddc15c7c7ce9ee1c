"""Every finding about genome data, with its severity. docs/genome-data.md lists them."""

from functools import partial

from trainkeel.base.findings import Severity, coded

CODES: dict[str, Severity] = {
    "record-corrupt": "error",
    "record-count": "error",
    "track-count": "error",
    "strand-pair": "error",
    "chromosome-absent": "error",
    "interval-past-end": "error",
    "target-not-finite": "error",
    "target-negative": "error",
    "target-above-one": "error",
    "shape-mismatch": "error",
    "split-empty": "error",
    "tracks-unnamed": "warning",
    "strand-pair-inferred": "warning",
    "intervals-unmatched": "warning",
    "interval-length": "warning",
    "chromosome-length": "warning",
    "tiles-left-out": "warning",
    "target-saturated": "warning",
    "track-constant": "warning",
    "bases-unknown": "warning",
    "split-overlap": "warning",
    "split-leak": "warning",
}


finding = partial(coded, CODES)
