"""Which files are read wrongly, and the fewest changes that mend them."""

from typing import NamedTuple

import numpy as np

_LEANS = 1.0  # a difference in misfit that decides a file, where files are known to differ
_SHOWS = 3.0  # one that sets a file apart from all the others
_CLOSE = 1.0  # one that leaves two readings in doubt
_DISPROVED = 1e3  # the cost of a file that no reading fits


class Verdict(NamedTuple):
    files: list[int]
    #: The reading that they need. It is 0, the present one, if none fits.
    reading: int
    #: Another that fits nearly as well, or 0.
    rival: int = 0


def settle(
    misfits: np.ndarray, rarity: np.ndarray, suspect: np.ndarray
) -> tuple[list[Verdict], float]:
    """Explain the files whose present reading is ruled out, and tell the misfit that remains.

    A file that shows nothing by itself goes with the others, unless one of those objects.

    Args:
        misfits: (files, readings), infinite where ruled out. Reading 0 is the present one.
        rarity: (readings,): the misfit of using each at all, for however many files.
        suspect: (files,) of bool: not ruled out, yet wrong if another reading fits far better.
    """
    present, ruled_out = np.minimum(misfits[:, 0], _DISPROVED), np.isinf(misfits[:, 0])
    gains = present[:, None] - misfits
    wrong = ruled_out | (suspect & ((gains - rarity).max(axis=1) > _SHOWS))
    left, cost = np.ones(len(misfits), dtype=bool), float(present.sum())
    verdicts: list[Verdict] = []
    while (curable := left & wrong & (gains > 0).any(axis=1)).any():
        # The best reading for the files that lean to it. It is for all, unless some object.
        score = np.maximum(gains[left], 0).sum(axis=0) - rarity
        score[~(gains[curable] > 0).any(axis=0)] = -np.inf
        taken = left & (gains[:, score.argmax()] > np.where(wrong, 0, _LEANS))
        if not verdicts and (gains[:, score.argmax()] > -_SHOWS).all():
            taken = left
        score = gains[taken].sum(axis=0) - rarity
        best = int(score.argmax())
        differs = (np.abs(misfits[taken] - misfits[taken, best, None]) > 0.01).any(axis=0)
        rivals = np.where(differs & (score > score[best] - _CLOSE), score, -np.inf)
        verdicts.append(Verdict(np.flatnonzero(taken).tolist(), best, int(rivals.argmax())))
        left, cost = left & ~taken, cost - score[best]
    return verdicts + [Verdict([k], 0) for k in np.flatnonzero(left & ruled_out).tolist()], cost
