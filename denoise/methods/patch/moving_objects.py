"""Corrections for faint moving objects, such as cells in a time-lapse.

Patch groups attenuate them by about 5%, and eigen-images miss them. The loss is barely measurable
in one frame's residual, but shows in a mean over many pixels and frames. Arrays have shape (frames,
height, width).
"""

import numpy as np
from numpy.typing import NDArray

from denoise.kernels.resample import (
    average_cells,
    make_gaussian_filter,
    make_linear_upsampler,
    resample_planes,
)
from denoise.methods.patch.pyramid_level import CELL_SIZE, compute_filtered_variance

# Standard deviations of the Gaussian averaging window, in grid cells and in frames.
SPATIAL_SIGMA, TEMPORAL_SIGMA = 0.8, 3.0
CONTRAST_RIDGE = 0.005  # in units of the noise variance; weaker detail may be noise
MAX_GAIN = 0.3
MAX_FAINT_ENERGY = 0.7  # in noise variances; stronger detail loses little contrast
RESIDUAL_FILTER = make_gaussian_filter(1.0)
# Covariances of successive residuals, relative to the filtered noise variance. Noise alone reaches
# the first; above the second, patch groups are more accurate than eigen-images.
MISSED_SIGNAL_RANGE = (0.03, 0.13)
MISSED_SIGNAL_Z_SCORE = 5.5


def restore_contrast(noisy: NDArray, result: NDArray, noise_variance: float) -> None:
    """Amplify the detail of `result` in place, by the local regression of the residual on it."""
    detail = result - _upsample_cells(_average_spatially(result), result)
    covariance, detail_energy = (
        _average_temporally(_average_spatially(component * detail))
        for component in (noisy - result, detail)
    )
    gains = np.clip(
        covariance / (detail_energy + CONTRAST_RIDGE * noise_variance),
        -MAX_GAIN,
        MAX_GAIN,
    )
    gains /= 1 + np.square(detail_energy / (MAX_FAINT_ENERGY * noise_variance))
    detail *= _upsample_cells(gains, result)
    result += detail


def estimate_missed_signal(
    noisy: NDArray, result: NDArray, covariance: NDArray, *, require_significance: bool = False
) -> NDArray[np.float32]:
    """Return a weight in [0, 1] for the signal that `result` lacks at each pixel.

    Noise is independent between frames, so any covariance of successive residuals is signal. If
    `require_significance`, all weights are 0 unless one cell exceeds what noise reaches.
    """
    residual = resample_planes(noisy - result, RESIDUAL_FILTER)
    variance = compute_filtered_variance(covariance, RESIDUAL_FILTER.taps)
    products = _average_spatially(residual[1:] * residual[:-1]) / variance
    lag_covariance = _average_temporally(
        np.concatenate([products[:1], products]), 2 * TEMPORAL_SIGMA
    )
    if require_significance:
        # The window averages at least this many products, even in the first and the last frame.
        std = products.std() / min(len(products), 3 * TEMPORAL_SIGMA) ** 0.5
        if lag_covariance.max() < MISSED_SIGNAL_Z_SCORE * std:
            return np.zeros(result.shape, np.float32)
    weights = np.interp(lag_covariance, MISSED_SIGNAL_RANGE, (0, 1))
    return _upsample_cells(weights, result)


def _average_spatially(values: NDArray) -> NDArray[np.float32]:
    return average_cells(values, CELL_SIZE, make_gaussian_filter(SPATIAL_SIGMA))


def _upsample_cells(cells: NDArray, reference: NDArray) -> NDArray[np.float32]:
    return resample_planes(cells, make_linear_upsampler(CELL_SIZE), reference.shape[1:])


def _average_temporally(cells: NDArray, sigma: float = TEMPORAL_SIGMA) -> NDArray:
    frame_indices = np.arange(len(cells), dtype=np.float32)
    window = np.exp(-0.5 * np.minimum(abs(frame_indices - frame_indices[:, None]) / sigma, 8) ** 2)
    return np.tensordot(window / window.sum(axis=1, keepdims=True), cells, 1)
