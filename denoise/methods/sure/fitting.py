"""Threshold selection for each subband of the blocks, by minimising the estimated risk."""

from collections.abc import Sequence

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from denoise.core.tiling import R2_STEPS
from denoise.kernels.thread_pool import ThreadPool
from denoise.methods.interface import PlaneNoise
from denoise.methods.sure.risk import estimate_excess_risks
from denoise.methods.sure.shrinkage import CENTER_WEIGHT, NEIGHBOR_WEIGHT, ShrinkageRule
from denoise.transforms.batched import BlockBasis, build_dense_matrix, get_block_basis
from denoise.transforms.overlap import BLOCK_AREA, BLOCK_SIDE

BASE_THRESHOLD = 4.0
# Candidate multiples of BASE_THRESHOLD.
THRESHOLD_FACTORS = 2 ** np.arange(-3, 3.1, 0.5, dtype=np.float32)
# The risk reduction, in noise variances, needed to double or halve a threshold.
THRESHOLD_PENALTY = 0.2
BLOCKS_PER_PIXEL = 2  # the mean number of sampled blocks that contain a pixel
MAX_BLOCKS = 4096  # one megapixel, which is sufficient for 25 thresholds
CHUNK_BLOCK_COUNT = 17 * BLOCK_SIDE  # fits in cache; the odd stride avoids set conflicts
MIN_NOISE_ENERGY = 1e-3  # a measured spectrum may be 0 at some frequencies
MIN_VARIANCE = 1e-12  # replaces a variance of 0, in planes whose noise is near 1


def fit_shrinkage_rule(
    planes: Sequence[NDArray], noise: PlaneNoise, transform_kind: str, thread_pool: ThreadPool
) -> ShrinkageRule:
    """Fit one channel's shrinkage rule to blocks sampled from its 2-D `planes`."""
    basis, correlation = (
        get_block_basis(transform_kind),
        compute_block_correlation(noise, planes[0].shape),
    )
    energies = _compute_noise_energies(basis, correlation)
    # A block without photons is given the variance of one photon.
    min_variance = 1 / BLOCK_AREA if noise.has_photon_counts else MIN_VARIANCE
    rule = ShrinkageRule(
        basis, 1 / (BASE_THRESHOLD * energies), np.reciprocal(energies), min_variance
    )
    blocks = np.concatenate([_sample_blocks(plane, MAX_BLOCKS // len(planes)) for plane in planes])

    def estimate_chunk_risks(first_block: int) -> tuple[NDArray, float]:
        chunk = np.ascontiguousarray(blocks[first_block : first_block + CHUNK_BLOCK_COUNT].T)
        return estimate_excess_risks(
            chunk, noise, correlation, rule, THRESHOLD_FACTORS, np.random.default_rng(first_block)
        )

    risks, variances = zip(
        *thread_pool.map(estimate_chunk_risks, range(0, len(blocks), CHUNK_BLOCK_COUNT)),
        strict=True,
    )
    variance = max(sum(variances) / len(blocks), min_variance)
    membership = basis.subbands[:, None] == np.unique(basis.subbands)
    costs = (
        sum(risks) / (variance * energies) @ membership
        + THRESHOLD_PENALTY * np.log2(THRESHOLD_FACTORS)[:, None] ** 2
    )
    return rule._replace(
        scales=rule.scales / (membership @ THRESHOLD_FACTORS[costs.argmin(axis=0)])
    )


def compute_block_correlation(noise: PlaneNoise, shape: tuple[int, ...]) -> NDArray | None:
    """Return the noise's correlation matrix between a block's pixels, or None if it is white.

    An image narrower than a block is mirrored to fill one, and so is its noise.
    """
    if noise.is_white and min(shape) >= BLOCK_SIDE:
        return None
    radius = len(noise.correlation) // 2
    lag_selectors = []
    for length in shape:
        source_indices = np.arange(BLOCK_SIDE)[None]
        if length < BLOCK_SIDE:
            mirrored_indices = np.pad(
                np.arange(length), (0, length + BLOCK_SIDE - 1), mode="symmetric"
            )
            source_indices = sliding_window_view(mirrored_indices, BLOCK_SIDE)
        lags = source_indices[:, :, None] - source_indices[:, None]
        lag_selectors.append((lags[..., None] == np.arange(-radius, radius + 1)).mean(axis=0))
    vertical_selector, horizontal_selector = lag_selectors
    matrix = np.tensordot(
        vertical_selector @ noise.correlation, horizontal_selector, (2, 2)
    ).swapaxes(1, 2)
    return matrix.reshape(BLOCK_AREA, BLOCK_AREA).astype(np.float32)


def _compute_noise_energies(basis: BlockBasis, correlation: NDArray | None) -> NDArray[np.float32]:
    """Return each coefficient's expected pooled energy, for noise of unit variance."""
    if correlation is None:
        return np.ones(BLOCK_AREA, np.float32)
    matrix = build_dense_matrix(basis)
    energies = (matrix @ correlation * matrix).sum(axis=1)
    energies = (energies + energies[basis.conjugates]) / 2
    pooled_energies = CENTER_WEIGHT * energies + NEIGHBOR_WEIGHT * energies[basis.neighbors].sum(
        axis=1
    )
    return np.maximum(pooled_energies, MIN_NOISE_ENERGY)


def _sample_blocks(plane: NDArray, max_count: int) -> NDArray:
    """Sample blocks uniformly as (n, BLOCK_AREA). n is a multiple of 16, for whole vectors."""
    block_count = BLOCK_SIDE * max(
        min(BLOCKS_PER_PIXEL * plane.size // BLOCK_AREA, max_count) // BLOCK_SIDE, 1
    )
    if min(plane.shape) < BLOCK_SIDE:
        plane = np.pad(
            plane, [(0, BLOCK_SIDE * (side < BLOCK_SIDE)) for side in plane.shape], "symmetric"
        )
    windows = sliding_window_view(plane, (BLOCK_SIDE, BLOCK_SIDE))
    positions = (
        np.outer(R2_STEPS, np.arange(block_count)) % 1 * np.array(windows.shape[:2])[:, None]
    )
    rows, columns = positions.astype(np.intp)
    return windows[rows, columns].reshape(block_count, BLOCK_AREA)
