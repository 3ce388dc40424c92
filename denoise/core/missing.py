"""Interpolation of missing samples."""

import numpy as np
from numpy.typing import NDArray


def interpolate_missing(values: NDArray, missing: NDArray[np.bool_]) -> NDArray:
    """Return floats (..., height, width) with each `missing` sample set to its local mean.

    Where a neighbourhood has no valid sample, the mean comes from successively coarser pyramid
    levels.
    """
    sums = np.where(missing, 0, values).astype(np.result_type(values, np.float32), copy=False)
    return np.where(missing, _compute_local_means(sums, (~missing).astype(sums.dtype)), sums)


def _compute_local_means(sums: NDArray, counts: NDArray) -> NDArray:
    height, width = sums.shape[-2:]
    if height == width == 1:
        return sums / np.maximum(counts, 1e-30)
    padding = [(0, 0)] * (sums.ndim - 1) + [(1, 1 + height % 2), (1, 1 + width % 2)]
    padded = np.pad(np.stack([sums, counts]), padding)
    rows = padded[..., :-2, :] + padded[..., 2:, :] + 2 * padded[..., 1:-1, :]
    local_sums, weights = (rows[..., :-2] + rows[..., 2:] + 2 * rows[..., 1:-1])[
        ..., :height, :width
    ]
    if weights.all():
        return local_sums / weights
    rows = padded[..., 1:-1:2, 1:-1] + padded[..., 2:-1:2, 1:-1]
    coarse_means = (
        _compute_local_means(*(rows[..., ::2] + rows[..., 1::2])).repeat(2, -2).repeat(2, -1)
    )
    return np.divide(local_sums, weights, out=coarse_means[..., :height, :width], where=weights > 0)
