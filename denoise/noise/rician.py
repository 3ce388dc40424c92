"""The moments of the magnitude of a complex signal with Gaussian noise of σ in each part."""

import functools
import math

import numpy as np
from numpy.typing import NDArray

RAYLEIGH_MEAN = math.sqrt(math.pi / 2)  # the mean at zero signal, in units of σ
RAYLEIGH_VARIANCE = 2 - math.pi / 2  # the variance at zero signal, in units of σ²
MAX_TABULATED_SNR = 24.0  # above it, the variance is within 0.1% of σ²
TABLE_STEP = 1 / 256  # of the mean, in units of σ
SIGMA_ITERATION_COUNT = 8


def compute_variance_factor(mean_over_sigma: NDArray) -> NDArray:
    """Return the variance, in units of σ², of a magnitude whose mean is `mean_over_sigma`·σ."""
    variances = _tabulate_variances()
    indices = np.fmin(np.fmax(mean_over_sigma * (1 / TABLE_STEP), 0), len(variances) - 1)
    return variances[indices.astype(np.intp)]


def invert_mean(mean: NDArray, sigma: NDArray) -> NDArray:
    """Return the signal whose magnitude has the expectation `mean`; 0 below the noise floor."""
    # E(magnitude²) = signal² + 2σ², and also mean² + variance.
    factor = compute_variance_factor(mean / np.maximum(sigma, np.finfo(np.float32).tiny))
    return np.sqrt(np.maximum(np.maximum(mean, 0) ** 2 + (factor - 2) * sigma**2, 0))


def solve_sigma(means: NDArray, variance: NDArray, is_valid: NDArray, width: int) -> NDArray:
    """Return the σ (depth, height, width) at which magnitudes have the measured `variance`.

    `means` (depth, height, width, repeats) are their expectations. `variance` is a mean over the
    repeats, and over the voxels with `is_valid` in a cube of side `width`. The iteration converges
    from below, so an incomplete one removes too little bias rather than too much.
    """
    from scipy import ndimage

    # The factor on σ² is smooth, so every other row and column determines it.
    grid, size = np.s_[:, ::2, ::2], (width, -(-width // 2), -(-width // 2))
    stds = np.sqrt(np.where(is_valid, variance, np.inf)[grid])
    ratios = np.ascontiguousarray(np.moveaxis(means[grid], 3, 0) / stds)
    valid_fraction = np.maximum(ndimage.uniform_filter(is_valid[grid].astype(float), size), 1e-6)
    factors = np.ones(stds.shape)
    for _ in range(SIGMA_ITERATION_COUNT):
        deficits = 1 - compute_variance_factor(ratios * np.sqrt(factors)).mean(axis=0)
        local_deficits = ndimage.uniform_filter(deficits * is_valid[grid], size) / valid_fraction
        factors = (1 - local_deficits).clip(RAYLEIGH_VARIANCE, 1)
    _, height, row_length = variance.shape
    return np.sqrt(variance / factors.repeat(2, 1).repeat(2, 2)[:, :height, :row_length])


@functools.cache
def _tabulate_variances() -> NDArray:
    """Return the variance for each interval of `TABLE_STEP` of the mean, at σ = 1."""
    from scipy import special

    signals = MAX_TABULATED_SNR * np.linspace(0, 1, 128) ** 2
    argument = signals**2 / 4
    means = RAYLEIGH_MEAN * (
        (1 + 2 * argument) * special.i0e(argument) + 2 * argument * special.i1e(argument)
    )
    centers = np.arange(TABLE_STEP / 2, MAX_TABULATED_SNR, TABLE_STEP)
    return np.interp(centers, means, signals**2 + 2 - means**2)
