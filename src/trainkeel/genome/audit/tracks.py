"""From the tallies of a head to the tracks that are suspect, and why."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np

from trainkeel.base.settings import Tree
from trainkeel.base.words import counted, listing
from trainkeel.engine.audit import CERTAIN, Audit, Suspect, scatter_plot
from trainkeel.genome import metrics
from trainkeel.genome.audit.tallies import Tallies

#: A track by its position, with a score and a reason.
Charge = tuple[int, float, str]

#: A correlation below this is no evidence, of a track's peers or of a better place for it.
_LEARNT = 0.3
#: A track is suspect if its peers' r is so many times its own, and so many of their deviations
#: above it. Shallow tracks of one assay differ by less.
_WORSE, _DEVIATIONS = 4.0, 4.0
#: Out of place, a track has to fit this much better than in place.
_BETTER = 0.15
#: A chromosome is missing from a track if it has under this share of the model's coverage, over
#: so many windows.
_MISSING, _MIN_WINDOWS = 0.02, 4
#: Whole sexes and assays have no coverage of these.
_OPTIONAL = re.compile(r"(chr)?(Y|W|M|MT|EBV|Un.*|.*_(random|alt))", re.IGNORECASE)


def audit_tracks(heads: Sequence[tuple[str, Tallies]]) -> Audit:
    """Name the suspect tracks of each data set."""
    audit = Audit("track", sum(len(tallies.tracks.counted) for _, tallies in heads), [])
    for name, tallies in heads:
        if not tallies.windows_for_r:
            continue
        tracks, r = tallies.tracks, metrics.pearsonr(tallies.by_lag[0]).numpy()
        tests = _copies(tallies), _misplaced(tallies, r), _gaps(tallies), _unrelated(tallies, r)
        charges: dict[int, tuple[float, str]] = {}
        for position, score, reason in (charge for test in tests for charge in test):
            if score >= 1 and position in tracks.counted:  # the first test is the most telling
                charges.setdefault(position, (min(score, CERTAIN), reason))
        audit.suspects += [
            Suspect(name, tracks.index[i], score, reason, id=tracks.identifiers[i], trained=True)
            for i, (score, reason) in charges.items()
        ]
        if not (r > _LEARNT).any():
            audit.notes.append(f"The model has learnt too little of {name} to judge its tracks.")
        audit.figures.append(_figure(name, tallies, r, list(charges)))
    return audit


def _copies(tallies: Tallies) -> Iterator[Charge]:
    first: dict[bytes, int] = {}
    for position, sums in enumerate(tallies.signature.numpy().T):
        if sums.any() and (original := first.setdefault(sums.tobytes(), position)) != position:
            label = tallies.tracks.label(original)
            yield (
                position,
                CERTAIN,
                f"it has the values of {label}, as if one file were named twice",
            )


def _misplaced(tallies: Tallies, r: np.ndarray) -> Iterator[Charge]:
    places = {"as the other strand of its pair": tallies.crossed}
    for lag, sums in tallies.by_lag.items():
        side = "after" if lag > 0 else "before"
        places[f"with its peaks {counted(abs(lag), 'bin')} {side} the model's"] = sums
    fits = np.nan_to_num([metrics.pearsonr(sums).numpy() for sums in places.values()])
    for position, (best, place) in enumerate(zip(fits.max(0), fits.argmax(0), strict=True)):
        if best > _LEARNT and (r > _LEARNT).any():  # or the model itself may be out of place
            reason = f"its r is {r[position]:.2f}, but {best:.2f} {list(places)[place]}"
            yield position, float(best - r[position]) / _BETTER, reason


def _gaps(tallies: Tallies) -> Iterator[Charge]:
    sums = {k: v for k, v in tallies.by_chromosome.items() if not _OPTIONAL.fullmatch(k)}
    if len(sums) < 2:
        return
    windows, labels, predicted = np.stack(list(sums.values()), axis=1)
    usual = (labels / windows).max(axis=0)
    # The model cannot tell the chromosomes apart, so it expects coverage on one that has none.
    is_expected = (windows >= _MIN_WINDOWS) & (usual > 0) & (predicted / windows > usual / 10)
    is_missing = is_expected & (np.abs(labels) < _MISSING * predicted)
    for position in np.flatnonzero(is_missing.any(axis=0)).tolist():
        names = listing(np.array(list(sums))[is_missing[:, position]])
        reason = f"it has next to no coverage on {names}, as if its file were cut short or misnamed"
        yield position, CERTAIN / 10, reason


def _unrelated(tallies: Tallies, r: np.ndarray) -> Iterator[Charge]:
    """Compare each track with those of its assay, which a description names before a colon."""
    tracks, by_assay = tallies.tracks, defaultdict(list)
    known = [i for i in tracks.counted if np.isfinite(r[i])]
    for position in known:
        assay, colon, _ = tracks.descriptions[position].partition(":")
        by_assay[assay if colon else ""].append(position)
    for members in by_assay.values():
        peers = np.array(members if len(members) > 2 else known)
        for position in members if len(peers) > 1 else ():
            others = r[peers[peers != position]]
            usual = float(np.median(others))
            deviation = max(1.5 * float(np.median(np.abs(others - usual))), 0.01)
            gap = (usual - r[position]) / (_DEVIATIONS * deviation)
            score = min(usual / (_WORSE * max(r[position], usual / CERTAIN)), gap)
            if usual > _LEARNT:
                cause = "as another assembly or a failed assay would give"
                yield position, score, f"its r is {r[position]:.2f} against {usual:.2f}, {cause}"


def _figure(name: str, tallies: Tallies, r: np.ndarray, suspects: list[int]) -> Tree:
    points = np.array(tallies.tracks.index), r
    return scatter_plot(name, ("track", "Pearson r"), points, np.isin(np.arange(len(r)), suspects))
