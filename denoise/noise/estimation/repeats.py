"""The noise that is independent between repeats of one scene, from the Marchenko-Pastur law.

A small block over many frames is a matrix of low rank plus noise, whatever the distribution of
either. This needs no prior, so it decides where the network is in doubt.
"""

from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from denoise.core.frame import Frame
from denoise.noise.estimation import sampling
from denoise.noise.estimation.classical import fit_marchenko_pastur
from denoise.noise.estimation.curve_fitting import VariancePoints
from denoise.noise.estimation.neighbors import Neighborhood

BLOCK_SIZE, BLOCK_STRIDE = 6, 10
MIN_REPEAT_COUNT, MAX_REPEAT_COUNT = 8, 20
RUN_COUNT, WINDOW_COUNT = 3, 4  # runs of consecutive frames, and windows in each
# If more of the components are signal, the frames are not repeats, and the rest may be signal too.
MIN_NOISE_FRACTION = 0.6


def measure_repeats(
    read_frame: Callable[[int], Frame], neighborhood: Neighborhood, frame_indices: Sequence[int]
) -> VariancePoints | None:
    """Return the variances of blocks around `frame_indices`; None unless the frames are repeats."""
    _, length, stride, lag, _ = neighborhood
    if (repeat_count := min(length // lag, MAX_REPEAT_COUNT)) < MIN_REPEAT_COUNT:
        return None
    parts = []
    for order in range(RUN_COUNT):
        center = frame_indices[(2 * order + 1) * len(frame_indices) // (2 * RUN_COUNT)]
        position = center // stride % length
        first = min(max(position - repeat_count * lag // 2, 0), length - repeat_count * lag)
        indices = center + (first - position + lag * np.arange(repeat_count)) * stride
        parts.append(_measure_run(read_frame, indices.tolist(), order))
    intensities, positions, variances, noise_fractions = map(
        np.concatenate, zip(*parts, strict=True)
    )
    if len(variances) < RUN_COUNT or np.median(noise_fractions) < MIN_NOISE_FRACTION:
        return None
    return VariancePoints(intensities, positions, np.log(variances), noise_fractions**2)


def _measure_run(
    read_frame: Callable[[int], Frame], frame_indices: list[int], shift_index: int
) -> tuple[NDArray, NDArray, NDArray, NDArray]:
    """Return the intensity, position, variance and noise fraction of each complete block."""
    frame_size = read_frame(frame_indices[0]).pixels.shape[:2]
    corners = sampling.select_window_corners(frame_size, WINDOW_COUNT, shift_index)
    starts = np.arange(0, sampling.WINDOW_SIZE - BLOCK_SIZE, BLOCK_STRIDE)
    pixel_indices = starts[:, None] + np.arange(BLOCK_SIZE)
    windows = np.array(
        [sampling.extract_windows(read_frame(index), corners)[0] for index in frame_indices], float
    )
    blocks = windows[..., pixel_indices[:, None, :, None], pixel_indices[None, :, None, :]]
    blocks = blocks.reshape(len(windows), -1, BLOCK_SIZE**2).swapaxes(0, 1)
    offsets = np.stack(np.meshgrid(starts, starts, indexing="ij"), -1).reshape(-1, 2)
    positions = ((corners[:, None] + offsets + BLOCK_SIZE / 2) / frame_size).reshape(-1, 2)
    # Zero-filled or duplicated samples would count as components without noise.
    is_complete = (abs(blocks) < 1e100).all(axis=(1, 2))
    blocks, positions = blocks[is_complete], positions[is_complete]
    is_varying = np.ptp(blocks, axis=1).all(axis=1) & np.ptp(blocks, axis=2).all(axis=1)
    blocks, positions = blocks[is_varying], positions[is_varying]
    variances, noise_fractions = fit_marchenko_pastur(blocks)
    is_noisy = variances > 0
    intensities = blocks.mean(axis=(1, 2))
    return (
        intensities[is_noisy],
        positions[is_noisy],
        variances[is_noisy],
        noise_fractions[is_noisy],
    )
