"""Simulated fluorescence stains, and the amplitude that their spots keep."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

SPOT_STD, SPOT_SPACING = 1.5, 24  # pixels
BACKGROUND = 20.0


class Stains(NamedTuple):
    clean: NDArray  # (channels, height, width), for noise of unit variance
    spots: NDArray  # (height, width): the part of the first channel that is measured


def simulate_stains(amplitude: float, channel_count: int = 3, side: int = 192) -> Stains:
    """Return spots of the peak `amplitude` in one channel, and nuclei and fibres in the others."""
    rng = np.random.default_rng(1)
    centers = np.mgrid[: side // SPOT_SPACING, : side // SPOT_SPACING] * SPOT_SPACING
    impulses = np.zeros((side, side))
    impulses[*centers + rng.integers(6, SPOT_SPACING - 6, centers.shape)] = 1
    spots = ndimage.gaussian_filter(impulses, SPOT_STD)
    channels = [amplitude * spots / spots.max()]
    for index in range(1, channel_count):
        field = ndimage.gaussian_filter(rng.standard_normal((side, side)), 10)
        field /= field.std()
        channels.append(4 * (1 + np.tanh(4 * field - 3)) if index % 2 else 5 / np.cosh(6 * field))
    return Stains(BACKGROUND + np.array(channels), channels[0])


def measure_spots(result: NDArray, stains: Stains) -> NDArray:
    """Return the amplitude of the spots' pattern in each channel's error, relative to the truth.

    A first channel that keeps 80% of its spots gives −0.2; a channel that gains 5% gives 0.05.
    """
    pattern = stains.spots - stains.spots.mean()
    return np.tensordot(result - stains.clean, pattern, 2) / np.sum(pattern**2)
