"""Examining the values of properties."""

from collections.abc import Mapping, Sequence
from functools import partial

import numpy as np
from torch import Tensor

from trainkeel.atoms.audit import causes
from trainkeel.atoms.audit.examiner import Examiner, Observed
from trainkeel.atoms.audit.peers import MIN_SAMPLES, NEAREST, Peers, score_among_peers
from trainkeel.atoms.neighbours import NeighbourCache
from trainkeel.atoms.nn.config import ModelConfig
from trainkeel.atoms.structures import Frame, Structures
from trainkeel.atoms.training.losses import collate_targets
from trainkeel.base.settings import Tree
from trainkeel.engine.audit import scatter_plot

#: Times the upper quartile of the peers' errors. About 1 in 200 sound labels get this far.
_FAR = 4.5
#: A model learns most of its training labels by heart, which leaves the others' errors a long tail.
_LEARNT_BY_HEART = 1.6
#: A class is suspect only if the model gives it less than this probability.
_UNLIKELY = 0.1
#: From a quartile to the last twentieth, once tamed. A normal distribution has 0.55.
_TAIL = 0.65
#: A model with this share of a constant's error has learnt little.
_UNLEARNT = 0.5
_TARGETS_DRAWN = 9


class PropertyExaminer(Examiner):
    """Examines each target by itself. A frame's marks are its labels less the predictions.

    A wrong label is learnt late, so its mean error through training still shows it when the final
    model does not. That mean is used wherever there is one.
    """

    def __init__(self, data: Structures, neighbours: NeighbourCache, config: ModelConfig) -> None:
        super().__init__(data, neighbours)
        self.labels, self._classify = config.target_names, config.is_classifier

    def marks(self, frames: Sequence[Frame], predicted: Mapping[str, Tensor]) -> Tensor:
        return collate_targets(frames)[0] - predicted["prediction"].cpu()

    @np.errstate(all="ignore")
    def scores(self, observed: Observed) -> np.ndarray:
        predicted, has_mean = self._expected(observed), np.isfinite(observed.mean)
        columns = zip(self.data.targets.T, predicted.T, has_mean.T, strict=True)
        scores = np.column_stack([self._scores(*own, observed.is_trained) for own in columns])
        return scores / len(self.labels) ** 0.1  # each target is one more chance to be far out

    def is_near_a_constant(self, observed: Observed) -> bool:
        is_known = np.isfinite(observed.marks).any(axis=0)
        labels, errors = self.data.targets[:, is_known], observed.marks[:, is_known]
        of_model, of_constant = (
            np.nanquantile(np.abs(own), 0.75, axis=0)
            for own in (errors, labels - np.nanmedian(labels, axis=0))
        )
        # A target that is mostly one value gives a constant no error to compare with.
        return bool(np.all((of_model > _UNLEARNT * of_constant) & (of_constant > 0)))

    def _expected(self, observed: Observed) -> np.ndarray:
        errors = np.where(np.isfinite(observed.mean), observed.mean, observed.marks)
        return self.data.targets - errors

    def _scores(
        self, label: np.ndarray, model: np.ndarray, has_mean: np.ndarray, is_trained: np.ndarray
    ) -> np.ndarray:
        is_known = np.isfinite(model)
        if np.count_nonzero(is_known) <= MIN_SAMPLES:
            return np.zeros(len(label))
        if self._classify:
            errors = -np.log1p(-np.abs(label - model).clip(max=1 - 1e-9))
            least = -np.log(_UNLIKELY) / _FAR
        else:
            label, model = _tamed(np.stack([label, model]), label[is_known])
            errors = np.abs(label - model)
            # A target that is mostly zero has no error there, which says nothing of the rest.
            least = max(np.quantile(errors[is_known], 0.9) / 4, np.finfo(np.float32).eps)
        is_final = is_trained & ~has_mean
        usual = np.maximum(least, _usual_errors(errors, is_final, has_mean, ~is_trained))
        score = partial(_among_peers, errors / usual)
        scores = score_among_peers(score, [self.traits, model, model], is_known)
        return np.where(is_final, scores / _LEARNT_BY_HEART, scores)

    def explain(
        self,
        observed: Observed,
        scores: np.ndarray,
        predictions: Mapping[int, Mapping[str, np.ndarray]],
    ) -> tuple[dict[int, list[str]], list[Tree]]:
        labels, expected, is_suspect = self.data.targets, self._expected(observed), scores >= 1
        reasons: dict[int, list[str]] = {i: [] for i in predictions}
        figures = []
        for k, name in enumerate(self.labels):
            errors = np.abs(labels[:, k] - expected[:, k])
            if not np.isfinite(errors).any():
                continue
            usual = float(np.nanquantile(errors, 0.75))
            for i in np.flatnonzero(is_suspect[:, k]).tolist():
                values = labels[i, k], expected[i, k], usual
                reasons[i].append(causes.of_target(name, *values, classify=self._classify))
            points, axes = (expected[:, k], labels[:, k]), ("what the model expects", "label")
            figures.append(scatter_plot(name, axes, points, is_suspect[:, k], is_parity=True))
        return reasons, figures[:_TARGETS_DRAWN]


def _tamed(values: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Keep the middle of the labels' range as it is, and take the logarithm of its tails.

    A model is far off in a heavy tail, where the labels are no less sound. So a tail that is long
    even then is shrunk to the usual length.
    """
    quantiles = np.quantile(labels, [0.05, 0.25, 0.5, 0.75, 0.95])
    middle, width = quantiles[2], quantiles[3] - quantiles[1] or labels.std() or 1
    lowest, low, _, high, highest = np.arcsinh((quantiles - middle) / width)
    values = np.arcsinh((values - middle) / width)
    below = np.minimum(values - low, 0) / max((low - lowest) / _TAIL, 1)
    above = np.maximum(values - high, 0) / max((highest - high) / _TAIL, 1)
    return values.clip(low, high) + below + above


def _usual_errors(errors: np.ndarray, *parts: np.ndarray) -> np.ndarray:
    """Give each sample the upper quartile of its part's errors.

    The last part, which is held out, gets the highest of them all, and so does a part that is too
    small to have a quartile.
    """
    own = (errors[part & np.isfinite(errors)] for part in parts)
    levels = [np.quantile(e, 0.75, method="lower") if len(e) > NEAREST else np.nan for e in own]
    usual = np.select(parts[:-1], levels[:-1], np.nan)
    return np.where(np.isnan(usual), np.nanmax(levels), usual)


def _among_peers(errors: np.ndarray, peers: Peers) -> np.ndarray:
    """Score errors that are in units of the whole set's. Easy peers make no label suspect."""
    return errors / (_FAR * np.maximum(peers.upper(errors), 1))
