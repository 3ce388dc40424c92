"""PSNR against a reference."""

import math

import numpy as np
from numpy.typing import NDArray

from denoise.core.tiling import split_row_bands


def sum_squared_error(
    image: NDArray, reference: NDArray, missing: NDArray | None = None
) -> tuple[float, int]:
    """Return the sum and count of squared differences, over finite samples not in `missing`."""
    total, count = 0.0, 0
    for rows in split_row_bands(image):
        valid = np.isfinite(image[rows]) & np.isfinite(reference[rows])
        if missing is not None:
            valid &= ~missing[rows]
        error = np.subtract(
            image[rows], reference[rows], out=np.zeros(valid.shape), where=valid, dtype=float
        )
        total += float(np.square(error, out=error).sum())
        count += int(np.count_nonzero(valid))
    return total, count


def compute_psnr(mean_squared_error: float, peak: float) -> float:
    """Return 10·log₁₀(peak² / mean_squared_error) in dB; infinite if the error is 0."""
    if mean_squared_error <= 0:
        return math.inf
    return 20 * math.log10(peak) - 10 * math.log10(mean_squared_error) if peak > 0 else -math.inf
