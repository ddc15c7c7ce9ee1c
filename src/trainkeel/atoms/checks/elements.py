"""The data's elements against the model's, and the room that the model has for neighbours."""

from collections.abc import Iterator, Sequence

import numpy as np

from trainkeel.atoms.checks.codes import finding
from trainkeel.atoms.checks.geometry import overlapping
from trainkeel.atoms.checks.survey import listing
from trainkeel.atoms.neighbours import NeighbourCache
from trainkeel.atoms.structures import Structures
from trainkeel.base.findings import Finding


def unknown_elements(data: Structures, known: Sequence[str]) -> list[Finding]:
    """An error on each frame that holds an element outside `known`."""
    strangers = ~np.isin(data.elements, list(known))
    if not strangers.any():
        return []
    present = (data.composition() > 0) & strangers
    return [
        finding(
            "element-unknown",
            f"holds {listing(data.elements[present[i]])}, but the model knows only "
            f"{listing(known)}; remove the frame, or use a model that has its elements",
            data.origin(i),
        )
        for i in np.flatnonzero(present.any(axis=1)).tolist()
    ]


def untrained_elements(train: Structures, valid: Structures) -> Iterator[Finding]:
    for k in np.flatnonzero(~np.isin(valid.elements, train.elements)):
        first = int(np.searchsorted(valid.offsets, np.argmax(valid.species == k), "right")) - 1
        yield finding(
            "element-untrained",
            f"{valid.elements[k]} occurs in validation but never in training, so the model "
            "learns nothing of it; move some such frames to the training data",
            valid.origin(first),
        )


def neighbour_counts(
    data: Structures, neighbours: NeighbourCache, elements: Sequence[str]
) -> list[int]:
    """For each of `elements`, the most neighbours of it that any atom has.

    Frames with other elements or overlapping atoms are passed over, as training leaves them out.
    """
    strangers = data.composition()[:, ~np.isin(data.elements, list(elements))].sum(axis=1)
    faulty = [i for i, _ in overlapping(data, neighbours.measure(data)[1], neighbours)]
    most = neighbours.most_neighbours(
        data.subset(np.setdiff1d(np.flatnonzero(strangers == 0), faulty))
    )
    return [most.get(name, 0) for name in elements]


def small_sel(sel: Sequence[int], needed: Sequence[int], elements: Sequence[str]) -> list[Finding]:
    """A warning if `sel` has no room for the neighbours that `neighbour_counts` found."""
    rows = list(zip(elements, sel, needed, strict=True))
    short = [f"{need} {name} (room for {room})" for name, room, need in rows if room < need]
    if not short:
        return []
    enough = [int(max(room, need)) for _, room, need in rows]
    message = f"sel is too small: an atom's neighbours number up to {listing(short)}"
    return [finding("sel-small", f"{message}; set sel to at least {enough}")]
