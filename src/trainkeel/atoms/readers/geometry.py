"""Whether a frame can be given a neighbour list at all."""

import math

import numpy as np

from trainkeel.atoms.structures import Frame
from trainkeel.base.findings import Finding

MAX_COORDINATE = 1e6  # Å
MIN_THICKNESS = 0.1  # Å
MIN_VOLUME = 0.1  # Å³ an atom: 9,000 neighbours within 6 Å, and ten times metallic hydrogen

_CURE = "Correct the cell, or declare data.units.length."


def geometry_fault(frame: Frame) -> Finding | None:
    """The error that makes a frame unusable, if any. Overlapping atoms are not judged here."""
    fault = _coordinate_fault(frame) or _cell_fault(frame)
    if fault is None:
        return None
    return Finding(fault[0], "error", fault[1], frame.origin.file, frame.origin.index)


def _coordinate_fault(frame: Frame) -> tuple[str, str] | None:
    if not len(frame):
        return "no-atoms", "The frame has no atoms. Remove it."
    for name, rows in (("Atom {} is at", frame.positions), ("Cell vector {} is", frame.cell)):
        if not np.abs(rows).max() <= MAX_COORDINATE:  # NaN fails this too
            i = int(np.argmin((np.abs(rows) <= MAX_COORDINATE).all(axis=1)))
            return "bad-coordinates", (
                f"{name.format(i)} {_show(rows[i])}, but coordinates must be finite and within "
                f"{MAX_COORDINATE:,.0f} Å. Correct or remove the frame."
            )
    return None


def _cell_fault(frame: Frame) -> tuple[str, str] | None:
    periodic = frame.cell[frame.pbc]
    if not len(periodic):
        return None
    size, thickness = _measure(periodic)
    if not size:
        return "no-volume", (
            f"The periodic cell {', '.join(map(_show, periodic))} has no volume. "
            "Give the cell, or mark the frame as not periodic."
        )
    if thickness < MIN_THICKNESS:
        return "tiny-cell", (
            f"The cell is {thickness:.3g} Å thick, and the limit is {MIN_THICKNESS} Å. {_CURE}"
        )
    if len(periodic) < 3:
        # Across a slab or a wire the atoms take up no more than their own extent.
        size *= (1 + float(np.ptp(frame.positions, axis=0).max())) ** (3 - len(periodic))
    if (volume := size / len(frame)) < MIN_VOLUME:
        return "tiny-cell", (
            f"The cell has {volume:.3g} Å³ an atom, and the limit is {MIN_VOLUME} Å³. {_CURE}"
        )
    return None


def _measure(vectors: np.ndarray) -> tuple[float, float]:
    """The length, area or volume that 1 to 3 vectors span, and the least distance across it."""
    gram = np.eye(3)
    gram[: len(vectors), : len(vectors)] = vectors @ vectors.T
    # In plain floats: this runs for every frame, and LAPACK's overhead would outweigh the reading.
    (aa, ab, ac), (_, bb, bc), (_, _, cc) = gram.tolist()
    faces = (bb * cc - bc * bc, aa * cc - ac * ac, aa * bb - ab * ab)
    squared = aa * faces[0] - ab * (ab * cc - ac * bc) + ac * (ab * bc - ac * bb)
    if squared <= 1e-14 * aa * bb * cc:  # rounding alone
        return 0.0, 0.0
    return math.sqrt(squared), math.sqrt(squared / max(faces[: len(vectors)]))


def _show(vector: np.ndarray) -> str:
    return f"({', '.join(f'{x:.6g}' for x in vector)})"
