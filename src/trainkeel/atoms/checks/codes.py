"""Every finding of these checks, with its severity. Codes are stable; docs/check.md lists them."""

from functools import partial

from trainkeel.base.findings import Action, coded

CODES: dict[str, Action] = {
    "atoms-overlap": Action.LEAVE_OUT,
    "element-unknown": Action.UNUSABLE,
    "label-not-finite": Action.UNUSABLE,
    "frame-unlabelled": Action.UNUSABLE,
    "label-absent": Action.UNUSABLE,
    "force-outlier": Action.LEAVE_OUT,
    "stress-outlier": Action.LEAVE_OUT,
    "energy-outlier": Action.LEAVE_OUT,
    "class-invalid": Action.LEAVE_OUT,
    "target-outlier": Action.WARN,
    "target-constant": Action.WARN,
    "target-kind": Action.WARN,
    "target-sign": Action.WARN,
    "target-units": Action.WARN,
    "energy-sign": Action.WARN,
    "energy-units": Action.WARN,
    "split-unmatched": Action.WARN,
    "label-coverage": Action.WARN,
    "label-zero": Action.WARN,
    "force-high": Action.WARN,
    "force-net": Action.WARN,
    "force-sign": Action.WARN,
    "force-units": Action.WARN,
    "stress-sign": Action.WARN,
    "stress-units": Action.WARN,
    "length-units": Action.WARN,
    "energy-unusual": Action.WARN,
    "energy-baselines": Action.WARN,
    "energy-per-atom": Action.WARN,
    "energy-float32": Action.WARN,
    "split-leak": Action.WARN,
    "labels-conflict": Action.WARN,
    "types-swapped": Action.WARN,
    "element-untrained": Action.WARN,
    "sel-small": Action.WARN,
}


finding = partial(coded, CODES)
