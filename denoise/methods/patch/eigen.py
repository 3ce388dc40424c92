"""Low-rank denoising along an axis on which a small block has few degrees of freedom.

A block of a spectral cube contains a few materials, and a block of a static movie a few cells.
Projecting its frames on their leading eigenvectors concentrates the signal in a few eigen-images,
each with the noise variance of one frame. Those are denoised and projected back.
"""

import itertools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from denoise.kernels.jit import compile_kernel
from denoise.kernels.simd import to_float32
from denoise.kernels.thread_pool import ThreadPool, make_ordered_consumer
from denoise.methods.patch.passes import make_sine_window

MIN_EIGENVALUE = 0.1  # per pixel, in units of the noise variance
# An eigen-image with less energy, in noise variances, keeps the pilot's temporal trace.
TRACE_RIDGE = 70
# The gain on a refit's largest frame-to-frame steps, and the squared step, relative to its mean, at
# which the gain is half of that.
ONSET_GAIN, ONSET_KNEE = 2.5, 6
MAX_ONSET_BOOST = 1.5  # in units of the refit's median magnitude, which approximates its noise
MEDIAN_FRAME_COUNT = 32  # the most frames from which that median is taken


class BlockBasis(NamedTuple):
    """The leading eigenvectors of one spatial block."""

    slices: tuple  # the block's index into (frames, inner frames, height, width)
    basis: NDArray[np.float32]  # (frames, rank)


def find_bases(
    pilot: NDArray, noise_variance: float, block_size: int, thread_pool: ThreadPool
) -> list[BlockBasis]:
    """Return the eigenvectors of each block of `pilot` (frames, inner frames, height, width).

    A pilot is used because the eigenvectors of the noisy frames would capture much of their noise.
    Blocks have `block_size` pixels a side and overlap by half.
    """
    return thread_pool.map(
        lambda slices: BlockBasis(slices, _compute_basis(pilot[slices], noise_variance)),
        _split_blocks(pilot.shape, block_size),
    )


def estimate_median_rank(pilot: NDArray, noise_variance: float, block_size: int) -> float:
    """Return the median rank of the deviations from the mean frame, in a sample of blocks."""
    blocks = _split_blocks(pilot.shape, block_size)
    samples = (pilot[slices] for slices in blocks[:: 1 + len(blocks) // 9])
    bases = (_compute_basis(sample - sample.mean(axis=0), noise_variance) for sample in samples)
    return float(np.median([basis.shape[1] for basis in bases]))


def _compute_basis(block: NDArray, noise_variance: float) -> NDArray[np.float32]:
    values = block.reshape(len(block), -1)
    means = values.mean(axis=1, dtype=np.float64)
    centered = values - means[:, None].astype(np.float32)
    gram = centered @ centered.T / values.shape[1]
    min_eigenvalue = max(MIN_EIGENVALUE * noise_variance, 1e-7 * gram.trace() / len(gram))
    gram = gram + np.outer(means, means)
    if gram.trace() <= min_eigenvalue:
        return np.zeros((len(gram), 0), np.float32)
    eigenvalues, eigenvectors = np.linalg.eigh(gram)
    return np.ascontiguousarray(eigenvectors[:, eigenvalues > min_eigenvalue][:, ::-1], np.float32)


def _split_blocks(shape: tuple[int, ...], block_size: int) -> list[tuple]:
    spans = (_split_overlapping(length, block_size) for length in shape[-2:])
    return list(itertools.product([...], *spans))


def denoise_eigenimages(
    noisy: NDArray,
    blocks: list[BlockBasis],
    denoise_montage: Callable[[NDArray], NDArray],
    noise_variance: float,
    thread_pool: ThreadPool,
    *,
    refit: bool,
) -> NDArray:
    """Denoise the plane `noisy` (frames, inner frames, height, width) in the bases of `blocks`.

    `denoise_montage` denoises an array (inner frames, height, width) of tiled eigen-images. If
    `refit`, each frame is regressed on the denoised eigen-images. That readmits some noise, but
    restores the abrupt changes that the pilot smoothed.
    """
    frame_count, depth, height, width = noisy[blocks[0].slices].shape
    eigenimages = thread_pool.map(
        lambda block: block.basis.T @ noisy[block.slices].reshape(frame_count, -1), blocks
    )
    # Tile the eigen-images into one montage, sorted by component index, and denoise it in one call.
    order = sorted(
        (component, block_index)
        for block_index, block_images in enumerate(eigenimages)
        for component in range(len(block_images))
    )
    if not order:
        return np.zeros_like(noisy)
    column_count = math.ceil(math.sqrt(len(order)))
    tiles = np.array([eigenimages[block_index][component] for component, block_index in order])
    tiles = np.resize(tiles, (-(-len(order) // column_count) * column_count, tiles.shape[1]))
    tiles[len(order) :] = np.random.default_rng(0).normal(
        0, noise_variance**0.5, tiles[len(order) :].shape
    )
    means = tiles.mean(axis=1, keepdims=True)
    montage = (
        (tiles - means).reshape(-1, column_count, depth, height, width).transpose(2, 0, 3, 1, 4)
    )
    denoised = denoise_montage(montage.reshape(depth, -1, column_count * width)).reshape(
        montage.shape
    )
    tiles = denoised.transpose(1, 3, 0, 2, 4).reshape(tiles.shape) + means
    for (component, block_index), tile in zip(order, tiles, strict=False):
        eigenimages[block_index][component] = tile

    window = np.outer(make_sine_window(height), make_sine_window(width)).astype(np.float32)
    sums, weights = np.zeros_like(noisy), np.zeros(noisy.shape[2:], np.float32)

    @make_ordered_consumer  # so that rounding doesn't depend on the threads
    def accumulate_block(contribution: tuple[tuple, NDArray]) -> None:
        sums[contribution[0]] += contribution[1]
        weights[contribution[0]] += window

    def reconstruct_block(block_index: int) -> None:
        (slices, basis), block_images = blocks[block_index], eigenimages[block_index]
        values = basis @ block_images
        if refit and len(block_images):
            values += _refit_residual(
                noisy[slices].reshape(frame_count, -1) - values, block_images, noise_variance
            )
        accumulate_block(
            block_index, (slices, values.reshape(frame_count, depth, height, width) * window)
        )

    thread_pool.map(reconstruct_block, range(len(blocks)))
    return np.divide(sums, weights, out=sums)


def _refit_residual(residual: NDArray, eigenimages: NDArray, noise_variance: float) -> NDArray:
    """Return the part of `residual` (frames, pixels) that `eigenimages` (rank, pixels) explain.

    Most of the fit is noise, so steps that are small for their pixel are shrunk. A large step is an
    onset, which the eigen-images capture only partly, so it is amplified, by at most
    MAX_ONSET_BOOST times the fit's noise.
    """
    gram = eigenimages.astype(np.float64) @ eigenimages.T + TRACE_RIDGE * noise_variance * np.eye(
        len(eigenimages)
    )
    fit = np.linalg.solve(gram, eigenimages @ residual.T).T.astype(np.float32) @ eigenimages
    samples = np.sort(abs(fit[:: -(-len(fit) // MEDIAN_FRAME_COUNT)]).T)
    # This median is several times faster than `np.median`.
    max_boosts = MAX_ONSET_BOOST * samples[:, samples.shape[1] // 2]
    result = np.empty_like(fit)
    _weight_by_steps(fit, max_boosts, np.zeros_like(max_boosts), result)
    return result


@compile_kernel
def _weight_by_steps(fit: NDArray, max_boosts: NDArray, knees: NDArray, out: NDArray) -> None:
    """Write `fit` times the gain of its larger adjacent step to `out`. `knees` must be zero."""
    frame_count, pixel_count = fit.shape
    for frame_index in range(1, frame_count):
        previous, current = fit[frame_index - 1], fit[frame_index]
        for pixel in range(pixel_count):
            step = current[pixel] - previous[pixel]
            knees[pixel] += to_float32(ONSET_KNEE / (frame_count + 1)) * step * step
    for frame_index in range(frame_count):
        previous, current = fit[max(frame_index - 1, 0)], fit[frame_index]
        following, target = fit[min(frame_index + 1, frame_count - 1)], out[frame_index]
        for pixel in range(pixel_count):
            value = current[pixel]
            step = max(abs(value - previous[pixel]), abs(following[pixel] - value))
            fraction = step * step / (step * step + knees[pixel] + to_float32(1e-20))
            limit = abs(value) + max_boosts[pixel]
            target[pixel] = max(min(to_float32(ONSET_GAIN) * fraction * value, limit), -limit)


def _split_overlapping(length: int, max_size: int) -> list[slice]:
    size = min(max_size, length)
    starts = np.linspace(0, length - size, -(-(length - size) // (max_size // 2)) + 1)
    return [slice(start, start + size) for start in starts.round().astype(int).tolist()]
