"""The network as a sequence of stages. A stage is the unit that checkpointing recomputes."""

from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from trainkeel.families.seqnn.activations import Activate
from trainkeel.families.seqnn.fast.lookup import LARGEST_POOL, look_up, one_hot
from trainkeel.families.seqnn.layers import Chain, Conv, Crop, Mode, apply_in_turn, starts_fused
from trainkeel.families.seqnn.pooling import MaxPool

#: These activations leave 0 as it is, so on one-hot bases they are only a factor.
_FACTORS = "relu", "gelu", "exact_gelu", "sigmoid_gelu", "tanh"


class Location(NamedTuple):
    """Where a tensor that is kept for a skip connection is made."""

    stage: int
    #: Whether it is the stage's output, and not the input of the stage's pool.
    pooled: bool = True


#: The tensors that later stages add.
Kept = dict[Location, Tensor]


class Stage(nn.Module):
    """Some layers, and perhaps a pool. On base codes, its first convolution is a look-up."""

    #: The kept tensor that the stage takes beside its input.
    source: Location | None = None

    def __init__(self, body: Chain, pool: nn.Module | None = None) -> None:
        super().__init__()
        self.body, self.pool = body, pool

    def forward(self, x: Tensor, skip: Tensor | None, mode: Mode) -> tuple[Tensor, Tensor | None]:
        """Return the output, and the pool's input unless the pool was fused with the look-up."""
        layers = list(self.body)
        if not x.is_floating_point():
            factor, conv = 1.0, layers.pop(0)
            if isinstance(conv, Activate):
                factor, conv = conv(torch.ones((), dtype=torch.float64), mode).item(), layers.pop(0)
            assert isinstance(conv, Conv)
            weight = conv.weight if factor == 1 else conv.weight * factor
            size = self.pool.size if isinstance(self.pool, MaxPool) else 0
            if not layers and 0 < size <= LARGEST_POOL and x.shape[1] % size == 0:
                return look_up(x, weight, conv.bias, size), None
            x = look_up(x, weight, conv.bias, 1)
        x = apply_in_turn(layers, x, mode)
        return (x if self.pool is None else self.pool(x, mode)), x

    @property
    def reads_codes(self) -> bool:
        """Whether it starts with a convolution that can be a look-up."""
        first, *rest = self.body
        if rest and isinstance(first, Activate) and first.name in _FACTORS:
            first = rest[0]
        if not isinstance(first, Conv) or first.padding == "valid":
            return False
        return first.window.stride == first.window.dilation == 1


class Unet(Stage):
    """Doubles the length of its input, and adds an earlier tensor of that length.

    A cropping that follows it takes the place of its pool.
    """

    def __init__(
        self, source: Location, coarse: Chain, fine: Chain, body: Chain, width: int
    ) -> None:
        nn.Module.__init__(self)  # The branches come before the body in the order of parameters.
        self.source, self.pool, self.width = source, None, width
        self.coarse, self.fine, self.body = coarse, fine, body
        #: Whether nothing reads what is cropped, so the fast path need not compute it.
        self.crops_early = False

    def forward(self, x: Tensor, skip: Tensor | None, mode: Mode) -> tuple[Tensor, Tensor | None]:
        crop = self.pool
        if not (mode.fast and self.crops_early and isinstance(crop, Crop)):
            return super().forward(_join(self.coarse(x, mode), self.fine(skip, mode)), None, mode)
        assert skip is not None
        left, right = (max(side - self.width // 2, 0) // 2 for side in (crop.left, crop.right))
        coarse = _cropped_inside(self.coarse, x, Crop(left, right), mode)
        fine = _cropped_inside(self.fine, skip, Crop(2 * left, 2 * right), mode)
        rest = Crop(crop.left - 2 * left, crop.right - 2 * right)
        return rest(self.body(_join(coarse, fine), mode), mode), None


def _join(coarse: Tensor, fine: Tensor) -> Tensor:
    """Repeat each position of `coarse` twice, and add `fine`."""
    return (fine.unflatten(1, (-1, 2)) + coarse.unsqueeze(2)).flatten(1, 2)


def _cropped_inside(branch: Chain, x: Tensor, crop: Crop, mode: Mode) -> Tensor:
    """Crop after a branch's norm, which is its only layer that looks beyond a position."""
    layers = list(branch)
    layers.insert(2 if starts_fused(layers, x, mode) else 1, crop)
    return apply_in_turn(layers, x, mode)


class Stages(nn.Module):
    """Applies stages in turn. The caller applies `last_activation` to the result."""

    def __init__(self, stages: list[Stage], kept: list[Location], last_activation: str) -> None:
        super().__init__()
        self.stages = nn.ModuleList(stages)
        self.last_activation = last_activation
        self._skips = {stage.source for stage in stages if stage.source is not None}
        for number, stage in enumerate(stages):
            if isinstance(stage, Unet):
                stage.crops_early = Location(number, pooled=False) not in self._skips
        self._reads_codes = stages[0].reads_codes and Location(0, pooled=False) not in kept

    def forward(self, x: Tensor, mode: Mode, checkpointing: bool = False) -> Tensor:
        return self.run(x, {}, range(len(self.stages)), mode, checkpointing)

    def run(
        self, x: Tensor, kept: Kept, numbers: range, mode: Mode, checkpointing: bool = False
    ) -> Tensor:
        """Apply some of the stages. They take from `kept` what they add, and put more into it."""
        if not x.is_floating_point() and not (mode.fast and self._reads_codes):
            x = one_hot(x, next((p.dtype for p in self.parameters()), torch.float32))
        checkpointing = checkpointing and torch.is_grad_enabled()
        for number in numbers:
            stage = self.stages[number]
            assert isinstance(stage, Stage)
            skip = kept[stage.source] if stage.source else None
            run = partial(_checkpointed, stage) if checkpointing else stage
            x, inner = run(x, skip, mode)
            for location, tensor in (Location(number), x), (Location(number, pooled=False), inner):
                if location in self._skips:
                    kept[location] = tensor
            del inner, tensor  # Or this stage's largest tensor would outlive the next stage.
        return x


def _checkpointed(
    stage: Stage, x: Tensor, skip: Tensor | None, mode: Mode
) -> tuple[Tensor, Tensor]:
    def run(x: Tensor, skip: Tensor | None) -> tuple[Tensor, Tensor]:
        nonlocal mode
        current, mode = mode, mode._replace(recomputing=True)
        return stage(x, skip, current)

    return checkpoint(run, x, skip, use_reentrant=False)
