"""Components of simulated noise, for scenes with values from 0 to 1."""

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray
from PIL import Image
from scipy import ndimage

from experiments.simulation.scenes import blur_image, draw_log_uniform, resize_image


def draw_tone_curve_stds(rng: Generator, sigma: float) -> tuple[NDArray, NDArray]:
    """Return intensities, and stds that rise and then fall as after a raw editor's tone curve."""
    intensities, peak = np.linspace(0, 1, 33), rng.uniform(0.1, 0.7)
    floor, width = rng.uniform(0.15, 0.6), rng.uniform(0.15, 0.5)
    return intensities, sigma * (
        floor + (1 - floor) * np.exp(-(((intensities - peak) / width) ** 2))
    )


def draw_vignetting_map(rng: Generator, size: tuple[int, ...]) -> NDArray:
    """Return a smooth noise scale map, from 1 near the centre to between 2 and 5."""
    y, x = (np.linspace(-1, 1, length) - rng.uniform(-0.5, 0.5) for length in size[:2])
    squared_radii = np.add.outer(y**2, x**2)
    return (1 + rng.uniform(1, 4) * squared_radii / squared_radii.max()).astype(np.float32)


def draw_seam_map(rng: Generator, size: tuple[int, ...]) -> NDArray:
    """Return a noise scale map that steps from 1 to between 2 and 5 along a straight seam."""
    angle = rng.choice([0, np.pi / 2, np.pi, rng.uniform(0, 2 * np.pi)])
    y, x = (np.linspace(-1, 1, length) for length in size[:2])
    is_beyond_seam = np.add.outer(y * np.sin(angle), x * np.cos(angle)) > rng.uniform(-0.4, 0.4)
    return np.where(is_beyond_seam, rng.uniform(2, 5), 1).astype(np.float32)


def draw_collage_map(rng: Generator, size: tuple[int, ...]) -> NDArray:
    """Return a noise scale map of four rectangles, with factors from 1 to 25."""
    rows, columns = (np.arange(length) >= length * rng.uniform(0.3, 0.7) for length in size[:2])
    factors = (25 ** rng.random((2, 2))).astype(np.float32)
    return factors[np.ix_(rows.astype(int), columns.astype(int))]


def draw_speckle_factors(
    rng: Generator, shape: tuple[int, ...], look_count: int, grain_sigma: float
) -> NDArray:
    """Return factors of mean 1: the intensity of blurred complex Gaussians, averaged over looks."""
    if not grain_sigma:
        return rng.standard_gamma(look_count, shape, np.float32) / look_count
    fields = blur_image(rng.standard_normal((*shape, 2 * look_count), np.float32), grain_sigma)
    return np.mean(fields**2, axis=-1) / np.mean(fields**2)


def draw_spatial_filter(rng: Generator) -> NDArray:
    """Return unit-energy taps that correlate noise: a blur, resampling, scan or sharpening."""
    impulse, selector = np.pad(np.ones((1, 1)), 5), rng.random()
    if selector < 0.15:  # a sharp cut-off, as in a demosaicing or reconstruction filter
        taps_1d = np.sinc(rng.uniform(0.4, 0.85) * np.arange(-5, 6)) * np.hanning(13)[1:-1]
        taps = np.outer(taps_1d, taps_1d) + rng.uniform(0, 0.3) * impulse
        if rng.random() < 0.4:  # a ramp along one axis, or along both, as in back-projection
            taps = np.outer(taps_1d, impulse[5] if rng.random() < 0.6 else taps_1d)
            taps = taps - rng.uniform(0.3, 0.95) * blur_image(taps, (rng.uniform(1, 2.5), 0))
            taps = taps.T if rng.random() < 0.5 else taps
    elif selector < 0.45:
        taps = (
            blur_image(impulse, draw_log_uniform(rng, 0.4, 1.5)) + rng.choice([0, 0, 0.1]) * impulse
        )
    elif selector < 0.55:
        taps = blur_image(
            impulse, tuple(rng.permutation([rng.uniform(0.4, 1.3), rng.uniform(0, 0.5)]))
        )
    elif selector < 0.8:
        taps = ndimage.shift(impulse, rng.uniform(0.1, 0.9, 2), order=rng.choice([1, 1, 3]))
    else:
        taps = impulse + rng.uniform(0.5, 2) * (
            impulse - blur_image(impulse, rng.uniform(0.6, 1.5))
        )
    return taps / np.linalg.norm(taps)


def convolve_periodic(noise: NDArray, taps: NDArray) -> NDArray:
    """Convolve `noise` (height, width, channels) with `taps`, with periodic boundaries."""
    size = noise.shape[:2]
    spectrum = np.fft.rfft2(noise, axes=(0, 1)) * np.fft.rfft2(taps, size)[..., None]
    return np.fft.irfft2(spectrum, size, axes=(0, 1)).astype(np.float32)


def enlarge_corner(
    image: NDArray, factor: float, kernel: int = Image.Resampling.BICUBIC
) -> NDArray:
    """Return the top-left corner of `image`, enlarged by `factor` to the size of `image`."""
    height, width, _ = image.shape
    corner = image[: int(height / factor) + 1, : int(width / factor) + 1]
    size = (int(corner.shape[0] * factor), int(corner.shape[1] * factor))
    return resize_image(corner, size, kernel)[:height, :width]
