"""Classical checks that take a fraction of a millisecond a frame, from the finest Haar band."""

import math

import numpy as np
from numpy.typing import NDArray

from denoise.core.image import Image
from denoise.noise.model import NoiseModel

BLOCK_SIZE, BLOCKS_PER_AXIS = 12, 8
# Texture only adds power, so the lower quartile of the blocks is compared. Under pure noise, a
# block's power is χ² with 36 degrees of freedom, whose lower quartile is this fraction of its mean.
LOWER_QUARTILE_OF_NOISE = 0.83
# A frame whose power is this many times above or below the median is atypical.
ATYPICAL_POWER_RATIO, MAX_ATYPICAL_FRACTION = 2.5, 0.3
MAX_SCREENED_SAMPLES, MAX_SCREENED_FRAMES = 1 << 28, 512  # larger stacks are not read twice
MATCHING_RATIOS = 0.8, 1.25


def screen_stated_noise(group: Image, noise: NoiseModel) -> float | None:
    """Return measured over stated std if they clearly agree; None if only an estimate can tell."""
    ratio = bound_noise_ratio(group, noise)
    return ratio if ratio and MATCHING_RATIOS[0] < ratio < MATCHING_RATIOS[1] else None


def bound_noise_ratio(group: Image, noise: NoiseModel) -> float | None:
    """Return an upper bound on the true std over that of `noise`, or None for too small a frame.

    It measures the finest diagonal Haar band in a grid of blocks of the middle frame.
    """
    height, width, _ = group.plane_shape
    if min(height, width) < BLOCK_SIZE or noise.has_repeated_pixels:
        return None
    frame_index = group.plane_count // 2
    noise = noise.match_shape(group.plane_count, (height, width))
    tops, lefts = _select_blocks(group, BLOCKS_PER_AXIS)
    means, powers = _measure_blocks(group.read_frame(frame_index).pixels, tops, lefts)
    with np.errstate(all="ignore"):
        stds = noise.std(np.nan_to_num(means, posinf=0), at=(frame_index, tops[:, None], lefts))
        ratios = np.sort((powers / stds**2).ravel()) / _compute_diagonal_gain(noise)
        return float(np.sqrt(ratios[ratios.size // 4] / LOWER_QUARTILE_OF_NOISE))


def find_atypical_frames(group: Image) -> dict[int, float]:
    """Return the few frames whose fine detail is unlike the others', such as a mask or a blank.

    Each index maps to that frame's power over the median.
    The frames of a video are not screened, since that would decode it twice.
    """
    if (
        not 2 < group.plane_count <= MAX_SCREENED_FRAMES
        or group.plane_count * math.prod(group.plane_shape) > MAX_SCREENED_SAMPLES
        or min(group.plane_shape[:2]) < 2 * BLOCK_SIZE
        or group.is_compressed
    ):
        return {}
    tops, lefts = _select_blocks(group, BLOCKS_PER_AXIS // 2)
    powers = np.array(
        [
            _measure_blocks(group.read(index), tops, lefts)[1].ravel()
            for index in range(group.plane_count)
        ]
    )
    # Constant blocks are padding, unless the frame has no others.
    is_varying = (powers > 0) & (powers < np.inf)
    ranks = is_varying.sum(axis=1) // 3
    levels = np.sort(np.where(is_varying, powers, np.inf))[np.arange(len(powers)), ranks]
    levels[levels == np.inf] = 0
    median = np.sort(levels)[len(levels) // 2]
    is_atypical = (levels * ATYPICAL_POWER_RATIO < median) | (
        levels / ATYPICAL_POWER_RATIO > median
    )
    is_rare = is_atypical.sum() <= max(MAX_ATYPICAL_FRACTION * len(levels), 1)
    indices = np.flatnonzero(is_atypical & is_rare & (median > 0))
    return {index: float(levels[index] / median) for index in indices.tolist()}


def _select_blocks(group: Image, count: int) -> tuple[NDArray, NDArray]:
    """Return the first rows and the first columns of a grid of `count` × `count` blocks."""
    tops, lefts = (
        np.arange(count) * (side - BLOCK_SIZE) // (count - 1) for side in group.plane_shape[:2]
    )
    return tops, lefts


def _measure_blocks(plane: NDArray, tops: NDArray, lefts: NDArray) -> tuple[NDArray, NDArray]:
    """Return each block's mean, and its power in the diagonal Haar band."""
    rows, columns = ((starts[:, None] + np.arange(BLOCK_SIZE)).ravel() for starts in (tops, lefts))
    pixels = plane[rows[:, None], columns].astype(np.float64)
    with np.errstate(all="ignore"):
        vertical = pixels[::2] - pixels[1::2]
        diagonal = (vertical[:, ::2] - vertical[:, 1::2]) / 2
        means, powers = (
            values.reshape(len(tops), len(values) // len(tops), len(lefts), -1).mean(axis=(1, 3))
            for values in (pixels, diagonal**2)
        )
    return means, powers


def _compute_diagonal_gain(noise: NoiseModel) -> float:
    """Return the variance of the diagonal Haar band of the model's normalised noise."""
    covariance = noise.covariance.mean(axis=0)
    if (center := len(covariance) // 2) == 0:
        return float(covariance[0, 0])
    weights = np.array([-0.5, 1, -0.5])
    return float(weights @ covariance[center - 1 : center + 2, center - 1 : center + 2] @ weights)
