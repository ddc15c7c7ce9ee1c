"""Which bases a prediction depends on, by mutating each or by the gradient."""

from collections.abc import Callable
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from trainkeel.base.errors import InputError
from trainkeel.genome.evaluate.heads import Head
from trainkeel.genome.readers.fasta import Genome
from trainkeel.genome.strands import Reference
from trainkeel.genome.window_stats import N
from trainkeel.genome.windows import Interval


class Attribution:
    """Explains log2(1 + the sum of a head's tracks over some bins), in a window around an interval.

    Both methods give (bases, 4): a number for A, C, G and T at each base of the interval.

    Args:
        over: The region whose bins are summed, or None for all bins.
    """

    def __init__(
        self, head: Head, genome: Genome, interval: Interval, over: Interval | None
    ) -> None:
        self._head, self._strands, geometry = head, head.strands(), head.geometry
        if interval.length > geometry.seq_length:
            raise InputError(
                f"{interval.region} is longer than the model's window, of "
                f"{geometry.seq_length:,} bases. Give a part of it."
            )
        window = interval.resized(geometry.seq_length)
        self._bases = torch.from_numpy(genome.read(window)).to(head.device)
        self._inside = slice(interval.start - window.start, interval.end - window.start)
        self._covered = geometry.covered(window)
        self._over = over or self._covered

    @cached_property
    def _bins(self) -> slice:
        (name, start, end), covered = self._over, self._covered
        if name != covered.chromosome or start < covered.start or end > covered.end:
            raise InputError(
                f"--over is {self._over.region}, but with its window centred on the interval the "
                f"model's bins cover only {covered.region}. Give a region within that."
            )
        width = self._head.geometry.pool_width
        return slice((start - covered.start) // width, -((covered.start - end) // width))

    def gradient(self) -> np.ndarray:
        """Differentiate by the one-hot bases."""
        one_hot = (self._bases[..., None] == torch.arange(4, device=self._head.device)).float()
        outputs = self._strands(one_hot.requires_grad_()[None], self._head.shifts)
        (gradient,) = torch.autograd.grad(self._target(outputs[0]), one_hot)
        return gradient[self._inside].numpy(force=True)

    @torch.no_grad()
    def mutagenesis(self, advance: Callable[[int], None]) -> np.ndarray:
        """Compute the change that each substitution makes. `advance` is told of each base."""
        reference, shifts = Reference(self._strands, self._bases), self._head.shifts
        before, rows = self._target(reference.averaged(self._bases, shifts)), []

        def change(position: int, code: int) -> float:
            if self._bases[position] == code:
                return 0.0
            bases = self._bases.clone()
            bases[position] = code
            return float(self._target(reference.averaged(bases, shifts)) - before)

        for position in range(self._inside.start, self._inside.stop):
            rows.append([change(position, code) for code in range(4)])
            advance(1)
        return np.array(rows, np.float32)

    def _target(self, outputs: Tensor) -> Tensor:
        total = self._head.finish(outputs[self._bins]).double().sum()
        if not (target := torch.log2(1 + total)).isfinite():
            raise InputError(
                f"the tracks add up to {float(total):.3g}, which has no logarithm. "
                "Choose tracks of coverage with --tracks."
            )
        return target


def importance(values: np.ndarray, bases: np.ndarray) -> np.ndarray:
    """Give each base's own number less the mean of all four, and for an N 0."""
    centred = values - values.mean(axis=1, keepdims=True)
    return np.where(bases < N, centred[np.arange(len(bases)), bases % N], 0)
