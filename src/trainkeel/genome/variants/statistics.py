"""The statistics that sum up how two alleles' tracks differ, under Baskerville's names."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from trainkeel.base.errors import InputError, suggest

_SCALES: dict[str, Callable[[Tensor], Tensor]] = {
    "": torch.asarray,
    "log": lambda values: torch.log2(1 + values),
    "sqrt": torch.sqrt,
}


class Comparison:
    """The tracks of both alleles on one scale, each (bins, tracks).

    Args:
        whole: The reference in all bins of the window, where `ref` may have only those of a gene.
    """

    def __init__(self, ref: Tensor, alt: Tensor, whole: Tensor, scale: str) -> None:
        self._scale, self._whole = _SCALES[scale], whole
        self.ref, self.alt = self._scale(ref), self._scale(alt)

    @cached_property
    def change(self) -> Tensor:
        return self.alt - self.ref

    @cached_property
    def profiles(self) -> tuple[Tensor, Tensor]:
        """Each allele as a distribution over its bins, lifted by the reference's lower quartile."""
        ranked, place = self._scale(self._whole).sort(dim=0).values, (len(self._whole) - 1) / 4
        lift = ranked[int(place)].lerp(ranked[min(int(place) + 1, len(ranked) - 1)], place % 1)
        p, q = (values.double() + lift for values in (self.ref, self.alt))
        return p / p.sum(dim=0), q / q.sum(dim=0)


def _largest(c: Comparison) -> Tensor:
    return c.change.gather(0, c.change.abs().argmax(dim=0, keepdim=True))[0]


def _log_ratio(c: Comparison) -> Tensor:
    """Compute log2(1 + Σ alt) - log2(1 + Σ ref), without the difference of two large sums."""
    return torch.log1p(c.change.sum(dim=0) / (1 + c.ref.sum(dim=0))) / torch.tensor(2.0).log()


def _divergence(c: Comparison) -> Tensor:
    """Compute the mean of the two Kullback-Leibler divergences, which Baskerville calls JS."""
    p, q = c.profiles
    return torch.xlogy(p - q, p / q).sum(dim=0) / 2


class Statistic(NamedTuple):
    """A number for each track."""

    compute: Callable[[Comparison], Tensor]
    scale: str = ""
    #: Whether two strands add up as squares.
    is_norm: bool = False
    #: Whether its values are too small or too large for float16.
    needs_float32: bool = False


_ON_EVERY_SCALE = {
    "SUM": Statistic(lambda c: c.change.sum(dim=0)),
    "D1": Statistic(lambda c: c.change.abs().sum(dim=0)),
    "D2": Statistic(lambda c: c.change.square().sum(dim=0).sqrt(), is_norm=True),
}
STATISTICS = {
    **{
        scale + name: statistic._replace(scale=scale)
        for name, statistic in _ON_EVERY_SCALE.items()
        for scale in _SCALES
    },
    "SED": _ON_EVERY_SCALE["SUM"],
    "logSED": Statistic(_log_ratio),
    "SAX": Statistic(_largest),
    "JS": Statistic(_divergence, needs_float32=True),
    "logJS": Statistic(_divergence, "log", needs_float32=True),
    "nD2": Statistic(lambda c: torch.sub(*c.profiles).norm(dim=0), "", True, True),
    "nDi": Statistic(lambda c: torch.sub(*c.profiles).abs().amax(dim=0), needs_float32=True),
    "REF": Statistic(lambda c: c.ref.sum(dim=0), needs_float32=True),
    "ALT": Statistic(lambda c: c.alt.sum(dim=0), needs_float32=True),
}


def require_known(names: Sequence[str]) -> None:
    """Refuse a name that is no statistic."""
    for name in names:
        if name not in STATISTICS:
            renamed = name.replace("SAD", "SUM")
            hint = f"It is now {renamed}." if renamed in STATISTICS else suggest(name, STATISTICS)
            raise InputError(f"--stats has {name!r:.40}, which is no statistic. {hint}")


def compute(names: Sequence[str], ref: Tensor, alt: Tensor, whole: Tensor) -> Tensor:
    """Compute each of these statistics, as (statistics, tracks) in float64."""
    wanted = [STATISTICS[name] for name in names]
    scaled = {
        scale: Comparison(ref, alt, whole, scale) for scale in {each.scale for each in wanted}
    }
    return torch.stack([each.compute(scaled[each.scale]).double() for each in wanted])
