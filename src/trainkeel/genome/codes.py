"""The codes of findings about genome data, and their effects. docs/findings.md lists them."""

from collections.abc import Iterable
from functools import partial

from trainkeel.base.findings import Action, Finding, allowing, coded

CODES: dict[str, Action] = {
    "record-corrupt": Action.UNUSABLE,
    "record-count": Action.UNUSABLE,
    "track-count": Action.UNUSABLE,
    "strand-pair": Action.UNUSABLE,
    "chromosome-absent": Action.UNUSABLE,
    "bad-row": Action.UNUSABLE,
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
    "assembly-differs": Action.REFUSE,
    "head-activation": Action.REFUSE,
    "trunk-differs": Action.REFUSE,
    "valid-trained": Action.REFUSE,
    "valid-unused": Action.REFUSE,
    "column-unsupported": Action.REFUSE,
    "target-saturated": Action.MASK,
    "split-overlap": Action.MASK,
    "split-leak": Action.MASK,
    "strand-pair-inferred": Action.APPLY,
    "rc-skipped": Action.APPLY,
    "transform-changed": Action.APPLY,
    "track-weights": Action.APPLY,
    "split-renamed": Action.APPLY,
    "starts-from-one": Action.APPLY,
    "index-column": Action.WARN,
    "columns-unused": Action.WARN,
    "split-unused": Action.WARN,
    "window-unmappable": Action.WARN,
    "window-off-end": Action.WARN,
    "track-untrained": Action.WARN,
    "tracks-unnamed": Action.WARN,
    "interval-length": Action.WARN,
    "tiles-left-out": Action.WARN,
    "track-constant": Action.WARN,
    "bases-unknown": Action.WARN,
}
#: The codes of held-out windows that training sees too.
LEAKS = ("split-overlap", "split-leak")
#: The codes of readings that version 0.1.0 lacked. To allow one is to read the data as it did.
CORRECTIONS = ("track-weights", "split-renamed", "starts-from-one")
#: To allow one of these refusals is also to keep the windows that it is about.
_ALLOWS_TOO = {"track-saturated": ("target-saturated",), "valid-trained": LEAKS}

finding = partial(coded, CODES)


def apply_allowed(findings: Iterable[Finding], allowed: Iterable[str]) -> list[Finding]:
    """Turn the findings that `--allow` overrides into warnings that have no effect."""
    codes = {code for given in allowed for code in (given, *_ALLOWS_TOO.get(given, ()))}
    return allowing(findings, codes)
