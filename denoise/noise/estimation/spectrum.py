"""Conversion of the noise power in each band to an autocovariance."""

import numpy as np
from numpy.typing import NDArray

from denoise.noise.estimation.features import (
    BLOCK_SIZE,
    COARSE_RING_COUNT,
    LUMA_BAND_COUNT,
    RING_RADII,
)

SECTOR_ANGLES = np.radians([15, 45, 75])
MAX_UNTAPERED_LAG = 5  # longer lags are tapered, or the spectrum would ring and turn negative
LAGS = np.arange(1 - BLOCK_SIZE, BLOCK_SIZE)
TAPER = np.cos(np.interp(abs(LAGS), (MAX_UNTAPERED_LAG, BLOCK_SIZE), (0, np.pi / 2))) ** 2
_VERTICAL, _HORIZONTAL = np.indices((BLOCK_SIZE + 1, BLOCK_SIZE + 1)) / BLOCK_SIZE
_RADII = np.hypot(_VERTICAL, _HORIZONTAL)
_SECTOR_WEIGHTS = [
    np.interp(np.arctan2(_VERTICAL, _HORIZONTAL), SECTOR_ANGLES, weights) for weights in np.eye(3)
]
# The trapezoidal rule for the inverse transform of an even spectrum.
_COSINE_BASIS = np.cos(np.pi / BLOCK_SIZE * np.outer(LAGS, np.arange(BLOCK_SIZE + 1))) * np.outer(
    TAPER / BLOCK_SIZE, [0.5, *[1] * (BLOCK_SIZE - 1), 0.5]
)


def compute_autocovariances(
    log_powers: NDArray, plane_count: int, *, white: bool
) -> NDArray[np.float64]:
    """Return (planes, 31, 31) by lag, from `log_powers` in the bands of `features.BAND_SIZES`.

    If `white`, return (planes, 1, 1): the geometric mean of the powers, which is the part of the
    variance that neighbouring pixels cannot predict. That is robust to texture in some of the
    bands.
    """
    coarse, wedges = (
        log_powers[:COARSE_RING_COUNT],
        log_powers[COARSE_RING_COUNT:LUMA_BAND_COUNT].reshape(-1, 3),
    )
    luma = sum(
        sector_weights * np.interp(_RADII, RING_RADII, np.append(coarse, sector))
        for sector_weights, sector in zip(_SECTOR_WEIGHTS, wedges.T, strict=True)
    )
    chroma = [
        np.interp(_RADII, RING_RADII, rings)
        for rings in log_powers[LUMA_BAND_COUNT:].reshape(2, -1)
    ]
    log_spectra = np.array([luma, *chroma][:plane_count])
    if white:
        return np.exp(log_spectra[:, 1:, 1:].mean(axis=(1, 2), keepdims=True))
    return _COSINE_BASIS @ np.exp(log_spectra) @ _COSINE_BASIS.T
