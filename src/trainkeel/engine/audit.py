"""What an audit of the labels finds, in any kind of data, and how it keeps to its time."""

import math
import time
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field
from typing import Literal, Self, TypeVar

import numpy as np

from trainkeel.base.findings import Finding, Origin
from trainkeel.base.settings import Tree
from trainkeel.engine.sampler import spread

T = TypeVar("T")
#: The highest score, which a sample has if the check or the guard has set it aside.
CERTAIN = 100.0
#: A picture draws an even sample of so many sound points, and of so many suspect ones.
_SOUND_POINTS, _SUSPECT_POINTS = 1000, 300
#: The pace of an audit is judged once this share of it is done.
_TRIAL_SHARE = 0.05


@dataclass(frozen=True)
class Suspect:
    """A sample, or a track, whose labels are probably wrong."""

    file: str | None
    index: int
    #: From 1, where suspicion begins, to `CERTAIN`.
    score: float
    reason: str
    found_by: Literal["model", "check", "guard"] = "model"
    #: The user's name for it.
    id: str | None = None
    #: Whether the model was trained on it, if that is known.
    trained: bool | None = None

    @classmethod
    def of_finding(cls, found: Finding) -> Self:
        """List a sample that the check sets aside."""
        assert found.index is not None
        return cls(found.file, found.index, CERTAIN, f"{found.message} ({found.code})", "check")

    @property
    def origin(self) -> Origin:
        return Origin(self.file, self.index)


@dataclass
class Audit:
    """What `audit.json` holds."""

    unit: Literal["sample", "track"]
    #: How many of them were looked at.
    total: int
    suspects: list[Suspect]
    #: Each `file`, `index` and `weights` by label, of what training has turned down.
    turned_down: list[Tree] = field(default_factory=list)
    #: What the audit could not do.
    notes: list[str] = field(default_factory=list)
    figures: list[Tree] = field(default_factory=list)

    def to_dict(self) -> Tree:
        """Give the fields, with the most suspect first."""
        ranked = sorted(self.suspects, key=lambda suspect: -suspect.score)
        return vars(self) | {"suspects": list(map(asdict, ranked))}


class OutOfTime(Exception):
    """An audit would take longer than it may."""


@dataclass(frozen=True)
class Deadline:
    """The seconds that an audit may take, from now."""

    seconds: float = math.inf
    _made: float = field(default_factory=time.monotonic)

    def paced(self, batches: Sequence[T]) -> Iterator[T]:
        """Yield the batches, and raise `OutOfTime` once it is clear that they will be late."""
        started = time.monotonic()
        for done, batch in enumerate(batches):
            has_pace = done > _TRIAL_SHARE * len(batches)
            expected = (time.monotonic() - started) * (len(batches) / done if has_pace else 1)
            if started + expected > self._made + self.seconds:
                raise OutOfTime
            yield batch


def scatter_plot(
    title: str,
    axes: tuple[str, str],
    points: tuple[np.ndarray, np.ndarray],
    is_suspect: np.ndarray,
    caption: str = "",
    is_parity: bool = False,
) -> Tree:
    """Plot the finite points, with the suspects in another colour. A parity plot has a diagonal."""
    xy = np.stack(points)
    is_finite = np.isfinite(xy).all(axis=0)
    return {
        "title": title,
        "axes": axes,
        "sound": xy[:, spread(np.flatnonzero(is_finite & ~is_suspect), _SOUND_POINTS)],
        "suspect": xy[:, spread(np.flatnonzero(is_finite & is_suspect), _SUSPECT_POINTS)],
        "caption": caption,
        "is_parity": is_parity,
    }
