"""Fitting a model's offsets and scale before step 1, in a way that withstands faulty frames."""

from collections.abc import Iterator, Sequence

import numpy as np

from trainkeel.atoms.checks import overlaps
from trainkeel.atoms.checks.targets import far_out, follows_composition
from trainkeel.atoms.neighbours import NeighbourCache
from trainkeel.atoms.nn.config import ModelConfig
from trainkeel.atoms.offsets.compositions import spanning_rows
from trainkeel.atoms.offsets.least_squares import fit_shares, robust_residuals, row_blocks, solve
from trainkeel.atoms.structures import Frame, Structures
from trainkeel.base.console import log
from trainkeel.engine.sampler import STATISTICS, spread, stream

#: No chemistry moves a frame's energy by this much, in eV/atom.
_OUTLIER = 10.0
_SAMPLE_FRAMES, _FRAMES_PER_ELEMENT = 64, 8
_THINNED_ATOMS = 512


def sample_frames(
    data: Structures, neighbours: NeighbourCache, per_file: int, seed: int
) -> Iterator[Frame]:
    """Draw a few of each file's frames, and skip any with atoms on top of each other."""
    for number, indices in enumerate(data.by_file().values()):
        for frame in data.subset(stream(seed, STATISTICS, number).permutation(indices)[:per_file]):
            if not overlaps(frame, neighbours(frame)):
                yield frame


def sample_for_offsets(train: Structures, neighbours: NeighbourCache, seed: int) -> Structures:
    """Draw random frames, and add enough others to determine every offset that the data does."""
    count = max(_SAMPLE_FRAMES, _FRAMES_PER_ELEMENT * len(train.elements))
    data = train.where(train.has["energy"] & (train.sizes > 1)) or train
    frames = spread(list(sample_frames(data, neighbours, count, seed)), count)
    rows = spanning_rows(data.composition())
    spanning = sample_frames(data.subset(rows), neighbours, len(rows), seed)
    return Structures({frame.origin: frame for frame in (*frames, *spanning)}.values())


def thinned(sample: Structures) -> Structures:
    """Keep a few hundred of a sample's atoms, and the frames that determine its offsets."""
    chosen = spread(range(len(sample)), int(_THINNED_ATOMS / sample.sizes.mean()))
    with_element = sample.composition().argmax(axis=0).tolist()
    return sample.subset(sorted({*chosen, *spanning_rows(sample.composition()), *with_element}))


def fit_targets(
    data: Structures, elements: Sequence[str], config: ModelConfig, values: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Fit a property model's offsets and scale to `values`, (n_frames, n_targets).

    For an extensive property each element has its own offset. Otherwise all have the mean.

    Returns:
        The offsets, (n_elements, n_targets), and the scale, (n_targets,).
    """
    offsets, scale = np.zeros((len(elements), values.shape[1])), np.ones(values.shape[1])
    counts = data.composition(elements)
    atoms = data.sizes if config.is_extensive else np.ones(len(data))
    for k, column in enumerate(values.T):
        each = column / atoms
        if not (kept := ~np.isnan(each) & ~far_out(each)).any():
            continue
        if config.is_classifier:
            offsets[:, k] = np.log((each[kept].sum() + 1) / ((1 - each[kept]).sum() + 1))
            continue
        # A few values in another unit would set the scale, and so blunt the loss for all others.
        shares = counts[kept] if config.is_extensive else np.ones((kept.sum(), 1))
        kept[kept] = follows_composition(shares, atoms[kept], each[kept])
        deviation = each[kept].std()
        if config.is_extensive:
            offsets[:, k] = fit_shares(counts[kept], atoms[kept], each[kept], np.ones(kept.sum()))
            totals = np.concatenate([counts[b] @ offsets[:, k] for b in row_blocks(counts)])
            # With few frames the offsets fit them exactly, and leave nothing to measure.
            deviation = max((each - totals / atoms)[kept].std(), deviation / 20)
        else:
            offsets[:, k] = each[kept].mean()
        scale[k] = deviation or 1.0
    return offsets, scale


def energy_offsets(
    data: Structures, elements: Sequence[str], rcond: float | None = None
) -> np.ndarray:
    """Fit each element's reference energy to the frames that have an energy, (n_elements,) eV."""

    def fit() -> tuple[list[float], int]:
        labelled = data.has["energy"]
        return fit_offsets(data.composition(elements)[labelled], data.energy[labelled], rcond)

    offsets, left_out = data.memoize(["offsets", list(elements), rcond], fit)
    if left_out:
        log.info("The energy offsets are fitted without %d frames of extreme energy.", left_out)
    return np.array(offsets)


def fit_offsets(
    counts: np.ndarray, energies: np.ndarray, rcond: float | None = None
) -> tuple[list[float], int]:
    """Solve counts @ offsets = energies by least squares, without the frames of extreme energy.

    Returns:
        The solution of the smallest norm, and the number of frames that were left out.
    """
    usable = np.abs(energies) < 1e30  # false for NaN too
    counts, energies = counts[usable], energies[usable]
    if not len(energies):
        return [0.0] * counts.shape[1], 0
    atoms = counts.sum(axis=1)
    residuals = robust_residuals(counts, atoms, energies / atoms, resolution=0.1)
    kept = residuals <= max(_OUTLIER, 20 * np.median(residuals))
    counts = counts[kept]
    offsets = solve(counts, lambda block: counts[block].astype(float), energies[kept], rcond)
    return offsets.tolist(), len(usable) - len(counts)
