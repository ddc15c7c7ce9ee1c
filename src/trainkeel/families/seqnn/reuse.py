"""Predicting a variant without computing again what it cannot have changed.

The first stages of a trunk are convolutions and pools, so a changed base reaches only a few of
their positions. Those are computed on a short piece of the window, and put into the tensors of the
reference. The rest of the trunk, from the first attention on, is computed whole.
"""

from collections.abc import Iterator, Sequence
from copy import deepcopy
from typing import NamedTuple

import numpy as np
from torch import Tensor, nn

from trainkeel.families.seqnn.activations import Activate, activate
from trainkeel.families.seqnn.adapters import Houlsby
from trainkeel.families.seqnn.fast.kernels import at_least_float32
from trainkeel.families.seqnn.layers import (
    Chain,
    Conv,
    Dense,
    Dropout,
    Mode,
    Residual,
    Scale,
    Separable,
)
from trainkeel.families.seqnn.norms import BatchNorm, LayerNorm
from trainkeel.families.seqnn.pooling import MaxPool, SoftmaxPool
from trainkeel.families.seqnn.stages import Kept, Stage, Stages
from trainkeel.genome.model import Predictor

#: In evaluation, these look at one position alone, or only hold other layers.
_POINTWISE = (
    Stage,
    Chain,
    Residual,
    Separable,
    Dense,
    BatchNorm,
    LayerNorm,
    Activate,
    Dropout,
    Scale,
    Houlsby,
)


class _Front(NamedTuple):
    """The first stages of a trunk."""

    depth: int = 0
    #: The bases in one position of their output.
    stride: int = 1
    #: A base changes no position that lies more bases away than this.
    reach: int = 0

    @property
    def margin(self) -> int:
        """The reach, rounded up to whole positions."""
        return -(-self.reach // self.stride) * self.stride


class _Memo(NamedTuple):
    bases: Tensor
    #: The front's output, and its tensors that later stages add.
    output: Tensor
    kept: Kept


class SeqNNPredictor(Predictor):
    """Computes only the wanted rows of the last layer, and only the changed part of the front."""

    def __init__(
        self, trunk: Stages, head: Stages, tracks: Sequence[int] | None, length: int, mode: Mode
    ) -> None:
        self._trunk, self._mode = trunk, mode
        self._head_stages, self._tracks = _narrowed(head, tracks)
        self._front = _front_of(trunk, length)

    def __call__(self, bases: Tensor) -> Tensor:
        return self._tracks_from(self._trunk(bases, self._mode))

    def remember(self, bases: Tensor) -> tuple[Tensor, _Memo]:
        memo = _Memo(bases, *self._run_front(bases))
        return self._run_rest(memo.output, memo.kept), memo

    def near(self, bases: Tensor, memo: _Memo) -> Tensor:
        length, margin = bases.shape[1], self._front.margin
        spans = list(self._spans((bases != memo.bases)[0].numpy(force=True)))
        if not self._front.depth or sum(b - a + 2 * margin for a, b in spans) >= length:
            return self(bases)
        output, kept = memo.output.clone(), {at: x.clone() for at, x in memo.kept.items()}
        for start, end in spans:
            # The piece's own ends are padded as the window's are, which spoils one margin of it.
            low, high = max(start - margin, 0), min(end + margin, length)
            new_output, new_kept = self._run_front(bases[:, low:high])
            for whole, piece in [(output, new_output), *((kept[at], new_kept[at]) for at in kept)]:
                stride = length // whole.shape[1]
                inner = slice((start - low) // stride, (end - low) // stride)
                whole[:, start // stride : end // stride] = piece[:, inner]
        return self._run_rest(output, kept)

    def _spans(self, is_changed: np.ndarray) -> Iterator[tuple[int, int]]:
        """Yield the stretches of bases whose positions have to be computed again."""
        stride, margin = self._front.stride, self._front.margin
        changed = np.flatnonzero(is_changed) // stride * stride
        for run in np.split(changed, np.flatnonzero(np.diff(changed) > 4 * margin + stride) + 1):
            if len(run):
                yield (
                    max(int(run[0]) - margin, 0),
                    min(int(run[-1]) + stride + margin, len(is_changed)),
                )

    def _run_front(self, bases: Tensor) -> tuple[Tensor, Kept]:
        kept: Kept = {}
        return self._trunk.run(bases, kept, range(self._front.depth), self._mode), kept

    def _run_rest(self, x: Tensor, kept: Kept) -> Tensor:
        rest = range(self._front.depth, len(self._trunk.stages))
        return self._tracks_from(self._trunk.run(x, dict(kept), rest, self._mode))

    def _tracks_from(self, x: Tensor) -> Tensor:
        head, mode = self._head_stages, self._mode
        x = at_least_float32(head(activate(self._trunk.last_activation, x, mode), mode))
        x = activate(head.last_activation, x, mode)
        return x if self._tracks is None else x[..., self._tracks]


def _narrowed(head: Stages, tracks: Sequence[int] | None) -> tuple[Stages, list[int] | None]:
    """Give a head that computes only these tracks, or else the tracks that are left to select."""
    if tracks is None:
        return head, None
    if type(_last_layer(head)) is not Dense or head.last_activation == "softmax":
        return head, list(tracks)
    last = _last_layer(head := deepcopy(head))
    for name, values in list(last.named_parameters()):
        setattr(last, name, nn.Parameter(values.detach()[list(tracks)], requires_grad=False))
    return head, None


def _last_layer(head: Stages) -> nn.Module:
    return list(head.modules())[-1]


def _front_of(trunk: Stages, length: int) -> _Front:
    """Take as many stages as leave a piece around one base at most half as long as the window."""
    front = _Front()
    for stage in trunk.stages:
        stride, reach = front.stride, front.reach
        for layer in stage.modules():
            if isinstance(layer, Conv) and layer.padding == "same":
                reach += layer.window.reach // 2 * stride
                stride *= layer.window.stride
            elif isinstance(layer, MaxPool | SoftmaxPool):
                stride *= layer.size
            elif type(layer) not in _POINTWISE:
                return front
        longer = _Front(front.depth + 1, stride, reach)
        if length % stride or 4 * longer.margin + stride > length / 2:
            return front
        front = longer
    return front
