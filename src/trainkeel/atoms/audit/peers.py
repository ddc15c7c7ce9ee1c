"""A sample's peers: the others of its kind, which show how hard that kind is for the model.

Kinds are told apart by geometry, composition and the model's predictions. No label takes part, so
a wrong one cannot move its sample among harder ones.
"""

from collections.abc import Callable, Sequence

import numpy as np
from scipy.spatial import KDTree

from trainkeel.atoms.neighbours import NeighbourCache
from trainkeel.atoms.structures import Structures
from trainkeel.engine.sampler import spread

#: With fewer labels than this, none stands out.
MIN_SAMPLES = 12
#: So many peers outvote the wrong labels among them. The nearest few are of one kind even in a
#: small set.
_PEERS, NEAR, NEAREST = 16, 8, 4
#: Peers are drawn from at most this many samples, so that the search takes linear time.
_MAX_POOL = 20_000
_COMPOSITION_AXES = 4
#: A difference below this, in a logarithm or an atomic fraction, makes no other kind.
_RESOLUTION = 0.05
#: Within this distance, in deviations of the traits, samples are as good as the same.
_SAME = 0.1
_MAX_HANDICAP = 10


def traits_of(data: Structures, neighbours: NeighbourCache) -> np.ndarray:
    """Describe each frame by its packing, its composition and its state: (n_frames, n_traits)."""
    pairs, closest = neighbours.measure(data)
    packing = np.log([1 + pairs / data.sizes, closest.clip(0.1, neighbours.cutoff) ** 3]).T
    fractions = np.divide(data.composition(), data.sizes[:, None], dtype=np.float32)
    covariance = np.atleast_2d(np.cov(spread(fractions, _MAX_POOL).T, ddof=0))
    axes = np.linalg.eigh(covariance)[1][:, -_COMPOSITION_AXES:]
    return np.hstack([packing, fractions @ axes, data.state])


class Peers:
    """The nearest others of each sample.

    Args:
        traits: Columns, each (n_samples,) or (n_samples, n). Each counts by its own deviation.
        is_witness: The samples that may be peers.

    Attributes:
        novelty: How many times farther each sample is from its peers than they are from theirs,
            and at least 1. The only slab among bulk cells has no peers to speak for it.
    """

    def __init__(self, traits: Sequence[np.ndarray], is_witness: np.ndarray) -> None:
        self.is_witness = is_witness
        points = np.nan_to_num(np.column_stack(traits), posinf=0, neginf=0)
        pool = spread(np.flatnonzero(is_witness), _MAX_POOL)
        points /= np.maximum(points[pool].std(axis=0), _RESOLUTION)
        distances, found = KDTree(points[pool]).query(points, min(_PEERS + 1, len(pool)))
        # A sample in the pool finds itself, which goes last and is cut off.
        is_itself = pool[found] == np.arange(len(points))[:, None]
        order = np.argsort(is_itself, kind="stable")[:, :-1]
        self._indices = np.take_along_axis(pool[found], order, axis=1)
        gap = _SAME + np.median(np.take_along_axis(distances, order[:, :NEAREST], axis=1), axis=1)
        self.novelty = np.maximum(gap / self.median(gap), 1)

    def median(self, values: np.ndarray, count: int = _PEERS) -> np.ndarray:
        """Give for each sample the median of the values of so many of its peers."""
        return np.median(values[self._indices[:, :count]], axis=1)

    def upper(self, values: np.ndarray) -> np.ndarray:
        """Give for each sample the upper quartile of its peers' values."""
        return np.quantile(values[self._indices], 0.75, axis=1)

    def scatter(self, values: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
        """Give the middle and the width of the range of the values of so many peers."""
        own = values[self._indices[:, :count]]
        return (own.max(axis=1) + own.min(axis=1)) / 2, np.ptp(own, axis=1)

    def handicap(self, errors: np.ndarray, is_trained: np.ndarray) -> np.ndarray:
        """Give the factor by which each sample's error is larger for not being trained on."""
        if not (held_out := self.is_witness & ~is_trained).any():
            return np.ones(len(errors))
        ratio = np.quantile((errors / self.median(errors))[held_out], 0.5, method="lower")
        return np.where(is_trained, 1, np.clip(ratio, 1, _MAX_HANDICAP))


def score_among_peers(
    score: Callable[[Peers], np.ndarray], traits: Sequence[np.ndarray], is_known: np.ndarray
) -> np.ndarray:
    """Score the labels that are known, and then once more with no suspect among the peers."""
    scores = np.zeros(len(is_known))
    for _ in range(2):
        is_witness = is_known & (scores < 1)
        if np.count_nonzero(is_witness) < MIN_SAMPLES:
            break
        scores = np.where(is_known, np.nan_to_num(score(Peers(traits, is_witness))), 0)
        if scores.max() < 1:
            break
    return scores
