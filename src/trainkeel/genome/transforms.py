"""From a model's outputs back to the coverage that its targets were made from."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from trainkeel.genome.readers.coverage import power_of
from trainkeel.genome.tracks import Transform


class Untransform:
    """Undoes the soft clip and the power of each track. What a hard clip took is lost.

    Args:
        old: Whether the targets were made as for the Borzoi paper.
        unscale: Whether to divide by `scale` too, which Baskerville's variant scores do not.
    """

    def __init__(
        self, transforms: Sequence[Transform], old: bool, unscale: bool, device: torch.device
    ) -> None:
        def column(key: str, default: float) -> Tensor:
            values = (transform.get(key) for transform in transforms)
            return torch.tensor([default if v is None else v for v in values], device=device)

        powers = [power_of(str(transform.get("sum_stat", "sum")), old) for transform in transforms]
        self._exponent = torch.tensor([1 / power for power in powers], device=device)
        self._scale, self._soft = column("scale", 1.0), column("clip_soft", math.inf)
        self._old, self._unscale = old, unscale

    def __call__(self, values: Tensor) -> Tensor:
        """Map (..., tracks) to the same shape."""
        lift = 0 if self._old else 1
        if self._old:
            values = values / self._scale
        knee = self._soft - lift
        excess = (values - knee).clamp(min=0)  # or with no soft clip, the gradient would be NaN
        values = torch.where(values > self._soft, knee + excess.square(), values)
        values = torch.where(self._exponent == 1, values, (values + lift) ** self._exponent - lift)
        if self._old:
            return values if self._unscale else values * self._scale
        return values / self._scale if self._unscale else values
