"""Every finding of these checks, with its severity. Codes are stable; docs/check.md lists them."""

from functools import partial

from trainkeel.base.findings import Severity, coded

CODES: dict[str, Severity] = {
    "atoms-overlap": "error",
    "element-unknown": "error",
    "label-not-finite": "error",
    "frame-unlabelled": "error",
    "label-absent": "error",
    "force-outlier": "error",
    "stress-outlier": "error",
    "energy-outlier": "error",
    "class-invalid": "error",
    "target-outlier": "warning",
    "target-constant": "warning",
    "target-kind": "warning",
    "target-sign": "warning",
    "target-units": "warning",
    "energy-sign": "warning",
    "energy-units": "warning",
    "split-unmatched": "warning",
    "label-coverage": "warning",
    "label-zero": "warning",
    "force-high": "warning",
    "force-net": "warning",
    "force-sign": "warning",
    "force-units": "warning",
    "stress-sign": "warning",
    "stress-units": "warning",
    "length-units": "warning",
    "energy-unusual": "warning",
    "energy-baselines": "warning",
    "energy-per-atom": "warning",
    "energy-float32": "warning",
    "split-leak": "warning",
    "labels-conflict": "warning",
    "types-swapped": "warning",
    "element-untrained": "warning",
    "sel-small": "warning",
}


finding = partial(coded, CODES)
