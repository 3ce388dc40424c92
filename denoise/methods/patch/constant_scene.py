"""The detection of blocks in which nothing changes, from the noisy frames alone.

The mean frame is the best estimate there, and needs no pilot. Frames have shape (frames, height,
width).
"""

import math

import numpy as np
from numpy.typing import NDArray

from denoise.kernels.resample import make_box_filter, make_linear_upsampler, resample_planes
from denoise.methods.patch.pyramid_level import compute_filtered_variance

BLOCK_SIZE = 32  # side in pixels
COARSE_FACTOR = 4  # a faint change of a large area shows only in frames that are binned by this
EDGE_MARGIN = 3.0  # in Tracy-Widom units; noise exceeds it in one block of 500
EDGE_TOLERANCE = 1.05  # for noise that is not quite Gaussian or stationary
MAX_VARIANCE_ERROR = 1.25  # a block's noise variance may exceed the model's by this factor
SAMPLED_BLOCK_COUNT = 6


def is_mostly_constant(frames: NDArray, covariance: NDArray) -> bool:
    """Return whether at most one block of a small sample changes."""
    blocks = _split_blocks(frames)
    block_count = math.prod(blocks.shape[:2])
    indices = np.linspace(0, block_count - 1, SAMPLED_BLOCK_COUNT + 2)[1:-1].astype(np.intp)
    sample = blocks[np.unravel_index(indices, blocks.shape[:2])]
    return int(_detect_changes(sample, covariance).sum()) <= 1


def find_changes(frames: NDArray, covariance: NDArray) -> NDArray[np.float32]:
    """Return a weight (height, width) that is 1 in blocks that change, and fades around them."""
    binning = make_box_filter(COARSE_FACTOR, COARSE_FACTOR)
    coarse_covariance = np.full((1, 1), compute_filtered_variance(covariance, binning.taps))
    weights = np.zeros(frames.shape[1:], np.float32)
    for factor, planes, plane_covariance in (
        (1, frames, covariance),
        (COARSE_FACTOR, resample_planes(frames, binning), coarse_covariance),
    ):
        is_changed = _detect_changes(_split_blocks(planes), plane_covariance)
        if is_changed.any():
            upsampler = make_linear_upsampler(factor * BLOCK_SIZE)
            weights += 4 * resample_planes(is_changed, upsampler, weights.shape)
    return weights.clip(0, 1)


def _split_blocks(frames: NDArray) -> NDArray:
    """Return (rows, columns, frames, pixels). The last row and column overlap their neighbours."""
    shape = [min(BLOCK_SIZE, side) for side in frames.shape[1:]]
    rows, columns = (
        np.minimum(np.arange(0, side, BLOCK_SIZE), side - size)
        for side, size in zip(frames.shape[1:], shape, strict=True)
    )
    windows = np.lib.stride_tricks.sliding_window_view(frames, shape, (1, 2))
    return windows.transpose(1, 2, 0, 3, 4)[np.ix_(rows, columns)].reshape(
        len(rows), len(columns), len(frames), -1
    )


def _detect_changes(blocks: NDArray, covariance: NDArray) -> NDArray[np.bool_]:
    """Return which `blocks` (..., frames, pixels) vary along time by more than noise does.

    The test compares the largest eigenvalue with the Marchenko-Pastur edge.
    """
    frame_count, pixel_count = blocks.shape[-2:]
    deviations = blocks - blocks.mean(axis=-2, keepdims=True)
    eigenvalues = np.linalg.eigvalsh(deviations @ deviations.mT / pixel_count)[..., 1:]
    variances = np.minimum(eigenvalues.mean(axis=-1), MAX_VARIANCE_ERROR * covariance.max())
    roots = np.sqrt([frame_count - 1, pixel_count / np.square(covariance / covariance.max()).sum()])
    edge = roots.sum() ** 2 + EDGE_MARGIN * roots.sum() * (1 / roots).sum() ** (1 / 3)
    return eigenvalues[..., -1] > EDGE_TOLERANCE * edge / roots[1] ** 2 * variances
