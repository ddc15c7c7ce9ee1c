"""Running a model on shifted bases and on the other strand: augmentation, and ensembles."""

from collections.abc import Iterable, Iterator, Sequence
from functools import reduce

import torch
from torch import Tensor

from trainkeel.genome.losses import some_tracks
from trainkeel.genome.model import Predictor, TrackModel
from trainkeel.genome.window_stats import N


def shifted(bases: Tensor, shift: int) -> Tensor:
    """Shift a batch of codes or of one-hot bases to the right, and fill the gap with N."""
    shift = max(-bases.shape[1], min(shift, bases.shape[1]))
    if bases.is_floating_point():
        return torch.nn.functional.pad(bases, (0, 0, shift, -shift))
    return torch.nn.functional.pad(bases, (shift, -shift), value=N) if shift else bases


def reverse_complement(bases: Tensor) -> Tensor:
    """Give the other strand of (batch, length) codes. N stays N."""
    return torch.where(bases < N, 3 - bases, bases).flip(1)


def mean_of(outputs: Iterable[Tensor], count: int) -> Tensor:
    """Average so many predictions, with no stack of them in memory."""
    return reduce(torch.add, outputs) / count


def turned_back(outputs: Tensor, strand_pair: Sequence[int] | None) -> Tensor:
    """Map the outputs for a reverse complement, (batch, bins, tracks), to the forward strand."""
    if strand_pair is None:
        return outputs.flip(1)
    return some_tracks(outputs.flip(1), strand_pair)


class Strands:
    """Predicts some tracks of a head, and with `rc` averages over both strands.

    Args:
        columns: The head's outputs that are wanted, or None for all.
        strand_pair: The other strand of each of the head's outputs.
    """

    def __init__(
        self,
        model: TrackModel,
        head: int,
        columns: Sequence[int] | None,
        strand_pair: Sequence[int] | None,
        rc: bool,
    ) -> None:
        self._predictors = [model.predictor(head, columns)]
        if rc and strand_pair:  # on the other strand, a track is predicted as its partner
            partners = [strand_pair[i] for i in columns or range(len(strand_pair))]
            self._predictors.append(model.predictor(head, partners))
        elif rc:
            self._predictors *= 2

    def __call__(self, bases: Tensor, shifts: Sequence[int] = (0,)) -> Tensor:
        """Average the predictions for (batch, length) codes over these shifts."""
        each = (
            _joined([predictor(view) for predictor, view in self._views(shifted(bases, shift))])
            for shift in shifts
        )
        return mean_of(each, len(shifts))

    def remember(self, bases: Tensor) -> tuple[Tensor, Sequence[object]]:
        """Do what `Predictor.remember` does, for each strand."""
        outputs, memos = zip(*(p.remember(view) for p, view in self._views(bases)), strict=True)
        return _joined(outputs), memos

    def near(self, bases: Tensor, memos: Sequence[object]) -> Tensor:
        """Do what `Predictor.near` does, for each strand."""
        views = zip(self._views(bases), memos, strict=True)
        return _joined([predictor.near(view, memo) for (predictor, view), memo in views])

    def _views(self, bases: Tensor) -> Iterator[tuple[Predictor, Tensor]]:
        yield self._predictors[0], bases
        if len(self._predictors) > 1:
            is_one_hot = bases.is_floating_point()
            yield self._predictors[1], bases.flip(1, 2) if is_one_hot else reverse_complement(bases)


class Reference:
    """A window of codes, (seq_length,), whose predictions speed up those of windows like it."""

    def __init__(self, strands: Strands, bases: Tensor) -> None:
        self._strands, self.bases = strands, bases
        self._by_shift: dict[int, tuple[Tensor, Sequence[object]]] = {}

    def predict(self, bases: Tensor, shift: int, like: int) -> Tensor:
        """Predict (bins, tracks) for a shifted window that resembles this one shifted by `like`."""
        if like not in self._by_shift:
            self._by_shift[like] = self._strands.remember(shifted(self.bases[None], like))
        outputs, memos = self._by_shift[like]
        if bases is self.bases and shift == like:
            return outputs[0]
        return self._strands.near(shifted(bases[None], shift), memos)[0]

    def averaged(self, bases: Tensor, shifts: Sequence[int]) -> Tensor:
        """Average the predictions for a window over these shifts."""
        return mean_of((self.predict(bases, shift, shift) for shift in shifts), len(shifts))


def _joined(outputs: Sequence[Tensor]) -> Tensor:
    return outputs[0] if len(outputs) == 1 else (outputs[0] + outputs[1].flip(1)).div_(2)
