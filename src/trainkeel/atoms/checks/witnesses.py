"""One measurement of a file, which speaks for some ways of reading it and against others."""

from dataclasses import dataclass

import numpy as np

#: In this order, in every array of corrections.
QUANTITIES = ("length", "energy", "forces", "virial")
OFF_DIAGONAL = ("yz", "xz", "xy")
CERTAIN = 6.0  # standard errors
_ODD = 3.0  # the most misfit of a ratio that is only unusual
_MOST_DOUBT = 9.0  # the misfit of a coincidence that does not hold

#: The factors by which right data is never too small or too large.
Bounds = tuple[float, float]
UNBOUNDED = (np.inf, np.inf)


@dataclass(frozen=True)
class Witness:
    """A measured ratio, which is 1 if the file is read rightly."""

    #: It is the size of one quantity over that of another, or over what nature has.
    of: str
    over: str | None
    ratio: float
    #: The factor by which it is usually off on right data.
    scatter: float
    #: With none, it only helps to choose among readings.
    bounds: Bounds = UNBOUNDED
    #: In standard errors, how clearly it shows its sign.
    clarity: float = 0.0
    #: What was seen of its size and of a negative sign, as phrases.
    seen: str = ""
    seen_negative: str = ""
    #: Right data may have any ratio, but hardly one that a unit turns into 1.
    coincidence: bool = False
    #: It is held against the reference file, and not against nature.
    relative: bool = False
    #: Of a virial: the components that are read as yz, xz and xy, as far as it shows them.
    order: tuple[str, ...] = OFF_DIAGONAL
    #: Of the frames that show it, as these turn energies per atom and stresses into totals.
    atoms: float = 1.0
    volume: float = 1.0

    def corrected(self, corrections: np.ndarray) -> np.ndarray:
        """The ratio under each of some readings, from their (readings, quantities) factors."""
        ratio = self.ratio * corrections[:, QUANTITIES.index(self.of)]
        return ratio / corrections[:, QUANTITIES.index(self.over)] if self.over else ratio

    def misfit(self, ratio: np.ndarray) -> np.ndarray:
        """Of the size of some corrected ratios. It is infinite where they are ruled out."""
        size, (below, above) = np.abs(ratio), self.bounds
        misfit = np.abs(np.log(size)) / np.log(self.scatter)
        if self.coincidence:
            return np.minimum(misfit, _MOST_DOUBT)
        # On a side with no bound, right data may be far off for reasons of its own.
        misfit = np.minimum(
            misfit, np.where(np.isinf(np.where(size < 1, below, above)), _ODD, np.inf)
        )
        return np.where((size < 1 / below) | (size > above), np.inf, misfit)

    def sign_misfit(self, ratio: np.ndarray) -> np.ndarray:
        return np.where(ratio > 0, 0.0, np.inf if self.clarity >= CERTAIN else self.clarity)
