"""A sequence logo: each base as its letter, as high as it is important."""

from collections.abc import Sequence

from trainkeel.report.markup import Markup, number, tag

#: Outlines in a square of side 10 that stands on the origin, so that no font is needed.
_LETTERS = {
    "A": ("c2", "M0 0 4 10h2L10 0H8L7 2.6H3L2 0ZM3.7 4.4h2.6L5 7.8Z"),
    "C": ("c0", "M10 7.4A5.3 5 0 1 1 10 2.6L8.1 3.4A3.2 3.1 0 1 0 8.1 6.6Z"),
    "G": ("c1", "M10 7.4A5.3 5 0 1 1 10 2.6V5.2H5.4V3.6H8.1A3.2 3.1 0 1 0 8.1 6.6Z"),
    "T": ("alarm", "M0 10h10V8H6V0H4V8H0Z"),
}
_BASES_IN_A_ROW, _HEIGHT, _LEFT = 100, 110, 56


def logo(bases: str, heights: Sequence[float], first: int) -> list[Markup]:
    """Draw rows on one scale. `first` is the position of the first base."""
    high, low = max(0.0, *heights), min(0.0, *heights)
    unit = _HEIGHT / (high - low or 1)
    zero, rows = 8 + high * unit, []
    for start in range(0, len(bases), _BASES_IN_A_ROW):
        own = range(start, min(start + _BASES_IN_A_ROW, len(bases)))
        marks = [tag("path.zero", d=f"M{_LEFT} {zero:.1f}h{10 * len(own)}")]
        for value in {high, low}:
            y = zero - value * unit + 4
            marks.append(tag("text", number(value), x=_LEFT - 6, y=y, text_anchor="end"))
        for i in own:
            x = _LEFT + 10 * (i - start)
            if (i - start) % 20 == 0:
                marks.append(tag("text", f"{first + i:,}", x=x, y=_HEIGHT + 26))
            if bases[i] in _LETTERS:
                colour, outline = _LETTERS[bases[i]]
                foot, size = zero - min(heights[i], 0) * unit, abs(heights[i]) * unit / 10
                title = tag("title", f"{bases[i]} at {first + i:,}: {number(heights[i])}")
                place = f"translate({x} {foot:.2f}) scale(.94 {-size:.3f})"
                marks.append(tag(f"path.letter.{colour}", title, d=outline, transform=place))
        box = f"0 0 {_LEFT + 10 * _BASES_IN_A_ROW} {_HEIGHT + 40}"
        rows.append(tag("svg.logo", marks, viewBox=box, role="img"))
    return rows
