"""Each head's data, checked and split into what is trained on and what may give a score."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from trainkeel.base.findings import Finding, Origin, faulty_samples
from trainkeel.base.record import Record
from trainkeel.base.words import listing
from trainkeel.genome.checks.dataset import CheckResult, check_dataset
from trainkeel.genome.checks.leaks import recorded_leaks, split_leaks
from trainkeel.genome.codes import CORRECTIONS, LEAKS, apply_allowed, finding
from trainkeel.genome.config import GenomeConfig
from trainkeel.genome.data_config import folds_of, role_of
from trainkeel.genome.footprints import record_of
from trainkeel.genome.matching import Match
from trainkeel.genome.prepare.inheritance import SPLIT_KEYS, OpenedSource, recorded_keys
from trainkeel.genome.windows import Windows

#: The warnings that change a run, and so are given even with `--no-check`.
_ACTED_ON = ("target-saturated", "window-off-end", "window-unmappable", *CORRECTIONS)


@dataclass
class HeadData:
    """One head's data, without the windows that are left out."""

    opened: OpenedSource
    train: Windows
    valid: Windows
    test: Windows
    findings: list[Finding]
    #: It is None with `--no-check`.
    checked: CheckResult | None
    #: The number of training and validation windows, the faulty ones included.
    total: int
    #: Whether leaving out the faulty ones leaves none for training or none for validation.
    exhausted: bool
    #: The validation windows that training sees too, which would flatter the score.
    leaked: set[Origin] = field(default_factory=set)

    @cached_property
    def record(self) -> Record:
        """A record of these windows alone."""
        return record_of({"train": self.train, "valid": self.valid, "test": self.test})


def check_and_split(
    config: GenomeConfig, opened: OpenedSource, allowed: Collection[str]
) -> HeadData:
    """Split a data set, check its windows, and leave out those that cannot be used."""
    dataset, counts = opened.dataset, config.loss.takes_counts
    roles = opened.source.roles(dataset.splits, literal="split-renamed" in allowed)
    train, valid = dataset.split(roles["train"]), dataset.split(roles["valid"])
    total = len(train) + len(valid) + len(faulty_samples(dataset.findings))
    checked = None
    if config.check.enabled:
        checked = check_dataset(dataset, train, valid, counts, binary=config.loss.is_binary)
        findings = [*checked.findings, *_check_unused_splits(opened, roles)]
    else:
        findings = dataset.findings
        if valid:  # The guard never sees validation, and one NaN there would spoil every score.
            findings = check_dataset(dataset, valid, None, counts, name="validation").findings
        findings = [f for f in findings if f.severity == "error" or f.code in _ACTED_ON]
    findings = apply_allowed([*findings, *_renamed_splits(opened)], allowed)
    faulty = faulty_samples(findings, ["target-saturated"])
    usable_train, usable_valid = train.without(faulty), valid.without(faulty)
    exhausted = not usable_train or (len(valid) > 0 and not usable_valid)
    test = dataset.split_unchecked(roles["test"])
    return HeadData(opened, usable_train, usable_valid, test, findings, checked, total, exhausted)


def _renamed_splits(opened: OpenedSource) -> Iterator[Finding]:
    """Report the splits that have a role by another name, or would have but for `--allow`."""
    source = opened.source
    given = {"train": source.train_split, "valid": source.valid_split}
    usual = source.roles(opened.dataset.splits)
    renamed = [
        f"'{name}' is taken as '{role}'"
        for role, names in usual.items()
        for name in names
        if name != role and role_of(name) == role and given.get(role) is None
    ]
    if renamed:
        message = (
            f"the split {listing(renamed)}. Version 0.1.0 left such a split unused, and a run that "
            "it began still does."
        )
        yield finding("split-renamed", message, opened.dataset.name)


def _check_unused_splits(opened: OpenedSource, roles: Mapping[str, list[str]]) -> Iterator[Finding]:
    """Report the splits whose names mean nothing to us, and that the config does not name."""
    dataset, source = opened.dataset, opened.source
    used = {name for names in roles.values() for name in names}
    unused = [name for name in dataset.splits if name not in used and not role_of(name)]
    if source.train_split:  # The user has chosen among the folds.
        unused = [name for name in unused if not folds_of([name])]
    if not unused:
        return
    place = dataset.splits_from or dataset.name
    message = f"nothing uses the split {listing(map(repr, unused)):.200} of {place}"
    if roles["valid"] or source.valid_split is not None or source.train_split:
        advice = "To use it, name it in data.train_split or data.valid_split."
        yield finding("split-unused", f"{message}. {advice}")
    else:
        fix = {"data.valid_split": unused[0]}
        yield finding("valid-unused", f"{message}, and none validates the model.", None, fix)


def find_leaks(
    head_data: Sequence[HeadData],
    start: Record | None,
    matches: Sequence[Match | None],
    allowed: Collection[str],
) -> None:
    """Compare each head's held-out windows with all that the trunk is trained on.

    That is the training data of every head, and of the model's ancestors. The results go into each
    head's `findings` and `leaked`.

    Args:
        start: The record of the model that a fine-tune starts from, or of the resumed fine-tune.
        matches: For each data set, its head in that record.
    """
    for data, match in zip(head_data, matches, strict=True):
        records = [(d.record, d.opened.dataset.name) for d in head_data if d is not data]
        if start:
            records.append((start, "the starting model"))
        in_valid = _leaks(data.train, data.valid, "validates", records)
        findings = in_valid + _leaks(data.train, data.test, "tests", records)
        if data.valid and len(in_valid) == len(data.valid):
            findings.append(_all_validation_trained(data, start, match))
        data.findings += apply_allowed(findings, allowed)
        data.leaked = faulty_samples(apply_allowed(in_valid, allowed), LEAKS)


def _leaks(
    train: Windows, held_out: Windows, role: str, records: Sequence[tuple[Record, str]]
) -> list[Finding]:
    """Report each leaked window once, with the first training data that it is found in."""
    leaks = split_leaks(train, held_out, role)
    for record, owner in records:
        rest = held_out.without(Origin(leak.file, leak.index) for leak in leaks)
        leaks += recorded_leaks(record, rest, owner)
    return leaks


def _all_validation_trained(data: HeadData, start: Record | None, match: Match | None) -> Finding:
    """Make the finding, and suggest the starting model's split where the user has changed it."""
    fix = {}
    if start:
        old = {"fold": 0, "cross": 0} | recorded_keys(start, match)
        for key in SPLIT_KEYS:
            given = getattr(data.opened.source, key)
            if old.get(key) is not None and given not in (None, old[key]):
                fix[f"data.{key}"] = old[key]
    message = (
        f"the model is trained, or was before, on all {len(data.valid):,} validation windows, so "
        "none can give an honest score. Validate on regions that no training has covered."
    )
    return finding("valid-trained", message, data.opened.dataset.name, fix)
