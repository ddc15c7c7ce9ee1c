"""What the check needs to know of a window, small enough to keep beside it in the cache."""

import hashlib
import struct
from typing import NamedTuple, Self

import numpy as np

N = 4  # the code of an unknown base

_HEAD = struct.Struct("<16sQ")
_VALUES_AT_ONCE = 2**20


def identify(bases: np.ndarray) -> tuple[bytes, int]:
    """Give a fingerprint of the bases, and how many of them are N."""
    return hashlib.sha256(bases.tobytes()).digest()[:16], int((bases == N).sum())


class Profile(NamedTuple):
    fingerprint: bytes
    """Of the bases."""
    unknown: int
    """How many bases are N."""
    low: np.ndarray
    """(tracks,) over the bins, as are `high` and `mean`. One NaN makes all three NaN."""
    high: np.ndarray
    mean: np.ndarray

    @classmethod
    def of(cls, bases: np.ndarray, targets: np.ndarray) -> Self:
        bins, tracks = targets.shape
        low, high, total = np.full(tracks, np.inf), np.full(tracks, -np.inf), np.zeros(tracks)
        rows = max(_VALUES_AT_ONCE // tracks, 1)
        with np.errstate(invalid="ignore"):
            for start in range(0, bins, rows):
                part = targets[start : start + rows].astype(np.float32)  # float16 is slow to reduce
                low, high = np.minimum(low, part.min(0)), np.maximum(high, part.max(0))
                total += part.sum(0, dtype=np.float64)
        return cls(*identify(bases), low, high, total / bins)

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        low, high, mean = np.frombuffer(data, "<f4", offset=_HEAD.size).reshape(3, -1)
        fingerprint, unknown = _HEAD.unpack_from(data)
        return cls(fingerprint, unknown, low, high, mean)

    def to_bytes(self) -> bytes:
        numbers = np.array([self.low, self.high, self.mean], "<f4")
        return _HEAD.pack(self.fingerprint, self.unknown) + numbers.tobytes()
