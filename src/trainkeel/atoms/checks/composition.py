"""A robust fit of the energy per atom to the composition, whose residuals the checks examine."""

from functools import lru_cache

import numpy as np

from trainkeel.atoms.checks.table import MIN_FRAMES, FrameTable, formula_ids, median_low, subsample
from trainkeel.atoms.offsets.compositions import spanning_rows, undetermined
from trainkeel.atoms.offsets.least_squares import row_blocks

MAX_COHESION = 12.0  # eV/atom; the largest cohesive energy is under 9
MAX_PHASE_GAP = 2.0  # eV/atom; more than lies between two phases of similar density
_MAX_FITTED = 5000
_FEW_ELEMENTS = 4
_MIN_COMPOUNDS = 8  # that fix the energy of one element among many
_SQUEEZED = 2.0  # eV/Å; a dimer with such a force is well up its wall


def robust_fit(
    counts: np.ndarray, values: np.ndarray, rows: np.ndarray | None = None
) -> np.ndarray:
    """Fit (n,) values to the atomic fractions of (n, n_elements) counts, and give the fit's values.

    It minimises the absolute deviations from each formula's median, by iterative reweighting.

    Args:
        rows: The n rows to use of a larger table of counts, which saves a copy of it.
    """
    rows = np.arange(len(counts)) if rows is None else rows
    _, first, formula, count = np.unique_all(formula_ids(counts)[rows])
    median = values[np.lexsort((values, formula))[np.cumsum(count) - count + (count - 1) // 2]]
    rows, weight, blocks = rows[first], count.astype(float), row_blocks(counts[: len(first)])
    atoms = counts.sum(axis=1, keepdims=True)[rows]
    fractions = lru_cache(maxsize=1)(lambda k: counts[rows[blocks[k]]] / atoms[blocks[k]])
    # Clipping keeps one absurd value from dominating the first, unweighted, pass.
    bound = 1e3 * (1 + median_low(np.abs(values)))
    median = np.clip(median, -bound, bound)
    for _ in range(25):
        matrix, vector = np.zeros(2 * counts.shape[1:]), np.zeros(counts.shape[1])
        for k, block in enumerate(blocks):
            weighted = fractions(k).T * weight[block]
            matrix, vector = matrix + weighted @ fractions(k), vector + weighted @ median[block]
        solution = np.linalg.lstsq(matrix, vector, rcond=1e-13)[0]
        fit = np.concatenate([fractions(k) @ solution for k in range(len(blocks))])
        weight = count / np.maximum(np.abs(median - fit), 1e-3)
        if np.abs(median - fit).max() < 1e-9:
            break
    return fit[formula]


def is_determined(table: FrameTable, frames: np.ndarray) -> np.ndarray:
    """Flag the frames whose fit can be trusted. With many elements and few compounds it cannot."""
    _, first, formula, count = np.unique_all(table.formula[frames])
    rows, counts = frames[first], table.composition
    parts = [rows[block] for block in row_blocks(counts[: len(rows)])]
    compounds = sum(np.count_nonzero(counts[part], axis=0) for part in parts)
    rare = (compounds < _MIN_COMPOUNDS) & (np.count_nonzero(compounds) > _FEW_ELEMENTS)
    has_rare = np.concatenate([counts[part][:, rare].any(axis=1) for part in parts])
    return ((count >= MIN_FRAMES) | ~has_rare)[formula]


def max_residual(table: FrameTable) -> float:
    """Bound a correct residual in eV/atom. The fit may charge all binding to a single element."""
    counts = table.composition
    most = max(np.count_nonzero(counts[block], axis=1).max() for block in row_blocks(counts))
    return MAX_COHESION * int(most)


def looks_per_atom(table: FrameTable, frames: np.ndarray) -> bool:
    """Tell whether the energies were already divided by the number of atoms.

    The fit must be off by over 10% if they are totals, and three times better if they are not.
    That shows only where the frames' sizes differ by a quarter or more.
    """
    frames = subsample(frames[table.has["energy"][frames]], _MAX_FITTED)
    counts, sizes = table.composition[frames], table.data.sizes[frames]
    counts = counts[:, counts.any(axis=0)]
    energy = np.clip(table.data.energy[frames], -1e100, 1e100)
    if len(energy) < 3 + counts.shape[1] or sizes.max() < 1.25 * sizes.min():
        return False
    if (as_totals := _relative_error(counts, energy / sizes, sizes)) <= 0.1:
        return False
    return _relative_error(counts, energy, sizes) < min(0.25, as_totals / 3)


def _relative_error(counts: np.ndarray, values: np.ndarray, sizes: np.ndarray) -> float:
    """Average the relative error of the fit, with equal weight for each frame size."""
    error = np.minimum(np.abs(values / robust_fit(counts, values) - 1), 1)
    _, size, count = np.unique(sizes, return_inverse=True, return_counts=True)
    return float(np.mean(np.bincount(size, error) / count))


def mask_squeezed_dimers(table: FrameTable) -> None:
    """Mask the energy of a squeezed dimer if nothing else fixes its elements' reference energies.

    Its repulsion would end up in those, and so in the energy of every new composition.
    """
    data, usable = table.data, table.usable("energy")
    is_squeezed = (data.sizes == 2) & ~data.pbc.any(axis=1) & (table.peak_force > _SQUEEZED)
    rows, others = np.flatnonzero(usable & is_squeezed), usable & ~is_squeezed
    if not (len(rows) and others.any()):
        return
    counts = data.composition()
    known = counts[others][spanning_rows(counts[others])]
    message = "this squeezed dimer alone would set a reference energy, so only its forces are used"
    for i in rows[undetermined(counts[rows], known)].tolist():
        table.mask(i, "energy-dimer", message, "energy")
