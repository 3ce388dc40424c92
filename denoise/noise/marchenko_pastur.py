"""The Marchenko-Pastur law: the eigenvalues of XᵀX, if X is of low rank plus white noise."""

import numpy as np
from numpy.typing import ArrayLike, NDArray


def compute_noise_edge(row_count: ArrayLike, column_count: int) -> NDArray:
    """Return the largest eigenvalue expected of XᵀX, if X is white noise of unit variance."""
    return (np.sqrt(row_count) + np.sqrt(column_count)) ** 2


def fit_eigenvalues(
    eigenvalues: NDArray, row_counts: ArrayLike, column_count: int
) -> tuple[NDArray, NDArray]:
    """Return the noise variance and the signal's rank for each matrix X.

    `eigenvalues` (matrices, count) are those of XᵀX or XXᵀ in ascending order, and `row_counts`
    broadcasts to (matrices,). The largest are excluded until the others span no wider a range than
    noise of their mean would (Veraart et al. 2016).
    """
    ranks = np.arange(eigenvalues.shape[1])
    row_counts = np.broadcast_to(row_counts, len(eigenvalues))[:, None]
    counts = np.minimum(row_counts, column_count)
    eigenvalues = np.maximum(eigenvalues[:, ::-1], 0) * (ranks < counts)
    sizes = np.maximum((row_counts - ranks) * (column_count - ranks), 1)
    variances = np.cumsum(eigenvalues[:, ::-1], axis=1)[:, ::-1] / sizes
    spans = eigenvalues - np.take_along_axis(eigenvalues, np.maximum(counts - 1, 0), axis=1)
    signal_ranks = np.argmax(spans <= 4 * np.sqrt(sizes) * variances, axis=1)
    return variances[np.arange(len(variances)), signal_ranks], signal_ranks
