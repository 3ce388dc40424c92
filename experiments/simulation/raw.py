"""Simulated raw frames, made from photographs by inverting a camera's processing."""

import numpy as np
from numpy.typing import NDArray

from denoise.core.mosaic import get_pattern_period

WHITE_LEVEL = 3855
SENSORS = {"ISO 3200": (6.96, 38.1), "ISO 25600": (52.03, 1820)}  # gain and read variance
TO_SRGB = np.array([[1.7, -0.55, -0.15], [-0.2, 1.5, -0.3], [0.03, -0.5, 1.47]])
WHITE_BALANCE = (2, 1, 1.6)


def make_clean_mosaic(photograph: NDArray, pattern: str) -> NDArray:
    """Return the noiseless mosaic of an 8-bit sRGB `photograph`, one stop below `WHITE_LEVEL`."""
    srgb = photograph / 255
    linear = np.where(srgb <= 0.04045, srgb / 12.92, ((srgb + 0.055) / 1.055) ** 2.4)
    camera_rgb = (linear @ np.linalg.inv(TO_SRGB).T / WHITE_BALANCE / 2).clip(0, 1) * WHITE_LEVEL
    site_colors = np.reshape(
        ["RGB".index(letter) for letter in pattern], (get_pattern_period(pattern), -1)
    )
    rows, columns = np.indices(camera_rgb.shape[:2])
    return camera_rgb[
        rows, columns, site_colors[rows % len(site_colors), columns % len(site_colors)]
    ]


def add_sensor_noise(clean: NDArray, gain: float, read_variance: float, seed: int) -> NDArray:
    rng = np.random.default_rng(seed)
    return gain * rng.poisson(clean / gain) + rng.normal(0, read_variance**0.5, clean.shape)
