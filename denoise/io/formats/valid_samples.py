"""Keep denoised samples out of the stored values that a file reserves for missing data."""

import numpy as np
from numpy.typing import NDArray

from denoise.core.encoding import SampleEncoding


def avoid_reserved_range(
    samples: NDArray,
    is_masked: NDArray | None,
    reserved_range: tuple[float, float],
    encoding: SampleEncoding,
) -> NDArray:
    """Return `samples`, with those in the closed `reserved_range` moved to its nearer outside.

    Samples stay as they are where `is_masked` is true.
    """
    low, high = reserved_range
    is_reserved = (low <= samples) & (samples <= high) & (True if is_masked is None else ~is_masked)
    min_sample, max_sample = encoding.limits
    if not is_reserved.any():
        return samples
    if samples.dtype.kind == "f":
        below, above = np.nextafter(
            np.array([low, high], samples.dtype), np.array([-np.inf, np.inf], samples.dtype)
        )
    else:
        below, above = max(low - 1, min_sample), min(high + 1, max_sample)
    moves_up = (low <= min_sample) | ((high < max_sample) & (samples > low / 2 + high / 2))
    return np.where(is_reserved, np.where(moves_up, above, below).astype(samples.dtype), samples)
