"""Least squares on a table of atom counts that would not fit in memory as floats."""

from collections.abc import Callable

import numpy as np

_NUMBERS = 2**21  # in one block


def row_blocks(table: np.ndarray) -> list[slice]:
    """Cut a table's rows into blocks of bounded size. There is always at least one."""
    step = max(1, _NUMBERS // max(1, table.shape[1]))
    return [slice(start, start + step) for start in range(0, max(1, len(table)), step)]


def solve(
    table: np.ndarray,
    rows: Callable[[slice], np.ndarray],
    values: np.ndarray,
    rcond: float | None = None,
) -> np.ndarray:
    """Run `lstsq` on a matrix shaped like `table`, which `rows` gives a block at a time."""
    blocks = row_blocks(table)
    if len(blocks) == 1:
        return np.linalg.lstsq(rows(blocks[0]), values, rcond)[0]
    # The R of a block's QR decomposition has the same normal equations as the block.
    triangles = [np.linalg.qr(np.column_stack([rows(b), values[b]]), mode="r") for b in blocks]
    stacked = np.concatenate(triangles)
    rcond = float(np.finfo(float).eps) * len(table) if rcond is None else rcond
    return np.linalg.lstsq(stacked[:, :-1], stacked[:, -1], rcond)[0]


def fit_shares(
    counts: np.ndarray, atoms: np.ndarray, values: np.ndarray, weights: np.ndarray
) -> np.ndarray:
    """Fit per-atom values to each element's share of the atoms, by weighted least squares."""
    return solve(counts, lambda b: counts[b] / atoms[b, None] * weights[b, None], values * weights)


def robust_residuals(
    counts: np.ndarray, atoms: np.ndarray, values: np.ndarray, resolution: float
) -> np.ndarray:
    """Give the sizes of the residuals of `fit_shares` by least absolute deviations.

    One extreme value would drag a plain fit so far that every other looked like an outlier.
    Residuals below `resolution` are weighted alike.
    """
    residuals = np.abs(values - np.median(values))
    for _ in range(20):
        fit = fit_shares(counts, atoms, values, 1 / np.sqrt(np.maximum(residuals, resolution)))
        fitted = [counts[block] / atoms[block, None] @ fit for block in row_blocks(counts)]
        residuals = np.abs(values - np.concatenate(fitted))
    return residuals
