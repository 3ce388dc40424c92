"""Recovery of a JPEG's quantizer step from its decoded pixels, as in an array or a PNG.

Luma's DCT coefficients in each 8×8 block are then multiples of their steps, apart from the
rounding of the pixels (Fan and de Queiroz 2003).
"""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from denoise.core.frame import Frame
from denoise.transforms.cosine import build_dct_matrix

BLOCK_SIZE, BLOCKS_PER_AXIS, MAX_SAMPLE = 8, 24, 255
MAX_BLOCK_COUNT = 96  # the blocks with the most detail are tested
LUMA_WEIGHTS = np.array([0.299, 0.587, 0.114])
# The steps of ITU-T T.81's table K.1 by (row, column): at the frequencies that are most often
# nonzero, and at (3, 3). Other tables are roughly proportional to it.
LOW_FREQUENCY_STEPS = {(0, 1): 11, (1, 0): 12, (1, 1): 12, (0, 2): 10, (2, 0): 14}
MIDDLE_FREQUENCY_STEP = 29
CANDIDATE_STEPS = np.arange(2, 41, dtype=np.float32)[:, None, None]
MAX_ROUNDING_STD = 0.45  # of a coefficient; rounding alone gives 0.29
MIN_Z_SCORE = 5.0  # of the periodicity, at most of those frequencies


def detect_quantizer_step(frame: Frame) -> float:
    """Return the step at middle frequencies in the units of `frame`, or 0 if it shows none.

    The samples must range up to 255 or up to 1, with the block grid at the origin.
    """
    low, high = frame.get_valid_range()
    *size, channel_count = frame.pixels.shape
    if not (0 <= low < high <= MAX_SAMPLE and channel_count in (1, 3) and min(size) >= BLOCK_SIZE):
        return 0.0
    unit = 1 if high > 1 else 1 / MAX_SAMPLE
    blocks = _sample_blocks(frame.pixels).clip(0, MAX_SAMPLE)  # masked samples may be anything
    coefficients = _compute_coefficients(np.divide(blocks, unit, dtype=np.float32))
    # A Laplacian concentration at zero would resemble any step, so zeros are left out.
    is_nonzero = abs(coefficients) > CANDIDATE_STEPS / 2
    counts = np.maximum(is_nonzero.sum(axis=2), 1)
    periodicities = (np.cos(2 * np.pi / CANDIDATE_STEPS * coefficients) * is_nonzero).sum(axis=2)
    # Noise that was added after decoding lowers the periodicity.
    min_means = np.exp(-2 * (np.pi * MAX_ROUNDING_STD / CANDIDATE_STEPS[..., 0]) ** 2)
    z_scores = periodicities * np.sqrt(2 / counts) * (periodicities > min_means * counts)
    if np.median(z_scores.max(axis=0)) < MIN_Z_SCORE:
        return 0.0
    factors = CANDIDATE_STEPS.ravel()[z_scores.argmax(axis=0)] / list(LOW_FREQUENCY_STEPS.values())
    factor = np.median(factors[z_scores.max(axis=0) >= MIN_Z_SCORE])
    return round(factor * MIDDLE_FREQUENCY_STEP) * unit


def _sample_blocks(pixels: NDArray) -> NDArray:
    """Return a grid of the blocks of `pixels`, as (blocks, 8, 8, channels)."""
    row_step, column_step = (
        BLOCK_SIZE * max(side // (BLOCK_SIZE * BLOCKS_PER_AXIS), 1) for side in pixels.shape[:2]
    )
    block_shape = (BLOCK_SIZE, BLOCK_SIZE, pixels.shape[2])
    blocks = sliding_window_view(pixels, block_shape)[::row_step, ::column_step]
    return blocks.reshape(-1, *block_shape)


def _compute_coefficients(blocks: NDArray) -> NDArray[np.float32]:
    """Return luma's coefficients (frequencies, blocks), without clipped or repeated `blocks`."""
    samples = blocks.reshape(len(blocks), -1)
    samples = samples[(samples.min(axis=1) > 0.5) & (samples.max(axis=1) < MAX_SAMPLE - 0.5)]
    basis, weights = build_dct_matrix(BLOCK_SIZE), LUMA_WEIGHTS if blocks.shape[3] == 3 else [1]
    filters = np.array(
        [
            np.einsum("i,j,k", basis[row], basis[column], weights)
            for row, column in LOW_FREQUENCY_STEPS
        ],
        np.float32,
    )
    coefficients = filters.reshape(len(filters), -1) @ samples.T
    _, indices = np.unique(np.sqrt(abs(coefficients).round(2)).sum(axis=0), return_index=True)
    return coefficients[:, indices[-MAX_BLOCK_COUNT:]]
