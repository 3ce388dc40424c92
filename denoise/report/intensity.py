"""Sample local intensities, and detect photon counts too low for integer output."""

import math

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from denoise.core.frame import Frame
from denoise.noise.invalid_pixels import mask_invalid_pixels
from denoise.noise.model import NoiseModel

_BLOCK_SIDE = 12  # a block's mean is about as noisy as a flat area is after denoising
_MAX_BLOCKS_PER_AXIS = 32  # approximate
_REMAINING_VARIANCE_FRACTION = 1 / 30  # of the noise variance, after denoising at low counts
_MIN_BACKGROUND_FRACTION = 0.25  # a faint background this large is also tested separately
_FLUX_TOLERANCE = 0.01


def compute_local_intensities(frame: Frame) -> NDArray[np.float64]:
    """Return a 1-D array of block means, sampled on a grid over `frame` in every channel.

    Padding and other invalid pixels are excluded. A block counts if at least half of it is valid.
    If none does, the result is a single zero.
    """
    size = frame.pixels.shape[:2]
    block_shape = [min(_BLOCK_SIDE, length) for length in size]
    row_stride, column_stride = (
        max(_BLOCK_SIDE, length // _MAX_BLOCKS_PER_AXIS) for length in size
    )
    first_rows = np.arange(0, size[0] - block_shape[0] + 1, row_stride)
    rows = np.add.outer(first_rows, range(block_shape[0])).ravel()
    frame = mask_invalid_pixels(
        Frame(frame.pixels[rows], None if frame.masked is None else frame.masked[rows])
    )

    def extract_blocks(image: NDArray) -> NDArray:
        windows = sliding_window_view(image, block_shape, axis=(0, 1))[
            :: block_shape[0], ::column_stride
        ]
        return windows.reshape(*windows.shape[:3], -1)

    blocks = extract_blocks(frame.pixels)
    is_valid = np.isfinite(blocks)
    if frame.masked is not None:
        is_valid &= ~extract_blocks(frame.masked)
    counts = np.count_nonzero(is_valid, axis=3)
    with np.errstate(invalid="ignore", over="ignore"):
        means = blocks.sum(axis=3, dtype=np.float64, where=is_valid) / counts
    is_complete = np.isfinite(means) & (2 * counts >= blocks.shape[3])
    return means[is_complete] if is_complete.any() else np.zeros(1)


def has_low_counts(
    intensities: NDArray[np.float64], noise: NoiseModel, step: float, is_color: bool
) -> bool:
    """Return whether rounding to `step` would bias the flux or exceed the remaining noise.

    The local `intensities` approximate the result, so the test can run before denoising. It applies
    only to photon counts: a dark photograph or a noise-free drawing keeps its sample type.
    """
    background = intensities[
        np.abs(intensities - (noise.terms.offset if noise.terms else 0)) < step
    ]
    subsets = (
        [intensities, background]
        if intensities.size > background.size >= _MIN_BACKGROUND_FRACTION * intensities.size
        else [intensities]
    )
    return any(_is_degraded_by_rounding(subset, noise, step, is_color) for subset in subsets)


def _is_degraded_by_rounding(
    intensities: NDArray[np.float64], noise: NoiseModel, step: float, is_color: bool
) -> bool:
    curve = noise.terms
    counts = (intensities - (curve.offset if curve else 0)) / step
    variances = (noise.std(intensities) / step) ** 2
    variance = float(variances.mean())
    gain_is_stated = noise.uncertainty is None and curve is not None and curve.gain > 0
    resembles_counts = (
        not is_color and intensities.min() >= 0 and variance >= intensities.mean() / step / 2
    )
    if not variance or not (gain_is_stated or resembles_counts):
        return False
    rounding_errors = np.rint(intensities / step) - intensities / step
    # Three standard errors of the mean of uniform rounding errors.
    bias_threshold = 3 / math.sqrt(12 * rounding_errors.size)
    biases_flux = abs(rounding_errors.mean()) > max(
        _FLUX_TOLERANCE * abs(counts.mean()), bias_threshold
    )
    exceeds_noise = np.mean(rounding_errors**2) > _REMAINING_VARIANCE_FRACTION * variance
    # Half a step of remaining noise dithers the rounding, which removes its bias.
    is_dithered = np.median(variances) > _BLOCK_SIDE**2 / 4
    return bool(exceeds_noise or (biases_flux and not is_dithered))
