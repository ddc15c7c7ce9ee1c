"""A plot's frame: scales, round ticks, and lines thinned to the width of the picture."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from trainkeel.report.markup import Markup, number, tag

#: In CSS pixels, at the page's full width.
SMALL, SQUARE, WIDE = (336, 200), (336, 290), (1056, 280)
_HUGE = 1e100  # beyond it, ranges and squares would overflow


@dataclass(frozen=True)
class Scale:
    low: float
    high: float
    log: bool = False
    #: Ticks only at whole numbers.
    whole: bool = False

    @classmethod
    def around(cls, arrays: Iterable[Any], may_log: bool = False) -> "Scale":
        """With a little room. Logarithmic if it may be, and the values are far apart."""
        values = np.concatenate([[], *arrays])
        values = values[np.isfinite(values)].clip(-_HUGE, _HUGE)
        low, high = (float(values.min()), float(values.max())) if len(values) else (0.0, 1.0)
        if may_log and low >= 0 and (values > 1 / _HUGE).any():
            least = float(values[values > 1 / _HUGE].min())
            if high > 10 * least:
                room = (high / least) ** 0.04
                return cls(least / room, high * room, log=True)
        spread = high - low if high - low > 1e-9 * abs(high) + 1 / _HUGE else abs(high) or 1.0
        return cls(max(low - spread / 20, 0 if low >= 0 else -math.inf), high + spread / 20)

    def share(self, values: Any) -> np.ndarray:
        """From 0 at the low end to 1 at the high one. What is not finite gives NaN."""
        values = np.asarray(values, float)
        values = np.where(np.isfinite(values), values.clip(self.low, self.high), np.nan)
        if self.log:
            return np.log(values / self.low) / math.log(self.high / self.low)
        return (values - self.low) / (self.high - self.low)

    def ticks(self, most: int) -> list[tuple[float, str]]:
        if self.log:
            first, last = math.ceil(math.log10(self.low)), math.floor(math.log10(self.high))
            powers = range(first, last + 1, math.ceil((last - first + 1) / most))
            values = [10.0**power for power in powers]
            if len(values) < 3 and last - first < 2:
                values = [m * 10.0**p for p in range(first - 1, last + 1) for m in (1, 3)]
            return [(v, number(v, zeros=False)) for v in values if self.low <= v <= self.high]
        least = max((self.high - self.low) / most, 1 if self.whole else 0)
        unit = 10.0 ** math.floor(math.log10(least))
        gap = next(m * unit for m in (1, 2, 5, 10) if m * unit >= least)
        multiples = range(math.ceil(self.low / gap), math.floor(self.high / gap + 1e-9) + 1)
        return [(k * gap, self._label(k * gap, gap)) for k in multiples]

    def _label(self, value: float, gap: float) -> str:
        """With as many digits as tell it from its neighbours."""
        if self.whole or 1e-4 <= gap < 1e5:
            return f"{value:,.{max(0, -math.floor(math.log10(gap)))}f}".replace("-", "−")
        return number(value, zeros=False) if abs(value) < 100 * gap else f"{value:.7g}"


class Axes:
    def __init__(
        self, x: Scale, y: Scale, size: tuple[int, int], names: tuple[str, str], top: int = 10
    ) -> None:
        self.x, self.y, self.size, self.names = x, y, size, names
        self._y_ticks = y.ticks(size[1] // 33)
        labels = max((len(text) for _, text in self._y_ticks), default=0)
        self.left = max(44.0, 10 + 6.5 * labels) + (14 if names[1] else 0)
        self.right, self.top, self.bottom = size[0] - 12.0, float(top), size[1] - 38.0

    def across(self, values: Any) -> Any:
        return self.left + self.x.share(values) * (self.right - self.left)

    def up(self, values: Any) -> Any:
        return self.bottom - self.y.share(values) * (self.bottom - self.top)

    def line(self, xs: Any, ys: Any, style: str) -> list[Markup]:
        """`xs` ascend. A long line is each column's mean, over a band with its extremes."""
        x, y = self.across(xs), self.up(ys)
        if len(x) <= self.right - self.left:
            few = len(x) <= 30 and "plain" not in style
            dots = self.dots(xs, ys, f"{style}.solid", 2.5) if few else []
            thin = ".thin" if len(x) > 30 and "plain" not in style else ""
            return [tag(f"path.line.{style}{thin}", d=path(x, y)), *dots]
        # The last record is on the edge, and must not have a column to itself.
        starts = np.unique(x.clip(max=self.right - 1).astype(int), return_index=True)[1]
        known = np.add.reduceat(np.isfinite(y), starts)
        means = np.add.reduceat(np.nan_to_num(y), starts) / np.where(known, known, np.nan)
        ends = np.stack([np.fmin.reduceat(y, starts), np.fmax.reduceat(y, starts)], axis=1)
        return [
            tag(f"path.band.{style}", d=path(x[starts].repeat(2), ends.ravel())),
            tag(f"path.line.{style}", d=path(x[starts], means)),
        ]

    def dots(self, xs: Any, ys: Any, style: str, radius: float) -> list[Markup]:
        points = zip(self.across(xs).tolist(), self.up(ys).tolist(), strict=True)
        sound = ((x, y) for x, y in points if math.isfinite(x + y))
        return [tag(f"g.dots.{style}", (tag("circle", cx=x, cy=y, r=radius) for x, y in sound))]

    def draw(self, about: str, *marks: Any) -> Markup:
        parts = []
        for value, text in self._y_ticks:
            y = float(self.up(value))
            parts.append(tag("line.grid", x1=self.left, x2=self.right, y1=y, y2=y))
            parts.append(tag("text.end", text, x=self.left - 7, y=y + 4))
        longest = max(len(text) for _, text in self.x.ticks(5))
        room = int((self.right - self.left) / max(42, 8 * longest))
        for value, text in self.x.ticks(min(room, 12)):
            x = float(self.across(value))
            parts.append(tag("line.axis", x1=x, x2=x, y1=self.bottom, y2=self.bottom + 4))
            x = min(x, self.size[0] - 3.3 * len(text))
            parts.append(tag("text.middle", text, x=x, y=self.bottom + 17))
        parts.append(tag("line.axis", x1=self.left, x2=self.right, y1=self.bottom, y2=self.bottom))
        centre, middle = (self.left + self.right) / 2, (self.top + self.bottom) / 2
        parts.append(tag("text.middle", self.names[0], x=centre, y=self.size[1] - 5))
        parts.append(tag("text.middle", self.names[1], x=-middle, y=11, transform="rotate(-90)"))
        return svg(self.size, about, parts, marks)


def svg(size: tuple[int, int], about: str, *marks: Any) -> Markup:
    return tag("svg", marks, viewBox=f"0 0 {size[0]} {size[1]}", role="img", aria_label=about)


def path(x: np.ndarray, y: np.ndarray) -> str:
    """With a gap at each NaN. A point between two gaps shows as a dot."""
    parts, is_drawing = [], False
    for a, b in zip(x.tolist(), y.tolist(), strict=True):
        if is_known := math.isfinite(a + b):
            parts.append(f"L{a:.1f} {b:.1f}" if is_drawing else f"M{a:.1f} {b:.1f}h0")
        is_drawing = is_known
    return "".join(parts)


def colour(index: int) -> str:
    return f"c{index % 8}"


def figure(title: Any, picture: Markup, caption: Any = None, wide: bool = False) -> Markup:
    below = tag("p.caption", caption) if caption else None
    body = tag("div.scroll", picture) if wide else picture
    return tag("figure.wide" if wide else "figure", tag("figcaption", title), body, below)


def titled(title: str, unit: str | None) -> list[Any]:
    return [title, " ", tag("span.unit", unit)] if unit else [title]


def legend(entries: Iterable[tuple[str, Any]]) -> Markup:
    """Each entry is a style and its meaning."""
    return tag("span.legend", (tag("span", tag(f"i.{style}"), text) for style, text in entries))
