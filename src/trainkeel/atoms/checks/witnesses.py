"""Weighing measurements against the ways in which some files could be read."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

#: Values for some fields of a `Declaration`. With none, a file is read as it is now.
Change = Mapping[str, Any]

_DISPROVED = 1e3  # the misfit of a reading that a witness rules out
_LEANS = 1.0  # a difference in misfit that decides a file, where files are known to differ
_SHOWS = 4.0  # one that sets a file apart from all the others
_FLIP = 2.0  # the ratio that stands for a wrong sign
_CLOSE = 1.5  # one that leaves two readings in doubt


@dataclass(frozen=True)
class Witness:
    """A measured ratio, which is 1 if the file is read rightly."""

    ratio: float
    #: The factor by which it is usually off on right data.
    scatter: float
    #: The factor by which right data is never off. A witness with none only helps to choose.
    margin: float = np.inf
    #: What was seen, as a phrase.
    seen: str = ""

    def rules_out(self, correction: float = 1.0) -> bool:
        """`correction` is the factor by which another reading would change the ratio."""
        return self._off(correction) > np.log(self.margin)

    def misfit(self, correction: float = 1.0) -> float:
        misfit = self._off(correction) / np.log(self.scatter)
        return misfit + _DISPROVED * self.rules_out(correction)

    def _off(self, correction: float) -> float:
        return abs(float(np.log(abs(self.ratio * correction))))


def sign_witness(score: float, sure: bool, seen: str) -> Witness:
    """For a sign that is right if `score` is positive, by that many standard errors."""
    scatter = _FLIP ** (1 / np.clip(abs(score), 0.1, 10))
    return Witness(1.0 if score > 0 else _FLIP, scatter, _FLIP**0.5 if sure else np.inf, seen)


#: For one file and one change, each witness with the correction that the change brings it.
Testimony = Callable[[int, Change], Sequence[tuple[Witness, float]]]


@dataclass(frozen=True)
class Verdict:
    """Some files are read wrongly."""

    files: list[int]
    #: How to read them, or None if no known reading fits.
    change: Change | None
    #: What ruled the present reading out.
    seen: str
    #: Another change that fits nearly as well.
    rival: Change | None = None


def settle_sign(
    key: str, flipped: Sequence[bool], witnesses: Sequence[Sequence[Witness]]
) -> list[Verdict]:
    """For the switch `key`, which is `flipped` now for each file, from its `sign_witness`es."""

    def testimony(k: int, change: Change) -> list[tuple[Witness, float]]:
        flips = change.get(key, flipped[k]) != flipped[k]
        return [(w, _FLIP / w.ratio**2 if flips else 1.0) for w in witnesses[k]]

    return settle(len(flipped), [({key: True}, 0.0), ({key: False}, 0.0)], testimony)


def settle(
    files: int,
    changes: Sequence[tuple[Change, float]],
    testimony: Testimony,
    suspects: Sequence[int] = (),
) -> list[Verdict]:
    """Explain the files whose reading is ruled out, with as few changes as will do.

    A file that shows nothing by itself goes with the others, if they all agree.

    Args:
        files: How many there are.
        changes: Each with a misfit that stands for how rare it is.
        testimony: What the files show.
        suspects: Files that are known to be read wrongly in a related way.
    """
    against = [[w for w, _ in testimony(k, {}) if w.rules_out()] for k in range(files)]
    if not any(against) and not suspects:
        return []

    def misfits(change: Change) -> list[float]:
        return [sum(w.misfit(by) for w, by in testimony(k, change)) for k in range(files)]

    present, table = np.array(misfits({})), np.array([misfits(change) for change, _ in changes])
    rarity = np.array([rarity for _, rarity in changes])
    table[table >= _DISPROVED] = np.inf
    wrong, undecided = np.array(list(map(bool, against))), np.ones(files, bool)
    verdicts: list[Verdict] = []
    wrong[list(suspects)] = True
    while (curable := undecided & wrong & np.isfinite(table).any(axis=0)).any():
        total = table.sum(axis=1) + rarity
        taken = undecided
        if verdicts or not (present - table[total.argmin()] > -_SHOWS).all():
            total = np.minimum(table, present)[:, undecided].sum(axis=1) + rarity
            total[~np.isfinite(table[:, curable]).any(axis=1)] = np.inf
            gain = present - table[total.argmin()]
            taken = undecided & (gain > np.where(wrong, -_LEANS, _LEANS))
        if not (taken & wrong).any():
            break
        best, *others = np.argsort(total, kind="stable")
        rivals = [
            changes[k][0]
            for k in others
            if total[k] < total[best] + _CLOSE and not np.allclose(table[k], table[best], atol=0.01)
        ]
        members = np.flatnonzero(taken).tolist()
        seen = next((against[k][0].seen for k in members if against[k]), "")
        verdicts.append(Verdict(members, changes[best][0], seen, rivals[0] if rivals else None))
        undecided = undecided & ~taken
        wrong &= list(map(bool, against))
    incurable = np.flatnonzero(undecided & wrong).tolist()
    return verdicts + [Verdict([k], None, against[k][0].seen) for k in incurable if against[k]]
