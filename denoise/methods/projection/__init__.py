"""Projection of a series of volumes on its local principal components.

Components above the Marchenko-Pastur edge are kept unchanged and the others are dropped. Unlike
shrinkage, that does not reduce the contrast between the repeats, from which diffusion tensors and
decay rates are computed. A series has the shape (depth, height, width, repeats).
"""

import numpy as np
from numpy.typing import NDArray

from denoise.methods.projection.windows import Projection, list_windows, project_windows
from denoise.noise.marchenko_pastur import compute_noise_edge, fit_eigenvalues

SMALL_WINDOW, LARGE_WINDOW = 3, 5  # sides in voxels
MAX_SMALL_WINDOW_RANK = SMALL_WINDOW**3 // 2  # two voxels for each dimension
# Every common component is known to hold signal, so one that is just below a window's edge is kept.
# At the full edge, anisotropy is underestimated by 5% at an SNR of 10.
COMMON_EDGE_FACTOR = 0.8
OTHER_EDGE_FACTOR = 1.2  # the others seldom do, so this allows for the error of the variance
# A window's mean spreads a response to its other voxels, where a test would find it significant
# against almost no noise. So every voxel keeps at least this much of its own noise.
MIN_RESIDUAL_FRACTION = 0.11
# A voxel's support is the length of its data along its result, in σ. Beside a response whose
# support exceeds STRONG_SUPPORT, a result with little support of its own is likely to be borrowed.
STRONG_SUPPORT, SUPPORT_SLOPE, SUFFICIENT_SUPPORT = 5.6, 1.6, 4.3
BORROWED_SCORE = 1.8  # the t value that such a result is limited to, by putting noise back
BATCH_SAMPLE_COUNT = 1 << 18


def estimate_variance_map(series: NDArray, is_valid: NDArray) -> NDArray:
    """Return the local noise variance (depth, height, width) of the voxels with `is_valid`."""
    sums, weights = np.zeros((2, is_valid.size))
    corners, offsets = list_windows(is_valid.shape, LARGE_WINDOW, LARGE_WINDOW)
    voxels, repeat_count = series.reshape(is_valid.size, -1), series.shape[3]
    batch_size = max(BATCH_SAMPLE_COUNT // (len(offsets) * repeat_count), 1)
    for start in range(0, len(corners), batch_size):
        voxel_indices = corners[start : start + batch_size, None] + offsets
        voxel_indices = voxel_indices[is_valid.ravel()[voxel_indices].any(axis=1)]
        is_valid_voxel, values = is_valid.ravel()[voxel_indices], voxels[voxel_indices]
        valid_counts = is_valid_voxel.sum(axis=1, keepdims=True)
        values = values - (is_valid_voxel / valid_counts)[:, None] @ values
        values[~is_valid_voxel] = 0
        grams = values.mT @ values if repeat_count <= len(offsets) else values @ values.mT
        variances, _ = fit_eigenvalues(
            np.linalg.eigvalsh(grams), valid_counts[:, 0] - 1, repeat_count
        )
        for target, terms in ((sums, variances[:, None]), (weights, 1.0)):
            terms = np.broadcast_to((valid_counts - 1) * terms, voxel_indices.shape)
            np.add.at(target, voxel_indices.ravel(), terms.ravel())
    return (sums / np.maximum(weights, 1)).reshape(is_valid.shape)


def project_series(
    series: NDArray, variance: NDArray, is_valid: NDArray, *, is_stationary: bool
) -> Projection:
    """Return `series` without the components that noise of the local `variance` explains.

    `variance` and `is_valid` are (depth, height, width). Voxels without `is_valid` are not used,
    and their result is undefined. If `is_stationary`, the volumes have one contrast, as in
    functional imaging: each voxel keeps its mean, and small windows keep a response from spreading.
    """
    if is_stationary:
        means = series.mean(axis=3, keepdims=True)
        changes = series - means
        projected, retained = project_windows(changes, variance, is_valid, SMALL_WINDOW, 1)
        fractions = _compute_residual_fractions(changes, projected, variance, is_valid)
        retained += (1 - retained) / series.shape[3]  # the noise of the voxel's own mean
        return Projection(
            series - (1 - fractions[..., None]) * (changes - projected),
            retained + (1 - retained) * fractions**2,
        )
    # The whole region has far more voxels than a window, so it determines the common components
    # more accurately. Within their span, a window has fewer dimensions and a lower noise edge.
    common_basis, other_basis = _split_components(series, variance, is_valid)
    side = SMALL_WINDOW if common_basis.shape[1] <= MAX_SMALL_WINDOW_RANK else LARGE_WINDOW
    result, retained = np.zeros_like(series), np.zeros(variance.shape)
    # The other components are searched too, since a small structure may have one of its own.
    for basis, edge_factor, window_side, stride in (
        (common_basis, COMMON_EDGE_FACTOR, side, side // 2),
        (other_basis, OTHER_EDGE_FACTOR, LARGE_WINDOW, LARGE_WINDOW - 1),
    ):
        if basis.size:
            part = project_windows(
                series @ basis, edge_factor * variance, is_valid, window_side, stride
            )
            result += part.values @ basis.T
            retained += part.noise_fractions * (basis.shape[1] / len(basis))
    return Projection(result, retained)


def _compute_residual_fractions(
    changes: NDArray, projected: NDArray, variance: NDArray, is_valid: NDArray
) -> NDArray:
    """Return the fraction (depth, height, width) of `changes` − `projected` that a voxel keeps.

    A voxel beside a response receives some of it, or keeps only the part of its noise that
    resembles it. With enough of its other noise, a test does not find that significant.
    """
    from scipy import ndimage

    norms = np.sqrt(np.vecdot(projected, projected, dtype=float))
    stds = np.sqrt(np.where(is_valid, variance, np.inf))
    # A voxel's own noise is part of its window's mean, which gives it some support.
    supports = np.nan_to_num(np.vecdot(changes, projected)) / np.where(norms > 0, norms, 1) / stds
    supports -= np.sqrt(changes.shape[3] / SMALL_WINDOW**3)
    thresholds = SUPPORT_SLOPE * (ndimage.maximum_filter(supports, LARGE_WINDOW) - STRONG_SUPPORT)
    is_borrowed = supports < np.minimum(thresholds, SUFFICIENT_SUPPORT)
    return np.maximum(is_borrowed * norms / (norms + BORROWED_SCORE * stds), MIN_RESIDUAL_FRACTION)


def _split_components(
    series: NDArray, variance: NDArray, is_valid: NDArray
) -> tuple[NDArray, NDArray]:
    """Return orthonormal bases (repeats, count) of the components above the edge, and below it."""
    has_noise = is_valid & (variance > 0)
    whitened = series[has_noise] / np.sqrt(variance[has_noise])[:, None]
    eigenvalues, eigenvectors = np.linalg.eigh(whitened.T @ whitened)
    is_signal = eigenvalues > compute_noise_edge(*whitened.shape)
    return eigenvectors[:, is_signal], eigenvectors[:, ~is_signal]
