"""Invertible subpixel shifts, which keep white noise nearly white."""

import functools

import numpy as np
from numpy.typing import NDArray

PHASE_COUNT = 8  # subpixel positions per pixel
# The signal model under which a shift is interpolated: the corner and the cutoff of its spectrum in
# radians per pixel, the relative variance of its noise, and that of its unknown mean.
SPECTRUM_CORNER, SPECTRUM_CUTOFF, NOISE_VARIANCE, MEAN_VARIANCE = 0.2, 2.2, 0.006, 100
SERIES_LENGTH = 10  # terms of the exponential; enough for one phase in float32


@functools.lru_cache(8)
def build_shift_matrices(size: int) -> NDArray[np.float64]:
    """Return (PHASE_COUNT, size, size) matrices, which advance `size` samples by δ from −½ up.

    Each is exp(δ·D), where D differentiates the Gaussian-process interpolant of the samples. That
    is nearly orthogonal, so unlike interpolation it blurs nothing and is stable to invert.
    """
    frequencies = np.linspace(0, np.pi, 25 * size)
    spectrum = np.exp(-((frequencies / SPECTRUM_CUTOFF) ** 2)) / (
        SPECTRUM_CORNER**2 + frequencies**2
    )
    spectrum /= spectrum.sum()
    indices = np.arange(size)
    angles, lags = np.outer(indices, frequencies), indices[:, None] - indices
    covariance = (np.cos(angles) @ spectrum)[abs(lags)] + MEAN_VARIANCE
    slopes = -np.sign(lags) * (np.sin(angles) @ (frequencies * spectrum))[abs(lags)]
    derivative = slopes @ np.linalg.inv(covariance + NOISE_VARIANCE * np.eye(size))
    derivative -= derivative.mean(axis=1, keepdims=True)  # so that a constant is preserved exactly
    step = term = np.eye(size)
    for order in range(1, SERIES_LENGTH):
        term = term @ derivative / (PHASE_COUNT * order)
        step = step + term
    exponents = range(-PHASE_COUNT // 2, PHASE_COUNT // 2)
    return np.array([np.linalg.matrix_power(step, exponent) for exponent in exponents])
